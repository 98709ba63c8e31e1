"""From an image and its reference to the planes that a network reads."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from pcb_models.config import plane_count
from pcb_models.inspection.alignment import align
from pcb_models.inspection.images import as_colour, as_grey, resized


class Planes(NamedTuple):
    pixels: np.ndarray  # (H, W, planes) bytes: the image, then its aligned reference
    scale: np.ndarray  # (4,): multiplies a box of the file into a box of `pixels`
    matches: bool  # whether the reference, if one is used, shows the same board


@dataclass(frozen=True)
class Preprocessing:
    """Fixed by the training data and stored in the bundle."""

    colour: bool
    reference: bool
    scale: float = 1.0
    long_side: int | None = None  # if set, every image is resized to this instead
    tile: int = 640
    overlap: int = 128

    def prepare(self, image: np.ndarray, reference: np.ndarray | None) -> Planes:
        scale = self._scale(*image.shape[:2])
        convert = as_colour if self.colour else as_grey
        planes, matches = [resized(convert(image), scale)], True
        if self.reference:
            assert reference is not None, "this model needs a reference"
            aligned, matches = align(resized(convert(reference), scale), planes[0])
            planes.append(aligned)
        pixels = np.atleast_3d(cv2.merge(planes))
        return Planes(
            pixels, np.tile(np.divide(pixels.shape[1::-1], image.shape[1::-1]), 2), matches
        )

    def size(self, height: int, width: int) -> float:
        """About how many bytes `prepare` makes of an image."""
        planes = plane_count(self.colour, self.reference)
        return height * width * self._scale(height, width) ** 2 * planes

    def _scale(self, height: int, width: int) -> float:
        return self.long_side / max(height, width) if self.long_side else self.scale

    def __str__(self) -> str:
        size = f"long side {self.long_side} px" if self.long_side else f"scale {self.scale:g}"
        reference = "with references" if self.reference else "no references"
        return f"{'colour' if self.colour else 'grey'}, {reference}, {size}"
