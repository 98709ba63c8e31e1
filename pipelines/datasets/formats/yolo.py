"""YOLO: a text file for each image, with boxes or polygons in shares of its size."""

from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.inspection.references import name_key
from pipelines.datasets import documents
from pipelines.datasets.folder import SIDE_WORDS, Folder, class_name
from pipelines.datasets.formats.shapes import around
from pipelines.datasets.model import Box, Dataset, Image

NAME_LISTS = ("classes.txt", "labels.txt", "predefined_classes.txt")
MOST_SHARE = 1.5  # beyond this a value is in pixels, not a box over the edge


def read(folder: Folder) -> Dataset | None:
    texts = [f for f in folder.with_suffix(".txt") if f.stem.lower() not in SIDE_WORDS]
    texts = [file for file in texts if file.name.lower() not in NAME_LISTS]
    # Beside label files, one without an image is a label file too; elsewhere it is a README.
    homes = {file.parent for file in texts if folder.candidates(file.stem)}
    files = [
        f for f in texts if f.parent in homes or "labels" in folder.relative(f).lower().split("/")
    ]
    files = [f for f in files if not f.stem.lower().startswith(("readme", "license", "licence"))]
    if not files:
        return None
    names, images = _names(folder), []
    for file in files:
        with folder.problems.noting():
            boxes = _boxes(folder, file, names)
            side = folder.listed_sides.get(name_key(file.stem)) or folder.side(file.parent)
            name = folder.image(file.stem, file)
            images.append(Image(name, boxes, str(file), side=side, in_shares=True))
    if names is None:
        if folder.earlier:
            folder.problems.add(
                "bad-labels", f"{files[0]}: no data.yaml or classes.txt names its classes"
            )
        folder.problems.add(
            "assumed", f"{folder.root}: no data.yaml or classes.txt, so classes are numbers"
        )
        names = {n: str(n) for n in sorted({int(b.name) for image in images for b in image.boxes})}
    return Dataset({name: number for number, name in sorted(names.items())}, images)


def _names(folder: Folder) -> dict[int, str] | None:
    found: dict[Path, dict[int, str]] = {}
    for file in folder.with_suffix(".yaml", ".yml", ".names", ".txt"):
        with folder.problems.noting():
            if listed := _listed_names(file):
                found[file] = {number: class_name(name, file) for number, name in listed.items()}
    first, *others = list(found) or [folder.root]
    for other in others:
        if found[other] != found[first]:
            folder.problems.add("bad-labels", f"{other}: lists other classes than {first}")
    return found.get(first)


def _listed_names(file: Path) -> dict[int, object] | None:
    if file.suffix.lower() == ".names" or file.name.lower() in NAME_LISTS:
        listed = documents.lines(file)
        if listed and listed[-1][0] - listed[0][0] >= len(listed):
            raise InputError(
                f"{file}: has a blank line among the names, so their numbers are unclear"
            )
        return dict(enumerate(name for _, name in listed))
    content = documents.yaml(file) if file.suffix.lower() != ".txt" else None
    names = content.get("names") if isinstance(content, dict) else None
    if isinstance(names, dict) and all(str(key).isdecimal() for key in names):
        names = {int(key): name for key, name in names.items()}
    elif isinstance(names, list):
        names = dict(enumerate(names))
    elif names is not None:
        raise InputError(f"{file}: 'names' should be a list, or map numbers to names")
    if names and any(isinstance(name, bool) for name in names.values()):
        raise InputError(f"{file}: YAML reads a name such as no or on as a truth value; quote it")
    return names


def _boxes(folder: Folder, file: Path, names: dict[int, str] | None) -> list[Box]:
    boxes = []
    for number, line in documents.lines(file):
        with folder.problems.noting():
            boxes.append(_box(line, f"{file}, line {number}", names))
    return boxes


def _box(line: str, place: str, names: dict[int, str] | None) -> Box:
    try:
        label, *values = documents.numbers(line)
    except ValueError:
        label, values = 0.0, []
    if not (len(values) >= 4 and len(values) % 2 == 0 and label.is_integer() and label >= 0):
        raise InputError(
            f"{place}: expected 'class x y width height' or a polygon, found {line[:60]!r}"
        )
    if max(values) > MOST_SHARE:
        raise InputError(
            f"{place}: expected shares of the image from 0 to 1, found {max(values):g}"
        )
    if names is not None and label not in names:
        raise InputError(f"{place}: class {label:.0f} is not among the {len(names)} that are named")
    name = names[int(label)] if names else f"{label:.0f}"
    if len(values) > 4:
        return around(list(zip(values[::2], values[1::2], strict=True)), name)
    x, y, width, height = values
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2, name)
