"""From an image and its reference to a network's input: resized, aligned, and lit alike."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pcb_models.inspection import alignment, images, quality
from pcb_models.inspection.alignment import PANEL_SIDE, Placement
from pcb_models.inspection.background import Background, find_on_background
from pcb_models.inspection.images import Origin, Picture, Snapshot, as_grey, file_id, size_of
from pcb_models.inspection.lighting import Lighting, fit_lighting
from pcb_models.inspection.warping import (
    SHRINK,
    XY,
    line_shifts,
    local_shifts,
    plain_grid,
    shrink,
    warp_reference,
)
from pcb_models.network import Padding, channel_count

Shrink = tuple[int, int]  # the factors in x and in y


@dataclass(frozen=True)
class Preprocessing:
    """How images are converted for a model. Fixed by the training data and stored in the bundle."""

    colour: bool
    reference: bool
    scale: float = 1.0
    long_side: int | None = None  # if set, every image is resized to this instead
    tile: int = 640
    overlap: int = 128
    bit_depths: tuple[int, ...] = images.BIT_DEPTHS  # of 16-bit files; one, if the data had any
    padding: Padding = "edge"  # up to a multiple of 32
    affine_only: bool = False  # as the first release aligned: no bend, fixture, feed or colours
    shrinks: tuple[Shrink, ...] = ()  # coarser scales, for large defects; see scales.py
    max_side: int = 0  # with them: of the boxes that each scale is for, in its own pixels

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Preprocessing":
        shrinks = tuple(map(tuple, content.get("shrinks", ())))
        return replace(cls(**content), bit_depths=tuple(content["bit_depths"]), shrinks=shrinks)

    def read(self, path: Path) -> np.ndarray:
        return images.read_image(path, self.bit_depths)

    def load(self, path: Path) -> np.ndarray:
        """Read a file, and convert it."""
        return self.converted(self.read(path))

    def converted(self, image: np.ndarray) -> np.ndarray:
        """Return the image at the model's scale, in grey or in colour."""
        height, width = image.shape[:2]
        factor = self.factor(height, width)
        images.check_size(round(height * factor), round(width * factor), "the resized image")
        if self.colour:
            return images.as_colour(images.resize(image, factor))
        return images.resize(as_grey(image), factor)

    def factor(self, height: int, width: int) -> float:
        return self.long_side / max(height, width) if self.long_side else self.scale

    def size(self, height: int, width: int) -> float:
        """Estimate how many bytes the model's input has for an image."""
        channels = channel_count(self.colour, self.reference)
        copies = 1 + sum(1 / (across * down) for across, down in self.shrinks)
        return height * width * self.factor(height, width) ** 2 * channels * copies

    def __str__(self) -> str:
        size = f"long side {self.long_side} px" if self.long_side else f"scale {self.scale:g}"
        reference = "with references" if self.reference else "no references"
        if shrinks := ", ".join(f"{across}×{down}" for across, down in self.shrinks):
            size += f", and shrunk by {shrinks} for large defects"
        return f"{'colour' if self.colour else 'grey'}, {reference}, {size}"


def to_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate a format that has a `preprocessing`: spell out what version 1 always did."""
    added = {"bit_depths": [8, 12, 16], "padding": "edge", "affine_only": True}
    return content | {"preprocessing": content["preprocessing"] | added}


class Golden:
    """A reference at the model's scale, with all that needs to be computed only once."""

    def __init__(self, pixels: np.ndarray, origin: Origin) -> None:
        self.pixels, self.origin = pixels, origin

    @cached_property
    def pyramid(self) -> list[np.ndarray]:
        return alignment.pyramid(self.pixels)

    @cached_property
    def shrunk(self) -> np.ndarray:
        return shrink(self.pixels)

    @cached_property
    def blur(self) -> float:
        return quality.measure(self.pixels).blur


Reference = Picture | Golden | None


