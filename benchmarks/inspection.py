"""The champion in release/ on the workspace's test images, made harder in several ways.

python benchmarks/inspection.py PART... [--split validation]
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from timing import median_ms

from pcb_models.inspection.bundle import FILES
from pcb_models.inspection.images import as_colour, as_grey, read_image, write_image
from pcb_models.inspection.inspector import Inspector, Result
from pcb_models.inspection.postprocessing import Detections
from pipelines.datasets.dataset import Image, Split
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.coco import Results, Truth
from pipelines.workspace import Workspace

MAX_SHIFT, MAX_TURN, BORDER = 30, 2, 48
Pair = tuple[np.ndarray, np.ndarray]


class Scenes:
    def __init__(self, split: Split) -> None:
        self.workspace = Workspace.find()
        dataset = read_manifest(self.workspace.manifest)
        self.inspector = Inspector(self.workspace.release, min_score=0.001)
        self.classes, self.rng = list(dataset.classes), np.random.default_rng(0)
        self.truths = [Truth(*dataset.arrays(image)) for image in dataset.in_split(split)]
        self.pairs = [read_pair(image, self.workspace.data) for image in dataset.in_split(split)]

    def detect(self, pairs: list[Pair]) -> list[Detections]:
        results = list(self.inspector.inspect_all(pairs))
        if unjudged := sum(result.verdict == "review" for result in results):
            print(f"  ({unjudged} of {len(results)} go to review)")
        return [as_detections(result, self.classes) for result in results]

    def report(self, name: str, found: list[Detections], truths: list[Truth]) -> None:
        scores = Results(found, truths, len(self.classes)).average_precision()
        print(f"{name}: AP {100 * scores['ap']:.1f}, AP50 {100 * scores['ap50']:.1f}")

    def tiles(self) -> None:
        """A model that has learnt something of the training grids changes with the tile size."""
        predictor = self.inspector.predictor
        usual = predictor.preprocessing
        for tile in (384, 640):
            predictor.preprocessing = replace(usual, tile=tile)
            self.report(f"tiles of {tile} px", self.detect(self.pairs), self.truths)
        predictor.preprocessing = usual

    def moved(self) -> None:
        """Boxes count if their centre is clear of the border that the move can uncover."""

        def inner(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            return ((centres > BORDER) & (centres < np.subtract(image.shape[1::-1], BORDER))).all(1)

        images = [image for image, _ in self.pairs]
        masks = [
            inner(truth.boxes, image) for truth, image in zip(self.truths, images, strict=True)
        ]
        truths = [Truth(t.boxes[m], t.labels[m]) for t, m in zip(self.truths, masks, strict=True)]
        moved = [(image, displaced(reference, self.rng)) for image, reference in self.pairs]
        for name, pairs in (("as given", self.pairs), ("moved", moved)):
            found = self.detect(pairs)
            self.report(f"reference {name}, whole images", found, self.truths)
            found = [
                f.select(inner(f.boxes, image)) for f, image in zip(found, images, strict=True)
            ]
            self.report(f"reference {name}, clear of the border", found, truths)

    def relit(self) -> None:
        self.report("as given", self.detect(self.pairs), self.truths)
        pairs = [(image, spoilt(reference, self.rng)) for image, reference in self.pairs]
        self.report("reference moved, relit and noisy", self.detect(pairs), self.truths)

    def stitched(self) -> None:
        """Panels of five by five images of one size."""
        count, (height, width) = len(self.pairs) // 25 * 25, self.pairs[0][0].shape[:2]
        self.report("singly", self.detect(self.pairs[:count]), self.truths[:count])
        places = [[width * (i % 5), height * (i // 5)] * 2 for i in range(25)]
        panels, truths = [], []
        for first in range(0, count, 25):
            images, references = zip(*self.pairs[first:][:25], strict=True)
            panels.append((mosaic(images, 5), mosaic(references, 5)))
            own = self.truths[first:][:25]
            boxes = [truth.boxes + place for truth, place in zip(own, places, strict=True)]
            truths.append(Truth(np.vstack(boxes), np.hstack([truth.labels for truth in own])))
        self.report("stitched", self.detect(panels), truths)

    def panel(self) -> None:
        """`pcb predict` from uncompressed files, the worst case for memory."""
        colour = self.inspector.bundle.preprocessing.colour
        for side in (4000, 8000, 16000):
            with tempfile.TemporaryDirectory() as folder:
                files = [Path(folder, name) for name in ("panel.bmp", "golden.bmp")]
                for file, pictures in zip(files, zip(*self.pairs, strict=True), strict=True):
                    cells = [picture[:640, :640] for picture in pictures]
                    panel = mosaic(cells, math.ceil(side / 640))[:side, :side]
                    write_image(file, as_colour(panel) if colour else panel)
                del panel
                command = ["predict", self.workspace.release, files[0], "--reference", files[1]]
                print(f"{side} px: {timed(command)}")

    def runtimes(self) -> None:
        image, reference = self.pairs[0]
        for runtime in [name for name in FILES if name in self.inspector.bundle.parity]:
            self.inspector = own = Inspector(self.workspace.release, 0.001, runtime)
            golden = own.golden(reference)
            latency = median_ms(lambda: own.inspect(image, golden), 30)  # noqa: B023
            self.report(f"{runtime}, {latency:.1f} ms", self.detect(self.pairs), self.truths)

    def differences(self) -> None:
        """What the check for unknown differences adds, by the thread's own clock."""
        for runtime in [name for name in FILES if name in self.inspector.bundle.parity]:
            own = Inspector(self.workspace.release, runtime=runtime)
            usual, seconds = own.predictor.limits, np.zeros(2)
            own.predictor.predict(*self.pairs[0])
            for image, reference in self.pairs[:60]:
                golden = own.golden(reference)
                own.predictor.predict(image, golden)
                for number, limits in enumerate([replace(usual, max_differences=None), usual]):
                    own.predictor.limits, started = limits, time.thread_time()
                    own.predictor.predict(image, golden)
                    seconds[number] += time.thread_time() - started
            without, whole = 1000 * seconds / len(self.pairs[:60])
            print(f"{runtime}: {without:.1f} ms without the check, and {whole:.1f} ms with it")


