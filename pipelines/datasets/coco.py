"""COCO: one JSON file, or one per split."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from pcb_models.errors import InputError
from pcb_models.formats import read_json
from pipelines.datasets.folder import Folder
from pipelines.datasets.model import Box, Dataset, Image
from pipelines.messages import first_problem


class _Image(BaseModel, coerce_numbers_to_str=True):
    id: str
    file_name: str
    width: int = 0
    height: int = 0
    reference: str | None = None
    board: str | None = None


class _Annotation(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: int
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    supercategory: str | None = None


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]
    info: object = None


def read(folder: Folder) -> Dataset | None:
    files = {path: file for path in folder.with_suffix(".json") if (file := _parse(path))}
    if not files:
        return None
    images = [image for path, file in files.items() for image in _images(folder, path, file)]
    used = {box.name for image in images for box in image.boxes}
    categories = [category for file in files.values() for category in file.categories]
    # Roboflow adds an empty parent of all classes.
    parents = {category.supercategory for category in categories} - used
    classes: dict[str, int] = {}
    for category in sorted(categories, key=lambda category: category.id):
        if category.name not in parents and category.name not in classes:
            taken = category.id in classes.values()
            classes[category.name] = max(classes.values()) + 1 if taken else category.id
    generated = any(isinstance(f.info, dict) and f.info.get("generated") for f in files.values())
    crowds = sum(box.iscrowd for file in files.values() for box in file.annotations)
    notes = [f"{crowds} boxes marked iscrowd count as single defects"] if crowds else []
    return Dataset(classes, images, generated, notes)


def _parse(path: Path) -> _File | None:
    content = read_json(path)
    if not (
        isinstance(content, dict)
        and len({"images", "annotations", "categories"} & content.keys()) > 1
    ):
        return None
    try:
        return _File.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from None


def _images(folder: Folder, path: Path, file: _File) -> list[Image]:
    names = {category.id: category.name for category in file.categories}
    images = {
        entry.id: Image(
            folder.image(entry.file_name, path),
            [],
            source=str(path),
            width=entry.width,
            height=entry.height,
            reference=folder.image(entry.reference, path) if entry.reference else None,
            board=entry.board,
            side=folder.side(path),
        )
        for entry in file.images
    }
    if len(images) < len(file.images) or len(names) < len(file.categories):
        raise InputError(f"{path}: two images, or two categories, have the same id")
    for number, box in enumerate(file.annotations):
        if box.image_id not in images or box.category_id not in names:
            raise InputError(
                f"{path}: annotations.{number} names image {box.image_id} and category "
                f"{box.category_id}, but the file does not list both"
            )
        x, y, width, height = box.bbox
        images[box.image_id].boxes.append(Box(x, y, x + width, y + height, names[box.category_id]))
    return list(images.values())
