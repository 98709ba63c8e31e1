"""MLflow runs: one for each identity, with one value for each metric and step."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote as quote_word
from typing import Any
from urllib.parse import quote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pcb_models.errors import InputError, log
from pcb_models.files import json_digest
from pcb_models.lineage import Lineage
from pcb_models.training.history import LogEntry
from pipelines.workspace import Workspace

IDENTITY_TAG = "pcb.identity"
CONTEXT_TAG = "mlflow.data.context"
LOCAL_SCHEMES, SHARED_DATABASES = ("sqlite", "file"), ("postgresql", "mysql", "mssql")
WRITE_EVERY_SECONDS = 5  # a write takes a core from training for a moment
LAST_WRITE_SECONDS = 10  # what is missing after that is filled in from the training record


def tracking_uri(workspace: Workspace) -> str:
    database = quote(str((workspace.home / "mlflow.db").resolve()))
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"


def connect(workspace: Workspace) -> MlflowClient:
    uri = tracking_uri(workspace)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def probe_tracking(workspace: Workspace) -> str:
    """Check that MLflow answers, without its minutes of retries. Returns the URI."""
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10")
    try:
        connect(workspace).search_experiments(max_results=1)
    except MlflowException as error:
        raise InputError(
            f"{error.message[:200]}; check MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, and that the server's --allowed-hosts has this name"
        ) from error
    check_artifact_location(workspace)
    return tracking_uri(workspace)


def check_artifact_location(workspace: Workspace) -> None:
    """A shared database has no place for files, and MLflow would leave them on this machine."""
    if _scheme(workspace) not in SHARED_DATABASES:
        return
    name = _experiment_name()
    if not (experiment := connect(workspace).get_experiment_by_name(name)):
        raise InputError(
            "MLFLOW_TRACKING_URI is a database, so models would stay on this machine. Use a "
            f"server, or say where they go: mlflow experiments create -n {quote_word(name)} -l URI"
        )
    if urlsplit(experiment.artifact_location).scheme in ("", "file"):
        folder = experiment.artifact_location
        log.warning("models go to %s; others can read them only if they share that folder", folder)


def _scheme(workspace: Workspace) -> str:
    """Return such as "postgresql", without its driver. A bare "databricks" counts as one too."""
    uri = tracking_uri(workspace)
    return "file" if uri.startswith(("/", ".")) else re.split("[+:]", uri)[0]


def _experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", "pcb-defects")


def relocate(workspace: Workspace, artifact_uri: str) -> str:
    """Point a local URI into this workspace: MLflow's absolute paths go stale when it is moved."""
    _, marker, below = artifact_uri.rpartition("/mlruns/")
    if os.environ.get("MLFLOW_TRACKING_URI") or not (marker and artifact_uri.startswith("file:")):
        return artifact_uri
    return f"{(workspace.home / 'mlruns').resolve().as_uri()}/{below}"


def metric_key(*parts: str) -> str:
    """Join the parts, and escape what MLflow rejects. Two class names never share a key."""

    def escape(part: str) -> str:
        return "".join(c if c.isalnum() or c in "_-" else f" {ord(c):x} " for c in part)

    return "/".join(map(escape, parts))


def _flatten(tree: dict[str, Any], *path: str) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= _flatten(value, *path, name)
        elif isinstance(value, int | float):
            flat[metric_key(*path, name)] = float(value)
    return flat


def _status_after(error: BaseException | None) -> str:
    if error is None:
        return "FINISHED"
    return "FAILED" if isinstance(error, Exception) else "KILLED"


