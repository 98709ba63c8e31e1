"""Assigners and losses against cases small enough to work out by hand."""

import math

import numpy as np
import pytest
import torch

from pcb_models.config import ARCHITECTURES, ModelConfig
from pcb_models.detector import Detector
from pcb_models.heads.anchor_based import AnchorBasedHead, match
from pcb_models.heads.anchor_free import LiteHead, Yolo11Head, assign
from pcb_models.heads.anchors import YOLOV5_ANCHORS, fit_anchors, matched_fraction
from pcb_models.heads.boxes import Targets, complete_iou
from pcb_models.network import IGNORED, ignored_class

LN2 = math.log(2)


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def targets(boxes, labels):
    return Targets(tensor([boxes]), torch.tensor([labels]))


def test_complete_iou():
    # Two 2×2 squares one pixel apart each way: IoU 1/7, centres √2 apart, diagonal √18.
    assert complete_iou(tensor([0, 0, 2, 2]), tensor([1, 1, 3, 3])) == pytest.approx(
        1 / 7 - 2 / 18, abs=1e-6
    )
    # One centre, 4×2 against 2×2: IoU 1/2, and only the shapes differ.
    v = 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    assert complete_iou(tensor([0, 0, 4, 2]), tensor([1, 0, 3, 2])) == pytest.approx(
        0.5 - v * v / (0.5 + v)
    )
    # Apart: centres 4 apart, enclosed by 6×2.
    assert complete_iou(tensor([0, 0, 2, 2]), tensor([4, 0, 6, 2])) == pytest.approx(-16 / 40)


def test_task_aligned_weights():
    # Two points inside. One predicts the box itself with score 1/4: t = 1/2. The other predicts
    # a concentric square of 0.64 of its area with score 1: t = 0.64⁶. The third is on the edge.
    points = tensor([[8, 8], [12, 12], [20, 10]])
    boxes = tensor([[[0, 0, 20, 20], [2, 2, 18, 18], [0, 0, 20, 20]]])
    scores = tensor([[[0, 0.25], [0, 1], [0, 1]]])
    _, weight = assign(scores, boxes, points, targets([[0, 0, 20, 20]], [1]), 8)
    assert weight[0].tolist() == pytest.approx([1, 0.64**6 / 0.5, 0], abs=1e-5)


def test_only_the_ten_best_points_are_positive():
    points = torch.stack([torch.arange(1.0, 15), torch.full((14,), 5.0)], 1)
    boxes, scores = tensor([[[0, 0, 20, 20]] * 14]), torch.linspace(0.1, 0.9, 14).view(1, 14, 1)
    _, weight = assign(scores, boxes, points, targets([[0, 0, 20, 20]], [0]), 8)
    assert (weight[0] > 0).tolist() == [False] * 4 + [True] * 10


def test_a_contested_point_goes_to_the_box_it_overlaps_most():
    truth = targets([[0, 0, 30, 30], [0, 0, 20, 20], [0, 0, 21, 21]], [0, 0, -1])
    index, _ = assign(tensor([[[0.5]]]), tensor([[[0, 0, 21, 21]]]), tensor([[10, 10]]), truth, 8)
    assert index.item() == 1  # the third box is only padding


def test_a_box_between_the_points_is_still_learned():
    _, weight = assign(
        tensor([[[0.5]]]),
        tensor([[[5, 5, 11, 11]]]),
        tensor([[4, 4]]),
        targets([[5, 5, 11, 11]], [0]),
        stride=8,
    )
    assert weight.item() == pytest.approx(1)


def test_anchor_free_loss():
    # One cell a level; of the points (4, 4), (8, 8) and (16, 16) the box holds the first alone.
    # Each of its sides has half its weight on bin 1 and half on bin 2: 12 px. The true sides are
    # 1.5 cells too, so the box term is 0, the weight is 1 and each side's cross-entropy is ln 2.
    # The box is off centre so that it excludes (8, 8): its right and lower sides are half a cell.
    levels = [torch.zeros(1, 64 + 2, 1, 1) for _ in range(3)]
    sides = torch.full((4, 16), -40.0)
    sides[:2, 1:3] = 0
    sides[2:, 0:2] = 0
    levels[0][0, :64, 0, 0] = sides.flatten()
    head = Yolo11Head(ModelConfig(ARCHITECTURES["yolo11n"], classes=2), [8] * 3)
    assert head.decode(levels)[0][0, 0].tolist() == pytest.approx([-8, -8, 8, 8])
    # All six class logits are 0, and cost ln 2 each whatever their target.
    loss = head.loss(levels, targets([[-8, -8, 8, 8]], [1]))
    assert loss.item() == pytest.approx(0.5 * 6 * LN2 + 1.5 * LN2, rel=1e-4)

    # Against 1.75 cells left and up, the IoU is (16/18)², with centres √2 apart on a diagonal of
    # 18√2. That CIoU is also the weight, which is below 1 and so does not divide.
    ciou = (16 / 18) ** 2 - 2 / 648
    loss = head.loss(levels, targets([[-10, -10, 8, 8]], [1]))
    assert loss.item() == pytest.approx(3 * LN2 + ciou * (7.5 * (1 - ciou) + 1.5 * LN2), rel=1e-4)


