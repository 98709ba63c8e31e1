"""How blurred an image is, whatever its contrast."""

import math

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

LINES = 48  # rows, and columns, that are looked at
FINE, COARSE = 1, 3  # pixels
LEAST_CONTRAST = 16


def blur(image: np.ndarray) -> float:
    """The deviation of the Gaussian that would soften sharp edges as much; infinite if blank.

    An edge's squared slope falls with its width, so two smoothings of it tell that width.
    """
    down, across = (max(1, length // LINES) for length in image.shape[:2])
    lines = [image[down // 2 :: down], image[:, across // 2 :: across].swapaxes(0, 1)]
    fine, coarse, contrast = np.array([_slopes(np.ascontiguousarray(part)) for part in lines]).T
    if contrast.max() < LEAST_CONTRAST or not coarse.any():
        return math.inf
    # Motion blurs one direction only; but along its traces a board has no edges to judge by.
    telling = coarse > coarse.sum() / 4
    ratio = np.clip((fine[telling] / coarse[telling]).min() ** 2, 1.001, (COARSE / FINE) ** 2)
    return math.sqrt((COARSE**2 - ratio * FINE**2) / (ratio - 1))


def blur_limit(usual: list[float]) -> float:
    """Clearly beyond nearly all of the images that a model was trained on."""
    worst = float(np.percentile([value for value in usual if value < math.inf] or [0], 98))
    return round(math.hypot(1.2 * worst, 1.2), 2)


def _slopes(lines: np.ndarray) -> tuple[float, float, float]:
    grey = as_grey(lines).astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(grey, (6 * s + 1, 1), s) for s in (FINE, COARSE))
    energies = (float(np.square(np.diff(smooth)).sum()) / grey.size for smooth in (fine, coarse))
    return next(energies), next(energies), float(np.ptp(coarse))
