"""Ultralytics, through its own `yolo` command. It is under the AGPL: install it apart from ours."""

import csv
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import yaml

from pcb_models.data.shards import Example
from pcb_models.inspection.images import write_image
from pcb_models.inspection.postprocessing import Detections

VALIDATED = 8  # it insists on validating once; we take its last weights and score them ourselves


def as_picture(pixels: np.ndarray) -> np.ndarray:
    """A grey pair (H, W, 2) as the channels image, reference and difference."""
    if pixels.shape[2] == 1:
        return pixels[..., 0]
    difference = (pixels[..., :1].astype(int) - pixels[..., 1:] + 255) // 2
    return np.dstack([pixels, difference]).astype(np.uint8)


def write_yolo_data(folder: Path, examples: Iterable[Example], classes: int) -> Path:
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, (pixels, boxes, labels, *_) in enumerate(examples):
        write_image(folder / "images" / f"{number:06}.bmp", as_picture(pixels))
        near, far = np.hsplit(boxes / np.tile(pixels.shape[1::-1], 2), 2)
        rows = np.column_stack([labels, (near + far) / 2, far - near])
        np.savetxt(folder / "labels" / f"{number:06}.txt", rows, "%g")
    (folder / "few.txt").write_text("".join(f"./images/{n:06}.bmp\n" for n in range(VALIDATED)))
    description = {"path": str(folder), "train": "images", "val": "few.txt", "nc": classes}
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


class Peer:
    def __init__(self, yolo: Path, folder: Path) -> None:
        """Its settings, logs and results stay in `folder`."""
        self.yolo, self.folder = yolo, folder
        folder.mkdir(parents=True, exist_ok=True)

    def call(self, *command: object) -> str:
        private = {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(self.folder)}
        private["YOLO_AUTOINSTALL"] = "false"
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | private,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stdout[-3000:])
        return done.stdout

    def _mode(self, mode: str, **settings: object) -> str:
        all_cores = Path(__file__).with_name("all_cores.py").resolve()
        launcher = [self.yolo.with_name("python"), all_cores] if mode == "train" else []
        arguments = (f"{key}={value}" for key, value in settings.items())
        return self.call(*launcher, self.yolo, "detect", mode, *arguments)

    def train(self, data: Path, **options: object) -> list[float]:
        """The seconds from the start to the end of each epoch."""
        results = self.folder / "run" / "results.csv"
        results.unlink(missing_ok=True)
        place = {"project": self.folder, "name": "run", "exist_ok": True}
        self._mode("train", data=data, val=False, plots=False, **place, **options)
        return [float(row["time"]) for row in csv.DictReader(results.read_text().splitlines())]

    def epoch_seconds(self, data: Path, epochs: int, **options: object) -> float:
        """Its quickest epoch. The last does not count, for it validates."""
        return float(np.diff([0, *self.train(data, epochs=epochs + 1, **options)[:-1]]).min())

    @property
    def weights(self) -> Path:
        return self.folder / "run" / "weights" / "last.pt"

    def export_int8(self, calibration: Path, side: int) -> Path:
        self._mode(
            "export", model=self.weights, format="openvino", int8=True, data=calibration, imgsz=side
        )
        return next(self.weights.parent.glob("*int8*_model"))

    def predict(self, model: Path, images: Path, side: int) -> list[Detections]:
        """The boxes in square images, down to the lowest scores."""
        labels = self.folder / "found" / "labels"
        shutil.rmtree(labels, ignore_errors=True)  # it would append to them
        place = {"project": self.folder, "name": "found", "exist_ok": True}
        saving = {"save": False, "save_txt": True, "save_conf": True}
        self._mode("predict", model=model, source=images, imgsz=side, conf=0.001, **saving, **place)
        return [_detections(labels / f"{file.stem}.txt", side) for file in sorted(images.iterdir())]

    def milliseconds(self, model: Path, images: Path, side: int) -> float:
        """From an array to boxes, by its own clock, less what its first call costs."""

        def means(source: Path) -> tuple[float, float]:
            log = self._mode("predict", model=model, source=source, imgsz=side, save=False)
            network = np.median([float(ms) for ms in re.findall(r" ([\d.]+)ms$", log, re.M)])
            before, _, after = re.findall(r"([\d.]+)ms", log.rpartition("Speed:")[2])[:3]
            return float(network), float(before) + float(after)

        files = sorted(images.iterdir())
        (network, around), (_, first) = means(images), means(files[0])
        return network + (len(files) * around - first) / (len(files) - 1)


def _detections(file: Path, side: int) -> Detections:
    rows = np.loadtxt(file, ndmin=2) if file.exists() else np.zeros((0, 6))
    centres, sizes = side * rows[:, 1:3], side * rows[:, 3:5]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return Detections(boxes, rows[:, 5], rows[:, 0].astype(int))
