"""An exported network over labelled images, by the code that `pcb predict` runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcb_models.inspection.examining import Goldens, examine
from pcb_models.inspection.images import read_image
from pcb_models.inspection.merging import Detections
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.runtime import in_parallel
from pcb_models.inspection.tiling import Network
from pipelines.datasets.model import Dataset, Image
from pipelines.evaluation.coco import Truth


@dataclass(frozen=True)
class Exam:
    dataset: Dataset
    images: list[Image]
    data: Path

    @property
    def truths(self) -> list[Truth]:
        return [Truth(*self.dataset.arrays(image)) for image in self.images]

    def sit(
        self, network: Network, preprocessing: Preprocessing, classes: list[str]
    ) -> list[Detections]:
        """The model's `classes` meet the data set's by name; others are dropped."""
        names, goldens = list(self.dataset.classes), Goldens(preprocessing)
        renumbered = np.array([names.index(name) if name in names else -1 for name in classes])

        def candidates(image: Image) -> Detections:
            file, reference = image.paths(self.data)
            found = examine(network, preprocessing, read_image(file), goldens(reference)).candidates
            found = found._replace(labels=renumbered[found.labels])
            return found.select(found.labels >= 0)

        return list(in_parallel(candidates, self.images))