def read_pair(image: Image, data: Path) -> Pair:
    file, reference = image.paths(data)
    if reference is None:
        sys.exit(f"{file}: this benchmark needs data with references")
    return read_image(file), read_image(reference)


def displaced(reference: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = reference.shape[:2]
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-MAX_TURN, MAX_TURN), 1)
    warp[:, 2] = warp[:, 2] + rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2)
    return cv2.warpAffine(reference, warp, (width, height), borderMode=cv2.BORDER_REPLICATE)


def spoilt(reference: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Moved, lit from one side, and noisy."""
    left, right = rng.uniform(0.7, 1.1, 2)
    lamp = np.linspace(left, right, reference.shape[1])[:, None]
    lit = np.atleast_3d(displaced(reference, rng)) * lamp
    return (lit + rng.normal(0, 3, lit.shape)).clip(0, 255).astype(np.uint8)


def as_detections(result: Result, classes: list[str]) -> Detections:
    return Detections(
        np.array([defect.box for defect in result.detections]).reshape(-1, 4),
        np.array([defect.score for defect in result.detections]),
        np.array([classes.index(defect.label) for defect in result.detections], int),
    )


def mosaic(pictures: Sequence[np.ndarray], across: int) -> np.ndarray:
    if any(picture.ndim == 2 for picture in pictures):
        pictures = [as_grey(picture) for picture in pictures]
    cells = [pictures[i % len(pictures)] for i in range(across**2)]
    return np.vstack([np.hstack(cells[row * across :][:across]) for row in range(across)])


def timed(arguments: list[object]) -> str:
    """Through a small process, for a child's peak memory starts from its parent's."""
    measure = (
        "import resource, subprocess, sys; text = subprocess.check_output(sys.argv[1:], text=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, text.splitlines()[-1])"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-m", "pipelines", *arguments]
    started = time.perf_counter()
    peak, verdicts = subprocess.check_output(list(map(str, command)), text=True).split(" ", 1)
    seconds = time.perf_counter() - started
    return f"{seconds:.1f} s, {int(peak) * 1024 / 1e9:.2f} GB; {verdicts.strip()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["tiles", "moved", "stitched", "relit", "panel", "runtimes", "differences"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    scenes = Scenes(arguments.split)
    for part in arguments.parts:
        getattr(scenes, part)()
