"""Task-aligned assignment: the points that already predict a box best are taught to do so."""

from typing import NamedTuple

import torch
from torch import Tensor

from pcb_models.heads.boxes import Targets, complete_iou

POSITIVES_PER_BOX = 10
LEAST_OVERLAP = 0.05  # at 0, a box far smaller than the first guesses would never be learnt


class Assignment(NamedTuple):
    owner: Tensor  # (N, P): index of the point's box
    weight: Tensor  # (N, P): its class target, 0 for background


@torch.no_grad()
def assign(
    scores: Tensor, boxes: Tensor, points: Tensor, targets: Targets, stride: int
) -> Assignment:
    """Takes probabilities (N, P, classes), predicted boxes (N, P, 4) and points (P, 2).

    A thin box might hold no point, so each counts as at least two of the finest cells wide.
    """
    truth = targets.boxes[:, :, None]  # everything below is (N, M, P)
    centre = (truth[..., :2] + truth[..., 2:]) / 2
    reach = ((truth[..., 2:] - truth[..., :2]) / 2).clamp(min=stride)
    inside = ((points - centre).abs() < reach).all(3) & (targets.labels >= 0)[..., None]

    labels = targets.labels.clamp(min=0)[..., None].expand(-1, -1, len(points))
    overlap = complete_iou(boxes[:, None], truth).clamp(min=LEAST_OVERLAP)
    alignment = scores.transpose(1, 2).gather(1, labels).sqrt() * overlap.square() ** 3

    best = alignment.masked_fill(~inside, -1).topk(min(POSITIVES_PER_BOX, len(points))).indices
    chosen = torch.zeros_like(inside).scatter_(2, best, True) & inside
    owner = overlap.masked_fill(~chosen, -1).max(1, keepdim=True).indices
    chosen &= torch.zeros_like(chosen).scatter_(1, owner, True)

    alignment, overlap = alignment * chosen, overlap * chosen
    weight = alignment * overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + 1e-15)
    return Assignment(owner[:, 0], weight.sum(1))
