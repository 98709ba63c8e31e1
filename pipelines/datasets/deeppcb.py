"""DeepPCB: lists of images, a text file of boxes for each, and a `_temp` twin as reference."""

import re
from pathlib import Path

from pcb_models.errors import InputError
from pipelines.datasets.folder import Folder, read_lines
from pipelines.datasets.model import Box, Dataset, Image

CLASSES = ("open", "short", "mousebite", "spur", "copper", "pin-hole")
LISTS = ("trainval.txt", "test.txt")


def read(folder: Folder) -> Dataset | None:
    texts = folder.with_suffix(".txt")
    lists = [file for file in texts if file.name.lower() in LISTS]
    if not (lists and any(image.stem.lower().endswith("_test") for image in folder.images)):
        return None
    label_files = {str(file).casefold(): file for file in texts}
    images = []
    for listing in lists:
        for number, line in read_lines(listing):
            names = re.split(r"[\s,;]+", line.replace("\\", "/"))
            if len(names) != 2:
                raise InputError(f"{listing}, line {number}: expected an image and a label file")
            listed, wanted = Path(names[0]), listing.parent / names[1]
            labels = label_files.get(str(wanted).casefold())
            if labels is None:
                raise InputError(f"{listing}, line {number}: its label file {wanted} is missing")
            # The lists name X.jpg, but the file is X_test.jpg.
            name = listed.with_stem(listed.stem.removesuffix("_test") + "_test")
            images.append(
                Image(
                    folder.image(name.as_posix(), listing),
                    _boxes(labels),
                    source=str(labels),
                    board=listed.parts[0] if listed.parent.parts else None,
                    side=folder.side(listing),
                )
            )
    return Dataset({name: number for number, name in enumerate(CLASSES, 1)}, images)


def _boxes(path: Path) -> list[Box]:
    boxes = []
    for number, line in read_lines(path):
        try:
            x1, y1, x2, y2, label = map(float, re.split(r"[\s,;]+", line))
            name = CLASSES[range(1, len(CLASSES) + 1).index(label)]  # type: ignore[arg-type]
        except ValueError:
            raise InputError(
                f"{path}, line {number}: expected 'x1 y1 x2 y2 class' with a class "
                f"from 1 to {len(CLASSES)}, found {line[:60]!r}"
            ) from None
        boxes.append(Box(x1, y1, x2, y2, name))
    return boxes
