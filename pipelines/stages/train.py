"""Trains with Ray Train, here or as a job on the cluster, and keeps the run's curves in MLflow."""

from pcb_models.errors import InputError, log
from pipelines.datasets.manifest import read_manifest
from pipelines.params import Params
from pipelines.services.mlflow.tracking import check_artifact_location
from pipelines.training.anomalies import train_memory
from pipelines.training.artifacts import Record, fetch_result
from pipelines.training.launch import Launcher, drive_training
from pipelines.training.spec import fetch_pretrained, specify_run
from pipelines.workspace import Workspace


def run(workspace: Workspace, params: Params) -> None:
    check_artifact_location(workspace)
    dataset = read_manifest(workspace.manifest)
    if params.anomaly.use == "beside" or not dataset.trains_a_detector:
        train_memory(workspace, dataset, params)  # first, for its download may fail
    if dataset.trains_a_detector:
        _train_detector(workspace, params)
    Record.read(workspace.trained).track(workspace)


def _train_detector(workspace: Workspace, params: Params) -> None:
    launcher = Launcher(workspace)
    pretrained, seen = fetch_pretrained(workspace, params, launcher.store)
    spec = specify_run(workspace, params, pretrained, seen)
    if fetch_result(launcher.store, spec.key, workspace.trained, seen):
        log.info("run %s has been trained before, with this data, code and settings", spec.key)
    else:
        launcher.execute(drive_training, launcher.publish(spec), spec.key)
        if not fetch_result(launcher.store, spec.key, workspace.trained, seen):
            raise InputError(f"run {spec.key} left no result; do the nodes use another S3 server?")
