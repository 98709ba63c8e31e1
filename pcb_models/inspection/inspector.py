"""A bundle at work: images in, detections and verdicts out."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pcb_models.inspection.bundle import ONNX, Bundle
from pcb_models.inspection.images import read_image
from pcb_models.inspection.merging import MOST_CANDIDATES, Detections, joined
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.runtime import core_count, onnx_network
from pcb_models.inspection.tiling import Network, detect

Verdict = Literal["pass", "review", "reject"]

NEAR_MISS = 0.8  # a score from this share of its threshold upwards calls for a review


class Findings(NamedTuple):
    candidates: Detections  # down to very low scores, in the file's own pixels
    doubt: str | None = None  # why the image cannot be judged


class Result(NamedTuple):
    verdict: Verdict
    detections: Detections  # those at or above their threshold
    reason: str | None  # for a review, or a doubt about a rejection


def examine(
    network: Network, preprocessing: Preprocessing, image: np.ndarray, reference: np.ndarray | None
) -> Findings:
    if preprocessing.reference and reference is None:
        return Findings(joined([]), "no reference, and this model needs one")
    pixels, scale, matches = preprocessing.prepare(image, reference)
    found = detect(network, pixels, preprocessing.tile, preprocessing.overlap)
    found = found._replace(boxes=found.boxes / scale)
    if not matches:
        return Findings(found, "the reference does not match the image")
    blank = (pixels[..., 0].max() - pixels[..., 0].min()) < 16
    return Findings(found, "the image is blank" if blank else None)


def judge(findings: Findings, thresholds: np.ndarray) -> Result:
    candidates, reason = findings
    needed = thresholds[candidates.labels]
    defects = candidates.select(candidates.scores >= needed)
    if reason:  # against a wrong reference, detections mean nothing either
        return Result("review", defects, reason)
    if candidates.cut_at and candidates.cut_at >= thresholds.min():
        reason = f"over {MOST_CANDIDATES} candidates in a tile; the weakest are left out"
    if len(defects.scores):
        return Result("reject", defects, reason)
    if (candidates.scores >= NEAR_MISS * needed).any():
        reason = reason or "a score is just below its threshold"
    return Result("review" if reason else "pass", defects, reason)


class Inspector:
    """`many` suits several images at a time, from threads; else one image gets every core."""

    def __init__(self, folder: Path, min_score: float | None = None, many: bool = False) -> None:
        self.bundle = bundle = Bundle.read(folder)
        self.network = onnx_network(folder / ONNX, threads=1 if many else core_count())
        fitted = [bundle.thresholds[name] for name in bundle.classes]
        self.thresholds = np.array(fitted if min_score is None else [min_score] * len(fitted))

    def inspect(self, image: np.ndarray, reference: np.ndarray | None = None) -> Result:
        """Takes bytes, (H, W) grey or (H, W, 3) RGB."""
        findings = examine(self.network, self.bundle.preprocessing, image, reference)
        return judge(findings, self.thresholds)


def examine_files(
    network: Network, preprocessing: Preprocessing, image: Path, reference: Path | None
) -> Findings:
    golden = read_image(reference) if reference and preprocessing.reference else None
    return examine(network, preprocessing, read_image(image), golden)
