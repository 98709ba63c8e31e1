"""What all heads share. Boxes are (..., 4) pixel corners x1, y1, x2, y2."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcb_models.network import IGNORED, Outputs, ignored_class

EPS = 1e-7


class Targets(NamedTuple):
    boxes: Tensor  # (N, M, 4)
    labels: Tensor  # (N, M): a class, IGNORED, an `ignored_class`, or -1 in an empty slot

    def ignores(self, points: Tensor, strides: Tensor | int, classes: int) -> Tensor:
        """Return (N, P, classes): whether cells at `points` (P, 2) lie in an area to ignore."""
        top_left, bottom_right = self.boxes[:, :, None].split(2, 3)
        # A thin area may hold no cell's centre, so each is at least a cell wide.
        half_size = ((bottom_right - top_left) / 2).clamp(min=strides / 2)
        inside = ((points - (top_left + bottom_right) / 2).abs() <= half_size).all(3)
        labels = self.labels[..., None]
        each_class = ignored_class(0) - torch.arange(classes, device=labels.device)
        applies = (labels == IGNORED) | (labels == each_class)  # (N, M, classes)
        return inside.float().mT @ applies.float() > 0


class ClassOutputs(NamedTuple):
    """Where a head keeps the weights of each class."""

    layers: list[nn.Module]  # the layers with an output channel for each class
    groups: int  # a layer's channels form this many equal groups, one for each anchor
    offset: int  # the channels of a group that come before the first class


class Head(nn.Module, ABC):
    """Turns feature maps into raw `levels`, which only its own decoder and loss understand."""

    @abstractmethod
    def decode(self, levels: list[Tensor]) -> Outputs[Tensor]:
        """Decode the raw levels into candidate boxes and class probabilities."""

    @abstractmethod
    def loss(self, levels: list[Tensor], targets: Targets, class_weight: float = 1) -> Tensor:
        """Return the loss per image."""

    @abstractmethod
    def output_layers(self) -> list[nn.Module]:
        """Return the last layers, which the optimiser treats apart from the hidden ones."""

    @abstractmethod
    def class_outputs(self) -> ClassOutputs: ...


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the complete IoU (CIoU) of boxes that broadcast against each other: (...,)."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    # Negative where the boxes are apart.
    overlap_w = ax2.minimum(bx2) - ax1.maximum(bx1)
    overlap_h = ay2.minimum(by2) - ay1.maximum(by1)
    intersection = overlap_w.clamp(min=0) * overlap_h.clamp(min=0)
    iou = intersection / (aw * ah + bw * bh - intersection + EPS)

    distance = ((ax1 + ax2) - (bx1 + bx2)).square() + ((ay1 + ay2) - (by1 + by2)).square()
    diagonal = (aw + bw - overlap_w).square() + (ah + bh - overlap_h).square()
    aspect = 4 / math.pi**2 * ((aw / (ah + EPS)).atan() - (bw / (bh + EPS)).atan()).square()
    alpha = (aspect / (1 - iou + aspect + EPS)).detach()
    return iou - distance / (4 * diagonal + EPS) - alpha * aspect
