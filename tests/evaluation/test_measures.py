import numpy as np
import pytest

from pcb_models.inspection.merging import Detections
from pipelines.evaluation.coco import Truth
from pipelines.evaluation.gate import Contender, decide
from pipelines.evaluation.measures import measure
from pipelines.evaluation.thresholds import fit_thresholds
from pipelines.params import Promote

THRESHOLDS = {"a": 0.5, "b": 0.5}


def squares(places, side=20):
    return np.array([[50 * x, 0, 50 * x + side, side] for x in places], float).reshape(-1, 4)


def truth(places, labels=0, side=20):
    return Truth(squares(places, side), np.broadcast_to(labels, len(places)))


def found(places, scores=0.9, labels=0, side=20):
    return Detections(
        squares(places, side), *(np.broadcast_to(v, len(places)) for v in (scores, labels))
    )


@pytest.mark.parametrize("count", [1, 3, 150])
def test_perfect_detections_score_one(count):
    figures = measure([found(range(count))], [truth(range(count))], THRESHOLDS)[0]
    assert [figures[k] for k in ("ap", "ap50", "ap75", "ap_small", "f1")] == pytest.approx([1] * 5)
    assert figures["ap_large"] is None
    assert figures["classes"]["b"] == {"ap": None, "ap50": None}


def test_no_detections():
    figures = measure([found([])], [truth([0, 1])], THRESHOLDS)[0]
    assert (figures["ap"], figures["escapes"], figures["deeppcb"]["ap"]) == (0, 2, 0)


def test_a_detection_on_a_clean_image_is_a_false_call():
    figures = measure(
        [found([0]), found([0, 1], [0.95, 0.4])], [truth([0]), truth([])], THRESHOLDS
    )[0]
    assert figures["false_calls"] == figures["deeppcb"]["false_calls"] == 1
    assert (figures["precision"], figures["recall"], figures["ap50"]) == pytest.approx(
        (0.5, 1, 0.5)
    )


def test_a_loose_box_counts_at_low_ious_only():
    # IoU 100/256 = 0.39
    figures = measure([found([0], side=16)], [truth([0], side=10)], THRESHOLDS, "tinyperson")[0]
    assert (figures["ap50"], figures["recall"], figures["deeppcb"]["recall"]) == (0, 0, 1)
    tiny = figures["tinyperson"]
    assert (tiny["ap25_tiny2"], tiny["ap25_tiny"], tiny["ap50_tiny"]) == pytest.approx((1, 1, 0))
    assert tiny["ap25_tiny1"] is None


def test_deeppcb_gives_a_box_to_the_most_confident_class():
    # The wrong class takes the first box. Ranked: false, false, hit; so AP = (1/3) / 2.
    detections = found([0, 0, 1], [0.9, 0.8, 0.7], [1, 0, 0])
    figures = measure([detections], [truth([0, 1])], THRESHOLDS)[0]
    assert figures["escapes"] == 0
    expected = {
        "ap": 1 / 6,
        "precision": 1 / 3,
        "recall": 0.5,
        "f1": 0.4,
        "escapes": 1,
        "false_calls": 2,
    }
    assert figures["deeppcb"] == pytest.approx(expected)


def test_thresholds_favour_recall():
    # Hit, false, false, hit, false: the second hit is worth two false calls.
    detections = found([0, 5, 6, 1, 7], [0.9, 0.8, 0.7, 0.6, 0.2])
    assert fit_thresholds([detections], [truth([0, 1])], 2) == [0.4, 0.4]
    assert fit_thresholds([found([])], [truth([0])], 1) == [0.25]


@pytest.mark.parametrize(
    ("challenger", "champion", "gain", "promoted"),
    [
        ((0.5, 0.9, False), None, 0, True),
        ((0.1, 0.2, False), None, 0, False),
        ((0.6, 0.9, False), (0.5, 0.9, False), 0, True),
        ((0.4, 0.99, False), (0.5, 0.9, False), 0, False),
        ((0.6, 0.9, False), (0.5, 0.9, False), 0.2, False),
        ((0.9, 0.9, True), (0.1, 0.2, False), 0, False),
        ((0.6, 0.9, False), (0.5, 0.9, True), 0, True),
    ],
)
def test_gate(challenger, champion, gain, promoted):
    decision = decide(
        Contender(*challenger), champion and Contender(*champion), Promote(min_gain=gain)
    )
    assert decision.promoted is promoted
