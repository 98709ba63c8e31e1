"""Canny's edge detector from tensor operations, so that it exports with the network."""

import torch
import torch.nn.functional as F
from torch import Tensor

WEAK, STRONG = 10, 100
ROUNDS = 16  # of growing edges; a fixed number needs no loop in ONNX
TAN_22_5 = 13573 / 32768  # as OpenCV rounds it; exact in float32 times any Sobel response


@torch.no_grad()
def canny(image: Tensor, rounds: int = ROUNDS) -> Tensor:
    """(N, 1 or 3, H, W) whole numbers from 0 to 255 in float32, to edges (N, 1, H, W) of 0 or 1.

    Only sums and comparisons, which mixed precision leaves in float32.
    """
    if image.shape[1] == 3:
        red, green, blue = image.split(1, 1)
        image = ((77 * red + 150 * green + 29 * blue + 128) / 256).floor()
    framed = _repeat_border(_repeat_border(image, 2), 3)
    across = framed[..., 2:] - framed[..., :-2]
    down = framed[:, :, 2:] - framed[:, :, :-2]
    gx = across[:, :, :-2] + 2 * across[:, :, 1:-1] + across[:, :, 2:]
    gy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]

    a, b = gx.abs(), gy.abs()
    size = a + b
    around = F.pad(size, (1, 1, 1, 1))
    spans = {-1: slice(0, -2), 0: slice(1, -1), 1: slice(2, None)}

    def near(row: int, column: int) -> Tensor:
        return around[:, :, spans[row], spans[column]]

    level, upright, falling = b < TAN_22_5 * a, b - 2 * a > TAN_22_5 * a, gx * gy >= 0
    diagonal = falling & (size > near(-1, -1).maximum(near(1, 1)))
    diagonal = diagonal | (~falling & (size > near(-1, 1).maximum(near(1, -1))))
    peak = (
        (level & (size > near(0, -1)) & (size >= near(0, 1)))
        | (upright & (size > near(-1, 0)) & (size >= near(1, 0)))
        | (~(level | upright) & diagonal)
    )
    weak, edges = peak & (size > WEAK), peak & (size > STRONG)
    # Bytes and shifts: a tenth of the time of a 3×3 max-pool on one channel.
    for _ in range(rounds):
        wide = F.pad(edges, (1, 1, 1, 1))
        wide = wide[..., :-2] | wide[..., 1:-1] | wide[..., 2:]
        edges = (wide[:, :, :-2] | wide[:, :, 1:-1] | wide[:, :, 2:]) & weak
    return edges.float()


def _repeat_border(x: Tensor, axis: int) -> Tensor:
    first, last = (x.select(axis, index).unsqueeze(axis) for index in (0, -1))
    return torch.cat([first, x, last], axis)
