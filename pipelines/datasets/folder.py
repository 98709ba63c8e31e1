"""The files of a data folder. Labels can only name what is listed here, so nothing outside it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

from pcb_models.errors import InputError
from pcb_models.inspection.images import is_image
from pcb_models.inspection.references import is_reference, name_key, nearest
from pipelines.datasets import documents
from pipelines.datasets.model import Side
from pipelines.datasets.problems import Fault, Problems

T = TypeVar("T")

SIDE_WORDS: dict[str, Side] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Folder:
    """One delivery of files. Its labels may also name images of `earlier` ones."""

    def __init__(
        self, root: Path, files: list[Path], problems: Problems, earlier: "Folder | None" = None
    ) -> None:
        self.root, self.files, self.problems, self.earlier = root, files, problems, earlier
        self.images = [file for file in files if is_image(file)]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[name_key(image.stem)].append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    @cached_property
    def jsons(self) -> dict[Path, Any]:
        return self._parsed(".json", documents.json)

    @cached_property
    def xmls(self) -> dict[Path, Element]:
        return self._parsed(".xml", documents.xml)

    def relative(self, path: Path) -> str:
        return "/".join(path.parts[len(self.root.parts) :])  # Path.relative_to is ten times slower

    def candidates(self, name: str) -> list[Path]:
        """The images of a name, which may be a dead path and may lack its extension."""
        named = Path(name.replace("\\", "/"))
        found = self._by_stem.get(name_key(named.stem if is_image(named) else named.name), [])
        if is_image(named):
            found = [file for file in found if file.suffix.lower() == named.suffix.lower()]
        return found or (self.earlier.candidates(name) if self.earlier else [])

    def image(self, name: str, source: Path) -> str:
        """The image that a label file means."""
        if not (found := self.candidates(name)):
            raise Fault("missing-image", f"{source}: its image {name} is not in {self.root}")
        if found[1:]:
            named = Path(name.replace("\\", "/"))
            exact = [path for path in (source.parent / named, self.root / named) if path in found]
            scans = [file for file in found if not is_reference(Path(self.relative(file)))]
            found = exact[:1] or [nearest(scans or found, source / named)]
        return self.relative(found[0])

    def side(self, source: Path) -> Side | None:
        """The split that a path names; the word nearest its end decides."""
        words = re.findall("[a-z]+", self.relative(source).lower() if source != self.root else "")
        return next((SIDE_WORDS[word] for word in reversed(words) if word in SIDE_WORDS), None)

    @cached_property
    def listed_sides(self) -> dict[str, Side]:
        """By the key of an image's name, from lists such as val.txt."""
        lists = [file for file in self.with_suffix(".txt") if file.stem.lower() in SIDE_WORDS]
        # trainval.txt repeats the names of val.txt, so it goes first and is overruled.
        sides = {}
        for file in sorted(lists, key=lambda file: file.stem.lower() != "trainval"):
            with self.problems.noting():
                for _, line in documents.lines(file):
                    named = Path(line.replace("\\", "/"))
                    key = name_key(named.stem if is_image(named) else named.name)
                    sides[key] = SIDE_WORDS[file.stem.lower()]
        return sides

    def _parsed(self, suffix: str, parse: Callable[[Path], T]) -> dict[Path, T]:
        parsed = {}
        for file in self.with_suffix(suffix):
            with self.problems.noting():
                parsed[file] = parse(file)
        return parsed


def class_name(text: object, place: object) -> str:
    name = unicodedata.normalize("NFC", str(text)).strip() if isinstance(text, str | int) else ""
    if not name:
        raise InputError(f"{place}: a class has no name")
    return name
