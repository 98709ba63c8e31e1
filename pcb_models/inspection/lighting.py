"""Giving a reference the light of the image under test."""

from typing import NamedTuple

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

SAMPLES_ACROSS = 96
NOTICEABLE = 0.03  # a smaller unevenness is left alone


class Lighting(NamedTuple):
    table: np.ndarray | None = None  # (256, 1, channels): the image's level for the reference's
    field: np.ndarray | None = None  # (3, 3): a gain, as a polynomial in the shares of y and x

    def applied(self, reference: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """`down` and `across` place its rows and columns in the image, from 0 to 1."""
        if self.table is not None:
            reference = cv2.LUT(reference, self.table)
        if self.field is None:
            return reference
        gain = (np.vander(down, 3) @ self.field @ np.vander(across, 3).T).astype(np.float32)
        planes = [cv2.multiply(plane, gain, dtype=cv2.CV_8U) for plane in cv2.split(reference)]
        return cv2.merge(planes)


def fit_lighting(reference: np.ndarray, warp: np.ndarray, image: np.ndarray) -> Lighting:
    """Maps the reference's dark and bright levels to the image's. Medians ignore the defects."""
    step = max(1, max(image.shape) // SAMPLES_ACROSS)
    target = np.ascontiguousarray(image[::step, ::step])
    down, across = (np.arange(0, length, step) for length in image.shape[:2])
    places = cv2.transform(np.dstack(np.meshgrid(across, down)).astype(float), warp).round()
    x, y = np.moveaxis(places.clip(0, np.subtract(reference.shape[1::-1], 1)).astype(int), 2, 0)
    source = reference[y, x]
    bright = as_grey(source) > cv2.threshold(as_grey(source), 0, 255, cv2.THRESH_OTSU)[0]
    if not 0.02 < bright.mean() < 0.98:
        return Lighting()
    (low, high), (new_low, new_high) = (
        [np.median(side[mask], axis=0) for mask in (~bright, bright)] for side in (source, target)
    )
    # A channel in which copper and substrate look alike says nothing about the gain.
    telling = np.abs(high - low) > 16
    gain = np.where(telling, (new_high - new_low) / np.where(telling, high - low, 1), 1)
    levels = new_low + gain * (np.arange(256)[:, None, None] - low)
    table = levels.round().clip(0, 255).astype(np.uint8)
    shares = down / image.shape[0], across / image.shape[1]
    return Lighting(table, _field(as_grey(cv2.LUT(source, table)), as_grey(target), *shares))


def _field(
    source: np.ndarray, target: np.ndarray, down: np.ndarray, across: np.ndarray
) -> np.ndarray | None:
    """Vignetting, or a lamp to one side."""
    before, after = source.ravel().astype(float), target.ravel().astype(float)
    alike = np.abs(after - before) < 0.4 * before  # not on an edge or a defect
    if not alike.any() or np.median(np.abs(after / before.clip(1) - 1)[alike]) < NOTICEABLE:
        return None
    terms = np.kron(np.vander(down, 3), np.vander(across, 3))[alike] * before[alike, None]
    # Slightly drawn towards no change, for the parts of the image that are black.
    damped = terms.T @ terms + 1e-5 * before @ before * np.eye(9)
    change = np.linalg.solve(damped, terms.T @ (after - before)[alike])
    return (change + np.eye(9)[-1]).reshape(3, 3)
