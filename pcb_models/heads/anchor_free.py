"""Anchor-free heads: per cell, class logits and a distribution over the distance to each side."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.config import ModelConfig
from pcb_models.heads.boxes import ClassOutputs, Head, Targets, complete_iou
from pcb_models.layers.conv import Conv, cell_grid
from pcb_models.network import Outputs

BOX_GAIN, CLASS_GAIN, DFL_GAIN = 7.5, 0.5, 1.5
POSITIVES_PER_BOX = 10
MIN_IOU = 0.05  # at 0, a box far smaller than the first predictions would never be learned


class AnchorFreeHead(Head):
    """The decoder and the loss, for levels of (N, 4·bins + classes, H, W).

    A subclass adds a `box` and a `label` branch for each level.
    """

    padded_bins: Tensor  # with one more at each end, so that every bin has two neighbours

    def __init__(self, config: ModelConfig, bins: Tensor) -> None:
        """`bins` are the distances, in cells, that a side's logits stand for."""
        super().__init__()
        self.classes, self.strides = config.classes, config.architecture.strides
        self.box, self.label = nn.ModuleList(), nn.ModuleList()
        padded_bins = torch.cat([bins[:1] - 1, bins, bins[-1:] + 1])
        self.register_buffer("padded_bins", padded_bins, persistent=False)

    def output_layers(self) -> list[nn.Module]:
        return [list(branch.children())[-1] for branch in (*self.box, *self.label)]

    def class_outputs(self) -> ClassOutputs:
        return ClassOutputs(self.output_layers()[len(self.box) :], groups=1, offset=0)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        branches = zip(maps, self.box, self.label, strict=True)
        return [torch.cat([box(x), label(x)], 1) for x, box, label in branches]

    def decode(self, levels: list[Tensor]) -> Outputs[Tensor]:
        sides, logits, points, strides = self._flatten(levels)
        return Outputs(self._boxes(sides, points, strides), logits.sigmoid())

    def loss(self, levels: list[Tensor], targets: Targets, class_weight: float = 1) -> Tensor:
        sides, logits, points, strides = self._flatten(levels)
        predicted = self._boxes(sides.detach(), points, strides)
        scores = logits.detach().sigmoid()
        box_index, weight = assign(scores, predicted, points, targets, self.strides[0])
        labels = targets.labels.clamp(min=0).gather(1, box_index)
        class_targets = torch.zeros_like(logits).scatter_(2, labels[..., None], weight[..., None])
        counted = (
            (weight > 0)[..., None] | ~targets.ignores(points, strides, self.classes)
        ).float()
        class_loss = F.binary_cross_entropy_with_logits(
            logits, class_targets, counted, reduction="sum"
        )

        # Keep as many points as can be positive: with a fixed shape, no GPU must report a count.
        max_positives = min(POSITIVES_PER_BOX * targets.labels.shape[1], len(points))
        weight, kept = weight.topk(max_positives, sorted=False)
        image = torch.arange(len(kept), device=kept.device)[:, None]
        truth = targets.boxes[image, box_index[image, kept]]
        sides, points, strides = sides[image, kept], points[kept], strides[kept]
        box_loss = 1 - complete_iou(self._boxes(sides, points, strides), truth)

        # Distribution focal loss: the two bins around the true distance share the target.
        distance = torch.cat([points - truth[..., :2], truth[..., 2:] - points], 2) / strides
        below, bins, above = self.padded_bins[:-2], self.padded_bins[1:-1], self.padded_bins[2:]
        distance = distance.clamp(bins[0], bins[-1])[..., None]
        rising, falling = (distance - below) / (bins - below), (above - distance) / (above - bins)
        bin_targets = rising.minimum(falling).clamp(min=0)
        dfl_loss = -(bin_targets * sides.log_softmax(3)).sum(3).mean(2)

        location_loss = (weight * (BOX_GAIN * box_loss + DFL_GAIN * dfl_loss)).sum()
        return (location_loss + class_weight * CLASS_GAIN * class_loss) / weight.sum().clamp(min=1)

    def _flatten(self, levels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return side logits (N, P, 4, bins), class logits, cell centres (P, 2), strides (P, 1)."""
        raw = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1).float()
        grids = [cell_grid(level.shape[2], level.shape[3], level.device) for level in levels]
        pairs = zip(grids, self.strides, strict=True)
        strides = torch.cat([torch.ones_like(grid[:, :1]) * stride for grid, stride in pairs])
        bins = len(self.padded_bins) - 2
        sides, logits = raw.split([4 * bins, self.classes], 2)
        sides = sides.reshape(raw.shape[0], -1, 4, bins)
        return sides, logits, (torch.cat(grids) + 0.5) * strides, strides

    def _boxes(self, sides: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        """Decode side logits into boxes (N, P, 4), by each side's expected distance."""
        distance = sides.softmax(3) @ self.padded_bins[1:-1] * strides
        return torch.cat([points - distance[..., :2], points + distance[..., 2:]], 2)

    def _class_bias(self, stride: int) -> Tensor:
        """Return the class logits that expect five defects in 640×640 pixels."""
        return torch.full([self.classes], math.log(5 / self.classes / (640 / stride) ** 2))


@torch.no_grad()
def assign(
    scores: Tensor, boxes: Tensor, points: Tensor, targets: Targets, stride: int
) -> tuple[Tensor, Tensor]:
    """Assign each true box to the points that already predict it best (task-aligned assignment).

    Takes probabilities (N, P, classes), predicted boxes (N, P, 4) and points (P, 2). Returns, both
    as (N, P), the index of each point's box and its class target, which is 0 for background.
    """
    truth = targets.boxes[:, :, None]  # everything below is (N, M, P)
    centre = (truth[..., :2] + truth[..., 2:]) / 2
    # A thin box might hold no point, so each counts as at least two of the finest cells wide.
    half_size = ((truth[..., 2:] - truth[..., :2]) / 2).clamp(min=stride)
    inside = ((points - centre).abs() < half_size).all(3) & (targets.labels >= 0)[..., None]

    labels = targets.labels.clamp(min=0)[..., None].expand(-1, -1, len(points))
    iou = complete_iou(boxes[:, None], truth).clamp(min=MIN_IOU)
    alignment = scores.transpose(1, 2).gather(1, labels).sqrt() * iou.square() ** 3

    best = alignment.masked_fill(~inside, -1).topk(min(POSITIVES_PER_BOX, len(points))).indices
    positive = torch.zeros_like(inside).scatter_(2, best, True) & inside
    box_index = iou.masked_fill(~positive, -1).max(1, keepdim=True).indices
    positive &= torch.zeros_like(positive).scatter_(1, box_index, True)

    alignment, iou = alignment * positive, iou * positive
    weight = alignment * iou.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + 1e-15)
    return box_index[:, 0], weight.sum(1)


