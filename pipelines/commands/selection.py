"""Which of the given files are inspected, and against which reference."""

import mimetypes
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.inspection.images import is_hidden, is_image, list_files, walk
from pcb_models.inspection.references import FOLDERS, References, is_reference
from pipelines.commands.outputs import is_own_picture


@dataclass
class Selection:
    """Every image that was found is in one of these."""

    pairs: dict[Path, Path | None] = field(default_factory=dict)  # an image and its reference
    references: list[Path] = field(default_factory=list)  # they served as one
    passed_over: list[Path] = field(default_factory=list)  # hidden, or drawn by us
    problems: dict[Path, str] = field(default_factory=dict)  # of an image, or an unreadable folder


def select(paths: list[Path], reference: Path | None, needed: bool) -> Selection:
    """An image under inspection is no reference, unless the user named it as one."""
    selection = Selection()
    images = [image for path in paths for image in _images_in(path, selection)]
    selection.pairs = dict.fromkeys(images)
    if not needed:
        return selection
    if reference is None:
        raise InputError("this model compares each image with a golden one: give --reference PATH")
    if not reference.exists():
        raise InputError(f"{reference}: no such file or folder")

    # Files that may be references wait, to see whether they serve as one.
    candidates = _candidates(reference, paths)
    waiting = [image for image in images if _place(image) in candidates]
    boards = [image for image in images if _place(image) not in candidates]
    _pair(boards, reference, candidates, boards, selection)

    served = {_place(file) for file in selection.pairs.values() if file}
    named = set(paths)  # a file that was asked for by name gets a verdict
    selection.references = [f for f in waiting if _place(f) in served and f not in named]
    for file in selection.references:
        selection.pairs.pop(file, None)
    rest = [image for image in waiting if image in selection.pairs]
    _pair(rest, reference, candidates, [*boards, *rest], selection)
    return selection


def _images_in(path: Path, selection: Selection) -> list[Path]:
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        return [path]

    def unreadable(error: OSError) -> None:
        images.append(folder := Path(error.filename))
        selection.problems[folder] = f"this folder cannot be read: {error.strerror}"

    images: list[Path] = []
    for file in walk(path, unreadable):
        if is_hidden(file.name):
            inside = walk(file, lambda _: None) if file.is_dir() else [file]
            if any(_is_picture(f) and not f.name.startswith("._") for f in inside):
                selection.passed_over.append(file)
        elif file.name.endswith((".boxes.png", ".heat.png")) and is_own_picture(file):
            selection.passed_over.append(file)
        elif _is_picture(file):
            images.append(file)
        elif not os.path.exists(file):  # such as a link to a share that is not mounted
            unreadable(OSError(0, "it links to nothing", file))
    if not images:
        raise InputError(f"{path}: holds no image to inspect")
    return sorted(images)


def _is_picture(file: Path) -> bool:
    """Also in a format that we do not read: it must be reviewed, not overlooked."""
    return is_image(file) or (mimetypes.guess_type(file.name)[0] or "").startswith("image/")


def _candidates(reference: Path, paths: list[Path]) -> dict[Path, Path]:
    """The files that may serve as references, by their place.

    In a folder that also holds boards to inspect, those are only the ones with a reference's name.
    """
    if not reference.is_dir():
        return {_place(reference): reference}
    files = filter(is_image, list_files(reference))
    places = (path.resolve() if path.is_dir() else _place(path) for path in paths)
    mixed = any(place.is_relative_to(reference.resolve()) for place in places)
    if mixed and reference.resolve().name.casefold() not in FOLDERS:
        files = filter(lambda file: is_reference(file.relative_to(reference)), files)
    return {_place(file): file for file in files}


def _pair(
    images: list[Path],
    reference: Path,
    candidates: dict[Path, Path],
    inspected: Iterable[Path],
    selection: Selection,
) -> None:
    if not reference.is_dir():
        selection.pairs |= dict.fromkeys(images, reference)
        return
    taken = set(map(_inode, inspected))
    references = References(place for place in candidates if _inode(place) not in taken)
    for image in images:
        try:
            place = references.find(_place(image))
            selection.pairs[image] = candidates[place] if place else None
        except InputError as error:
            selection.problems[image] = str(error)


def _place(file: Path) -> Path:
    """The same by any path to its folder. A link to a file is a place of its own."""
    return file.parent.resolve() / file.name


def _inode(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return file
    return status.st_dev, status.st_ino
