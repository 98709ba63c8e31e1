"""Writes the versioned training set: scaled, references aligned, with seeded copies."""

import shutil
from collections.abc import Iterator

import numpy as np

from pcb_models.errors import InputError
from pcb_models.inspection.examining import Goldens
from pcb_models.inspection.images import read_image
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.runtime import in_parallel
from pcb_models.training.geometry import PAPER_SIDE, choose_scale, choose_tiling
from pcb_models.training.shards import Example, write_shards
from pipelines.datasets.copies import usual_copies, with_copies
from pipelines.datasets.manifest import read_manifest
from pipelines.datasets.model import Dataset, Image
from pipelines.datasets.prepared import Prepared
from pipelines.params import Params, given
from pipelines.workspace import Workspace

MOST_VALIDATION_IMAGES = 256  # for the curve during training; thresholds and the gate use all


def run(workspace: Workspace, params: Params) -> None:
    dataset = read_manifest(workspace.manifest)
    preprocessing = _preprocessing(workspace, dataset, params)
    style, train = params.augment.style, dataset.on("train")
    assert style != "auto"
    copies = given(params.augment.copies)
    size = sum(preprocessing.size(image.height, image.width) for image in train)
    copies = usual_copies(style, len(train), size) if copies is None else copies
    print(
        f"{len(train)} training images and {copies:.3g} copies of each, "
        f"{size * (1 + copies) / 1e9:.1f} GB; {preprocessing}"
    )
    unmatched, goldens = [], Goldens(preprocessing)

    def examples(images: list[Image], copies: float) -> Iterator[Example]:
        def prepare(image: Image) -> list[Example]:
            file, reference = image.paths(workspace.data)
            planes = preprocessing.prepare(read_image(file), goldens(reference))
            if not planes.matches:
                unmatched.append(file)
            boxes, labels = dataset.arrays(image)
            rng = np.random.default_rng([params.augment.seed, int(image.sha256, 16)])
            example = Example(planes.pixels, boxes * planes.scale, labels)
            return with_copies(example, style, copies, rng)

        for group in in_parallel(prepare, images):
            yield from group

    validation = sorted(dataset.on("validation"), key=lambda image: image.sha256)
    shutil.rmtree(workspace.prepared, ignore_errors=True)
    digests = [
        write_shards(workspace.prepared / "train", examples(train, copies)),
        write_shards(
            workspace.prepared / "validation", examples(validation[:MOST_VALIDATION_IMAGES], 0)
        ),
    ]
    Prepared(dataset.classes, preprocessing, dataset.generated, digests).write(workspace.prepared)
    if unmatched:
        print(
            f"note: {len(unmatched)} references could not be aligned "
            f"and are used as they lie, such as that of {min(unmatched)}"
        )


def _preprocessing(workspace: Workspace, dataset: Dataset, params: Params) -> Preprocessing:
    """Follows from the training images alone, but for the references, which all must have."""
    bare = [image for image in dataset.images if not image.reference]
    reference = params.data.reference == "auto" and len(bare) < len(dataset.images)
    if reference and bare:
        raise InputError(
            f"{workspace.data / bare[0].file}: has no reference ({len(bare)} of "
            f"{len(dataset.images)} images have none); add it, or set data.reference: none"
        )
    train = dataset.on("train")
    colour = any(image.colour for image in train)
    if params.train.recipe == "paper":
        return Preprocessing(colour, reference, long_side=PAPER_SIDE)
    boxes = np.concatenate([dataset.arrays(image)[0] for image in train])
    scale = given(params.data.scale) or choose_scale(boxes)
    tile, overlap = choose_tiling(boxes * scale)
    return Preprocessing(colour, reference, scale, tile=tile, overlap=overlap)
