"""The recipes, and the settings that follow from the data. None depends on workers or GPU model."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pcb_models.config import Architecture, Defaults
from pcb_models.data.augmentation import box_sizes
from pcb_models.data.settings import SamplerSettings
from pcb_models.data.shards import Example
from pcb_models.heads.anchors import YOLOV5_ANCHORS, Anchors, fit_anchors, matched_fraction
from pcb_models.network import round_up_to_stride

CPU_STEP_PIXELS = 24 * 96 * 96
GPU_STEP_PIXELS = 288 * 96 * 96  # with fewer, a large GPU idles between small kernels
MIN_FAST_BATCH, MAX_GPU_EPOCHS = 16, 7
LONG_RUN_STEPS, MAX_PLAIN_STEPS = 5000, 3000
PAPER_STEPS, PAPER_IMAGE_SIZE = 1700, 640
FINE_TUNING_RATE = 0.003
MIN_VALIDATION_BOXES = 100  # with fewer, unfinished weights would be chosen by luck
MIN_TYPICAL_BOX, MAX_TYPICAL_BOX = 16, 56  # scaling brings the median box into this range
MIN_SMALL_BOX = 8  # shrinking stops before small boxes fall below the finest stride

MIN_CROP, MAX_CROP, CROP_ROOM = 96, 256, 1.25  # pixels; and times a box's long side


@dataclass(frozen=True, kw_only=True)
class Recipe(SamplerSettings):
    """How to train: the sampler's settings, and these."""

    name: Literal["fast", "paper"]
    optimiser: Literal["muon", "sgd"]
    learning_rate: float
    weight_decay: float
    max_micro_batch: int  # samples in a forward pass; gradients accumulate up to `batch`
    validations: int
    patience: int | None  # validations in a row below the best that end the run
    warmup_steps: int = 50
    adam_rate_fraction: float = 0.3  # AdamW's learning rate, as a fraction of Muon's
    class_weight: float = 1  # multiplies the head's own gain on the class loss
    ema: bool = False  # whether to validate and keep a moving average of the weights

    @property
    def useful_workers(self) -> int:
        """The most workers that the batch has enough samples for."""
        return self.batch // self.min_micro_batch


@dataclass(frozen=True)
class Choices:
    """What a user may fix. None follows from the recipe and the data."""

    steps: int | None = None
    epochs: int | None = None
    batch: int | None = None
    crop: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    plain_share: float | None = None
    validations: int | None = None
    patience: int | None = None

    def total_steps(self, epoch_steps: float, default: int) -> int:
        return math.ceil(self.epochs * epoch_steps) if self.epochs else self.steps or default


def choose_recipe(
    name: Literal["fast", "paper"],
    examples: list[Example],
    choices: Choices,
    architecture: Architecture,
    *,
    gpu: bool = False,
    fine_tuning: bool = False,
    validation_boxes: int | None = None,
) -> Recipe:
    """Decide every setting that `choices` leaves open. The examples need no real pixels."""
    examples = [example.without_ignored() for example in examples]
    if fine_tuning and not choices.learning_rate:
        choices = replace(choices, learning_rate=FINE_TUNING_RATE)
    if name == "paper":
        return _paper_recipe(examples, choices, architecture.defaults)
    few_boxes = validation_boxes is not None and validation_boxes < MIN_VALIDATION_BOXES
    if few_boxes and not choices.validations and not choices.patience:
        choices = replace(choices, validations=1)
    return _fast_recipe(examples, choices, architecture.defaults, gpu)


