"""Online augmentation: the fast recipe's crops and the paper recipe's mosaics.

A sampler's `draw` makes the random choices on the host, and `render` the pixels on the device.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcb_models.data.augmentation import adjust_hsv_batch
from pcb_models.data.settings import SamplerSettings
from pcb_models.data.shards import Example
from pcb_models.data.windows import PADDING_GREY, Boxes, ImageIndex, Views, choose_reader, warp

MAX_LOG_ZOOM = 0.3  # from 0.74 to 1.35
MISALIGNMENT = 0.7  # the reference's standard deviation, in pixels
MARGIN = 4  # pixels around a view, for the reference to move in
GAP_CHANCE, MAX_GAP = 0.15, 12  # how often a reference ends before an edge, and by how many pixels
WHOLE_VIEW = (-1, -1, 1, 1)  # its corners
NO_BLOCKS = np.zeros((0, 1, 1), int)
REAL_FRACTIONS = 0.3, 1.0  # of defects, if some are painted: in the varied and the plain steps
FEW_REAL, FEW_REAL_PER_CLASS = 100, 10  # defects

MOSAIC_HSV = np.array([0.015, 0.7, 0.4])  # the largest changes, as are the next two
MOSAIC_ZOOM, MOSAIC_SHIFT = 0.5, 0.1
QUARTERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])  # column and row

Samples = tuple[list[np.ndarray], Boxes]  # the arguments for `render`, and the boxes


class Blend(NamedTuple):
    """A mix of real and painted defects. Each array lists them in the order of their use."""

    real_fraction: float
    real: np.ndarray
    painted: np.ndarray


def _blends(defects: np.ndarray, labels: np.ndarray, painted: np.ndarray) -> tuple[Blend, Blend]:
    """Return the blends for the varied and for the plain steps.

    Painted defects teach shapes, but only real ones show how boxes are drawn, so they come last.
    """
    if painted.all() or not painted.any():
        return Blend(1, defects, defects), Blend(1, defects, defects)
    real, classes = defects[~painted], np.unique(labels)
    trust = len(real) / (len(real) + FEW_REAL)  # a few real defects would be memorised
    first, last = (max(trust * fraction, len(real) / len(defects)) for fraction in REAL_FRACTIONS)
    scarce = [c for c in classes if (labels[~painted] == c).sum() < FEW_REAL_PER_CLASS]
    needed = painted & np.isin(labels, scarce)
    if not needed.any():
        return Blend(first, real, defects[painted]), Blend(last, real, defects[painted])
    last = min(last, max(first, 1 - len(scarce) / len(classes)))
    return Blend(first, real, defects[painted]), Blend(last, real, defects[needed])


class CropSampler:
    """Samples small crops at the data's own scale, most of them on a defect.

    Outside a block, a sample depends only on the seed, the step and its index in the batch.
    """

    def __init__(self, examples: list[Example], settings: SamplerSettings, device: torch.device):
        self.settings, self.index = settings, ImageIndex(examples)
        self.has_reference = examples[0].pixels.shape[2] % 2 == 0
        window_size = math.ceil(settings.crop * math.exp(MAX_LOG_ZOOM)) + 2 * MARGIN
        self.reader = choose_reader(examples, window_size, None, device)
        # Defects are used in turn, so that each is seen about equally often.
        _, labels, owners = self.index.boxes
        defects = np.random.default_rng(settings.seed).permutation(np.flatnonzero(labels >= 0))
        painted = np.array([example.painted for example in examples])[owners[defects]]
        self.varied_blend, self.plain_blend = _blends(defects, labels[defects], painted)

    def draw(self, step: int, indices: np.ndarray, blocks: np.ndarray = NO_BLOCKS) -> Samples:
        """Sample the crops at these indices of a step's batch.

        In the plain steps, the samples of each of the `blocks` (B, size, size) join up to one wide
        window of a board. Its boxes belong to the first of them.
        """
        batch, crop = self.settings.batch, self.settings.crop
        rng = np.random.default_rng([self.settings.seed, step])
        draws = rng.random((batch, 8))[indices]
        zoom_draws, place_draws, flip_draws = draws[:, 0], draws[:, 1:5], draws[:, 5:]
        errors = rng.normal(0, MISALIGNMENT, (batch, 2))[indices]
        bounds = self._draw_bounds(rng)[indices]
        extents = (crop * np.exp(MAX_LOG_ZOOM * (2 * zoom_draws - 1))).round()
        flips = flip_draws < 0.5
        # Labels often have a fixed margin and lie a pixel or two to one side. Zooms and flips
        # hide both, so the last steps have none.
        if self.settings.is_plain(step):
            extents[:], flips[:], errors[:] = crop, False, 0

        if not self.settings.is_plain(step) or blocks.shape[1] == 1:
            blocks = NO_BLOCKS
        spans = np.ones(len(indices), int)  # over how many crops a sample's boxes may extend
        spans[blocks], bounds[blocks] = 0, WHOLE_VIEW
        spans[blocks[:, 0, 0]] = blocks.shape[1]
        defects = self._next_defects(step, indices)
        images, corners = self._place(defects, (spans * extents)[:, None], place_draws)
        self._join_blocks(blocks, images, corners)

        views = Views(np.tile(MARGIN + extents[:, None] / 2, 2), extents, flips)
        warps = [views.warps(self.reader.size)]
        if self.has_reference:
            errors = (errors * extents[:, None] / crop).clip(1 - MARGIN, MARGIN - 1)
            warps.append(views._replace(centres=views.centres + errors).warps(self.reader.size))
        boxes = views.warp_boxes(self.index.boxes_of(images, corners - MARGIN), crop)
        windows = self.reader.prepare(images, corners - MARGIN)
        return [windows, np.stack(warps, 1), bounds], boxes.clip(crop * spans[boxes.owners, None])

    def render(self, windows: Tensor, warps: Tensor, bounds: Tensor) -> Tensor:
        """Return the samples as floats from 0 to 255, (N, channels, crop, crop)."""
        return warp(self.reader.read(windows), warps, self.settings.crop, bounds)

    def _draw_bounds(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the corners (batch, 2 or 1, 4) of image and reference, from -1 to 1.

        A board never lies exactly as its reference did, so along two edges of an image the
        reference ends early, and its own edge is repeated. That must not look like a defect.
        """
        shape = self.settings.batch, 4
        has_gap = rng.random(shape) < GAP_CHANCE
        gaps = np.where(has_gap, rng.uniform(0, MAX_GAP, shape), 0)
        image, reference = np.ones(shape), 1 - 2 * gaps / self.settings.crop
        fractions = np.stack([image, reference] if self.has_reference else [image], 1)
        return (fractions * WHOLE_VIEW).astype(np.float32)

    def _next_defects(self, step: int, indices: np.ndarray) -> np.ndarray:
        """Return each sample's defect. A batch has its real defects first, then painted ones."""
        blend = self.plain_blend if self.settings.is_plain(step) else self.varied_blend
        real_count = round(blend.real_fraction * self.settings.batch)
        painted_count = self.settings.batch - real_count
        real = blend.real[(step * real_count + indices) % len(blend.real)]
        painted = blend.painted[(step * painted_count + indices) % len(blend.painted)]
        return np.where(indices < real_count, real, painted)

    def _place(
        self, defects: np.ndarray, extents: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's image, and the top left corner (N, 2) of its square."""
        on_defect = draws[:, 0] < self.settings.on_defect_fraction
        any_image = (draws[:, 1] * len(self.index.sizes)).astype(int)
        images = np.where(on_defect, self.index.boxes.owners[defects], any_image)
        room = (self.index.sizes[images] - extents).clip(min=0)
        # The square may start where the box starts, end where it ends, or lie in between.
        start, end = np.hsplit(self.index.boxes.corners[defects], 2)
        around_box = start + draws[:, 2:] * (end - extents - start)
        corners = np.where(on_defect[:, None], around_box, draws[:, 2:] * room)
        return images, corners.round().clip(0, room).astype(int)

    def _join_blocks(self, blocks: np.ndarray, images: np.ndarray, corners: np.ndarray) -> None:
        """Move the samples of each block beside its first. Beyond the image, its edge repeats."""
        first = blocks[:, :1, :1]
        rows, columns = np.indices(blocks.shape[1:])
        offsets = self.settings.crop * np.dstack([columns, rows])
        images[blocks] = images[first]
        corners[blocks] = np.minimum(corners[first] + offsets, self.index.sizes[images[first]] - 1)


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class MosaicSampler:
    """Samples YOLO's mosaics: four whole images meet on a canvas, and a sample is a view of it."""

    def __init__(self, examples: list[Example], settings: SamplerSettings, device: torch.device):
        self.settings, self.index = settings, ImageIndex(examples)
        self.reader = choose_reader(examples, int(self.index.sizes.max()), PADDING_GREY, device)

    def draw(self, step: int, indices: np.ndarray, blocks: np.ndarray = NO_BLOCKS) -> Samples:
        """Sample the mosaics at these indices of a step's batch. They never join in `blocks`."""
        batch, crop, seed = self.settings.batch, self.settings.crop, self.settings.seed
        sizes, cell = self.index.sizes, self.reader.size  # the canvas has 2 × 2 cells
        rng = np.random.default_rng([seed, step])
        draws = rng.uniform(-1, 1, (batch, 9))[indices]
        centre_draws, zoom_draws, flip_draws = draws[:, :2], draws[:, 2], draws[:, 3]
        shift_draws, hsv_draws = draws[:, 4:6], draws[:, 6:]
        images = rng.integers(len(sizes), size=(batch, 4))[indices]
        for row, index in enumerate(indices.tolist()):  # each image comes first once an epoch
            epoch, position = divmod(step * batch + index, len(sizes))
            images[row, 0] = _epoch_order(seed, epoch, len(sizes))[position]

        corners = (1 - QUARTERS) * (sizes[images] - cell)
        centres = cell + centre_draws * crop / 2
        if self.settings.is_plain(step):  # only the first image: the other windows miss theirs
            centres, corners[:, 1:] = cell - sizes[images[:, 0]] / 2, cell
        extents = crop / (1 + MOSAIC_ZOOM * zoom_draws)
        flips = np.column_stack([flip_draws < 0, np.zeros((len(draws), 2), bool)])
        views = Views(centres + MOSAIC_SHIFT * shift_draws * extents[:, None], extents, flips)
        hsv = (hsv_draws * MOSAIC_HSV).astype(np.float32)
        hsv[:, 1:] += 1  # saturation and value are factors

        boxes = self.index.boxes_of(images.ravel(), (corners - cell * QUARTERS).reshape(-1, 2))
        shown = corners.reshape(-1, 2)[boxes.owners, 0] < cell
        boxes = Boxes(boxes.corners[shown], boxes.labels[shown], boxes.owners[shown] // 4)
        boxes = views.warp_boxes(boxes, crop).clip(crop, min_length=0, min_area=0.1)
        windows = self.reader.prepare(images.ravel(), corners.reshape(-1, 2))
        return [windows, views.warps(2 * cell)[:, None], hsv], boxes

    def render(self, windows: Tensor, warps: Tensor, hsv: Tensor) -> Tensor:
        """Return the samples as floats from 0 to 255, (N, channels, crop, crop)."""
        quarters = self.reader.read(windows).unflatten(0, (-1, 2, 2))
        canvas = quarters.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return adjust_hsv_batch(warp(canvas, warps, self.settings.crop), hsv)
