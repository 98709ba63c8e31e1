"""A job on the workspace's prepared data, with default settings but for those given."""

from pathlib import Path
from typing import Any

from pipelines.params import Params
from pipelines.training.job import Job
from pipelines.training.request import Request
from pipelines.training.sites import OnDisk
from pipelines.workspace import Workspace


def planned(
    model: str = "yolo-ums", gpu: bool = False, prepared: Path | None = None, **train: Any
) -> Job:
    workspace = Workspace.find()
    params = Params.model_validate({"model": {"name": model}, "train": train})
    state = workspace.state.resolve() / "benchmarks"
    site = OnDisk(prepared=(prepared or workspace.prepared).resolve(), state=state)
    return Job.plan(Request(params=params, site=site, lineage={}), gpu)
