"""What a finished training run says about itself, beside its weights."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pcb_models.formats import read_versioned, write_json

FORMAT = 1
FILE, WEIGHTS = "training.json", "weights.safetensors"


@dataclass(frozen=True)
class Record:
    name: str
    identity: str
    config: dict[str, Any]
    settings: dict[str, Any]
    lineage: dict[str, Any]
    seconds: float
    best_step: int
    history: list[dict[str, float]]

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Record":
        return cls(**read_versioned(folder / FILE, FORMAT))
