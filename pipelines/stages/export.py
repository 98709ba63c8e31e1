"""Reparameterizes the trained model and writes its bundle, once the boxes prove the same."""

import numpy as np
from safetensors.torch import load_file

from pcb_models.config import ModelConfig
from pcb_models.counting import count
from pcb_models.detector import Detector, as_network
from pcb_models.export import check_parity, load_fused, write_onnx
from pcb_models.formats import file_digest
from pcb_models.inspection.bundle import ONNX, WEIGHTS, Bundle
from pcb_models.inspection.runtime import core_count, onnx_network
from pcb_models.inspection.tiling import pad_to
from pcb_models.layers.conv import fused
from pcb_models.training.checkpoint import packed
from pcb_models.training.shards import Example, read_shards
from pipelines.datasets.manifest import read_manifest
from pipelines.datasets.prepared import Prepared
from pipelines.evaluation.running import detect_split
from pipelines.evaluation.thresholds import fit_thresholds
from pipelines.params import Params
from pipelines.training import record as trained
from pipelines.workspace import Workspace

PARITY_SHAPES = ((640, 640), (256, 448), (416, 160))


def run(workspace: Workspace, params: Params) -> None:
    record, prepared = trained.Record.read(workspace.trained), Prepared.read(workspace.prepared)
    config = ModelConfig.from_json(record.config)
    model = Detector(config).eval()
    model.load_state_dict(load_file(workspace.trained / trained.WEIGHTS))

    folder, merged = workspace.bundle, fused(model)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS).write_bytes(packed(merged.state_dict()))
    write_onnx(merged, folder / ONNX)
    exports = {
        "fused": as_network(load_fused(config, folder / WEIGHTS)),
        "onnx": onnx_network(folder / ONNX, core_count()),
    }
    images = _parity_images(read_shards(workspace.prepared / "validation"))
    parity = check_parity(as_network(model), exports, images)

    classes, dataset = list(prepared.classes), read_manifest(workspace.manifest)
    validation = detect_split(
        folder / ONNX, prepared.preprocessing, classes, dataset, "validation", workspace.data
    )
    Bundle(
        name=record.name,
        config=record.config,
        counts=vars(count(config)),
        classes=classes,
        category_ids=list(prepared.classes.values()),
        preprocessing=prepared.preprocessing,
        thresholds=dict(zip(classes, fit_thresholds(*validation, len(classes)), strict=True)),
        lineage=record.lineage | {"run": record.identity, "step": record.best_step},
        parity=parity,
        digests={name: file_digest(folder / name) for name in (WEIGHTS, ONNX)},
    ).write(folder)
    worst = max(differences["box"] for differences in parity.values())
    print(f"the fused and ONNX models give the trained model's boxes, within {worst:.1g} px")


def _parity_images(examples: list[Example]) -> list[np.ndarray]:
    """Square, wide and tall, from the validation images with most defects."""
    busiest = sorted(examples, key=lambda example: -len(example.labels)) * len(PARITY_SHAPES)
    return [
        np.ascontiguousarray(pad_to(example.pixels[:height, :width], height, width)[None])
        for example, (height, width) in zip(busiest, PARITY_SHAPES, strict=False)
    ]
