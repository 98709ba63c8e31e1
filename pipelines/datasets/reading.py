"""From a user's folder to a checked data set."""

import math
from collections import Counter
from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.formats import file_digest
from pcb_models.inspection.images import has_colour, read_image
from pcb_models.inspection.references import References, is_reference, is_twin
from pcb_models.inspection.runtime import in_parallel
from pipelines.datasets import coco, deeppcb, voc
from pipelines.datasets.folder import Folder
from pipelines.datasets.model import Box, Dataset, Image

READERS = (deeppcb.read, coco.read, voc.read)


def read_labels(root: Path) -> Dataset:
    """Finds the format and the references. Opens no image."""
    folder = Folder(root)
    dataset = next((found for read in READERS if (found := read(folder))), None)
    if dataset is None:
        raise InputError(f"{root}: found no labels in DeepPCB, COCO or Pascal VOC format")
    if not any(image.boxes for image in dataset.images):
        raise InputError(f"{root}: the labels hold no box")
    dataset.images.sort(key=lambda image: image.file)
    for first, second in zip(dataset.images, dataset.images[1:], strict=False):
        if first.file == second.file:
            raise InputError(
                f"{root / first.file}: labelled twice, in {first.source} and {second.source}"
            )
    _pair_references(folder, dataset)
    return dataset


def read_dataset(root: Path) -> Dataset:
    """Also decodes every image, and checks the boxes against it."""
    dataset = read_labels(root)
    clipped = sum(in_parallel(lambda image: _check_image(root, image), dataset.images))
    if clipped:
        dataset.notes.append(f"{clipped} boxes reached over the image's edge and were cut there")
    repeated = sum(len(image.boxes) - len(set(image.boxes)) for image in dataset.images)
    if repeated:
        dataset.notes.append(f"{repeated} boxes were listed twice and count once")
        for image in dataset.images:
            image.boxes = list(dict.fromkeys(image.boxes))

    def check_reference(name: str) -> tuple[str, str]:
        read_image(root / name)
        return name, file_digest(root / name)

    names = sorted({image.reference for image in dataset.images if image.reference})
    digests = dict(in_parallel(check_reference, names))
    for image in dataset.images:
        image.reference_sha256 = digests.get(image.reference or "")
    return dataset


def _pair_references(folder: Folder, dataset: Dataset) -> None:
    used = {image.file for image in dataset.images}
    others = [file for file in folder.images if folder.relative(file) not in used]
    golden = {file for file in others if is_reference(file.relative_to(folder.root))}
    references = References(sorted(golden))
    for image in dataset.images:
        if not image.reference and (found := references.find(folder.root / image.file)):
            image.reference = folder.relative(found)
    # A reference that serves several images is the picture of their board.
    uses = Counter(image.reference for image in dataset.images if image.reference)
    for image in dataset.images:
        if image.reference and uses[image.reference] > 1 and not is_twin(Path(image.reference)):
            image.board = image.board or image.reference
    unlabelled = [f for f in others if f not in golden and folder.relative(f) not in uses]
    if unlabelled:
        dataset.notes.append(
            f"{len(unlabelled)} images have no labels and are left out, such as {unlabelled[0]}"
        )


def _check_image(root: Path, image: Image) -> int:
    """Fills in what the pixels say. Returns the number of boxes that it had to cut."""
    path = root / image.file
    pixels = read_image(path)
    height, width = pixels.shape[:2]
    if image.width and image.height and (image.width, image.height) != (width, height):
        raise InputError(
            f"{path}: is {width}×{height} (after any EXIF rotation), "
            f"but {image.source} says {image.width}×{image.height}"
        )
    image.width, image.height = width, height
    image.colour, image.sha256 = has_colour(pixels), file_digest(path)
    given, image.boxes = image.boxes, []
    for box in given:
        x1, y1, x2, y2, name = box
        inside = Box(max(x1, 0), max(y1, 0), min(x2, width), min(y2, height), name)
        if not (
            math.isfinite(x1 + y1 + x2 + y2) and inside.x1 < inside.x2 and inside.y1 < inside.y2
        ):
            raise InputError(
                f"{image.source}: the box {list(box[:4])} of {image.file} is empty, "
                f"inverted or outside the {width}×{height} image"
            )
        image.boxes.append(inside)
    return sum(a != b for a, b in zip(given, image.boxes, strict=True))
