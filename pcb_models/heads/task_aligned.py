"""Task-aligned assignment: the points that already predict a box best are taught to do so."""

from typing import NamedTuple

import torch
from torch import Tensor

from pcb_models.heads.boxes import Targets, complete_iou

POSITIVES_PER_BOX = 10
SMALLEST_SIDE = 16  # a thinner box might hold no point, so its candidates come from this width


class Assignment(NamedTuple):
    owner: Tensor  # (N, P): index of the point's box
    weight: Tensor  # (N, P): its class target, 0 for background


@torch.no_grad()
def assign(scores: Tensor, boxes: Tensor, points: Tensor, targets: Targets) -> Assignment:
    """Takes probabilities (N, P, classes), predicted boxes (N, P, 4) and points (P, 2)."""
    truth = targets.boxes[:, :, None]  # everything below is (N, M, P)
    centre = (truth[..., :2] + truth[..., 2:]) / 2
    reach = (truth[..., 2:] - truth[..., :2]).clamp(min=SMALLEST_SIDE) / 2
    inside = ((points - centre).abs() < reach).all(3) & (targets.labels >= 0)[..., None]

    labels = targets.labels.clamp(min=0)[..., None].expand(-1, -1, len(points))
    overlap = complete_iou(boxes[:, None], truth).clamp(min=0)
    alignment = scores.transpose(1, 2).gather(1, labels).sqrt() * overlap.square() ** 3

    best = alignment.masked_fill(~inside, -1).topk(min(POSITIVES_PER_BOX, len(points))).indices
    chosen = torch.zeros_like(inside).scatter_(2, best, True) & inside
    owner = overlap.masked_fill(~chosen, -1).max(1, keepdim=True).indices
    chosen &= torch.zeros_like(chosen).scatter_(1, owner, True)

    alignment, overlap = alignment * chosen, overlap * chosen
    weight = alignment * overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + 1e-9)
    return Assignment(owner[:, 0], weight.sum(1))
