"""Per-class score thresholds, fitted on validation."""

from collections.abc import Sequence

import numpy as np

from pcb_models.inspection.merging import Detections
from pipelines.evaluation.coco import Truth
from pipelines.evaluation.matching import coco_hits, outcomes

UNFITTED = 0.25  # for a model that found nothing at all


def fit_thresholds(
    found: Sequence[Detections], truths: Sequence[Truth], classes: int
) -> list[float]:
    """A class without a hit on validation takes the threshold of all classes pooled."""
    scores, labels, hits = outcomes(found, truths, coco_hits)
    defects = np.bincount(np.concatenate([truth.labels for truth in truths]), minlength=classes)
    pooled = _best_f2(scores, hits, defects.sum()) or UNFITTED
    return [
        _best_f2(scores[labels == label], hits[labels == label], defects[label]) or pooled
        for label in range(classes)
    ]


def _best_f2(scores: np.ndarray, hits: np.ndarray, defects: int) -> float | None:
    """F2 weighs a missed defect as four false calls. The cut is midway to the next score."""
    if not hits.any():
        return None
    f2 = 5 * hits.cumsum() / (4 * defects + np.arange(1, len(hits) + 1))
    last = f2.argmax()
    return round(float(scores[last] + np.append(scores, 0)[last + 1]) / 2, 4)