def _output_layer(in_channels: int, bias: Tensor) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, len(bias), 1)
    conv.bias = nn.Parameter(bias)
    return conv


class Yolo11Head(AnchorFreeHead):
    """YOLO11's head: 16 bins a cell apart, and depthwise convolutions for the classes."""

    def __init__(self, config: ModelConfig, in_channels: list[int]) -> None:
        hidden, bins = 64, 16
        super().__init__(config, torch.arange(bins).float())
        for channels in in_channels:
            branch = nn.Sequential(Conv(channels, hidden, 3), Conv(hidden, hidden, 3))
            branch.append(_output_layer(hidden, torch.ones(4 * bins)))
            self.box.append(branch)
        for channels, stride in zip(in_channels, self.strides, strict=True):
            branch = nn.Sequential(
                Conv(channels, channels, 3, depthwise=True),
                Conv(channels, hidden),
                Conv(hidden, hidden, 3, depthwise=True),
                Conv(hidden, hidden),
                _output_layer(hidden, self._class_bias(stride)),
            )
            self.label.append(branch)


class LiteHead(AnchorFreeHead):
    """pcb-lite's head, which has no layers but the outputs.

    At stride 16 its bins are 3 px apart near the cell and reach up to 300 px. The first are
    negative, because a box smaller than a cell need not hold that cell's centre.
    """

    def __init__(self, config: ModelConfig, in_channels: list[int]) -> None:
        bins = 3 * torch.logspace(0, math.log10(7.67), 32) - 3.75
        super().__init__(config, bins)
        near_one_cell = (-(bins - 1).abs()).clamp(min=-6)
        for channels, stride in zip(in_channels, self.strides, strict=True):
            box = _output_layer(channels, near_one_cell.repeat(4))
            label = _output_layer(channels, self._class_bias(stride))
            self.box.append(nn.Sequential(box))
            self.label.append(nn.Sequential(label))
            nn.init.zeros_(box.weight)
            nn.init.zeros_(label.weight)
