"""Preparing the training data: scaled, with aligned references, augmentations and painted tiles."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pcb_models.cpu import in_parallel
from pcb_models.data.augmentation import usual_copies, with_copies
from pcb_models.data.scales import at_each_scale, choose_shrinks
from pcb_models.data.shards import Example, write_shards
from pcb_models.errors import InputError, log
from pcb_models.files import json_digest
from pcb_models.inspection.images import BIT_DEPTHS, check_size
from pcb_models.inspection.preprocessing import InputLoader, Preprocessing
from pcb_models.inspection.scales import SLACK
from pcb_models.inspection.verdicts import good_class_names
from pcb_models.network import IGNORED, channel_count
from pcb_models.training.recipe import PAPER_IMAGE_SIZE, choose_crop, choose_scale, choose_tiling
from pipelines.datasets.dataset import Dataset, Image, corners_of
from pipelines.params import Params, unless_auto
from pipelines.synthesis.board import TILE
from pipelines.synthesis.scanning import recapture
from pipelines.synthesis.top_up import TopUp
from pipelines.training.prepared import Prepared

MAX_VALIDATION_IMAGES = 256  # for the curve during training; thresholds and the gate use all
SAMPLED_PAIRS = 16


class Preparation:
    """Turns a data set with its splits into shards."""

    def __init__(self, dataset: Dataset, data: Path, params: Params) -> None:
        assert params.augment.style != "auto"
        self.dataset, self.data, self.train = dataset, data, dataset.in_split("train")
        self.settings, self.style = params.augment, params.augment.style
        self.preprocessing = choose_preprocessing(dataset, data, params)
        self.crop = choose_auto_crop(dataset, self.preprocessing)
        self.loader = InputLoader(self.preprocessing)
        # Augmented copies of each image, by whether it is generated.
        kinds = sorted({image.generated for image in self.train})
        self.copies = {generated: self._copies(generated) for generated in kinds}
        self.unmatched: list[Image] = []
        # Where some images are real, only they are painted on.
        self.canvases = [image for image in self.train if not image.generated] or self.train
        self.top_up = None
        if self.settings.paint:
            to_paint = replace(dataset, images=self.canvases)
            self.top_up = TopUp(to_paint, data, self.preprocessing, self.settings)

    def write(self, folder: Path) -> None:
        self._announce()
        held_out = self.dataset.in_split("validation")
        defects_first = sorted(held_out, key=lambda image: (not image.boxes, image.sha256))
        validation = defects_first[:MAX_VALIDATION_IMAGES]
        shutil.rmtree(folder, ignore_errors=True)
        digests = [
            write_shards(folder / "train", self._examples(self.train, augment=True)),
            write_shards(folder / "validation", self._examples(validation, augment=False)),
        ]
        if self.unmatched:
            first, message = self._refuse_if_most(self.unmatched)
            log.warning("%s and are left out, such as %s", message, first)
        classes, generated = self.dataset.classes, self.dataset.is_generated("validation")
        names = [image.sha256 for image in validation]
        Prepared(classes, self.preprocessing, generated, digests, names, self.crop).write(folder)
        if self.top_up:
            counts = ", ".join(f"{count} {name}" for name, count in self.top_up.counts().items())
            log.info("painted: %s", counts)

    def check_references(self) -> None:
        """Raise what `write` would if most pairs do not match. All are tried only if many fail."""

        def unmatched(images: list[Image]) -> list[Image]:
            matches = in_parallel(lambda i: self.loader.load(*i.paths(self.data)).matches, images)
            return [image for image, match in zip(images, matches, strict=True) if not match]

        if not self.preprocessing.reference:
            return
        by_box = [image for image in self.train for _ in image.boxes]
        sample = by_box[:: math.ceil(len(by_box) / SAMPLED_PAIRS)]
        if len(unmatched(sample)) >= len(sample) / 4:
            self._refuse_if_most(unmatched(self.train))

    def _examples(self, images: list[Image], augment: bool) -> Iterator[Example]:
        for group in in_parallel(partial(self._prepare, augment=augment), images):
            yield from group

    def _prepare(self, image: Image, augment: bool) -> list[Example]:
        file, reference = image.paths(self.data)
        model_input = self.loader.load(file, reference)
        if augment and not model_input.matches:  # it would teach that differences are no defects
            self.unmatched.append(image)
            return []
        boxes, labels = self.dataset.arrays(image)
        boxes = np.vstack([boxes, corners_of(image.ignored)])
        labels = np.append(labels, np.full(len(image.ignored), IGNORED))
        example = Example(model_input.pixels, boxes * model_input.scale, labels, image.generated)
        if not augment:
            return [example]
        rng = np.random.default_rng([self.settings.seed, int(image.sha256, 16)])
        group = with_copies(example, self.style, self.copies[image.generated], rng)
        group = [copy._replace(painted=image.generated) for copy in group]
        if self.top_up:
            group += self.top_up.tiles(example, file, self.settings.paint, rng)
        group = [self._maybe_recaptured(member, rng) for member in group]
        return [copy for member in group for copy in at_each_scale(member, self.preprocessing)]

    def _maybe_recaptured(self, example: Example, rng: np.random.Generator) -> Example:
        if not self.preprocessing.reference or rng.random() >= self.settings.recapture:
            return example
        return example._replace(pixels=recapture(example.pixels, rng))

    def _bytes(self, image: Image) -> float:
        return self.preprocessing.size(image.height, image.width)

    def _copies(self, generated: bool) -> float:
        if self.settings.copies != "auto":
            return self.settings.copies
        images = [image for image in self.train if image.generated == generated]
        return usual_copies(self.style, len(images), sum(map(self._bytes, images)))

    def _announce(self) -> None:
        preprocessing, paint = self.preprocessing, self.settings.paint
        size = sum(self._bytes(image) * (1 + self.copies[image.generated]) for image in self.train)
        tile = TILE**2 * channel_count(preprocessing.colour, preprocessing.reference)
        size += paint * sum(min(tile, self._bytes(image)) for image in self.canvases)
        copies = " or ".join(f"{count:.3g}" for count in self.copies.values())
        text = f"{len(self.train)} training images and {copies} copies of each, {size / 1e9:.1f} GB"
        log.info("%s%s; %s", text, f", and {paint:g} painted tiles" if paint else "", preprocessing)

    def _refuse_if_most(self, unmatched: list[Image]) -> tuple[Path, str]:
        """Refuse if these images hold most boxes. Return the first, and a sentence about all."""
        first = self.data / min(image.file for image in unmatched)
        count = f"{len(unmatched)} of {len(self.train)}"
        message = f"{count} training images do not match their reference"
        if 2 * sum(len(i.boxes) for i in unmatched) > sum(len(i.boxes) for i in self.train):
            raise InputError(f"{first}: {message}; correct the pairs, or set data.reference: none")
        return first, message


def choose_preprocessing(dataset: Dataset, data: Path, params: Params) -> Preprocessing:
    """Choose by the training images, and check that it suits all the others."""
    preprocessing = _choose_for_training(dataset, params)
    if (dataset.bit_depth or 0) > preprocessing.bit_depths[-1]:
        depths = f"is {preprocessing.bit_depths[-1]}, but the data uses {dataset.bit_depth} bits"
        raise InputError(f"params.yaml: data.bit_depth {depths}")
    for image in dataset.images:
        if image.split and preprocessing.reference and not image.reference:  # split without them
            raise InputError(f"{data / image.file}: has no reference; set data.reference: none")
        factor = preprocessing.factor(image.height, image.width)
        name = f"{data / image.file}, at data.scale {factor:g}"
        check_size(round(image.height * factor), round(image.width * factor), name)
    return preprocessing


def write_without_shards(dataset: Dataset, params: Params, folder: Path) -> None:
    """Stand in for a preparation, for a model of good images alone, which reads their files."""
    shutil.rmtree(folder, ignore_errors=True)
    digest = json_digest([image.sha256 for image in dataset.in_split("train")])
    Prepared({}, base_preprocessing(dataset, params), False, [digest], []).write(folder)


def base_preprocessing(dataset: Dataset, params: Params) -> Preprocessing:
    """Choose all that does not depend on the boxes' sizes."""
    reference = params.data.reference == "auto" and dataset.mostly_has_references()
    train = dataset.in_split("train")
    depth = unless_auto(params.data.bit_depth) or dataset.bit_depth
    return Preprocessing(
        colour=any(image.colour for image in train),
        reference=reference,
        bit_depths=(depth,) if depth else BIT_DEPTHS,
        # A repeated last row would stretch a speck of difference into a long defect. Without a
        # reference, the padding is that of the crops of a small image.
        padding="symmetric" if reference else "edge",
    )


