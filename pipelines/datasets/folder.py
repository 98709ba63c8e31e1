"""The files of a data folder. Labels can only name what is listed here, so nothing outside it."""

import re
from collections import defaultdict
from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.inspection.images import is_image, list_files
from pcb_models.inspection.references import nearest
from pipelines.datasets.model import Side

LARGEST_LABEL_FILE = 2**30
SIDE_WORDS: dict[str, Side] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Folder:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root}: no such folder")
        self.root = root
        self.files = list_files(root)
        self.images = [file for file in self.files if is_image(file)]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[image.stem.casefold()].append(image)

    def with_suffix(self, suffix: str) -> list[Path]:
        found = [file for file in self.files if file.suffix.lower() == suffix]
        for file in found:
            if file.stat().st_size > LARGEST_LABEL_FILE:
                raise InputError(f"{file}: larger than the limit of 1 GiB for a label file")
        return found

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def has_image(self, stem: str) -> bool:
        return stem.casefold() in self._by_stem

    def image(self, name: str, source: Path) -> str:
        """The image that a label file means by a name, which may be a dead path."""
        named = Path(name.replace("\\", "/"))
        stem = named.stem if is_image(named) else named.name
        candidates = self._by_stem.get(stem.casefold(), [])
        if is_image(named):
            candidates = [c for c in candidates if c.suffix.lower() == named.suffix.lower()]
        if not candidates:
            raise InputError(f"{source}: its image {name} is not in {self.root}")
        exact = [path for path in (source.parent / named, self.root / named) if path in candidates]
        return self.relative(exact[0] if exact else nearest(candidates, source / named))

    def side(self, source: Path) -> Side | None:
        """The split that a label file's path names; the word nearest its end decides."""
        words = re.findall("[a-z]+", self.relative(source).lower())
        return next((SIDE_WORDS[word] for word in reversed(words) if word in SIDE_WORDS), None)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that are not blank."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
