"""YOLO11's head: per cell, class logits and a distribution over the distance to each box side."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.config import STRIDES
from pcb_models.heads.boxes import Targets, cell_corners, complete_iou
from pcb_models.heads.task_aligned import POSITIVES_PER_BOX, assign
from pcb_models.layers.conv import Conv

BINS = 16
WIDTH = 64
BOX_GAIN, CLASS_GAIN, DFL_GAIN = 7.5, 0.5, 1.5


def _output(channels: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(WIDTH, channels, 1)
    assert conv.bias is not None
    nn.init.constant_(conv.bias, bias)
    return conv


class AnchorFreeHead(nn.Module):
    def __init__(self, inputs: list[int], classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.box = nn.ModuleList(
            nn.Sequential(Conv(width, WIDTH, 3), Conv(WIDTH, WIDTH, 3), _output(4 * BINS, 1))
            for width in inputs
        )
        self.label = nn.ModuleList(
            nn.Sequential(
                Conv(width, width, 3, depthwise=True),
                Conv(width, WIDTH),
                Conv(WIDTH, WIDTH, 3, depthwise=True),
                Conv(WIDTH, WIDTH),
                _output(classes, math.log(5 / classes / (640 / stride) ** 2)),
            )
            for width, stride in zip(inputs, STRIDES, strict=True)
        )

    def output_layers(self) -> list[nn.Module]:
        return [list(branch.children())[-1] for branch in (*self.box, *self.label)]

    def class_outputs(self) -> tuple[list[nn.Module], int, int]:
        """The layers with a row for each class; in how many groups; and the rows before those."""
        return self.output_layers()[len(self.box) :], 1, 0

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Per level (N, 4·BINS + classes, H, W)."""
        return [
            torch.cat([box(x), label(x)], 1)
            for x, box, label in zip(maps, self.box, self.label, strict=True)
        ]

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Boxes (N, P, 4) and class probabilities (N, P, classes)."""
        sides, logits, points, strides = self._flatten(levels)
        return _boxes(sides.transpose(1, 3), points, strides), logits.sigmoid()

    def loss(self, levels: list[Tensor], targets: Targets, class_weight: float = 1) -> Tensor:
        """The loss per image."""
        sides, logits, points, strides = self._flatten(levels)
        predicted = _boxes(sides.detach().transpose(1, 3), points, strides)
        owner, weight = assign(logits.detach().sigmoid(), predicted, points, targets)
        labels = targets.labels.clamp(min=0).gather(1, owner)
        wanted = torch.zeros_like(logits).scatter_(2, labels[..., None], weight[..., None])
        class_loss = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")

        # As many points as can be positive: a fixed shape, so a GPU need not report a count.
        most = min(POSITIVES_PER_BOX * targets.labels.shape[1], len(points))
        weight, where = weight.topk(most, sorted=False)
        image = torch.arange(len(where), device=where.device)[:, None]
        truth = targets.boxes[image, owner[image, where]]
        sides, points, strides = sides[image, where], points[where], strides[where]
        box_loss = 1 - complete_iou(_boxes(sides.transpose(1, 3), points, strides), truth)

        distance = torch.cat([points - truth[..., :2], truth[..., 2:] - points], 2) / strides
        distance = distance.clamp(0, BINS - 1.01)[..., None]
        shares = (1 - (distance - torch.arange(BINS, device=where.device)).abs()).clamp(min=0)
        dfl_loss = -(shares * sides.log_softmax(3)).sum(3).mean(2)

        located = (weight * (BOX_GAIN * box_loss + DFL_GAIN * dfl_loss)).sum()
        return (located + class_weight * CLASS_GAIN * class_loss) / weight.sum().clamp(min=1)

    def _flatten(self, levels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Side logits (N, P, 4, BINS), class logits, cell centres (P, 2) and strides (P, 1)."""
        raw = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1).float()
        cells = [cell_corners(level) for level in levels]
        strides = torch.cat(
            [torch.ones_like(c[:, :1]) * s for c, s in zip(cells, STRIDES, strict=True)]
        )
        sides, logits = raw.split([4 * BINS, self.classes], 2)
        sides = sides.reshape(raw.shape[0], -1, 4, BINS)
        return sides, logits, (torch.cat(cells) + 0.5) * strides, strides


def _boxes(sides: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """(N, P, 4) from (N, BINS, 4, P): a softmax over a short last axis would not vectorise."""
    bins = torch.arange(BINS, device=sides.device).float()[:, None, None]
    distance = (sides.softmax(1) * bins).sum(1).transpose(1, 2) * strides
    return torch.cat([points - distance[..., :2], points + distance[..., 2:]], 2)
