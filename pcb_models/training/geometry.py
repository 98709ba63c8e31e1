"""Image scale, crop size and tiles, from the sizes of a data set's boxes (K, 4)."""

import numpy as np

from pcb_models.config import padded

PAPER_SIDE = 640
TYPICAL_SIDE = (16, 56)  # the range into which scaling brings the median box
SMALL_SIDE = 8  # shrinking stops before small boxes fall below the finest stride


def sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def choose_scale(boxes: np.ndarray) -> float:
    """1 where the boxes suit the network as they are; else a power of √2 from 1/8 to 4."""
    typical = np.median(np.sqrt(sizes(boxes).prod(1)))
    small = np.percentile(sizes(boxes).min(1), 5)
    enlarge = np.ceil(2 * np.log2(TYPICAL_SIDE[0] / typical))
    shrink = np.floor(2 * np.log2(min(typical / TYPICAL_SIDE[1] * 2**0.5, small / SMALL_SIDE)))
    return round(float(2 ** ((enlarge.clip(0, 4) - shrink.clip(0, 6) * (enlarge <= 0)) / 2)), 4)


def choose_crop(boxes: np.ndarray, labels: np.ndarray, longest_image_side: int) -> int:
    """Room for nearly all boxes, and for most of even a rare class, if the images have it."""
    sides = sizes(boxes).max(1)
    by_class = [np.percentile(sides[labels == label], 75) for label in np.unique(labels)]
    wanted = 1.25 * max(np.percentile(sides, 95), *by_class)
    return max(96, padded(min(wanted, longest_image_side, PAPER_SIDE)))


def choose_tiling(boxes: np.ndarray) -> tuple[int, int]:
    """Tile size and overlap, such that nearly every box lies whole in some tile."""
    overlap = padded(np.percentile(sizes(boxes).max(1), 99.5) + 16)
    return max(PAPER_SIDE, 4 * overlap), overlap
