"""What a user asks to have trained. It travels to a cluster as JSON."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipelines.params import Params
from pipelines.services.storage import Store
from pipelines.training.record import FILE, WEIGHTS
from pipelines.training.sites import Site
from pipelines.training.starting import Start


class Request(BaseModel):
    params: Params
    site: Site
    lineage: dict[str, Any]
    start: Start | None = None
    left_out: list[int] = []  # validation examples that a starting model has trained on


def collect_result(store: Store, key: str, folder: Path) -> bool:
    """Copies a finished run's weights and record, if the store has them whole."""
    record = store.read(f"results/{key}/{FILE}")
    weights = record and store.read(f"results/{key}/{WEIGHTS}")
    if not (record and weights):
        return False
    if hashlib.sha256(weights).hexdigest() != json.loads(record)["weights_sha256"]:
        print(f"note: the stored weights of run {key} are damaged")
        return False
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / FILE).write_bytes(record)
    return True