@pytest.mark.parametrize("box", [[13, 13, 19, 19], [27, 2, 36, 9], [3, 5, 50, 41], [0, 9, 250, 40]])
def test_one_coarse_level_can_hold_a_box_of_any_size(box):
    head = LiteHead(ModelConfig(ARCHITECTURES["pcb-lite"], classes=1), [1])
    truth = targets([box], [0])
    level = head([torch.zeros(1, 1, 4, 16)])[0].detach().requires_grad_()
    optimiser = torch.optim.Adam([level], 0.3)
    for _ in range(150):
        optimiser.zero_grad()
        head.loss([level], truth).backward()
        optimiser.step()
    boxes, scores = head.decode([level])
    assert boxes[0, scores.argmax()].tolist() == pytest.approx(box, abs=1)


def test_anchor_matching():
    anchors = tensor([[10, 10], [5, 40], [30, 60]])
    # Both boxes are 20×20. The first is centred at cell (2.25, 1.75), the second at (0.25, 3.75).
    truth = targets([[8, 4, 28, 24], [-8, 20, 12, 40]], [0, 0])
    cells, positive = match(truth, anchors, stride=8, rows=4, columns=4)
    assert cells[0, 0].tolist() == [[2, 1], [1, 1], [2, 2]]
    assert positive[0, 0].tolist() == [[True, False, True]] * 3  # a factor of exactly 4 is out
    assert positive[0, 1].any(1).tolist() == [True, False, False]  # no neighbours off the grid


def test_anchor_based_loss():
    # One cell a level, and only the first anchor, 8×8, fits the 4×4 box. With raw outputs of 0 it
    # predicts [0, 0, 8, 8]: CIoU 1/4. Its objectness logit is 1; every other logit is 0.
    anchors = ((8, 8), *[(500, 500)] * 8)
    head = AnchorBasedHead(ModelConfig(ARCHITECTURES["yolov5s"], 2, anchors=anchors), [8] * 3)
    levels = [torch.zeros(1, 3 * 7, 1, 1) for _ in range(3)]
    levels[0][0, 4] = 1
    boxes, scores = head.decode(levels)
    assert boxes[0, 0].tolist() == [0, 0, 8, 8]
    assert scores[0, 0].tolist() == pytest.approx([0.5 / (1 + math.exp(-1))] * 2)

    def objectness(target):
        first = (math.log(1 + math.e) - target + 2 * LN2) / 3
        return 4 * first + LN2 + 0.4 * LN2

    classes = 0.5 * 2 / 80 * LN2
    loss = head.loss(levels, targets([[2, 2, 6, 6]], [1]))
    assert loss.item() == pytest.approx(0.05 * 0.75 + objectness(0.25) + classes, rel=1e-5)
    # A second box of CIoU 1 in the same cell: the box term is a mean, the target a maximum.
    loss = head.loss(levels, targets([[0, 0, 8, 8], [2, 2, 6, 6]], [1, 1]))
    assert loss.item() == pytest.approx(0.05 * 0.375 + objectness(1) + classes, rel=1e-5)


def test_anchors_fit_boxes_that_the_standard_ones_miss():
    sizes = np.random.default_rng(0).uniform([2, 150], [4, 300], (200, 2))
    anchors = fit_anchors(sizes)
    assert matched_fraction(sizes, YOLOV5_ANCHORS) == 0
    assert matched_fraction(sizes, anchors) == 1
    assert np.prod(anchors, 1).tolist() == pytest.approx(sorted(np.prod(anchors, 1)), rel=0.05)
    assert len(fit_anchors(sizes[:1])) == 9


@pytest.mark.parametrize("name", ["pcb-lite", "yolo11n", "yolov5s"])
def test_an_area_to_ignore_is_not_learnt_as_background_but_a_defect_in_it_is_learnt(name):
    torch.manual_seed(0)
    model = Detector(ModelConfig(ARCHITECTURES[name], 2, False, False))
    with torch.no_grad():
        levels = model(torch.randint(256, (1, 128, 128, 1), dtype=torch.uint8))

    def gradients(boxes, labels):
        """Of the finest level: its left half, and its right half."""
        own = [level.clone().requires_grad_() for level in levels]
        model.head.loss(own, targets(boxes, labels)).backward()
        return [half.abs().sum().item() for half in own[0].grad.chunk(2, 3)]

    left, defect = [0, 0, 64, 128], [20, 50, 40, 70]
    plain, ignoring = gradients([left], [-1]), gradients([left], [IGNORED])
    assert plain[0] > 0
    assert ignoring == [0, plain[1]]
    assert gradients([left, defect], [IGNORED, 1])[0] > 0


def test_an_area_can_be_ignored_for_one_class():
    areas = targets(
        [[0, 0, 16, 16], [16, 0, 32, 16], [32, 0, 48, 16]], [ignored_class(1), IGNORED, -1]
    )
    ignored = areas.ignores(tensor([[8, 8], [24, 8], [40, 8]]), 8, classes=3)
    assert ignored[0].int().tolist() == [[0, 1, 0], [1, 1, 1], [0, 0, 0]]
