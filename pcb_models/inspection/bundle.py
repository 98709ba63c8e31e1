"""A bundle: the folder that holds all a line needs of one model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pcb_models.errors import InputError
from pcb_models.formats import file_digest, json_digest, read_versioned, write_json
from pcb_models.inspection.preprocessing import Preprocessing

FORMAT = 1
CARD, WEIGHTS, ONNX = "model.json", "model.safetensors", "model.onnx"


@dataclass(frozen=True)
class Bundle:
    """The content of model.json."""

    name: str
    config: dict[str, Any]  # a ModelConfig, to load the fused weights into
    counts: dict[str, float]  # parameters and GFLOPs
    classes: list[str]
    category_ids: list[int]  # as in the label files
    preprocessing: Preprocessing
    thresholds: dict[str, float]
    lineage: dict[str, Any]
    parity: dict[str, dict[str, float]]
    digests: dict[str, str]

    @property
    def identity(self) -> str:
        """What the model does, not where it came from."""
        settings = [self.classes, asdict(self.preprocessing), self.thresholds]
        return json_digest([self.digests[WEIGHTS], *settings])

    def write(self, folder: Path) -> None:
        write_json(folder / CARD, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        """Also checks the other files against their digests."""
        if not (folder / CARD).is_file():
            raise InputError(f"{folder}: not a model bundle (no {CARD} there)")
        card = read_versioned(folder / CARD, FORMAT)
        try:
            bundle = cls(preprocessing=Preprocessing(**card.pop("preprocessing")), **card)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / CARD}: incomplete ({error})") from None
        for path in (folder / WEIGHTS, folder / ONNX):
            if not path.is_file() or file_digest(path) != bundle.digests.get(path.name):
                raise InputError(f"{path}: missing, or not the file that {CARD} describes")
        return bundle
