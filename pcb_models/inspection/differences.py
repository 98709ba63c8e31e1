"""Differences from the reference that need no network: defects of no known class, of any size.

A pixel differs by as much as no pixel nearby in the other image can explain. That is averaged over
three sizes of window, in which a sharp speck, a blob and a faint stain each stand out.
"""

import math
import threading
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from pcb_models.inspection.images import size_of
from pcb_models.inspection.lighting import LIGHTING_SAMPLES, Lighting
from pcb_models.inspection.postprocessing import Detections, boxes_over_limit, concatenate
from pcb_models.inspection.preprocessing import ModelInput
from pcb_models.inspection.quality import BLANK_CONTRAST

UNKNOWN_LABEL = "unknown"
CELL = 8  # pixels on a side of a cell of the map
SPECK_WINDOW = 3  # pixels at half the size
WIDE_WINDOWS = 3, 11  # cells
TOLERANCE = np.ones((3, 3), np.uint8)  # at half the size, so an edge may lie 2 px off
LIGHT_TOLERANCE = 0.05  # of the brighter level; a smooth gain does not follow all light
BORDER = 2  # pixels at half the size, whose neighbours are not all seen
OUTLINE = 0.5  # of a limit; a box reaches as far as the difference stays above this
TILE = 1024


class DifferenceMap:
    """Collects the differences of an image's tiles. Threads may share one."""

    def __init__(self, model_input: ModelInput) -> None:
        assert model_input.golden
        self.input, self._lock = model_input, threading.Lock()
        self.unit = _deviation(model_input.golden.pixels, model_input.lighting)
        height, width = (math.ceil(length / CELL) for length in model_input.shape)
        self.specks, self.means = np.zeros((2, height, width), np.float32)
        self.reference_outline = model_input.reference_outline()

    @classmethod
    def without(cls, model_input: ModelInput, boxes: np.ndarray) -> "DifferenceMap":
        """Map a whole image, except for boxes (K, 4) in the file's pixels."""
        whole = cls(model_input)
        for top, left in product(*(range(0, length, TILE) for length in model_input.shape)):
            window = np.s_[top : top + TILE, left : left + TILE]
            whole.add((left, top), model_input[window])
        for box in boxes * model_input.scale / CELL + [-1, -1, 2, 2]:
            x1, y1, x2, y2 = box.clip(0).astype(int)
            whole.specks[y1:y2, x1:x2] = whole.means[y1:y2, x1:x2] = 0
        return whole

    def add(self, start: tuple[int, int], pixels: np.ndarray) -> None:
        """Take in the tile at (x, y), with the image's channels and then the reference's."""
        excess = unexplained(cv2.pyrDown(pixels))
        # Beyond its outline, the reference only repeats its edge.
        outline = ((self.reference_outline - start) / 2).round().astype(np.int32)
        seen = cv2.fillPoly(np.zeros_like(excess), [outline], 255)
        inner = np.ones((2 * BORDER + 1,) * 2, np.uint8)
        excess &= cv2.erode(seen, inner, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))

        step = CELL // 2
        smooth = cv2.blur(excess, (SPECK_WINDOW, SPECK_WINDOW))
        specks = cv2.dilate(smooth, np.ones((step, step), np.uint8), anchor=(0, 0))[::step, ::step]
        means = cv2.resize(excess.astype(np.float32), size_of(specks), interpolation=cv2.INTER_AREA)
        left, top = start[0] // CELL, start[1] // CELL
        with self._lock:
            for whole, part in ((self.specks, specks), (self.means, means)):
                cells = whole[top : top + part.shape[0], left : left + part.shape[1]]
                np.maximum(cells, part, out=cells)

    def levels(self) -> np.ndarray:
        """Return (3, rows, columns) by window size, in standard deviations of the reference."""
        wide = [cv2.blur(self.means, (size, size)) for size in WIDE_WINDOWS]
        return np.stack([self.specks, *wide]) / self.unit

    def find(self, limits: Sequence[float]) -> tuple[float, Detections]:
        """Return the anomaly score, which is 1 at the limits, and boxes in the file's pixels."""
        ratios = self.levels() / np.array(limits, np.float32)[:, None, None]
        found = _boxes(ratios)
        boxes = (CELL * found.boxes).clip(max=np.tile(self.input.shape[::-1], 2)) / self.input.scale
        return float(ratios.max()), found._replace(boxes=boxes)


def _boxes(ratios: np.ndarray) -> Detections:
    """Box the differences in cells, given the ratios (3, rows, columns) to their limits.

    The widest window smears a sharp difference, and would join it with its neighbours. So it
    counts only for what stays over its limit with the finer windows' boxes taken out.
    """
    sharp = boxes_over_limit(ratios[:2].max(0), OUTLINE)
    if ratios[2].max() < 1:
        return sharp
    rest = ratios[2].copy()
    for x1, y1, x2, y2 in (sharp.boxes + WIDE_WINDOWS[1] // 2 * np.array([-1, -1, 1, 1])).clip(0):
        rest[y1:y2, x1:x2] = 0
    return concatenate([sharp, boxes_over_limit(rest, 1)])


def _deviation(reference: np.ndarray, lighting: Lighting) -> float:
    """Return the standard deviation of the relit reference, in the channel that varies most."""
    step = 1 + max(reference.shape) // LIGHTING_SAMPLES
    sample = np.ascontiguousarray(reference[::step, ::step])
    relit = sample if lighting.table is None else cv2.LUT(sample, lighting.table)
    return max(BLANK_CONTRAST, float(cv2.meanStdDev(relit)[1].max()))


def unexplained(pair: np.ndarray) -> np.ndarray:
    """Return by how many levels (H, W) either image lies outside the other's local range.

    Both ways, because a thin trace that is missing lies within the range of the reference.
    """
    planes, excess = cv2.split(pair), np.zeros(pair.shape[:2], np.uint8)
    for number, own in enumerate(planes):
        other = planes[number - len(planes) // 2]
        above = _excess(own, cv2.dilate(other, TOLERANCE))
        below = _excess(cv2.erode(other, TOLERANCE), own)
        excess = np.maximum(excess, np.maximum(above, below))
    return excess


def _excess(bright: np.ndarray, dark: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(bright, 1 - LIGHT_TOLERANCE, dark, -1, 0)
