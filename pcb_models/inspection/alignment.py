"""Bringing a golden reference onto the image under test: position first, then lighting."""

from typing import NamedTuple

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

COARSEST, FINEST = 96, 600  # pixels on the long side of the pyramid's levels
STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
LEAST_CORRELATION = 0.6
LEAST_COVERAGE = 0.8


class Aligned(NamedTuple):
    reference: np.ndarray  # the image's shape
    matches: bool  # false for another board, a blank frame, or too little overlap


def align(reference: np.ndarray, image: np.ndarray) -> Aligned:
    """Both are bytes, (H, W) or (H, W, 3); their sizes may differ."""
    warp, correlation = find_warp(as_grey(reference), as_grey(image))
    if correlation < LEAST_CORRELATION:
        warp = np.eye(2, 3, dtype=np.float32)
    size, flags = image.shape[1::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    moved = cv2.warpAffine(reference, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    covered = _coverage(warp, reference.shape, image.shape)
    matches = correlation >= LEAST_CORRELATION and covered >= LEAST_COVERAGE
    return Aligned(_relit(moved, image) if matches else moved, matches)


def find_warp(reference: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, float]:
    """The (2, 3) map from the image's pixels to the reference's, and the correlation it gives."""
    levels = [(reference, image)]
    while max(levels[-1][1].shape) >= 2 * COARSEST:
        levels.append((cv2.pyrDown(levels[-1][0]), cv2.pyrDown(levels[-1][1])))
    # On a regular pattern the strongest shift can be a whole pitch off, so no shift is tried too.
    starts = [np.zeros(2)]
    if np.abs(shift := _strongest_shift(*levels[-1])).max() > 1:
        starts.append(shift)
    coarse = levels[-1]
    tries = [_refine(coarse[0], coarse[1], np.column_stack([np.eye(2), at])) for at in starts]
    warp, correlation = max(tries, key=lambda tried: tried[1])
    for level in reversed(levels[:-1]):
        warp[:, 2] *= 2
        if max(level[1].shape) <= FINEST:
            warp, correlation = _refine(level[0], level[1], warp)
    return warp, correlation


def _strongest_shift(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    height, width = np.minimum(reference.shape, image.shape)
    if min(height, width) < 2:
        return np.zeros(2)
    pair = [side[:height, :width].astype(np.float32) for side in (image, reference)]
    window = cv2.createHanningWindow((int(width), int(height)), cv2.CV_32F)
    return np.array(cv2.phaseCorrelate(pair[0], pair[1], window)[0])


def _refine(reference: np.ndarray, image: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, float]:
    start = warp.astype(np.float32)
    try:
        correlation, found = cv2.findTransformECC(
            image, reference, start.copy(), cv2.MOTION_AFFINE, STOP
        )
    except cv2.error:  # its way of saying that the two do not converge
        return start, 0.0
    return found, correlation


def _coverage(warp: np.ndarray, reference: tuple[int, ...], image: tuple[int, ...]) -> float:
    """The share of the image that the reference reaches."""
    steps = (np.arange(32) + 0.5) / 32
    grid = np.stack(np.meshgrid(steps * image[1], steps * image[0]), 2)
    mapped = cv2.transform(grid, warp)
    return float(((mapped >= 0) & (mapped <= reference[1::-1])).all(2).mean())


def _relit(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Maps the reference's dark and bright levels to the image's. Medians ignore the defects."""
    step = max(1, max(image.shape) // 96)
    source, target = (side[::step, ::step] for side in (reference, image))
    grey = as_grey(np.ascontiguousarray(source))
    bright = grey > cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU)[0]
    if not 0.02 < bright.mean() < 0.98:
        return reference
    (low, high), (new_low, new_high) = (
        [np.median(side[mask], axis=0) for mask in (~bright, bright)] for side in (source, target)
    )
    # A channel in which copper and substrate look alike says nothing about the gain.
    telling = np.abs(high - low) > 16
    gain = np.where(telling, (new_high - new_low) / np.where(telling, high - low, 1), 1)
    table = new_low + gain * (np.arange(256)[:, None, None] - low)
    return cv2.LUT(reference, table.round().clip(0, 255).astype(np.uint8))
