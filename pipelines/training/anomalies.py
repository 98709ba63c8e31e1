"""Making the anomaly check: a patch memory of the training images, and its threshold."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from pcb_models.cpu import in_parallel
from pcb_models.data.shards import Example
from pcb_models.errors import InputError, log
from pcb_models.files import Format, file_digest, json_digest, write_json
from pcb_models.inspection.anomalies import PADDING, AnomalySettings
from pcb_models.inspection.bundle import TRAINED_ON
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.network import round_up_to_stride
from pipelines.datasets.dataset import Dataset, Image, corners_of
from pipelines.params import Params, unless_auto
from pipelines.training.artifacts import RECORD, Record
from pipelines.training.lineage import current_lineage
from pipelines.training.preparation import base_preprocessing, choose_good_classes
from pipelines.workspace import Workspace

NAME = "patch-memory"
SETTINGS, MEMORY = "anomaly.json", "anomaly.safetensors"  # beside a run's weights
FORMAT = Format()
MIN_SIZE, FINE_SIZE, MAX_SIZE = 256, 352, 512  # of `anomaly.size: auto`
MAX_PIXELS = 256 * 256 * 256  # of all images together; their features take 0.4 GB
MARGIN = 1.01  # so that an image as odd as the last good one passes
MAX_TIMES_MEDIAN = 1.5  # a defect among the good images must not raise the threshold


def train_memory(workspace: Workspace, dataset: Dataset, params: Params) -> None:
    """Write the memory and its settings. Without a detector, write the run's record too."""
    from pcb_models.training.checkpoint import serialize  # torch is slow to import
    from pcb_models.training.memorising import memorise, with_backbone

    size, folder = choose_size(dataset, params), workspace.trained
    memory = with_backbone(size, fetch_backbone(params.anomaly.backbone))
    started = time.perf_counter()
    base = base_preprocessing(dataset, params)
    preprocessing = replace(base, reference=False, long_side=size, padding=PADDING)
    good_classes = choose_good_classes(dataset, set(), unless_auto(params.export.good_classes))
    images = _choose_images(dataset.in_split("train"), preprocessing)
    log.info("%s: %d images at %d px", NAME, len(images), size)

    def load(image: Image) -> Example:
        pixels = np.atleast_3d(preprocessing.load(workspace.data / image.file))
        boxes = corners_of(image.defects(good_classes) + image.ignored)
        return Example(pixels, boxes * pixels.shape[1] / image.width, np.zeros(len(boxes), int))

    distances = memorise(memory, list(in_parallel(load, images)))
    usual = float(np.median(list(distances.values())))
    threshold = fit_threshold(np.array(list(distances.values())), params.anomaly.false_alarms)
    for number, distance in distances.items():
        if distance > MAX_TIMES_MEDIAN * usual:
            file = workspace.data / images[number].file
            log.warning("%s is unlike the others; if it has a defect, that is learnt as good", file)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / MEMORY).write_bytes(serialize(memory.state_dict()))
    settings = AnomalySettings(preprocessing, threshold, file_digest(folder / MEMORY))
    write_json(folder / SETTINGS, FORMAT.stamped(asdict(settings)))
    if not dataset.trains_a_detector:
        _write_record(workspace, settings, params, time.perf_counter() - started)


def read_settings(trained: Path) -> AnomalySettings | None:
    file = trained / SETTINGS
    return AnomalySettings.from_json(FORMAT.read(file)) if file.exists() else None


def choose_size(dataset: Dataset, params: Params) -> int:
    """Return the long side of the memory's images: by default half of theirs, within limits.

    Few images leave room for more pixels, and gain most by them.
    """
    train = dataset.in_split("train")
    usual = np.median([max(image.width, image.height) for image in train])
    has_room = len(train) * FINE_SIZE**2 <= MAX_PIXELS and usual >= FINE_SIZE
    least = FINE_SIZE if has_room else MIN_SIZE
    automatic = round_up_to_stride(np.clip(usual / 2, least, MAX_SIZE))
    return unless_auto(params.anomaly.size) or automatic


def fetch_backbone(source: str) -> Path:
    """Return the weights' file: in a folder, in the hub's cache, or else downloaded."""
    from httpx2 import HTTPError
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    file = "model.safetensors"
    if Path(source).exists():
        return Path(source, file) if Path(source).is_dir() else Path(source)
    try:
        if isinstance(cached := try_to_load_from_cache(source, file), str):
            return Path(cached)
        log.info("the anomaly check needs pretrained weights; downloading %s, once", source)
        return Path(hf_hub_download(source, file))
    except (OSError, ValueError, HTTPError) as error:
        cause = f"{source} is no folder, and Hugging Face did not give it ({type(error).__name__})"
        raise InputError(f"anomaly.backbone: {cause}; give a folder with its {file}") from error


def fit_threshold(distances: np.ndarray, false_alarms: float) -> float:
    """Return the distance that this fraction of new good images exceeds, given held-out ones.

    With too few of them to show that fraction, it is the highest. A guess beyond that would let
    defects pass.
    """
    usual = np.sort(distances[distances <= MAX_TIMES_MEDIAN * np.median(distances)])
    rank = min(len(usual), math.ceil((len(usual) + 1) * (1 - false_alarms)))
    return round(float(usual[rank - 1]) * MARGIN, 4)


def _choose_images(images: list[Image], preprocessing: Preprocessing) -> list[Image]:
    """Take one of each set of duplicates, which would vouch for each other; clean ones first."""
    distinct = {image.original: image for image in images if not image.generated} or {
        image.original: image for image in images
    }
    ordered = sorted(distinct.values(), key=lambda image: (not image.is_clean, image.sha256))
    areas = [i.width * i.height * preprocessing.factor(i.height, i.width) ** 2 for i in ordered]
    return ordered[: np.searchsorted(np.cumsum(areas), MAX_PIXELS, "right")]


def _write_record(
    workspace: Workspace, settings: AnomalySettings, params: Params, seconds: float
) -> None:
    chosen = params.anomaly.model_dump() | {"size": settings.preprocessing.long_side}
    del chosen["use"]
    record = Record(
        name=NAME,
        identity=json_digest([asdict(settings), chosen])[:16],
        config={},
        settings={f"anomaly.{key}": value for key, value in chosen.items()} | {"train.steps": 0},
        lineage=current_lineage(workspace, generated=False),
        seconds=seconds,
        best_step=0,
        history=[],
        weights_sha256=settings.weights_sha256,
    )
    (workspace.trained / RECORD).write_bytes(record.encode())
    (workspace.trained / TRAINED_ON).write_text("")
