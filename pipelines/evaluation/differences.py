"""Fitting how far a good board may differ from its reference."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from pcb_models.cpu import in_parallel
from pcb_models.inspection.differences import DifferenceMap
from pcb_models.inspection.images import Picture
from pcb_models.inspection.preprocessing import InputLoader, Preprocessing
from pcb_models.inspection.quality import GROSS_DIFFERENCES
from pipelines.datasets.dataset import Box, Image, corners_of
from pipelines.evaluation.boards import plan_rescans
from pipelines.synthesis.scanning import rescan

PERCENTILE, MARGIN = 98, 1.3  # the rest may be defects that nobody has labelled
MAX_TIMES_MEDIAN = 2
SAMPLED_PAIRS, MIN_MOVED = 30, 3
MIN_LIMITS = 0.5, 0.16, 0.12  # even if the training images are copies of their references


def fit_difference_limits(
    images: list[Image], data: Path, preprocessing: Preprocessing, good_classes: list[str]
) -> list[float]:
    """Return limits clearly beyond what these images show outside their defects.

    They also allow for rescans of the references, whose light and place vary. Generated images
    count only by their median: their worst scans are made to be hard, and show no real board.
    """
    loader = InputLoader(preprocessing)

    def measure(picture: Picture, reference: Path, boxes: Sequence[Box]) -> list[np.ndarray]:
        model_input = loader.load(picture, reference)
        if not model_input.matches:
            return []
        return [DifferenceMap.without(model_input, corners_of(boxes)).levels().max((1, 2))]

    def of_image(image: Image) -> list[np.ndarray]:
        defects = image.defects(good_classes)
        return measure(data / image.file, data / str(image.reference), defects + image.ignored)

    def of_rescan(planned: tuple[str, np.random.Generator]) -> list[np.ndarray]:
        reference, rng = data / planned[0], planned[1]
        return measure(rescan(preprocessing.read(reference), rng), reference, [])

    paired = [image for image in images if image.reference]
    groups = [
        (in_parallel(of_image, [image for image in paired if not image.generated]), _beyond),
        (in_parallel(of_image, [image for image in paired if image.generated]), _beyond_median),
        (in_parallel(of_rescan, plan_rescans(paired, seed=1)), _beyond),
    ]
    limits = np.array(MIN_LIMITS)
    for group, fit in groups:
        if measured := list(chain.from_iterable(group)):
            limits = np.maximum(limits, fit(np.array(measured)))
    return limits.round(3).tolist()


def moves_on_fixture(images: list[Image], data: Path, preprocessing: Preprocessing) -> bool:
    """Return whether several boards lie elsewhere on the background than their references do."""
    loader = InputLoader(preprocessing)
    sample = sorted(images, key=lambda image: (not image.is_clean, image.sha256))[:SAMPLED_PAIRS]
    moved = in_parallel(lambda image: bool(loader.load(*image.paths(data)).background), sample)
    return sum(moved) >= MIN_MOVED


def _beyond(measured: np.ndarray) -> np.ndarray:
    """Return limits for differences by (image, window). A few bad images must not widen them."""
    usual = np.percentile(measured, PERCENTILE, axis=0, method="lower")  # never the worst image
    return np.minimum(MARGIN * usual, np.maximum(GROSS_DIFFERENCES, _beyond_median(measured)))


def _beyond_median(measured: np.ndarray) -> np.ndarray:
    return MAX_TIMES_MEDIAN * np.median(measured, axis=0)
