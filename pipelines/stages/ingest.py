"""Reads the user's format, checks it, and writes one COCO manifest."""

from pipelines.datasets.manifest import write_manifest
from pipelines.datasets.reading import read_dataset
from pipelines.params import Params
from pipelines.workspace import Workspace


def run(workspace: Workspace, params: Params) -> None:
    dataset = read_dataset(workspace.data, params.data.reference_pattern)
    write_manifest(workspace.ingested, dataset)
    boxes = sum(len(image.boxes) for image in dataset.images)
    paired = sum(bool(image.reference) for image in dataset.images)
    painted = sum(image.generated for image in dataset.images)
    kinds = f"{paired} with a reference" + f", {painted} generated" * bool(painted)
    print(f"{len(dataset.images)} images ({kinds}), {boxes} boxes: {', '.join(dataset.classes)}")
    for note in dataset.problems.notes():
        print(f"note: {note}")