def _choose_for_training(dataset: Dataset, params: Params) -> Preprocessing:
    preprocessing, train = base_preprocessing(dataset, params), dataset.in_split("train")
    if params.train.recipe == "paper":
        if any(image.generated and TILE in (image.width, image.height) for image in train):
            raise InputError(
                "params.yaml: the paper recipe shrinks whole images, but the painted ones are "
                "tiles at full scale; set train.recipe: fast"
            )
        return replace(preprocessing, long_side=PAPER_IMAGE_SIZE)
    boxes = np.concatenate([dataset.arrays(image)[0] for image in train])
    scale = unless_auto(params.data.scale) or choose_scale(boxes)
    preprocessing, boxes = replace(preprocessing, scale=scale), boxes * scale
    crop = choose_auto_crop(dataset, preprocessing)
    if shrinks := choose_shrinks(boxes, crop):
        preprocessing = replace(preprocessing, shrinks=shrinks, max_side=crop)
    tile, overlap = choose_tiling(boxes, SLACK * crop if shrinks else math.inf)
    return replace(preprocessing, tile=tile, overlap=overlap)


def choose_auto_crop(dataset: Dataset, preprocessing: Preprocessing) -> int:
    """Choose the crop size by the labels, so that it is known before any image is augmented."""
    if preprocessing.long_side:
        return preprocessing.long_side
    train, scale = dataset.in_split("train"), preprocessing.scale
    boxes, labels = map(np.concatenate, zip(*map(dataset.arrays, train), strict=True))
    longest = max(max(image.width, image.height) for image in train)
    return choose_crop(boxes * scale, labels, round(longest * scale))


def choose_good_classes(dataset: Dataset, seen: set[str], chosen: list[str] | None) -> list[str]:
    """Return the classes that are no defect, and check that others remain to be scored."""
    good = good_class_names(dataset.classes) if chosen is None else chosen
    if unknown := [name for name in good if name not in dataset.classes]:
        raise InputError(
            f"params.yaml: export.good_classes: the data has no class {unknown[0]!r}; "
            f"it has {', '.join(dataset.classes)}"
        )
    for split in ("validation", "test") if good and dataset.trains_a_detector else ():
        images = dataset.unseen(dataset.in_split(split), seen)
        if not any(image.defects(good) for image in images):
            raise InputError(f"the {split} split has no defect, but only {', '.join(good)}")
    return [name for name in dataset.classes if name in good]
