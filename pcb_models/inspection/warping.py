"""Warping a reference onto a window of an image, and the small shifts within that window.

On a panel one warp is not enough, because each board lies a little off and laminate stretches.
Under a line-scan camera the feed is uneven, so whole rows or columns lie off.
"""

import math
from functools import lru_cache, partial
from itertools import product

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey, size_of

MARGIN = 32  # pixels round the part of the reference that is warped
INVERSE_LINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

SHRINK = 4  # for local alignment, so that shifts of several pixels still lie within one soft edge
CELL, MAX_SHIFT = 32, 10  # pixels
SMOOTHING = 1.2  # cells; wide enough that a defect cannot pull the reference onto itself
LOCAL_ITERATIONS, LOCAL_DAMPING = 3, 0.02

LINE_SMOOTHING, MIN_LINE_SHIFT = 8, 1  # pixels; what is less, the network has learnt to allow
LINE_DAMPING = 20  # pixels of edge; a line with few more, such as one pad's, moves little

XY = tuple[int, int]


def warp_reference(
    reference: np.ndarray, warp: np.ndarray, start: XY, size: XY, grid: np.ndarray | None = None
) -> np.ndarray:
    """Warp the reference onto a window of the image. Beyond the reference, its edge is repeated.

    A `grid`, like that of `plain_grid`, also moves each of the window's pixels a little.
    """
    (left, top), (width, height) = start, size
    corners = list(product((left, left + width - 1), (top, top + height - 1), [1])) @ warp.T
    margin = MARGIN if grid is None else MARGIN + 2 * cv2.norm(grid, plain_grid(size), cv2.NORM_INF)
    bounds = [corners.min(0) - margin, corners.max(0) + margin]
    (x1, y1), (x2, y2) = np.clip(bounds, 0, np.subtract(size_of(reference), 1)).astype(int)
    part = reference[y1 : y2 + 1, x1 : x2 + 1]
    to_part = np.column_stack([warp[:, :2], corners[0] - (x1, y1)])
    if grid is None:
        return cv2.warpAffine(part, to_part, size, None, INVERSE_LINEAR, cv2.BORDER_REPLICATE)
    positions = cv2.resize(cv2.transform(grid, to_part), None, fx=SHRINK, fy=SHRINK)
    positions = positions[SHRINK : SHRINK + height, SHRINK : SHRINK + width]  # without the border
    return cv2.remap(part, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def shrink(image: np.ndarray) -> np.ndarray:
    return cv2.pyrDown(cv2.pyrDown(image))


def local_shifts(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Find how far each 4×4 block of a window lies off in its roughly aligned reference.

    Takes both shrunk to (h, w), and returns (h + 2, w + 2, 2) shifts at full size. This is the
    Lucas-Kanade method; damping keeps the shifts at zero where there are no edges.
    """
    reference, image = as_grey(reference).astype(np.float32), as_grey(image).astype(np.float32)
    size = size_of(image)
    cells = [max(1, length * SHRINK // CELL) for length in size]

    def cell_means(values: np.ndarray) -> np.ndarray:
        means = cv2.resize(values, cells, interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(means, (0, 0), SMOOTHING)

    flow = np.zeros((*image.shape, 2), np.float32)
    for _ in range(LOCAL_ITERATIONS):
        positions = _pixel_grid(*size) + flow
        warped = cv2.remap(reference, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        dx, dy = _slope(warped, 0), _slope(warped, 1)
        error = image - warped + dx * flow[..., 0] + dy * flow[..., 1]
        # Each cell solves [[xx, xy], [xy, yy]] @ shift = [ex, ey].
        xx, xy, yy = cell_means(dx * dx), cell_means(dx * dy), cell_means(dy * dy)
        ex, ey = cell_means(dx * error), cell_means(dy * error)
        damping = LOCAL_DAMPING * (xx + yy).mean() + 1
        xx, yy = xx + damping, yy + damping
        shifts = np.dstack([yy * ex - xy * ey, xx * ey - xy * ex]) / (xx * yy - xy * xy)[..., None]
        flow = cv2.resize(shifts.clip(-MAX_SHIFT / SHRINK, MAX_SHIFT / SHRINK), size)
    return _at_full_size(flow)


def line_shifts(reference: np.ndarray, image: np.ndarray) -> np.ndarray | None:
    """Find how far each column lies off in x, and each row in y. None if all lie well.

    It takes and returns what `local_shifts` does. A defect cannot move a whole line.
    """
    reference, image = as_grey(reference).astype(np.float32), as_grey(image).astype(np.float32)
    smooth = partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=LINE_SMOOTHING / SHRINK)
    # A sharp edge of twice the deviation, one shrunk pixel long, adds about half the variance.
    damping = LINE_DAMPING / SHRINK * cv2.meanStdDev(image)[1].item() ** 2 / 2 + 1
    own_slopes, warped = [_slope(image, axis) for axis in (0, 1)], reference
    grid, flow = _pixel_grid(*size_of(image)), np.zeros((*image.shape, 2), np.float32)
    for _ in range(LOCAL_ITERATIONS):
        error = image - warped
        for axis, own in enumerate(own_slopes):
            # Only an edge that both show may pull; a defect's own edges are in the image alone.
            other = _slope(warped, axis)
            shared = own.clip(np.minimum(other, 0), np.maximum(other, 0))
            pull, weight = (smooth((shared * x).sum(axis, keepdims=True)) for x in (error, own))
            so_far = flow.take([0], axis)[..., axis]
            flow[..., axis] += (pull - damping * so_far) / (weight + damping)
        if SHRINK * cv2.norm(flow, cv2.NORM_INF) < MIN_LINE_SHIFT:
            return None
        warped = cv2.remap(
            reference, grid + flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )
    return _at_full_size(flow.clip(-MAX_SHIFT / SHRINK, MAX_SHIFT / SHRINK))


def _slope(image: np.ndarray, axis: int) -> np.ndarray:
    """Return the change from one pixel to the next, in x (axis 0) or in y."""
    return cv2.Sobel(image, -1, 1 - axis, axis) / 8


def _at_full_size(flow: np.ndarray) -> np.ndarray:
    return SHRINK * cv2.copyMakeBorder(flow, 1, 1, 1, 1, cv2.BORDER_REPLICATE)


def plain_grid(size: XY) -> np.ndarray:
    """Return the middles (h + 2, w + 2, 2) of a window's 4×4 blocks.

    There is a border of blocks, so that positions can be interpolated up to the window's edge.
    """
    blocks = (math.ceil(length / SHRINK) + 2 for length in size)
    return SHRINK * _pixel_grid(*blocks) - (SHRINK + 1) / 2


@lru_cache(4)
def _pixel_grid(width: int, height: int) -> np.ndarray:
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
