"""Launching a run: in this process or as a Ray job, and from there on Ray Train's workers."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel

from pcb_models.errors import InputError, log
from pcb_models.training.history import LogEntry
from pipelines.messages import Progress
from pipelines.services import on_cluster
from pipelines.services.mlflow.tracking import LiveCurves, TrackedRun
from pipelines.services.ray.cluster import connect_cluster
from pipelines.services.ray.train import train
from pipelines.services.storage.stores import BucketStore, FolderStore, Store
from pipelines.services.storage.versioning import s3_remote
from pipelines.training.artifacts import run_name
from pipelines.training.minutes import fit_to_minutes
from pipelines.training.sites import RUNS, RemoteSite
from pipelines.training.spec import RunPlan, RunSpec
from pipelines.training.worker import train_rank
from pipelines.workspace import Workspace


def jobs_address() -> str | None:
    """Return RAY_ADDRESS if it asks for a job. Within a job, Ray sets one without a scheme."""
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" not in address:
        return None
    if urlsplit(address).scheme not in ("http", "https"):
        example = "such as http://HOST:8265"
        raise InputError(f"RAY_ADDRESS is {address}: give the dashboard's, {example}")
    return address


class Launcher:
    """Decides by RAY_ADDRESS where data and results are stored, and where the driver runs."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.address = jobs_address()
        self.remote = s3_remote(workspace) if on_cluster() else None
        self.store: Store = FolderStore(workspace.state)
        self.published: dict[Path, RemoteSite] = {}
        if self.remote:
            if self.address:  # someone is watching, and should hear of a wrong setting now
                BucketStore(self.remote, RUNS, wait=False).keys("none")
            self.store = BucketStore(self.remote, RUNS)

    def publish(self, spec: RunSpec) -> RunSpec:
        """Put the run's data where its workers can read it."""
        if not self.remote:
            return spec
        if (folder := spec.site.fetch()) not in self.published:
            self.published[folder] = RemoteSite.publish(folder, self.remote)
        return spec.model_copy(update={"site": self.published[folder]})

    def execute[Payload: BaseModel](
        self, driver: Callable[[Payload, Workspace | None], None], payload: Payload, name: str
    ) -> None:
        """Call the driver here, or as a job. A job that still runs under this name is followed."""
        if self.address:
            from pipelines.services.ray.jobs import JobClient  # slow to import

            JobClient(self.address).run(name, driver, payload)
        else:
            driver(payload, self.workspace)


def drive_training(spec: RunSpec, tracked_in: Workspace | None) -> None:
    """Train under Ray Train, and leave the result in the run's store.

    Without `tracked_in`, as on a cluster that knows no MLflow server, there are no live curves.
    """
    workers, min_workers = spec.params.train.workers, spec.params.train.min_workers
    with connect_cluster(workers) as cluster:
        if problem := cluster.shortage(workers):
            raise InputError(problem)
        on_workers = partial(train, cluster=cluster, workers=workers, min_workers=min_workers)
        plan = RunPlan.resolve(spec, cluster.has_gpus)
        plan = fit_to_minutes(plan, partial(on_workers, report=lambda _: None))
        _announce(plan)

        def open_run() -> TrackedRun:
            name = run_name(plan.name, plan.settings(), plan.identity)
            run = TrackedRun(tracked_in or Workspace(), plan.identity, name)
            run.describe(plan.settings(), spec.lineage, workers=str(workers))
            return run

        def report(entries: list[LogEntry]) -> None:
            curves.history += entries
            log.info(_progress(plan, curves.history))

        curves = LiveCurves(open_run)
        with curves if tracked_in else contextlib.nullcontext():
            on_workers(partial(train_rank, plan), report=report)


def _announce(plan: RunPlan) -> None:
    recipe = plan.recipe
    work = f"{recipe.steps} steps on {recipe.batch} samples of {recipe.crop} px"
    data = ", judged on generated defects" if plan.prepared.generated else ""
    log.info("%s: %s%s", plan.name, work, data)
    if plan.spec.params.train.workers > (useful := recipe.useful_workers):
        log.warning("this batch is work for only %d of the workers; raise train.batch", useful)


def _progress(plan: RunPlan, history: list[LogEntry]) -> Progress:
    ap = next((f"{100 * e.ap:.1f}" for e in reversed(history) if e.ap is not None), "–")
    detail = f"loss {history[-1].loss:.3f}  validation AP {ap}"
    return Progress(plan.name, history[-1].step, plan.recipe.steps, detail)
