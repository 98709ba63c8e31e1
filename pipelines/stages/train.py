"""Trains with Ray Train, here or as a job on the cluster, and keeps the run's curves in MLflow."""

from pcb_models.errors import InputError
from pcb_models.inspection.bundle import TRAINED_ON
from pipelines.datasets.prepared import Prepared
from pipelines.params import Params
from pipelines.services.tracking import finished_run
from pipelines.training.dispatch import Dispatcher
from pipelines.training.driver import drive
from pipelines.training.job import run_key
from pipelines.training.lineage import lineage
from pipelines.training.record import Record
from pipelines.training.request import Request, collect_result
from pipelines.training.starting import find_parent, seen_validation
from pipelines.workspace import Workspace


def run(workspace: Workspace, params: Params) -> None:
    prepared, dispatcher = Prepared.read(workspace.prepared), Dispatcher(workspace)
    start, inherited = find_parent(workspace, params, prepared, dispatcher.store)
    left_out = seen_validation(workspace, prepared, inherited)
    key = run_key(params, workspace.prepared, start, left_out)
    if collect_result(dispatcher.store, key, workspace.trained):
        print(f"run {key} has been trained before, with this data, code and settings")
    else:
        site, origin = dispatcher.site(workspace.prepared), lineage(workspace, prepared.generated)
        request = Request(params=params, site=site, lineage=origin, start=start, left_out=left_out)
        dispatcher.carry_out(drive, request, key)
        if not collect_result(dispatcher.store, key, workspace.trained):
            raise InputError(f"run {key} left no result here; do the nodes use another S3 server?")
    (workspace.trained / TRAINED_ON).write_text("\n".join(sorted(inherited)))
    finished_run(workspace, Record.read(workspace.trained))
