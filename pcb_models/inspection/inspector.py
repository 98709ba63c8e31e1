"""A bundle at work: images in, verdicts out. `pcb predict` and the MLflow model both use it."""

import contextlib
import hashlib
import threading
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcb_models.errors import InputError
from pcb_models.formats import file_digest
from pcb_models.inspection.bundle import Bundle, registered_as
from pcb_models.inspection.examining import Findings, Goldens, Verdict, examine, judge
from pcb_models.inspection.images import checked_array, decode_image, file_size, read_image
from pcb_models.inspection.merging import joined
from pcb_models.inspection.preprocessing import Golden
from pcb_models.inspection.runtime import Runtime, core_count, in_parallel, load_network

Picture = str | Path | bytes | np.ndarray  # a file, its content, or bytes (H, W) or (H, W, RGB)
Reference = Picture | Golden | None

PANEL_PIXELS = 50_000_000  # larger images take turns, to bound the memory


class Defect(NamedTuple):
    label: str
    score: float
    box: list[float]  # x1, y1, x2, y2 in the image's pixels


class Result(NamedTuple):
    verdict: Verdict
    reason: str | None
    detections: list[Defect]
    sha256: str | None  # of the file's content, or of the array's bytes
    model: str  # the bundle's identity
    version: str | None  # such as pcb-defects/3, if it came from the registry
    thresholds: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"detections": [found._asdict() for found in self.detections]}


class Inspector:
    """Threads may share one. A bad image gets the verdict "review", never an exception."""

    def __init__(
        self,
        folder: str | Path,
        min_score: float | None = None,
        runtime: Runtime = "onnx",
        aligned: bool = False,
    ) -> None:
        """With `aligned`, a reference that passes a quick test is used as it lies."""
        self.aligned = aligned
        self.bundle = bundle = Bundle.read(Path(folder))
        self.identity, self.version = bundle.identity[:12], registered_as(Path(folder))
        self.every_class = min_score is not None
        fitted = bundle.thresholds
        self.thresholds = {c: fitted[c] if min_score is None else min_score for c in bundle.classes}
        # Held in memory: a promotion may replace the folder while we run.
        self._network = cache(partial(load_network, runtime, bundle.load(Path(folder), runtime)))
        self._goldens, self._panels = Goldens(bundle.preprocessing), threading.Lock()

    def golden(self, reference: Reference) -> Golden | None:
        """Prepares a reference for many calls. The last file is remembered anyway."""
        if reference is None or not self.bundle.preprocessing.reference:
            return None
        if isinstance(reference, str | Path):
            return self._goldens(Path(reference))
        if isinstance(reference, bytes):
            reference = decode_image(reference, "the reference")
        if isinstance(reference, Golden):
            return reference
        return self.bundle.preprocessing.golden(checked_array(reference, "the reference"))

    def inspect(self, image: Picture, reference: Reference = None) -> Result:
        """One image, on all cores."""
        return self._inspect((image, reference), alone=True)

    def inspect_all(self, pairs: Iterable[tuple[Picture, Reference]]) -> Iterator[Result]:
        """In order. While one image is decoded, others are in the network or being merged."""
        self._network(1)
        return in_parallel(self._inspect, pairs)

    def undecided(self, reason: str) -> Result:
        return self._result(Findings(joined([]), reason), None)

    def _inspect(self, pair: tuple[Picture, Reference], alone: bool = False) -> Result:
        (image, reference), digest = pair, None
        try:
            with contextlib.ExitStack() as turn:
                if isinstance(image, str | Path):
                    image = Path(image)
                    if file_size(image) > PANEL_PIXELS:
                        alone = turn.enter_context(self._panels)
                        digest, pixels = file_digest(image), read_image(image)
                    else:  # read once, so that the digest is surely of what was inspected
                        digest = hashlib.sha256(content := image.read_bytes()).hexdigest()
                        pixels = decode_image(content, image)
                elif isinstance(image, bytes):
                    digest = hashlib.sha256(image).hexdigest()
                    pixels = decode_image(image, "the image")
                else:
                    pixels = checked_array(image, "the image")
                    digest = hashlib.sha256(pixels.data).hexdigest()
                return self._result(self._examine(pixels, self.golden(reference), alone), digest)
        except (InputError, OSError) as error:  # it must not stop the line, and must not pass
            return self._result(Findings(joined([]), str(error)), digest)

    def _examine(self, pixels: np.ndarray, golden: Golden | None, alone: bool) -> Findings:
        """All cores share out an image's tiles; or, if it has only one, that tile's layers."""
        steps = self.bundle.preprocessing
        tiled = max(pixels.shape[:2]) * steps.scale > steps.tile and not steps.long_side
        network = self._network(core_count() if alone and not tiled else 1)
        each = in_parallel if alone and tiled else map
        return examine(network, steps, pixels, golden, self.bundle.limits, each, self.aligned)

    def _result(self, findings: Findings, digest: str | None) -> Result:
        thresholds, candidates = np.array(list(self.thresholds.values())), findings.candidates
        verdict, found, reason = judge(findings, thresholds)
        if self.every_class:
            found = candidates.select(candidates.scores >= thresholds[0])
        rows = found.boxes.astype(float).round(2).tolist(), found.scores.tolist(), found.labels
        defects = [
            Defect(self.bundle.classes[label], round(score, 4), box)
            for box, score, label in zip(*rows, strict=True)
        ]
        return Result(
            verdict, reason, defects, digest, self.identity, self.version, self.thresholds
        )
