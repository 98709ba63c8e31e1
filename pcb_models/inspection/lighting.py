"""Giving a reference the light of the image that it is compared with."""

from functools import partial
from typing import NamedTuple, cast

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey, size_of

LIGHTING_SAMPLES = 96  # along the long side
MIN_UNEVENNESS = 0.03  # of the lighting; a smaller one is not corrected
COLOUR_ROUNDS = 2
NOISE, MAX_GAIN_ERROR = 3, 0.15  # levels, and a fraction; a sample further off counts for little
MIN_VARIANCE = 50  # a channel with less takes its gain mostly from the overall brightness
LEVELS = np.arange(256)[:, None, None]


class Lighting(NamedTuple):
    """Gives a reference the lighting of the image under test."""

    table: np.ndarray | None = None  # (256, 1, channels): the image's level for the reference's
    field: np.ndarray | None = None  # (3, 3): a gain, as a polynomial in y and x

    def apply(self, reference: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Relight a window whose rows and columns lie at `ys` and `xs`, from 0 to 1."""
        if self.table is not None:
            reference = cv2.LUT(reference, self.table)
        if self.field is None:
            return reference
        gain = _gain(self.field, ys, xs)
        channels = cv2.split(reference)
        return cv2.merge([cv2.multiply(channel, gain, dtype=cv2.CV_8U) for channel in channels])


def fit_lighting(
    reference: np.ndarray, warp: np.ndarray, image: np.ndarray, fit_colours: bool = True
) -> Lighting:
    """Fit a line for each channel, and a smooth gain. Both ignore the defects."""
    width, height = size_of(image)
    step = max(1, max(image.shape) // LIGHTING_SAMPLES)
    rows, columns = np.arange(0, height, step), np.arange(0, width, step)
    points: np.ndarray = cv2.transform(np.dstack(np.meshgrid(columns, rows)).astype(float), warp)
    points = points.round().clip(0, np.subtract(size_of(reference), 1)).astype(int)
    source = reference[points[..., 1], points[..., 0]]
    target = np.ascontiguousarray(image[::step, ::step])
    ys, xs = rows / height, columns / width
    table = _fit_two_levels(source, target)
    if fit_colours and np.atleast_3d(image).shape[2] > 1:
        before, after = (np.ascontiguousarray(samples[::2, ::2]) for samples in (source, target))
        table = _fit_colours(before, after, ys[::2], xs[::2], table)
    if table is None:
        return Lighting()
    return Lighting(table, _fit_field(cv2.LUT(source, table), target, ys, xs))


def _fit_two_levels(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Map the median dark and bright levels to the target's. None if there are no two."""
    bright = as_grey(source) > cv2.threshold(as_grey(source), 0, 255, cv2.THRESH_OTSU)[0]
    if not 0.02 < bright.mean() < 0.98:
        return None
    low, high = np.median(source[~bright], axis=0), np.median(source[bright], axis=0)
    new_low, new_high = np.median(target[~bright], axis=0), np.median(target[bright], axis=0)
    # A channel in which copper and substrate look alike says nothing about the gain.
    has_contrast = np.abs(high - low) > 16
    gain = np.where(has_contrast, (new_high - new_low) / np.where(has_contrast, high - low, 1), 1)
    return _table(low, new_low, gain)


def _fit_colours(
    source: np.ndarray, target: np.ndarray, ys: np.ndarray, xs: np.ndarray, table: np.ndarray | None
) -> np.ndarray:
    """Improve a table by reweighted least squares.

    On a green board only the few pads show the gains of red and blue, and medians miss them.
    """
    before = source.astype(np.float32)
    for _ in range(COLOUR_ROUNDS):
        relit = source if table is None else cv2.LUT(source, table)
        after = target.astype(np.float32)
        if (field := _fit_field(relit, target, ys, xs)) is not None:
            after /= _gain(field, ys, xs)[..., None].clip(min=0.1)
        errors = (after - relit) / (NOISE + MAX_GAIN_ERROR * np.maximum(after, relit))
        weights = 1 / (1 + errors**2) ** 2
        mean = partial(np.average, axis=(0, 1), weights=weights)
        centre, new_centre = mean(before), mean(after)
        covariance = mean((before - centre) * (after - new_centre))
        brightness = (new_centre.sum() + 1) / (centre.sum() + 1)
        variance = mean((before - centre) ** 2)
        gain = (covariance + MIN_VARIANCE * brightness) / (variance + MIN_VARIANCE)
        table = _table(centre, new_centre, gain)
    return cast(np.ndarray, table)


def _table(level: np.ndarray, new_level: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return (new_level + gain * (LEVELS - level)).round().clip(0, 255).astype(np.uint8)


def _gain(field: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    return (np.vander(ys, 3) @ field @ np.vander(xs, 3).T).astype(np.float32)


def _fit_field(
    source: np.ndarray, target: np.ndarray, ys: np.ndarray, xs: np.ndarray
) -> np.ndarray | None:
    """Fit a smooth gain, for vignetting or a lamp to one side. None if the light is even."""
    before, after = as_grey(source).ravel().astype(float), as_grey(target).ravel().astype(float)
    alike = np.abs(after - before) < 0.4 * before  # not on an edge or a defect
    if not alike.any() or np.median(np.abs(after / before.clip(1) - 1)[alike]) < MIN_UNEVENNESS:
        return None
    terms = np.kron(np.vander(ys, 3), np.vander(xs, 3))[alike] * before[alike, None]
    # Slightly damped towards no change, for the parts of the image that are black.
    damped = terms.T @ terms + 1e-5 * before @ before * np.eye(9)
    field = np.linalg.solve(damped, terms.T @ (after - before)[alike]).reshape(3, 3)
    field[-1, -1] += 1  # the constant term, which turns the change into a gain
    return field
