"""From a run's weights to its bundle: the exports, and the thresholds and limits fitted to data."""

import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from pcb_models.config import ModelConfig
from pcb_models.counting import count_memory, count_model
from pcb_models.cpu import in_parallel
from pcb_models.data.shards import Example, read_shards
from pcb_models.errors import log
from pcb_models.export.exporter import export_memory, export_model, export_runtimes
from pcb_models.export.parity import ParityError
from pcb_models.files import file_digests
from pcb_models.inspection.anomalies import AnomalySettings
from pcb_models.inspection.backends import Runtime
from pcb_models.inspection.bundle import CARD, TRAINED_ON, Bundle
from pcb_models.inspection.bundle import WEIGHTS as BUNDLE_WEIGHTS
from pcb_models.inspection.predictor import Predictor
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.quality import Limits, softness
from pcb_models.lineage import Lineage
from pcb_models.memory import PatchMemory
from pipelines.datasets.dataset import Dataset, Image
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.coco import Results
from pipelines.evaluation.differences import fit_difference_limits, moves_on_fixture
from pipelines.evaluation.evaluator import Evaluator
from pipelines.evaluation.operating_point import count_errors
from pipelines.evaluation.thresholds import fit_thresholds
from pipelines.params import Params, unless_auto
from pipelines.training import anomalies
from pipelines.training.artifacts import WEIGHTS, Record
from pipelines.training.lineage import current_lineage
from pipelines.training.preparation import choose_good_classes
from pipelines.training.prepared import Prepared
from pipelines.workspace import Workspace

SAMPLED_IMAGES = 200  # of the training set, for its sharpness and contrast and for calibrating int8
MAX_INT8_AP_LOSS = 0.005


def write_bundle(workspace: Workspace, params: Params) -> None:
    folder, dataset = workspace.bundle, read_manifest(workspace.manifest)
    folder.mkdir(parents=True, exist_ok=True)
    record, anomaly = Record.read(workspace.trained), anomalies.read_settings(workspace.trained)
    if anomaly is None:
        bundle = _export_detector(workspace, dataset, record, params)
    else:
        bundle = _export_with_memory(workspace, dataset, record, anomaly, params)
    trained_on = _seen_before(workspace) | {image.sha256 for image in dataset.in_split("train")}
    (folder / TRAINED_ON).write_text("".join(f"{digest}\n" for digest in sorted(trained_on)))
    digests = file_digests(folder, (f for f in sorted(folder.iterdir()) if f.name != CARD))
    replace(bundle, digests=digests).write(folder)


def _seen_before(workspace: Workspace) -> set[str]:
    """Return the digests of the images that the model of `train.init` has trained on."""
    return set((workspace.trained / TRAINED_ON).read_text().split())


def _export_with_memory(
    workspace: Workspace, dataset: Dataset, record: Record, anomaly: AnomalySettings, params: Params
) -> Bundle:
    settings = anomaly.preprocessing
    assert settings.long_side
    memory = PatchMemory.load(settings.long_side, workspace.trained / anomalies.MEMORY)
    if dataset.trains_a_detector:
        bundle = _export_detector(workspace, dataset, record, params)
    else:
        bundle = _without_detector(workspace, dataset, record, memory, settings, params)
    image = settings.load(workspace.data / dataset.in_split("validation")[0].file)
    parity = export_memory(memory, anomaly, workspace.bundle, image)
    return replace(bundle, anomaly=anomaly, parity=bundle.parity | {"anomaly": parity})


def _without_detector(
    workspace: Workspace,
    dataset: Dataset,
    record: Record,
    memory: PatchMemory,
    settings: Preprocessing,
    params: Params,
) -> Bundle:
    shutil.copyfile(workspace.trained / anomalies.MEMORY, workspace.bundle / BUNDLE_WEIGHTS)
    files = [workspace.data / image.file for image in _sample(dataset.in_split("train"))]
    inputs = map(np.atleast_3d, in_parallel(settings.load, files))
    limits = Limits.fit(inputs, 3 if settings.colour else 1, None, params.export.partial_views)
    aspects = [image.width / image.height for image in dataset.in_split("train")]
    return Bundle(
        name=record.name,
        config=record.config,
        counts=asdict(count_memory(memory)),
        classes=[],
        good_classes=choose_good_classes(dataset, set(), unless_auto(params.export.good_classes)),
        category_ids=[],
        preprocessing=settings,
        thresholds={},
        escape_budget=params.export.escape_budget,
        limits=replace(limits, aspects=[min(aspects), max(aspects)]),
        lineage=_lineage(workspace, record),
        parity={},
        left_out={},
        digests={},
    )