class TrackedRun:
    """The MLflow run of an identity. It is created if there is none."""

    def __init__(self, workspace: Workspace, identity: str, name: str) -> None:
        self.workspace = workspace
        self.client = connect(workspace)
        experiment = self._experiment(workspace)
        query = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        found = self.client.search_runs([experiment], query, order_by=["start_time"])
        tags = {IDENTITY_TAG: identity}
        run = found[0] if found else self.client.create_run(experiment, tags=tags, run_name=name)
        self.id: str = run.info.run_id
        self.status: str = run.info.status
        self.artifact_uri = relocate(workspace, run.info.artifact_uri)
        self._logged = {
            (key, metric.step)
            for key in run.data.metrics
            if not key.startswith("final/")
            for metric in self.client.get_metric_history(self.id, key)
        }

    def _experiment(self, workspace: Workspace) -> str:
        if experiment := self.client.get_experiment_by_name(_experiment_name()):
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        check_artifact_location(workspace)
        # A service chooses its own location; for a file, the default would be the current folder.
        is_local = _scheme(workspace) in LOCAL_SCHEMES
        location = (workspace.home / "mlruns").resolve().as_uri() if is_local else None
        return self.client.create_experiment(_experiment_name(), location)

    def describe(self, params: dict[str, Any], lineage: Lineage, **tags: str) -> None:
        """Log parameters, data set and source. What a restart may change must be a tag."""
        tags |= lineage.tags() | {"mlflow.source.name": f"pcb-trainer {lineage.version}"}
        if lineage.commit:
            tags["mlflow.source.git.commit"] = lineage.commit
        self.client.log_batch(
            self.id,
            params=[Param(key, str(value)) for key, value in params.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        source = json.dumps({"path": "data", "md5": lineage.data_hash})
        data = Dataset("data", lineage.data_hash.removesuffix(".dir"), "dvc", source)
        self.client.log_inputs(self.id, [DatasetInput(data, [InputTag(CONTEXT_TAG, "training")])])

    def log_history(self, history: list[LogEntry]) -> None:
        """Log the curves. Points that the run has are skipped: a resumed run repeats some."""
        new = {
            (key, entry.step): Metric(key, value, int(1000 * entry.time), entry.step)
            for entry in history
            for key, value in entry.curves().items()
            if (key, entry.step) not in self._logged
        }
        self.client.log_batch(self.id, list(new.values()))
        self._logged |= new.keys()

    def log_scores(self, scores: dict[str, Any]) -> None:
        """Log every number of a nested mapping under `final/`, apart from the curves."""
        logged = self.client.get_run(self.id).data.metrics
        new = _flatten(scores, "final").items() - logged.items()
        now = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(key, value, now, 0) for key, value in new])

    def upload(self, path: Path, folder: str) -> str:
        """Put a file, or a folder's files, into an artifact folder. Returns that one's URI."""
        store = get_artifact_repository(self.artifact_uri, self.client.tracking_uri)
        send = store.log_artifacts if path.is_dir() else store.log_artifact
        send(str(path), folder)
        return f"{self.artifact_uri}/{folder}"

    def child(self, name: str) -> "TrackedRun":
        child = TrackedRun(self.workspace, json_digest([self.id, name])[:16], name)
        self.client.set_tag(child.id, "mlflow.parentRunId", self.id)
        return child

    def set_status(self, status: str) -> None:
        """Change the status. Setting the same one again would move the run's end time."""
        if status == self.status:
            return
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)
        self.status = status

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.set_status("RUNNING")
        try:
            yield
        except BaseException as error:
            self.set_status(_status_after(error))
            raise
        self.set_status("FINISHED")


class LiveCurves:
    """Writes a run's curves from a thread, so that training never waits for MLflow."""

    def __init__(self, open_run: Callable[[], TrackedRun]) -> None:
        self.open_run = open_run
        self.history: list[LogEntry] = []
        self.status = "RUNNING"
        self.ended = threading.Event()
        self.writer = threading.Thread(target=self._write, daemon=True)

    def __enter__(self) -> None:
        self.writer.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.status = _status_after(error)
        self.ended.set()
        self.writer.join(LAST_WRITE_SECONDS)

    def _write(self) -> None:
        run, sent, warned = None, 0, False
        while True:
            status, new = self.status, self.history[sent:]
            try:
                run = run or self.open_run()
                run.log_history(new)
                sent += len(new)
                run.set_status(status)
            except Exception as error:  # no fault of MLflow may end the training
                run = None  # the write may have arrived, so ask again what the server has
                if not warned:
                    log.warning("MLflow fails (%s); the curves follow later", type(error).__name__)
                warned = True
            if status != "RUNNING":
                return
            self.ended.wait(WRITE_EVERY_SECONDS)