class ModelInput:
    """An image and its aligned reference, indexed like an array (H, W, channels).

    A window is made only when it is asked for, so a panel is never held twice.
    """

    def __init__(
        self, pixels: np.ndarray, golden: Golden | None, settings: Preprocessing, aligned: bool
    ) -> None:
        """With `aligned`, a reference that passes a quick test is neither warped nor relit."""
        assert golden or not settings.reference, "this model needs a reference"
        self.image = image = settings.converted(pixels)
        self.golden, self.shape = golden, image.shape[:2]
        # (4,): multiplies a box in the file's pixels into a box in the model's
        self.scale = np.tile(np.divide(size_of(image), size_of(pixels)), 2)
        (self.warp, self.bend), self.lighting, self.matches = Placement(), Lighting(), True
        self.background: Background | None = None
        on_lines = None if settings.affine_only else line_shifts
        self._find_shifts = local_shifts if max(self.shape) > PANEL_SIDE else on_lines
        self.is_aligned = bool(golden and aligned and alignment.is_aligned(golden.pixels, image))
        if golden and not self.is_aligned:
            self._align(golden, settings.affine_only)

    def _align(self, golden: Golden, affine_only: bool) -> None:
        pyramids, placement = (golden.pyramid, alignment.pyramid(self.image)), None
        if not affine_only and (found := find_on_background(*pyramids)):
            placement, self.background = found
        placement = placement or alignment.find_placement(*pyramids, affine_only)
        self.matches = placement is not None
        if placement is None:
            return
        self.warp, self.bend = placement
        if self.background:  # the board and the background each show the light
            small = shrink(self.image)
            rough = self._rough_reference((0, 0), small)
            self.lighting = fit_lighting(rough, alignment.IDENTITY, small)
        else:
            self.lighting = fit_lighting(golden.pixels, self.warp, self.image, not affine_only)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        image = self.image[window]
        if self.golden is None:
            return np.atleast_3d(image)
        if self.is_aligned:
            return cv2.merge([image, self.golden.pixels[window]])
        height, width = self.shape
        rows, columns = np.arange(height)[window[0]], np.arange(width)[window[1]]
        start, ys, xs = (columns[0], rows[0]), rows / height, columns / width
        size = size_of(image)
        grid = self._bent_grid(start, size)
        if self.matches and self._find_shifts:  # on small copies
            small = shrink(image)
            rough = self.lighting.apply(
                self._rough_reference(start, small), ys[::SHRINK], xs[::SHRINK]
            )
            if (shifts := self._find_shifts(rough, small)) is not None:
                grid = shifts + (plain_grid(size) if grid is None else grid)
        reference = warp_reference(self.golden.pixels, self.warp, start, size, grid)
        reference = self.lighting.apply(reference, ys, xs)
        if self.background:
            unmoved = self.lighting.apply(self.golden.pixels[window], ys, xs)
            reference = self.background.compose(reference, unmoved, image, start)
        return cv2.merge([image, reference])

    def _rough_reference(self, start: XY, small: np.ndarray) -> np.ndarray:
        """Return the reference for a shrunk window, without relighting or local shifts."""
        assert self.golden
        shrunk, size, corner = self.golden.shrunk, size_of(small), np.divide(start, SHRINK)
        warp = np.column_stack([self.warp[:, :2], self.warp @ [*start, 1] / SHRINK])
        rough = warp_reference(shrunk, warp, (0, 0), size, self._bent_grid(start, size, SHRINK))
        if self.background is None:
            return rough
        unmoved = warp_reference(shrunk, np.column_stack([np.eye(2), corner]), (0, 0), size)
        return self.background.scaled(1 / SHRINK).compose(rough, unmoved, small, corner)

    def _bent_grid(self, start: XY, size: XY, shrunk_by: int = 1) -> np.ndarray | None:
        """Return the grid for a window, or for a smaller copy of it. None without a bend."""
        if self.bend is None:
            return None
        grid = plain_grid(size)
        xs, ys = start[0] + shrunk_by * grid[0, :, 0], start[1] + shrunk_by * grid[:, 0, 1]
        return grid + self.bend.shifts_on_grid(xs, ys, size_of(self.image)) / shrunk_by

    def reference_outline(self) -> np.ndarray:
        """Return points (K, 2) round the part of the image's plane that the reference shows."""
        assert self.golden
        square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        sides = np.linspace(square, np.roll(square, -1, 0), 8, endpoint=False, axis=1)
        outline = sides.reshape(-1, 2) * size_of(self.golden.pixels)
        if self.background:
            return outline
        outline = cv2.transform(outline[None], cv2.invertAffineTransform(self.warp))[0]
        if self.bend is None:
            return outline
        size = size_of(self.image)  # the bend is known only within the image
        return outline - self.bend.shifts(outline.clip(0, size), size)

    @property
    def pixels(self) -> np.ndarray:
        """Return the whole input as one array."""
        tops = range(0, self.shape[0], PANEL_SIDE)
        return np.concatenate([self[top : top + PANEL_SIDE, :] for top in tops])


class InputLoader:
    """Turns images and references into a network's input. Threads may share one."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._last: tuple[object, Golden] | None = None  # only one, because a panel's is large
        self._lock_for = lru_cache(64)(lambda _: threading.Lock())

    def load(self, image: Picture, reference: Reference, aligned: bool = False) -> ModelInput:
        """Read an image, and align its reference with it."""
        pixels = Snapshot(image, "the image", copy=False).decode(self.preprocessing.bit_depths)
        return ModelInput(pixels, self.golden(reference), self.preprocessing, aligned)

    def golden(self, reference: Reference, copy: bool = True) -> Golden | None:
        """Prepare a reference, if the model uses one. The last file is kept until it changes."""
        if reference is None or not self.preprocessing.reference:
            return None
        if isinstance(reference, Golden):
            return reference
        if not isinstance(reference, str | Path):
            return self._prepare(reference, copy)
        path = Path(reference)
        key = path, file_id(path), path.stat().st_ctime_ns
        with self._lock_for(key):  # threads that need the same file prepare it only once
            last = self._last
            if last is None or last[0] != key:
                self._last = last = None  # frees the old one before the new one is read
                self._last = last = key, self._prepare(path, copy)
            return last[1]

    def _prepare(self, reference: Picture, copy: bool) -> Golden:
        snapshot = Snapshot(reference, "the reference", copy)
        pixels = snapshot.decode(self.preprocessing.bit_depths)
        return Golden(self.preprocessing.converted(pixels), snapshot.identify())