def _export_detector(
    workspace: Workspace, dataset: Dataset, record: Record, params: Params
) -> Bundle:
    folder = workspace.bundle
    prepared, config = Prepared.read(workspace.prepared), ModelConfig.from_json(record.config)
    tile = max(prepared.preprocessing.tile, config.architecture.defaults.min_tile)
    preprocessing, classes = replace(prepared.preprocessing, tile=tile), list(prepared.classes)
    validation = read_shards(workspace.prepared / "validation")
    training = _sample([e for e in read_shards(workspace.prepared / "train") if not e.shrunk])
    parity = export_model(config, workspace.trained / WEIGHTS, folder, validation)

    seen = _seen_before(workspace)
    evaluator = Evaluator.of_split(dataset, "validation", workspace.data).without(seen)
    good_classes = choose_good_classes(dataset, seen, unless_auto(params.export.good_classes))
    if names := ", ".join(good_classes):
        log.info("no defect, so they reject nothing (export.good_classes): %s", names)
    good, budget = evaluator.labels_of(good_classes), params.export.escape_budget
    limits = _limits(dataset, workspace.data, training, preprocessing, good_classes, params)

    def predict(runtime: Runtime) -> Results:
        predictor = Predictor.from_files(folder, runtime, preprocessing, limits)
        return evaluator.predict(predictor, classes)

    results = predict("onnx")
    thresholds = fit_thresholds(results, budget, good)

    def check_int8() -> dict[str, float]:
        return _int8_losses(results, predict("int8"), thresholds, good, params)

    runtimes = params.export.formats
    kept, left_out = export_runtimes(folder, runtimes, validation, training, check_int8)
    return Bundle(
        name=record.name,
        config=record.config,
        counts=asdict(count_model(config)),
        classes=classes,
        good_classes=good_classes,
        category_ids=list(prepared.classes.values()),
        preprocessing=preprocessing,
        thresholds=dict(zip(classes, thresholds.tolist(), strict=True)),
        escape_budget=budget,
        limits=limits,
        lineage=_lineage(workspace, record),
        parity=parity | kept,
        left_out=left_out,
        digests={},
    )


def _sample[T](items: list[T]) -> list[T]:
    return items[:: math.ceil(len(items) / SAMPLED_IMAGES)]


def _int8_losses(
    exact: Results, rounded: Results, thresholds: np.ndarray, good: list[int], params: Params
) -> dict[str, float]:
    """Judge int8 by its results on validation, because rounding moves every box a little."""
    ap_loss = exact.average_precision()["ap"] - rounded.average_precision()["ap"]
    before, after = (count_errors(both.without(good), thresholds) for both in (exact, rounded))
    # Counted image by image: a defect gained elsewhere does not make up for one lost.
    lost = (after.escapes - before.escapes).clip(min=0).sum() / before.defects.sum()
    if ap_loss > MAX_INT8_AP_LOSS:
        raise ParityError(f"it loses {100 * ap_loss:.1f} AP on validation, over 0.5")
    if lost > params.promote.max_recall_loss:
        raise ParityError(f"it misses {lost:.1%} more of the defects, over promote.max_recall_loss")
    return {"ap_loss": ap_loss, "recall_loss": float(lost)}


def _limits(
    dataset: Dataset,
    data: Path,
    training: list[Example],
    preprocessing: Preprocessing,
    good_classes: list[str],
    params: Params,
) -> Limits:
    def measure(image: Image) -> float:  # in the file: rotated augmentations have smeared corners
        return softness(preprocessing.load(data / image.file))

    images, softnesses, differences = _sample(dataset.in_split("train")), None, None
    if not preprocessing.reference:
        softnesses = in_parallel(measure, images)
    elif params.export.find_unknown:
        differences = fit_difference_limits(images, data, preprocessing, good_classes)
    inputs, channels = [example.pixels for example in training], 3 if preprocessing.colour else 1
    limits = Limits.fit(inputs, channels, softnesses, params.export.partial_views)
    moves = preprocessing.reference and moves_on_fixture(
        dataset.in_split("train"), data, preprocessing
    )
    return replace(limits, max_differences=differences, moves_on_fixture=moves)


def _lineage(workspace: Workspace, record: Record) -> Lineage:
    trained = record.lineage
    return replace(
        current_lineage(workspace, trained.generated_data),
        init=trained.init,
        trained_data_hash=trained.data_hash,
        trained_commit=trained.commit,
        run=record.identity,
        step=record.best_step,
    )