def _fast_recipe(examples: list[Example], chosen: Choices, defaults: Defaults, gpu: bool) -> Recipe:
    """Train on grids of small crops, with Muon. An epoch is one crop for each defect."""
    boxes = np.concatenate([example.boxes for example in examples])
    labels = np.concatenate([example.labels for example in examples])
    longest = max(max(example.pixels.shape[:2]) for example in examples)
    crop = chosen.crop or choose_crop(boxes, labels, longest)
    batch = chosen.batch or max(MIN_FAST_BATCH, CPU_STEP_PIXELS // crop**2)
    if gpu and not chosen.batch and not chosen.epochs:
        # Fill a GPU only as far as the data allows: a small set would be memorised.
        boxes_per_step = len(boxes) / (chosen.steps or defaults.steps)
        batch = max(batch, min(GPU_STEP_PIXELS // crop**2, int(MAX_GPU_EPOCHS * boxes_per_step)))
    steps = chosen.total_steps(len(boxes) / batch, defaults.steps)
    # With many plain steps, a long run would memorise its data.
    plain = min(0.4, MAX_PLAIN_STEPS / steps) if chosen.plain_share is None else chosen.plain_share
    return Recipe(
        name="fast",
        sampler="crops",
        optimiser="muon",
        steps=steps,
        batch=batch,
        crop=crop,
        learning_rate=chosen.learning_rate or defaults.learning_rate,
        weight_decay=0.05,
        max_micro_batch=batch,
        validations=chosen.validations or int(np.clip(2.2 * steps // defaults.steps, 1, 20)),
        seed=chosen.seed,
        patience=chosen.patience,
        max_grid_size=max(1, min(longest, PAPER_IMAGE_SIZE) // crop),  # at most what inference sees
        plain_steps=round(plain * steps),
        # Once a long run knows the defects, false calls remain.
        on_defect_fraction=0.8 if steps > LONG_RUN_STEPS else 0.9,
        adam_rate_fraction=defaults.adam_rate_fraction,
        class_weight=3,
    )


def _paper_recipe(examples: list[Example], chosen: Choices, defaults: Defaults) -> Recipe:
    """Train on mosaics of whole images, with SGD, as the YOLO-UMS or YOLO-DHGC paper does."""
    batch = chosen.batch or 64
    epoch_steps = len(examples) / batch
    steps = chosen.total_steps(epoch_steps, PAPER_STEPS)
    if defaults.paper == "yolo-dhgc":
        micro_batch, plain_steps = min(batch, 16), 0
    else:
        micro_batch, plain_steps = batch, round(min(10 * epoch_steps, steps / 3))
    return Recipe(
        name="paper",
        sampler="mosaic",
        optimiser="sgd",
        steps=steps,
        batch=batch,
        crop=chosen.crop or PAPER_IMAGE_SIZE,
        learning_rate=chosen.learning_rate or 0.01,
        weight_decay=0.0005,
        max_micro_batch=micro_batch,
        validations=chosen.validations or max(1, round(steps / max(1, epoch_steps))),
        seed=chosen.seed,
        patience=chosen.patience,
        warmup_steps=math.ceil(max(3 * epoch_steps, 100 * micro_batch / batch)),
        plain_steps=plain_steps,
        ema=True,
    )


def choose_anchors(examples: list[Example], recipe: Recipe) -> Anchors:
    """Fit anchors to the boxes. The paper recipe keeps YOLOv5's, unless they miss 2% of them."""
    sizes = box_sizes(np.concatenate([example.without_ignored().boxes for example in examples]))
    if recipe.name == "paper" and matched_fraction(sizes, YOLOV5_ANCHORS) > 0.98:
        return YOLOV5_ANCHORS
    return fit_anchors(sizes)


def choose_scale(boxes: np.ndarray) -> float:
    """Return the images' scale: 1 if the boxes suit the network, or a power of √2 from 1/8 to 4."""
    typical = np.median(np.sqrt(box_sizes(boxes).prod(1)))
    small = np.percentile(box_sizes(boxes).min(1), 5)
    enlarge = np.ceil(2 * np.log2(MIN_TYPICAL_BOX / typical))
    shrink = np.floor(2 * np.log2(min(typical / MAX_TYPICAL_BOX * 2**0.5, small / MIN_SMALL_BOX)))
    power = enlarge.clip(0, 4) if enlarge > 0 else -shrink.clip(0, 6)
    return round(float(2 ** (power / 2)), 4)


def choose_crop(boxes: np.ndarray, labels: np.ndarray, max_image_size: int) -> int:
    """Return a crop size with room for nearly all boxes, and for most of even a rare class.

    If that would be too large, it is for the smaller boxes, and the others are learnt shrunk.
    """
    lengths = box_sizes(boxes).max(1)
    by_class = [np.percentile(lengths[labels == label], 75) for label in np.unique(labels)]
    wanted = min(CROP_ROOM * max(np.percentile(lengths, 95), *by_class), max_image_size)
    if wanted > MAX_CROP:
        smaller = lengths[lengths <= min(MAX_CROP / CROP_ROOM, 2 * np.median(lengths))]
        wanted = CROP_ROOM * np.percentile(smaller, 95) if len(smaller) else MAX_CROP / 2
    return int(np.clip(round_up_to_stride(wanted), MIN_CROP, MAX_CROP))


def choose_tiling(boxes: np.ndarray, max_side: float = math.inf) -> tuple[int, int]:
    """Return a tile size and an overlap, such that nearly every box lies whole in some tile."""
    overlap = round_up_to_stride(min(np.percentile(box_sizes(boxes).max(1), 99.5), max_side) + 16)
    return max(PAPER_IMAGE_SIZE, 4 * overlap), overlap
