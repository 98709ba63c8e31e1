"""Improving a guess of the map between two grey pictures, by damped Gauss-Newton steps.

OpenCV's own method wanders, or gives up, where all traces run one way.
"""

from typing import NamedTuple

import cv2
import numpy as np

SAMPLES_ACROSS = 100
ROUNDS, SETTLED = 25, 0.02  # pixels
DAMPING = 0.002
LEAST_OVERLAP = 0.4
MOST_SKEW = 0.05  # a camera turns and zooms; a map that must also stretch shows another board


class Match(NamedTuple):
    warp: np.ndarray  # (2, 3), from the image's pixels to the reference's
    correlation: float


class Matcher:
    def __init__(
        self,
        reference: np.ndarray,
        image: np.ndarray,
        shift_only: bool = False,
        across: int = SAMPLES_ACROSS,
    ) -> None:
        self.reference, smooth = (
            cv2.GaussianBlur(side.astype(np.float32), (5, 5), 0) for side in (reference, image)
        )
        self.step = step = -(-max(image.shape) // across)
        self.size, self.values = smooth[::step, ::step].shape[::-1], smooth[::step, ::step].ravel()
        # Places are measured from the middle, in half-lengths, so that all six unknowns are pixels.
        middle, half = np.array(image.shape[::-1]) / 2, max(image.shape) / 2
        self.centring = np.vstack([np.column_stack([np.eye(2), -middle]) / half, [0, 0, 1]])
        self.centring[:2] *= not shift_only
        x, y = (axis.ravel() * step for axis in np.meshgrid(*map(np.arange, self.size)))
        places = (self.centring @ [x, y, np.ones_like(x)]).astype(np.float32)
        slopes = [
            cv2.Sobel(smooth, -1, *way)[::step, ::step].ravel() / 8 for way in ((1, 0), (0, 1))
        ]
        self.effects = np.vstack([slope * places for slope in slopes])

    def __call__(self, start: np.ndarray) -> Match:
        warp, flags = np.vstack([start, [0, 0, 1]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        for _ in range(ROUNDS):
            sampling = warp[:2] * [self.step, self.step, 1]
            seen = cv2.warpAffine(
                self.reference, sampling, self.size, None, flags, borderValue=np.nan
            )
            inside = np.isfinite(seen.ravel())
            ours, theirs = self.values[inside], seen.ravel()[inside]
            if inside.mean() < LEAST_OVERLAP or min(ours.std(), theirs.std()) < 1:
                return Match(start, 0.0)
            ours, theirs = (
                ours - ours.mean(),
                (theirs - theirs.mean()) * (ours.std() / theirs.std()),
            )
            effects = self.effects.compress(inside, 1)
            normal = effects @ effects.T
            normal += (DAMPING * normal.trace() + 1) * np.eye(6)
            change = np.linalg.solve(normal, effects @ (ours - theirs)).reshape(2, 3)
            warp += warp[:, :2] @ change @ self.centring
            if np.abs(change).max() < SETTLED:
                break
        (a, b), (c, d) = warp[:2, :2]
        if max(abs(a - d), abs(b + c)) > MOST_SKEW * abs(a):
            return Match(start, 0.0)
        return Match(warp[:2], float(ours @ theirs / (ours @ ours)))
