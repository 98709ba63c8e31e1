"""Whether an image shows the whole board of its reference, and no more than that."""

import cv2
import numpy as np

from pcb_models.inspection.focus import LEAST_SLOPE
from pcb_models.inspection.images import as_grey

SLACK = 16  # pixels at the model's scale, in which a defect of the usual size cannot hide
MOST_MARGIN = 0.1  # of a side; a wider plain area may be part of the board
SAMPLES_ACROSS = 512


def missed_share(picture: np.ndarray, warp: np.ndarray, other: tuple[int, ...]) -> float:
    """How much of a picture lies outside another, of this shape; 0 if none of its board does.

    `warp` (2, 3) takes the picture's pixels to the other's.
    """
    size = np.array(picture.shape[1::-1])

    def fits(margins: np.ndarray) -> bool:
        (left, top), (right, bottom) = margins[0], size - margins[1]
        corners = np.array([[[left, top], [right, top], [left, bottom], [right, bottom]]], float)
        return bool(_inside(cv2.transform(corners, warp), other).all())

    slack = np.tile(np.minimum(SLACK, MOST_MARGIN * size), (2, 1))
    if fits(slack):
        return 0
    if fits(slack + np.minimum(_plain_margins(picture), MOST_MARGIN * size)):
        return 0
    return max(0.01, 1 - covered_share(warp, picture.shape, other))


def covered_share(warp: np.ndarray, shape: tuple[int, ...], other: tuple[int, ...]) -> float:
    """The share of a picture that `warp` takes into another."""
    steps = (np.arange(100) + 0.5) / 100
    grid = np.stack(np.meshgrid(steps * shape[1], steps * shape[0]), 2)
    return float(_inside(cv2.transform(grid, warp), other).mean())


def _inside(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.minimum(points, shape[1::-1] - points).min(-1) >= 0


def _plain_margins(picture: np.ndarray) -> np.ndarray:
    """(2, 2): the pixels before the first edge, across and down, and those after the last."""
    step = 1 + max(picture.shape) // SAMPLES_ACROSS
    small = cv2.blur(as_grey(np.ascontiguousarray(picture[::step, ::step])), (3, 3))
    slopes = cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    edges = (slopes > LEAST_SLOPE).astype(np.uint8)
    left, top, width, height = cv2.boundingRect(edges)
    right, bottom = small.shape[1] - left - width, small.shape[0] - top - height
    return step * np.array([[left, top], [right, bottom]])
