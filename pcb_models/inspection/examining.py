"""One image through a network, and from its candidates to a verdict."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pcb_models.inspection.images import read_image
from pcb_models.inspection.merging import MOST_CANDIDATES, Detections, distinct, joined
from pcb_models.inspection.preprocessing import Golden, Planes, Preprocessing
from pcb_models.inspection.quality import Limits, quality
from pcb_models.inspection.tiling import Each, Network, detect

Verdict = Literal["pass", "review", "reject"]

NEAR_MISS = 0.8  # a score from this share of its threshold upwards calls for a review
NO_LIMITS = Limits()


class Findings(NamedTuple):
    candidates: Detections  # down to very low scores, in the file's own pixels
    doubt: str | None = None  # why the image cannot be judged


class Judgement(NamedTuple):
    verdict: Verdict
    detections: Detections  # those at or above their threshold
    reason: str | None  # for a review, or a doubt about a rejection


class Goldens:
    """Reference files, each prepared once while it is in use and stays as it is."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.kept: tuple[object, Golden] | None = None  # only one: a panel's is large
        self.turn = lru_cache(64)(lambda _: threading.Lock())

    def __call__(self, path: Path | None) -> Golden | None:
        if path is None or not self.preprocessing.reference:
            return None
        status = path.stat()
        key = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        with self.turn(key):
            if (kept := self.kept) is None or kept[0] != key:
                self.kept = kept = None
                self.kept = kept = key, self.preprocessing.golden(read_image(path))
            return kept[1]


def examine(
    network: Network,
    preprocessing: Preprocessing,
    image: np.ndarray,
    golden: Golden | None,
    limits: Limits = NO_LIMITS,
    each: Each = map,
    aligned: bool = False,
) -> Findings:
    if preprocessing.reference and golden is None:
        return Findings(joined([]), "no reference, and this model needs one")
    planes = preprocessing.prepare(image, golden, aligned)
    found = detect(network, planes, preprocessing.tile, preprocessing.overlap, each)
    return Findings(found._replace(boxes=found.boxes / planes.scale), _doubt(planes, limits))


def _doubt(planes: Planes, limits: Limits) -> str | None:
    if fault := limits.fault(quality(planes.image)):
        return f"the image {fault}"
    if not planes.matches:
        return "the reference does not match the image"
    blurred = planes.golden and planes.golden.blur > limits.most_blur
    return "the reference is blurred" if blurred else None


def calls(candidates: Detections, thresholds: np.ndarray) -> Detections:
    """What a line is told: one box for each defect, of its likeliest class."""
    found = distinct(candidates.select(candidates.scores >= thresholds.min()))
    return found.select(found.scores >= thresholds[found.labels])


def judge(findings: Findings, thresholds: np.ndarray) -> Judgement:
    candidates, reason = findings
    defects = calls(candidates, thresholds)
    if reason:  # against a wrong reference, detections mean nothing either
        return Judgement("review", defects, reason)
    if candidates.cut_at and candidates.cut_at >= thresholds.min():
        reason = f"over {MOST_CANDIDATES} candidates in a tile; the weakest are left out"
    if len(defects.scores):
        return Judgement("reject", defects, reason)
    if (candidates.scores >= NEAR_MISS * thresholds[candidates.labels]).any():
        reason = reason or "a score is just below its threshold"
    return Judgement("review" if reason else "pass", defects, reason)
