"""What studies and tuning share: their trials' settings, data, specifications and MLflow runs."""

from dataclasses import replace
from typing import Any, NamedTuple

from pcb_models.errors import InputError, log
from pcb_models.files import file_digest, json_digest
from pcb_models.lineage import Lineage
from pcb_models.training.history import LogEntry
from pipelines.fingerprint import source_digests
from pipelines.operations.data import provide_data
from pipelines.operations.workspaces import link_command, run_dvc
from pipelines.params import Params
from pipelines.services.mlflow.tracking import TrackedRun
from pipelines.services.storage.stores import Store
from pipelines.stages import augment
from pipelines.training import prepared
from pipelines.training.spec import RunSpec, fetch_pretrained, specify_run
from pipelines.workspace import Workspace

Settings = dict[str, dict[str, Any]]  # sections of params.yaml


class Trial(NamedTuple):
    spec: RunSpec
    workspace: Workspace  # with this trial's prepared data
    seen: set[str]  # images that it is not scored on


def override(base: Settings, *layers: Settings) -> Settings:
    """Lay settings over the workspace's own, key by key."""
    changes = _merge(*layers)
    settings = _merge(base, changes)
    if "name" in changes.get("model", {}):  # the workspace's switches belong to its own model
        settings["model"] = changes["model"]
    if "steps" in changes.get("train", {}):  # and its epochs would overrule the steps
        settings["train"]["epochs"] = changes["train"].get("epochs")
    return settings


def _merge(*layers: Settings) -> Settings:
    merged: Settings = {}
    for layer in layers:
        for section, values in layer.items():
            merged[section] = merged.get(section, {}) | values
    return merged


def update_split(workspace: Workspace) -> Workspace:
    """Run the stages up to `split`. Returns the workspace with absolute paths, for workers."""
    link_command(workspace)
    provide_data(workspace, None)
    if run_dvc(workspace, "repro", "--quiet", "split"):
        raise InputError("the trials need the stages up to split, and they failed")
    return Workspace.at(workspace.root.resolve())


def plan_trials(workspace: Workspace, settings: list[Params], store: Store) -> list[Trial]:
    """Prepare each trial's data. All are scored on the images that no `train.init` has seen."""
    if any(params.anomaly.use == "beside" for params in settings):
        log.warning("trials train and score the detector alone, without its anomaly check")
    if any(params.train.minutes for params in settings):
        log.warning("trials share the machine, so they go by train.steps and not by train.minutes")
        settings = list(map(_without_minutes, settings))
    places = [(_with_data(workspace, params), params) for params in settings]
    starts = [fetch_pretrained(place, params, store) for place, params in places]
    seen = set[str]().union(*(trained_on for _, trained_on in starts))
    return [
        Trial(specify_run(place, params, pretrained, seen), place, seen)
        for (place, params), (pretrained, _) in zip(places, starts, strict=True)
    ]


def _without_minutes(params: Params) -> Params:
    """Else a trial's result would be stored, and reused, as that of the run that fits the time."""
    return params.model_copy(update={"train": params.train.model_copy(update={"minutes": None})})


def _with_data(workspace: Workspace, params: Params) -> Workspace:
    """Run `augment` into a folder that is named by its inputs, so that trials can share it."""
    settings = [
        params.data.model_dump(mode="json"),
        params.augment.model_dump(),
        params.train.recipe,
    ]
    key = json_digest([file_digest(workspace.manifest), settings, source_digests(augment.__name__)])
    workspace = replace(workspace, prepared=workspace.state / "studies" / f"data-{key[:16]}")
    if not (workspace.prepared / prepared.FILE).exists():
        augment.run(workspace, params)
    return workspace


def track_trial(
    parent: TrackedRun,
    name: str,
    settings: dict[str, Any],
    lineage: Lineage,
    history: list[LogEntry],
) -> TrackedRun:
    """Log a trial as a child of its study's or search's MLflow run."""
    run = parent.child(name)
    run.describe(settings, lineage)
    run.log_history(history)
    return run
