"""What a user asks to have trained. It travels to a cluster as JSON."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pcb_models.formats import json_digest
from pipelines.datasets.prepared import Prepared
from pipelines.fingerprint import code_digest
from pipelines.params import PLACEMENT, Params
from pipelines.services.storage import Store
from pipelines.training.record import FILE, WEIGHTS
from pipelines.training.sites import Site
from pipelines.training.starting import Start

TRAINING_CODE = (
    "pcb_models.training.loop",
    "pcb_models.training.transfer",
    "pipelines.evaluation.coco",
)


class Request(BaseModel):
    params: Params
    site: Site
    lineage: dict[str, Any]
    start: Start | None = None


def request_key(params: Params, prepared: Prepared, start: Start | None) -> str:
    """Data, code and settings; not workers or hardware."""
    model = [params.model.name, asdict(params.model.architecture)]
    data = [asdict(prepared), list(prepared.classes)]
    code = [code_digest(module) for module in TRAINING_CODE]
    settings = params.train.model_dump(exclude=PLACEMENT) | {"init": start and start.sha256}
    return json_digest([model, settings, data, code])[:16]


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
