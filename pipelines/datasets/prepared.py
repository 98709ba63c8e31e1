"""The description that lies beside the training and validation shards."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pcb_models.formats import read_versioned, write_json
from pcb_models.inspection.preprocessing import Preprocessing

FORMAT = 1
FILE = "prepared.json"


@dataclass(frozen=True)
class Prepared:
    classes: dict[str, int]
    preprocessing: Preprocessing
    generated: bool
    digests: list[str]  # of the training shards, then of the validation shards

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Prepared":
        content = read_versioned(folder / FILE, FORMAT)
        return cls(preprocessing=Preprocessing(**content.pop("preprocessing")), **content)
