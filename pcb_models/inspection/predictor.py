"""The one way from an image to its candidates: for the line, evaluation, the gate and review."""

import threading
from functools import cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from pcb_models.cpu import core_count, in_parallel
from pcb_models.errors import InputError
from pcb_models.inspection.anomalies import AnomalyCheck
from pcb_models.inspection.backends import Runtime, load_network
from pcb_models.inspection.bundle import FILES, Bundle
from pcb_models.inspection.images import Picture, Snapshot, size_of
from pcb_models.inspection.postprocessing import EMPTY, concatenate
from pcb_models.inspection.preprocessing import InputLoader, ModelInput, Preprocessing, Reference
from pcb_models.inspection.quality import Limits
from pcb_models.inspection.scales import add_large_defects
from pcb_models.inspection.tiling import detect
from pcb_models.inspection.verdicts import Evidence, Findings, check_image
from pcb_models.network import Network, Outputs

EDGE_PIXELS = 3  # a box that is nearer than this to the image's edge touches it


class Predictor:
    """An exported network with its preprocessing. Threads may share one."""

    def __init__(
        self,
        runtime: Runtime,
        files: list[bytes],
        preprocessing: Preprocessing,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        aligned: bool = False,
        anomalies: AnomalyCheck | None = None,
    ) -> None:
        """`files` are held in memory, because a promotion may replace their folder at any time.

        Without files there is no detector, and only `anomalies` finds anything.
        """
        self.anomalies, self.has_detector = anomalies, bool(files)
        self.preprocessing, self.limits, self.aligned = preprocessing, limits, aligned
        self.loader = InputLoader(preprocessing)
        self._load_network = cache(partial(load_network, runtime, files))
        self._loading = threading.Lock()

    @classmethod
    def from_bundle(
        cls,
        folder: Path,
        bundle: Bundle,
        runtime: Runtime = "onnx",
        limits: Limits | None = None,
        aligned: bool = False,
    ) -> Self:
        files = bundle.load(folder, runtime) if bundle.has_detector else []
        limits, anomalies = limits or bundle.limits, bundle.load_anomaly_check(folder)
        return cls(runtime, files, bundle.preprocessing, limits, aligned, anomalies)

    @classmethod
    def from_files(
        cls, folder: Path, runtime: Runtime, preprocessing: Preprocessing, limits: Limits
    ) -> Self:
        """Load a network that is being exported, and has no model.json yet."""
        files = [(folder / name).read_bytes() for name in FILES[runtime]]
        return cls(runtime, files, preprocessing, limits)

    def network(self, threads: int = 1) -> Network:
        """Return the detector. The first call loads it, and the anomaly check."""
        if self.anomalies:
            self.anomalies.session(threads)
        with self._loading:
            return self._load_network(threads) if self.has_detector else _no_detector

    def predict(
        self, image: Picture | Snapshot, reference: Reference = None, all_cores: bool = False
    ) -> Findings:
        """Find the candidates in an image, and check the image. A bad file raises InputError."""
        settings = self.preprocessing
        try:
            if not isinstance(image, Snapshot):
                image = Snapshot(image, "the image", copy=False)
            pixels = image.decode(settings.bit_depths)
            golden = self.loader.golden(reference, copy=False)
        except OSError as error:
            raise InputError(str(error)) from error
        size = size_of(pixels)
        if settings.reference and golden is None:
            return Findings(EMPTY, "no reference, and this model needs one", size)

        # The cores work on different tiles or, if the image has only one, together on that tile.
        tiled = max(size) * settings.scale > settings.tile and not settings.long_side
        threads = core_count() if all_cores and not tiled else 1
        network = self.network(threads)
        map_tiles = in_parallel if all_cores and tiled else map
        model_input = ModelInput(pixels, golden, settings, self.aligned)
        evidence = Evidence(model_input, network, self.limits)
        found = detect(evidence.network, evidence, settings, map_tiles)
        found = add_large_defects(found, evidence.network, model_input, settings, map_tiles)

        margins = np.hstack([found.boxes[:, :2], size_of(model_input.image) - found.boxes[:, 2:]])
        found = found._replace(boxes=found.boxes / model_input.scale)
        on_edge = found.select(margins.min(1) < EDGE_PIXELS)
        score, unknown = evidence.find_unknown()
        if self.anomalies:
            own_score, anomalies = self.anomalies.find(pixels, threads)
            score, unknown = max(score or 0, own_score), concatenate([unknown, anomalies])
        findings = Findings(found, size=size, on_edge=on_edge, anomaly_score=score, unknown=unknown)
        return check_image(evidence, findings)


def _no_detector(pixels: np.ndarray) -> Outputs[np.ndarray]:
    return Outputs(np.zeros((1, 0, 4), np.float32), np.zeros((1, 0, 1), np.float32))
