"""Ultralytics, through its own `yolo` command. It is under the AGPL: install it apart from ours."""

import csv
import os
import subprocess
from pathlib import Path

import numpy as np
import yaml

from pcb_models.inspection.images import write_image
from pcb_models.training.shards import Example


def write_yolo_data(folder: Path, examples: list[Example], classes: int, repeats: int) -> Path:
    """Grey pairs as pictures whose channels are image, reference and their difference."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, (pixels, boxes, labels) in enumerate(examples):
        difference = (pixels[..., :1].astype(int) - pixels[..., 1:] + 255) // 2
        first = folder / "images" / f"{number}-0.bmp"
        write_image(first, np.dstack([pixels, difference]).astype(np.uint8))
        near, far = np.hsplit(boxes / np.tile(pixels.shape[1::-1], 2), 2)
        rows = np.column_stack([labels, (near + far) / 2, far - near])
        for repeat in range(repeats):
            np.savetxt(folder / "labels" / f"{number}-{repeat}.txt", rows, "%g")
            if repeat:
                os.link(first, first.with_stem(f"{number}-{repeat}"))
    description = {"path": str(folder), "train": "images", "val": "images", "nc": classes}
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


def epoch_seconds(yolo: str, data: Path, epochs: int, **options: object) -> float:
    """The quickest of its epochs. It is stopped before its last, which validates and saves."""
    settings = {"data": data, "epochs": epochs + 1, "project": data.parent, "name": "run"}
    settings |= {"val": False, "save": False, "plots": False, "exist_ok": True} | options
    results = data.parent / "run" / "results.csv"
    results.unlink(missing_ok=True)
    command = [yolo, "detect", "train", *(f"{key}={value}" for key, value in settings.items())]
    private = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(data.parent)}
    ends: list[float] = []
    with (
        (data.parent / "peer.log").open("w+") as log,
        subprocess.Popen(command, env=private, stdout=log, stderr=log) as peer,
    ):
        while len(ends) < epochs:
            try:
                peer.wait(0.5)
                raise RuntimeError(Path(log.name).read_text()[-2000:])
            except subprocess.TimeoutExpired:
                lines = results.read_text().splitlines() if results.exists() else []
                ends = [float(row["time"]) for row in csv.DictReader(lines)]
        peer.terminate()
    return float(np.diff(ends).min())
