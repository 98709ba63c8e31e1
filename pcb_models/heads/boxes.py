"""Box geometry. Boxes are (..., 4) pixel corners x1, y1, x2, y2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EPS = 1e-7


class Targets(NamedTuple):
    boxes: Tensor  # (N, M, 4)
    labels: Tensor  # (N, M), -1 in the slots that pad an image to M boxes


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """CIoU of boxes that broadcast against each other: (...,)."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    # Negative where the boxes are apart.
    across = ax2.minimum(bx2) - ax1.maximum(bx1)
    down = ay2.minimum(by2) - ay1.maximum(by1)
    shared = across.clamp(min=0) * down.clamp(min=0)
    iou = shared / (aw * ah + bw * bh - shared + EPS)

    distance = ((ax1 + ax2) - (bx1 + bx2)).square() + ((ay1 + ay2) - (by1 + by2)).square()
    diagonal = (aw + bw - across).square() + (ah + bh - down).square()
    aspect = 4 / math.pi**2 * ((aw / (ah + EPS)).atan() - (bw / (bh + EPS)).atan()).square()
    alpha = (aspect / (1 - iou + aspect + EPS)).detach()
    return iou - distance / (4 * diagonal + EPS) - alpha * aspect


def cell_corners(level: Tensor) -> Tensor:
    """The (x, y) index of each cell of an (N, C, H, W) map, row by row: (H·W, 2)."""
    rows, columns = (torch.arange(n, device=level.device).float() for n in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], 2).reshape(-1, 2)
