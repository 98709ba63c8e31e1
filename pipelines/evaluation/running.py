"""An exported network over labelled images, by the code that `pcb predict` runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcb_models.inspection.examining import NO_LIMITS, Findings, Goldens, examine
from pcb_models.inspection.images import read_image
from pcb_models.inspection.merging import Detections
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.quality import Limits
from pcb_models.inspection.runtime import in_parallel
from pcb_models.inspection.tiling import Network
from pipelines.datasets.model import Dataset, Image
from pipelines.evaluation.coco import Truth


class Answers(NamedTuple):
    found: list[Detections]
    unjudged: int  # images that a line would send to review, whatever is found in them


@dataclass(frozen=True)
class Exam:
    dataset: Dataset
    images: list[Image]
    data: Path

    @property
    def truths(self) -> list[Truth]:
        return [Truth(*self.dataset.arrays(image)) for image in self.images]

    def without(self, trained_on: set[str]) -> "Exam":
        """Leaves out the images with these digests, and their copies."""
        pictures = {image.original for image in self.dataset.images if image.sha256 in trained_on}
        return replace(
            self, images=[image for image in self.images if image.original not in pictures]
        )

    def sit(
        self, network: Network, steps: Preprocessing, classes: list[str], limits: Limits = NO_LIMITS
    ) -> Answers:
        """The model's `classes` meet the data set's by name; others are dropped."""
        names, goldens = list(self.dataset.classes), Goldens(steps)
        renumbered = np.array([names.index(name) if name in names else -1 for name in classes])

        def answer(image: Image) -> Findings:
            file, reference = image.paths(self.data)
            found, doubt = examine(network, steps, read_image(file), goldens(reference), limits)
            found = found._replace(labels=renumbered[found.labels])
            return Findings(found.select(found.labels >= 0), doubt)

        findings = list(in_parallel(answer, self.images))
        return Answers([found for found, _ in findings], sum(bool(doubt) for _, doubt in findings))
