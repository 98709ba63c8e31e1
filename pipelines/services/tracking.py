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
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pipelines.record import Record
from pipelines.workspace import Workspace

IDENTITY_TAG = "pcb.identity"


def tracking_uri(workspace: Workspace) -> str:
    local = quote(str((workspace.root / "mlflow.db").resolve()))
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local}"


def connect(workspace: Workspace) -> MlflowClient:
    uri = tracking_uri(workspace)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def relocated(workspace: Workspace, artifacts: str) -> str:
    """MLflow stores absolute paths, which go stale when a workspace is moved or copied."""
    _, marker, below = artifacts.rpartition("/mlruns/")
    if os.environ.get("MLFLOW_TRACKING_URI") or not (marker and artifacts.startswith("file:")):
        return artifacts
    return f"{(workspace.root / 'mlruns').resolve().as_uri()}/{below}"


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
        found = self.client.search_runs([experiment], f"tags.`{IDENTITY_TAG}` = '{identity}'")
        tags = {IDENTITY_TAG: identity}
        run = found[0] if found else self.client.create_run(experiment, tags=tags, run_name=name)
        self.id: str = run.info.run_id
        self.artifacts = relocated(workspace, run.info.artifact_uri)
        self._steps = {metric.step for metric in self.client.get_metric_history(self.id, "loss")}

    def _experiment(self, workspace: Workspace) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "pcb-defects")
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        # A server chooses its own place; a database's default would be the current folder.
        served = tracking_uri(workspace).startswith("http")
        place = None if served else (workspace.root / "mlruns").resolve().as_uri()
        return self.client.create_experiment(name, place)

    def describe(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        """Parameters can never change, so whatever a restart might change must be a tag."""
        self.client.log_batch(
            self.id,
            params=[Param(key, str(value)) for key, value in params.items()],
            tags=[RunTag(key, str(value)) for key, value in tags.items()],
        )

    def log_history(self, history: list[dict[str, float]]) -> None:
        """Skips steps that it has, which a resumed run reports again."""
        new = {int(row["step"]): row for row in history if row["step"] not in self._steps}
        self._log(
            [(k, v, step) for step, row in new.items() for k, v in row.items() if k != "step"]
        )
        self._steps |= new.keys()

    def log_scores(self, scores: dict[str, Any]) -> None:
        """Under `final/`, apart from the curves."""
        logged = self.client.get_run(self.id).data.metrics
        new = flat_metrics(scores, "final").items() - logged.items()
        self._log([(key, value, 0) for key, value in new])

    def upload(self, folder: Path, name: str) -> str:
        get_artifact_repository(self.artifacts, self.client.tracking_uri).log_artifacts(
            str(folder), name
        )
        return f"{self.artifacts}/{name}"

    def nest_under(self, parent: "Run") -> None:
        self.client.set_tag(self.id, "mlflow.parentRunId", parent.id)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.client.update_run(self.id, "RUNNING")
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt)
            self.client.set_terminated(self.id, "KILLED" if stopped else "FAILED")
            raise
        self.client.set_terminated(self.id)

    def _log(self, values: list[tuple[str, float, int]]) -> None:
        now = int(time.time() * 1000)
        if values:
            self.client.log_batch(
                self.id, [Metric(key, value, now, step) for key, value, step in values]
            )


def finished_run(workspace: Workspace, record: Record, name: str | None = None) -> Run:
    """The record's run, complete; also in a store that has never seen it."""
    run = Run(workspace, record.identity, name or record.name)
    run.describe(record.settings, record.lineage)
    run.log_history(record.history)
    if run.client.get_run(run.id).info.status != "FINISHED":
        run.client.set_terminated(run.id)
    return run
