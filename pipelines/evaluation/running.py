"""An exported network over one split, by the code that `pcb predict` runs."""

from pathlib import Path

import numpy as np

from pcb_models.inspection.inspector import examine_files
from pcb_models.inspection.merging import Detections
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.runtime import in_parallel, onnx_network
from pipelines.datasets.model import Dataset, Image, Side
from pipelines.evaluation.coco import Truth


def detect_split(
    onnx: Path,
    preprocessing: Preprocessing,
    classes: list[str],
    dataset: Dataset,
    side: Side,
    data: Path,
) -> tuple[list[Detections], list[Truth]]:
    """The model's `classes` meet the data set's by name; others are dropped."""
    network, names = onnx_network(onnx, threads=1), list(dataset.classes)
    renumbered = np.array([names.index(name) if name in names else -1 for name in classes])

    def candidates(image: Image) -> Detections:
        found = examine_files(network, preprocessing, *image.paths(data)).candidates
        found = found._replace(labels=renumbered[found.labels])
        return found.select(found.labels >= 0)

    images = dataset.on(side)
    return list(in_parallel(candidates, images)), [Truth(*dataset.arrays(i)) for i in images]
