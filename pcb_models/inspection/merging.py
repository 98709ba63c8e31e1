"""From a network's many overlapping candidates to one box per defect."""

from typing import NamedTuple

import cv2
import numpy as np

LEAST_SCORE = 0.001
SAME_DEFECT_IOU = 0.5
MOST_CANDIDATES = 5000  # per class and tile


class Detections(NamedTuple):
    boxes: np.ndarray  # (K, 4) pixel corners
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,)
    cut_at: float = 0.0  # the best score that MOST_CANDIDATES left out, 0 if it left out none

    def select(self, which: np.ndarray) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.labels[which], self.cut_at)


def joined(parts: list[Detections]) -> Detections:
    """All parts as one, best first."""
    whole = Detections(
        np.concatenate([np.zeros((0, 4), np.float32), *(part.boxes for part in parts)]),
        np.concatenate([np.zeros(0, np.float32), *(part.scores for part in parts)]),
        np.concatenate([np.zeros(0, np.int64), *(part.labels for part in parts)]),
        max((part.cut_at for part in parts), default=0.0),
    )
    return whole.select(np.argsort(-whole.scores, kind="stable"))


def pairwise_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b))"""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.T[:, :, None], b.T
    across = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(min=0)
    shared = across * (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(min=0)
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared + 1e-9)


def survivors(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Non-maximum suppression: the indices of the boxes that no better box overlaps."""
    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
    return np.asarray(cv2.dnn.NMSBoxes(sized, scores, 0, SAME_DEFECT_IOU), np.int64)  # type: ignore[arg-type]


def distinct(found: Detections) -> Detections:
    """Of overlapping detections, whatever their classes, the best."""
    return found.select(survivors(found.boxes, found.scores))


def merge(boxes: np.ndarray, scores: np.ndarray) -> Detections:
    """Takes boxes (P, 4) and class probabilities (P, classes).

    Each survivor moves to the score-weighted mean of the candidates that it overlaps.
    """
    parts = []
    for label, column in enumerate(scores.T):
        ranked = np.flatnonzero(column >= LEAST_SCORE)
        ranked = ranked[np.argsort(-column[ranked], kind="stable")]
        ranked, left_out = ranked[:MOST_CANDIDATES], ranked[MOST_CANDIDATES:]
        candidates, weights = boxes[ranked], column[ranked]
        kept = survivors(candidates, weights)
        votes = (pairwise_iou(candidates[kept], candidates) > SAME_DEFECT_IOU) * weights
        votes[np.arange(len(kept)), kept] = weights[kept]  # a box without area overlaps nothing
        voted = votes @ candidates / votes.sum(1, keepdims=True)
        cut_at = float(column[left_out].max(initial=0))
        parts.append(Detections(voted, weights[kept], np.full(len(kept), label), cut_at))
    return joined(parts)
