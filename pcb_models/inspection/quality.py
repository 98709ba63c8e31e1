"""Whether a picture is as sharp, and has as much contrast, as those that a model knows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

LINES = 48  # rows, and columns, that are looked at
FINE, COARSE = 1, 3  # pixels
BLANK = 16  # levels of contrast
CONTRAST_SHARE = 0.7


class Quality(NamedTuple):
    blur: float  # the deviation of the Gaussian that would soften sharp edges as much
    contrast: float  # from the darkest to the brightest level


def quality(image: np.ndarray) -> Quality:
    """An edge's squared slope falls with its width, so two smoothings of it tell that width."""
    down, across = (max(1, length // LINES) for length in image.shape[:2])
    lines = [image[down // 2 :: down], image[:, across // 2 :: across].swapaxes(0, 1)]
    fine, coarse, contrast = np.array([_slopes(np.ascontiguousarray(part)) for part in lines]).T
    if not coarse.any():
        return Quality(0, 0)
    # Motion blurs one direction only; but along its traces a board has no edges to judge by.
    telling = coarse > coarse.sum() / 4
    ratio = np.clip((fine[telling] / coarse[telling]).min() ** 2, 1.001, (COARSE / FINE) ** 2)
    return Quality(math.sqrt((COARSE**2 - ratio * FINE**2) / (ratio - 1)), contrast.max())


def _slopes(lines: np.ndarray) -> tuple[float, float, float]:
    grey = as_grey(lines).astype(np.float32)
    if grey.shape[1] < 2:
        return 0, 0, 0
    fine, coarse = (cv2.GaussianBlur(grey, (6 * s + 1, 1), s) for s in (FINE, COARSE))
    energies = (cv2.norm(s[:, 1:], s[:, :-1], cv2.NORM_L2SQR) / grey.size for s in (fine, coarse))
    return next(energies), next(energies), float(np.ptp(coarse))


@dataclass(frozen=True)
class Limits:
    most_blur: float = math.inf
    least_contrast: float = BLANK
    most_softness: float | None = None  # of any one patch, where there is no reference
    partial_views: bool = False  # an image may show only a part of its reference

    @classmethod
    def beyond(cls, usual: Sequence[Quality]) -> "Limits":
        """Clearly beyond nearly all of the pictures that a model was trained on."""
        blurs, contrasts = np.array([q for q in usual if q.contrast >= BLANK] or [Quality(0, 0)]).T
        blur = math.hypot(1.2 * np.percentile(blurs, 98), 1.2)
        contrast = max(BLANK, CONTRAST_SHARE * np.percentile(contrasts, 2))
        return cls(round(blur, 2), round(float(contrast)))

    def fault(self, found: Quality) -> str | None:
        if found.contrast < BLANK:
            return "is blank"
        if found.contrast < self.least_contrast:
            return f"has a contrast of {found.contrast:.0f}; the least is {self.least_contrast:g}"
        if found.blur > self.most_blur:
            return f"is blurred by {found.blur:.1f} px; the limit is {self.most_blur:.1f}"
        return None
