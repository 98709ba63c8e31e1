"""MLflow runs: one per training identity, with one value per metric and step."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pcb_models.errors import InputError
from pipelines.training.record import History, Record
from pipelines.workspace import Workspace

IDENTITY_TAG = "pcb.identity"


def tracking_uri(workspace: Workspace) -> str:
    local = quote(str((workspace.home / "mlflow.db").resolve()))
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local}"


def connect(workspace: Workspace) -> MlflowClient:
    uri = tracking_uri(workspace)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def probe_tracking(workspace: Workspace) -> str:
    """Answers at once, where MLflow would retry for minutes."""
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10")
    try:
        connect(workspace).search_experiments(max_results=1)
    except MlflowException as error:
        raise InputError(
            f"{error.message[:200]}; check MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, and that the server's --allowed-hosts has this name"
        ) from None
    return tracking_uri(workspace)


def relocated(workspace: Workspace, artifacts: str) -> str:
    """MLflow stores absolute paths, which go stale when a workspace is moved or copied."""
    _, marker, below = artifacts.rpartition("/mlruns/")
    if os.environ.get("MLFLOW_TRACKING_URI") or not (marker and artifacts.startswith("file:")):
        return artifacts
    return f"{(workspace.home / 'mlruns').resolve().as_uri()}/{below}"


def metric_key(*parts: str) -> str:
    """Spells out what MLflow rejects, so that two class names never share a key."""

    def spelt(part: str) -> str:
        return "".join(c if c.isalnum() or c in "_-" else f" {ord(c):x} " for c in part)

    return "/".join(map(spelt, parts))


def flat_metrics(tree: dict[str, Any], *path: str) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= flat_metrics(value, *path, name)
        elif isinstance(value, int | float):
            flat[metric_key(*path, name)] = float(value)
    return flat


class Run:
    """Finds the run of an identity, or starts it."""

    def __init__(self, workspace: Workspace, identity: str, name: str) -> None:
        self.client = connect(workspace)
        experiment = self._experiment(workspace)
        query = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        found = self.client.search_runs([experiment], query, order_by=["start_time"])
        tags = {IDENTITY_TAG: identity}
        run = found[0] if found else self.client.create_run(experiment, tags=tags, run_name=name)
        self.id: str = run.info.run_id
        self.artifacts = relocated(workspace, run.info.artifact_uri)
        self._logged = {
            (key, metric.step)
            for key in run.data.metrics
            if not key.startswith("final/")
            for metric in self.client.get_metric_history(self.id, key)
        }

    def _experiment(self, workspace: Workspace) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "pcb-defects")
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        # A server chooses its own place; a database's default would be the current folder.
        served = tracking_uri(workspace).startswith("http")
        place = None if served else (workspace.home / "mlruns").resolve().as_uri()
        return self.client.create_experiment(name, place)

    def describe(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        """Parameters can never change, so whatever a restart might change must be a tag."""
        self.client.log_batch(
            self.id,
            params=[Param(key, str(value)) for key, value in params.items()],
            tags=[RunTag(key, str(value)) for key, value in tags.items()],
        )

    def log_history(self, history: History) -> None:
        """Skips what it has, which a resumed run reports again."""
        new: dict[tuple[str, int], Metric] = {}
        for row in history:
            step, when = int(row["step"]), int(1000 * row["time"])
            for key in row.keys() - {"step", "time"}:
                if (key, step) not in self._logged:
                    new[key, step] = Metric(key, row[key], when, step)
        self.client.log_batch(self.id, list(new.values()))
        self._logged |= new.keys()

    def log_scores(self, scores: dict[str, Any]) -> None:
        """Under `final/`, apart from the curves."""
        logged, now = self.client.get_run(self.id).data.metrics, int(1000 * time.time())
        new = flat_metrics(scores, "final").items() - logged.items()
        self.client.log_batch(self.id, [Metric(key, value, now, 0) for key, value in new])

    def upload(self, path: Path, name: str) -> str:
        """Puts a file, or a folder's files, into the run's folder of that name."""
        store = get_artifact_repository(self.artifacts, self.client.tracking_uri)
        (store.log_artifacts if path.is_dir() else store.log_artifact)(str(path), name)
        return f"{self.artifacts}/{name}"

    def nest_under(self, parent: "Run") -> None:
        self.client.set_tag(self.id, "mlflow.parentRunId", parent.id)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.set_status("RUNNING")
        try:
            yield
        except BaseException as error:
            self.set_status(status_after(error))
            raise
        self.set_status(status_after(None))


def status_after(error: BaseException | None) -> str:
    return "FAILED" if isinstance(error, Exception) else "KILLED" if error else "FINISHED"


def finished_run(workspace: Workspace, record: Record, name: str | None = None) -> Run:
    """The record's run, complete; also in a store that has never seen it."""
    run = Run(workspace, record.identity, name or record.name)
    run.describe(record.settings, record.lineage)
    run.log_history(record.history)
    if run.client.get_run(run.id).info.status != "FINISHED":
        run.set_status("FINISHED")
    return run
