"""`pcb study`: variants of params.yaml, each trained with several seeds and scored in full."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from pcb_models.errors import InputError, log
from pcb_models.files import file_digest, json_digest
from pcb_models.training.hardware import gpu_problem
from pipelines.evaluation.metrics import Metrics
from pipelines.experiments.study_report import write_study_report
from pipelines.experiments.trials import (
    Settings,
    Trial,
    override,
    plan_trials,
    track_trial,
    update_split,
)
from pipelines.fingerprint import source_digests
from pipelines.params import Params, Section, Seed, load_params, read_yaml, validate
from pipelines.services.mlflow.tracking import TrackedRun
from pipelines.services.ray.cluster import connect_cluster
from pipelines.services.ray.train import Report
from pipelines.services.ray.tune import TrialEnd, run_trials
from pipelines.services.storage.stores import FolderStore
from pipelines.stages import evaluate, export
from pipelines.training.artifacts import Record, fetch_result
from pipelines.training.spec import RunPlan
from pipelines.training.worker import train_rank
from pipelines.workspace import Workspace


class Study(Section, coerce_numbers_to_str=True):
    """The content of a study file."""

    baseline: str
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    params: Settings = Field({})
    variants: dict[str, Settings]

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        if self.baseline not in self.variants:
            raise ValueError(f"the baseline '{self.baseline}' is not one of the variants")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice")
        for settings in (self.params, *self.variants.values()):
            if "split" in settings or "seed" in settings.get("train", {}):
                raise ValueError("all variants share the workspace's split and the study's seeds")
        return self


def load_study(path: Path, base: Settings) -> tuple[Study, list[tuple[str, Params]]]:
    """Read a study and list its trials: seed by seed, so that an unfinished one has whole pairs."""
    study = validate(Study, read_yaml(path), path)
    trials = []
    for seed in study.seeds:
        for name, variant in study.variants.items():
            settings = override(base, study.params, variant, {"train": {"seed": seed}})
            trials.append((name, validate(Params, settings, f"{path}, variant {name}")))
    return study, trials


@dataclass(frozen=True)
class ScoredTrial:
    """A trial that goes through the pipeline's own training, export and evaluation."""

    variant: str
    plan: RunPlan
    workspace: Workspace
    seen: set[str]

    @classmethod
    def create(cls, variant: str, trial: Trial) -> "ScoredTrial":
        """Give it a folder that is named by its inputs, so that studies resume and share it."""
        plan, workspace = RunPlan.resolve(trial.spec, not gpu_problem()), trial.workspace
        settings = trial.spec.params.model_dump(include={"export", "evaluate"})
        code = source_digests(export.__name__, evaluate.__name__)
        key = json_digest([file_digest(workspace.manifest), sorted(trial.seen), settings, code])
        folder = workspace.state / "studies" / plan.identity / key[:16]
        outputs = {name: folder / name for name in ("trained", "bundle", "analysis", "metrics")}
        return cls(variant, plan, replace(workspace, reports=folder, **outputs), trial.seen)

    @property
    def name(self) -> str:
        return f"{self.variant}, seed {self.plan.spec.params.train.seed}"

    @property
    def is_done(self) -> bool:
        return self.workspace.metrics.exists()

    def run(self, report: Report) -> None:
        spec, store = self.plan.spec, self.plan.spec.site.store()
        if not fetch_result(store, spec.key, self.workspace.trained, self.seen):
            train_rank(self.plan, report)
            fetch_result(store, spec.key, self.workspace.trained, self.seen)
        onnx_only = spec.params.export.model_copy(update={"formats": []})
        export.run(self.workspace, spec.params.model_copy(update={"export": onnx_only}))
        evaluate.run(self.workspace, spec.params)

    def track(self, parent: TrackedRun) -> None:
        record, metrics = Record.read(self.workspace.trained), Metrics.read(self.workspace.metrics)
        run = track_trial(parent, self.name, record.settings, record.lineage, record.history)
        run.log_scores(metrics.as_json())
        run.set_status("FINISHED")
        log.info("%s: validation AP %.1f", self.name, 100 * (metrics.validation.ap or 0))


def run_study(workspace: Workspace, path: Path) -> None:
    """Run the trials that are not done yet, and report on the variants that are complete."""
    load_params(workspace.params)
    study, variants = load_study(path, read_yaml(workspace.params))
    absolute = update_split(workspace)
    planned = plan_trials(absolute, [params for _, params in variants], FolderStore(absolute.state))
    trials = [ScoredTrial.create(name, t) for (name, _), t in zip(variants, planned, strict=True)]
    folders = [trial.workspace.reports.relative_to(absolute.state).as_posix() for trial in trials]
    parent = TrackedRun(workspace, json_digest([path.stem, folders])[:16], f"study {path.stem}")
    with parent.running():
        failures = _run_pending(trials, parent)
        unfinished = {trial.variant for trial in trials if not trial.is_done}
        results = {
            name: [Metrics.read(t.workspace.metrics) for t in trials if t.variant == name]
            for name in study.variants
            if name not in unfinished
        }
        if study.baseline in results:
            folder = workspace.reports / "studies" / path.stem
            log.info("\n%s", write_study_report(folder, results, study.baseline, study.seeds))
            parent.upload(folder, "study")
            log.info("The table, the plot and every figure are in %s", folder)
        if failures:
            raise InputError(f"left out of the study: {'; '.join(failures)}")


def _run_pending(trials: list[ScoredTrial], parent: TrackedRun) -> list[str]:
    """Return the failures, which do not stop the other trials."""
    # Two variants may turn out to be the same run.
    pending = list({t.workspace.reports: t for t in trials if not t.is_done}.values())
    log.info("%d trials, %d to run", len(trials), len(pending))
    for trial in trials:
        if trial.is_done:
            trial.track(parent)
    failures = []

    def on_end(index: int, end: TrialEnd) -> None:
        if end.error:
            failures.append(f"variant {pending[index].name}: {end.error}")
            return
        for trial in trials:
            if trial.workspace.reports == pending[index].workspace.reports:
                trial.track(parent)

    if pending:
        with connect_cluster() as cluster:
            work = [(trial.run, trial.plan.recipe.steps) for trial in pending]
            run_trials(work, cluster, on_end, stop_early=False)
    return failures
