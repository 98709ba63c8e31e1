"""Trains with Ray Train, and keeps the run's curves in MLflow."""

import shutil
from pathlib import Path

from pipelines.job import Job
from pipelines.lineage import lineage
from pipelines.params import Params
from pipelines.progress import training_bar
from pipelines.record import Record
from pipelines.services.ray_training import train
from pipelines.services.tracking import Run, finished_run
from pipelines.workspace import Workspace

REPORTS_PER_WRITE = 5  # a write to MLflow takes a core from training for a moment


def run(workspace: Workspace, params: Params) -> None:
    job = Job.plan(params, workspace.prepared)
    result = workspace.state / "results" / job.identity
    if result.exists():
        print(f"run {job.identity} has been trained before, with this data, code and settings")
    else:
        _train(workspace, job, params.train.workers, result)
    finished_run(workspace, Record.read(result))
    shutil.copytree(result, workspace.trained, dirs_exist_ok=True)


def _train(workspace: Workspace, job: Job, workers: int, result: Path) -> None:
    origin, recipe = lineage(workspace, job.prepared.generated), job.recipe
    tracked = Run(workspace, job.identity, job.name)
    tracked.describe(job.settings(), origin | {"workers": workers})
    data = " of generated boards" if job.prepared.generated else ""
    print(f"{job.name}: {recipe.steps} steps on {recipe.batch} samples of {recipe.crop} px{data}")
    storage = workspace.state / "checkpoints"
    history: list[dict[str, float]] = []
    with tracked.running(), training_bar(job.name, recipe.steps) as show:

        def listen(metrics: dict[str, float]) -> None:
            show(metrics)
            history.append(metrics)
            if len(history) % REPORTS_PER_WRITE == 0:
                tracked.log_history(history)

        checkpoint = train(job, workers, storage, listen)
    job.write_result(checkpoint, origin, result)
    shutil.rmtree(storage / job.identity)
