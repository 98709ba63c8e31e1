"""`pcb study`."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pcb_models.errors import InputError
from pcb_models.formats import file_digest, json_digest, read_json
from pipelines.commands.workspaces import dvc, link_command, provide_data
from pipelines.datasets import prepared
from pipelines.fingerprint import code_digest
from pipelines.job import Job
from pipelines.lineage import lineage
from pipelines.params import Params, load_params, read_yaml
from pipelines.record import Record
from pipelines.services.ray_tasks import run_all
from pipelines.services.tracking import Run, finished_run
from pipelines.stages import augment
from pipelines.studies.definition import Trial, load_study
from pipelines.studies.report import Results, write_report
from pipelines.studies.trial import DONE, run_trial
from pipelines.workspace import Workspace


class Planned(NamedTuple):
    trial: Trial
    job: Job
    workspace: Workspace  # with this trial's own folders

    @property
    def result(self) -> Path:
        return self.workspace.reports / DONE


def study(workspace: Workspace, path: Path) -> None:
    load_params(workspace.params)
    definition, trials = load_study(path, read_yaml(workspace.params))
    link_command(workspace)
    provide_data(workspace, None)
    if dvc(workspace, "repro", "--quiet", "split"):
        raise InputError("the study needs the stages up to split, and they failed")
    plans = [_plan(Workspace.at(workspace.root.resolve()), trial) for trial in trials]

    identity = json_digest([path.stem, [str(plan.result.parent.name) for plan in plans]])[:16]
    parent = Run(workspace, identity, f"study {path.stem}")
    with parent.running():
        failures = _run(plans, parent)
        unfinished = {plan.trial.variant for plan in plans if not plan.result.exists()}
        results: Results = {name: [] for name in definition.variants if name not in unfinished}
        for plan in plans:
            if plan.trial.variant in results:
                results[plan.trial.variant].append(read_json(plan.result))
        if definition.baseline in results:
            folder = workspace.reports / "studies" / path.stem
            print("\n" + write_report(folder, results, definition.baseline, definition.seeds))
            parent.upload(folder, "study")
            print(f"The table, the plot and every figure are in {folder}")
        if failures:
            raise InputError(f"left out of the study: {'; '.join(failures)}")


def _plan(workspace: Workspace, trial: Trial) -> Planned:
    """Folders are named by what they depend on, so studies share whatever they have in common."""
    store, manifest = workspace.state / "studies", file_digest(workspace.manifest)
    workspace = _with_data(workspace, trial.params, store, manifest)
    job = Job.plan(trial.params, workspace.prepared)
    scoring = [manifest, trial.params.evaluate.model_dump(), code_digest(run_trial.__module__)]
    folder = store / job.identity
    scored = folder / json_digest([job.identity, scoring])[:16]
    own = dataclasses.replace(
        workspace, trained=folder / "trained", bundle=scored / "bundle", reports=scored
    )
    return Planned(trial, job, own)


def _with_data(workspace: Workspace, params: Params, store: Path, manifest: str) -> Workspace:
    settings: list[Any] = [
        params.data.model_dump(),
        params.augment.model_dump(),
        params.train.recipe,
    ]
    key = json_digest([manifest, settings, code_digest(augment.__name__)])[:16]
    workspace = dataclasses.replace(workspace, prepared=store / f"data-{key}")
    if not (workspace.prepared / prepared.FILE).exists():
        augment.run(workspace, params)
    return workspace


def _run(plans: list[Planned], parent: Run) -> list[str]:
    """Trains what is not done yet. Returns the failures, which do not stop the others."""
    origin = lineage(plans[0].workspace, plans[0].job.prepared.generated)

    def log(plan: Planned) -> None:
        name, metrics = f"{plan.trial.variant}, seed {plan.trial.seed}", read_json(plan.result)
        record = Record.read(plan.workspace.trained)
        nested = dataclasses.replace(record, identity=json_digest([parent.id, name])[:16])
        child = finished_run(plan.workspace, nested, name)
        child.nest_under(parent)
        child.log_scores(metrics)
        print(f"{name}: validation AP {100 * metrics['validation']['ap']:.1f}")

    # Two variants may turn out to be the same run.
    pending = list({plan.result: plan for plan in plans if not plan.result.exists()}.values())
    print(f"{len(plans)} trials, {len(pending)} to run")
    for plan in plans:
        if plan.result.exists():
            log(plan)
    calls = [partial(run_trial, p.workspace, p.trial.params, p.job, origin) for p in pending]
    failures = []
    with contextlib.closing(run_all(calls)) as ends:
        for index, error in ends:
            ended = pending[index]
            if error:
                failures.append(f"variant {ended.trial.variant}, seed {ended.trial.seed}: {error}")
                continue
            for plan in plans:
                if plan.result == ended.result:
                    log(plan)
    return failures
