"""Scores the exported bundle on validation and test."""

import time
from typing import Any

from pcb_models.formats import write_json
from pcb_models.inspection.bundle import ONNX, Bundle
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.measures import measure
from pipelines.evaluation.plots import plot_precision_recall
from pipelines.evaluation.running import detect_split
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
    curves, mark = {}, " (generated boards)" if dataset.generated else ""
    for side in ("validation", "test"):
        started = time.perf_counter()
        found, truths = detect_split(
            workspace.bundle / ONNX,
            bundle.preprocessing,
            bundle.classes,
            dataset,
            side,
            workspace.data,
        )
        speed = {"frames_per_second": round(len(found) / (time.perf_counter() - started), 1)}
        figures, curves[side] = measure(found, truths, bundle.thresholds, params.evaluate.sizes)
        metrics[side] = figures | speed
        print(f"{side}: AP {100 * figures['ap']:.1f}, AP50 {100 * figures['ap50']:.1f}{mark}")
    write_json(workspace.reports / "metrics.json", metrics)
    plot_precision_recall(
        workspace.reports / "precision_recall.png", curves, bundle.classes, bundle.name + mark
    )
