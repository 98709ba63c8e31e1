"""One trial, by the pipeline's own loop and stages, in a folder that lets it resume."""

import shutil
from typing import Any

from pcb_models.formats import read_json, write_json
from pipelines.job import Job
from pipelines.params import Params
from pipelines.stages import evaluate, export
from pipelines.swap import replace_folder
from pipelines.workspace import Workspace

DONE = "done.json"


def run_trial(workspace: Workspace, params: Params, job: Job, lineage: dict[str, Any]) -> None:
    if not workspace.trained.exists():
        _train(workspace, job, lineage)
    export.run(workspace, params)
    evaluate.run(workspace, params)
    write_json(workspace.reports / DONE, read_json(workspace.reports / "metrics.json"))


def _train(workspace: Workspace, job: Job, lineage: dict[str, Any]) -> None:
    checkpoint = workspace.trained.with_name("checkpoint")
    partial = checkpoint.with_suffix(".partial")
    trainer = job.trainer()
    if checkpoint.exists():
        trainer.load(checkpoint)
    for report in trainer.run():
        if report.save:
            partial.mkdir(parents=True, exist_ok=True)
            trainer.save(partial)
            replace_folder(partial, checkpoint)
    job.write_result(checkpoint, lineage, workspace.trained)
    shutil.rmtree(checkpoint)
