"""Pascal VOC: one XML file per image, and perhaps lists of names in ImageSets/Main."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from pcb_models.errors import InputError
from pcb_models.inspection.images import SUFFIXES
from pipelines.datasets.folder import SIDE_WORDS, Folder, read_lines
from pipelines.datasets.model import Box, Dataset, Image, Side

CORNERS = ("xmin", "ymin", "xmax", "ymax")
IMAGE_SUFFIX = rf"({'|'.join(map(re.escape, SUFFIXES))})$"


def read(folder: Folder) -> Dataset | None:
    listed = _listed_sides(folder)
    images, difficult = [], 0
    for path in folder.with_suffix(".xml"):
        root = _parse(path)
        if root.tag != "annotation":
            continue
        # Renaming an image and its XML leaves <filename> stale, so the file's own name leads.
        name = path.stem if folder.has_image(path.stem) else root.findtext("filename") or path.stem
        images.append(
            Image(
                folder.image(name.strip(), path),
                [_box(item, path) for item in root.findall("object")],
                source=str(path),
                width=round(_number(root, "size/width", path, missing="0")),
                height=round(_number(root, "size/height", path, missing="0")),
                side=listed.get(path.stem.casefold()) or folder.side(path.parent),
            )
        )
        difficult += sum((e.text or "").strip() == "1" for e in root.findall("object/difficult"))
    if not images:
        return None
    names = sorted({box.name for image in images for box in image.boxes})
    notes = [f"{difficult} boxes marked difficult count like the others"] if difficult else []
    if listed and (unlisted := sum(image.side is None for image in images)):
        notes.append(f"{unlisted} images are in none of the split lists")
    return Dataset({name: number for number, name in enumerate(names, 1)}, images, notes=notes)


def _listed_sides(folder: Folder) -> dict[str, Side]:
    lists = [file for file in folder.with_suffix(".txt") if file.stem.lower() in SIDE_WORDS]
    # trainval.txt repeats the names of val.txt, so it goes first and is overruled.
    lists.sort(key=lambda file: file.stem.lower() != "trainval")
    return {
        re.sub(IMAGE_SUFFIX, "", re.split(r"[/\\]", line)[-1].casefold()): SIDE_WORDS[
            file.stem.lower()
        ]
        for file in lists
        for _, line in read_lines(file)
    }


def _parse(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error})") from None


def _box(item: Element, path: Path) -> Box:
    name = (item.findtext("name") or "").strip()
    if not name:
        raise InputError(f"{path}: an <object> has no <name>")
    x1, y1, x2, y2 = (_number(item, f"bndbox/{corner}", path) for corner in CORNERS)
    return Box(x1, y1, x2, y2, name)


def _number(element: Element, tag: str, path: Path, missing: str = "") -> float:
    text = element.findtext(tag) or missing
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{path}: <{tag}> should be a number, found {text!r}") from None
