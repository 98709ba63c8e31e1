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
    kind = "generated images" if dataset.generated else "images"
    print(
        f"{len(dataset.images)} {kind} ({paired} with a reference), "
        f"{boxes} boxes: {', '.join(dataset.classes)}"
    )
    for note in dataset.problems.notes():
        print(f"note: {note}")
