"""Scores the exported bundle on validation and test."""

import time
from typing import Any

from pcb_models.formats import write_json
from pcb_models.inspection.bundle import ONNX, Bundle
from pcb_models.inspection.runtime import onnx_network
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.measures import measure
from pipelines.evaluation.operating import as_sentences, operating_point
from pipelines.evaluation.plots import plot_precision_recall
from pipelines.evaluation.running import Exam
from pipelines.params import Params
from pipelines.training.record import Record
from pipelines.workspace import Workspace


def run(workspace: Workspace, params: Params) -> None:
    bundle, record = Bundle.read(workspace.bundle), Record.read(workspace.trained)
    dataset = read_manifest(workspace.manifest)
    metrics: dict[str, Any] = {
        "generated_data": dataset.generated,
        "model": bundle.counts,
        "train": {"seconds": round(record.seconds, 1), "steps": record.settings["train.steps"]},
    }
    network = onnx_network(workspace.bundle / ONNX, threads=1)
    curves, mark = {}, " (generated boards)" if dataset.generated else ""
    for side in ("validation", "test"):
        started = time.perf_counter()
        exam = Exam(dataset, dataset.on(side), workspace.data)
        found, truths = exam.sit(network, bundle.preprocessing, bundle.classes), exam.truths
        speed = {"frames_per_second": round(len(found) / (time.perf_counter() - started), 1)}
        figures, curves[side] = measure(found, truths, bundle.thresholds, params.evaluate.sizes)
        point = operating_point(found, truths, bundle.thresholds, bundle.escape_budget)
        metrics[side] = figures | speed | {"operating_point": point}
        print(f"{side}: AP {100 * figures['ap']:.1f}, AP50 {100 * figures['ap50']:.1f}{mark}")
    print(*(f"test: {line}" for line in as_sentences(point)), sep="\n")
    write_json(workspace.reports / "metrics.json", metrics)
    plot_precision_recall(
        workspace.reports / "precision_recall.png", curves, bundle.classes, bundle.name + mark
    )
