"""What a run stores: checkpoints while it runs, and then its weights and its record."""

import hashlib
import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcb_models.errors import log
from pcb_models.files import Format
from pcb_models.inspection.bundle import TRAINED_ON
from pcb_models.lineage import Lineage
from pcb_models.training.history import LogEntry

if TYPE_CHECKING:  # slow to import, and most readers of a record need neither
    from pipelines.services.mlflow.tracking import TrackedRun
    from pipelines.services.storage.stores import Store
    from pipelines.workspace import Workspace

FORMAT = Format()
RECORD, WEIGHTS = "training.json", "weights.safetensors"
CHECKPOINTS_KEPT = 2


@dataclass(frozen=True)
class Record:
    """What a finished run says about itself, beside its weights."""

    name: str
    identity: str
    config: dict[str, Any]  # a ModelConfig
    settings: dict[str, Any]  # MLflow's parameters
    lineage: Lineage
    seconds: float
    best_step: int
    history: list[LogEntry]
    weights_sha256: str

    def encode(self) -> bytes:
        content = asdict(self) | {"history": [entry.as_json() for entry in self.history]}
        return json.dumps(FORMAT.stamped(content), indent=1).encode()

    @classmethod
    def read(cls, folder: Path) -> "Record":
        content = FORMAT.read(folder / RECORD)
        history = [LogEntry.from_json(row) for row in content.pop("history")]
        return cls(history=history, lineage=Lineage(**content.pop("lineage")), **content)

    def track(self, workspace: "Workspace") -> "TrackedRun":
        """Return its MLflow run, complete; also in a store that has never seen it."""
        from pipelines.services.mlflow.tracking import TrackedRun

        run = TrackedRun(
            workspace, self.identity, run_name(self.name, self.settings, self.identity)
        )
        run.describe(self.settings, self.lineage)
        run.log_history(self.history)
        run.set_status("FINISHED")
        return run


def run_name(model: str, settings: dict[str, Any], identity: str) -> str:
    """Return a name that tells a run from its neighbours in MLflow's list."""
    steps, seed = settings.get("train.steps"), settings.get("train.seed")
    return (
        f"{model}, {steps} steps, seed {seed}, {identity[:6]}"
        if steps
        else f"{model}, {identity[:6]}"
    )


def store_result(store: "Store", key: str, weights: bytes, record: Record) -> None:
    store.write(f"results/{key}/{WEIGHTS}", weights)
    store.write(f"results/{key}/{RECORD}", record.encode())  # last: it vouches for the weights


def fetch_result(store: "Store", key: str, folder: Path, seen: set[str]) -> bool:
    """Copy a finished run's weights and record into a folder, if the store has them undamaged.

    Beside them go `seen`: the digests of the images that its pretrained model has trained on.
    """
    record = store.read(f"results/{key}/{RECORD}")
    weights = store.read(f"results/{key}/{WEIGHTS}") if record else None
    if not (record and weights):
        return False
    if hashlib.sha256(weights).hexdigest() != json.loads(record)["weights_sha256"]:
        log.warning("the stored weights of run %s are damaged", key)
        return False
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / RECORD).write_bytes(record)
    (folder / TRAINED_ON).write_text("\n".join(sorted(seen)))
    return True


class Checkpoints:
    """A run's newest checkpoints. Each has its digest in its name."""

    def __init__(self, store: "Store", identity: str) -> None:
        self.store = store
        self.folder = f"checkpoints/{identity}"
        self.writer = ThreadPoolExecutor(1)
        self.writes: list[Future[None]] = []

    def newest(self) -> bytes | None:
        for key in reversed(self.store.keys(self.folder)):
            content = self.store.read(key)
            if content is not None and key.endswith(_suffix(content)):
                return content
            log.warning("%s is damaged; falling back to the checkpoint before it, if any", key)
            self.store.delete(key)
        return None

    def save(self, step: int, content: bytes) -> None:
        """Write in the background, so an outage does not stop training. Only the newest waits."""
        self.writes = [write for write in self.writes if not write.cancel()]
        while self.writes and self.writes[0].done():
            self.writes.pop(0).result()
        self.writes.append(self.writer.submit(self._write, step, content))

    def clear(self) -> None:
        self.writer.shutdown(cancel_futures=True)
        for key in self.store.keys(self.folder):
            self.store.delete(key)

    def _write(self, step: int, content: bytes) -> None:
        self.store.write(f"{self.folder}/{step:09}{_suffix(content)}", content)
        for key in self.store.keys(self.folder)[:-CHECKPOINTS_KEPT]:
            self.store.delete(key)


def _suffix(content: bytes) -> str:
    return f"-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
