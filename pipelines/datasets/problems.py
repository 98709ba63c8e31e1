"""What is wrong with a data set. All of it is collected, so that one pass shows everything."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pcb_models.errors import InputError

Severity = Literal["error", "warning"]

KINDS: dict[str, tuple[Severity, str]] = {
    "no-labels": ("error", "export the labels into the folder, in a format of docs/data.md"),
    "bad-labels": ("error", "correct the file, or export it again"),
    "missing-image": ("error", "put the image back, or remove its labels"),
    "broken-image": ("error", "replace the image, or remove it with its labels"),
    "labelled-twice": ("error", "keep one of the two"),
    "size-mismatch": ("error", "use the image that was labelled, turned as it was then"),
    "bad-box": ("error", "redraw or delete the box"),
    "class-spelling": ("error", "use one spelling in all label files"),
    "bad-name": ("error", "rename it, for DVC and Git cannot store that name"),
    "bad-reference": ("error", "give each image exactly one reference"),
    "mixed-depths": ("error", "save all 16-bit files with the same depth"),
    "dark-image": ("warning", "it is nearly black; convert it if it is from another camera"),
    "missing-reference": ("warning", "add it, or train with data.reference: none"),
    "box-over-edge": ("warning", "it is cut at the edge; redraw it if that is wrong"),
    "repeated-box": ("warning", "it counts once; delete the other"),
    "unlabelled-image": (
        "warning",
        "it is left out; label it, or list it with no box if it is clean",
    ),
    "listed-image": ("warning", "put the image back, or remove it from the list"),
    "moved-image": ("warning", "it has that name in another folder; check that it is the same"),
    "other-file": ("warning", "it is taken for no label file; correct it if it is one"),
    "replaced-labels": ("warning", "the later labels count"),
    "duplicate-image": ("warning", "remove it; a copy across a split is kept out of the score"),
    "class-missing": ("warning", "label more of this class, or it has no score there"),
    "assumed": ("warning", "change the labels if that is not what you meant"),
}


class Problem(NamedTuple):
    kind: str
    severity: Severity
    message: str  # starts with the file
    remedy: str


class Fault(InputError):
    """A problem of a particular kind, which ends the reading of one file or record."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Problems(list[Problem]):
    def add(self, kind: str, message: str) -> None:
        self.append(Problem(kind, KINDS[kind][0], message, KINDS[kind][1]))

    @contextlib.contextmanager
    def noting(self, kind: str = "bad-labels") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(getattr(error, "kind", kind), str(error))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self if problem.severity == "error"]

    def by_kind(self) -> dict[str, list[Problem]]:
        """Errors first; within a kind by file, without repeats."""
        kinds = {kind: sorted({p for p in self if p.kind == kind}) for kind in KINDS}
        return {kind: same for kind, same in kinds.items() if same}

    def notes(self) -> list[str]:
        """One line for each kind of warning, and for each thing assumed."""
        lines = []
        for kind, (first, *more) in self.by_kind().items():
            if kind == "assumed":
                lines += [problem.message for problem in (first, *more)]
            elif first.severity == "warning":
                count = f" (and {len(more)} more)" if more else ""
                lines.append(f"{first.message}{count}; {first.remedy}")
        return lines
