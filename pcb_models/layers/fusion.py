"""Ways to join a pyramid node's inputs, each a list of (N, C, H, W) maps."""

import torch
from torch import Tensor, nn

from pcb_models.config import Fusion
from pcb_models.layers.conv import Conv


def _total(maps: list[Tensor]) -> Tensor:
    return sum(maps[1:], maps[0])


class ScalarFusion(nn.Module):
    """BiFPN's normalised sum, with one learned scalar per input."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(count))

    def forward(self, maps: list[Tensor]) -> Tensor:
        weights = self.weights.relu()
        weights = weights / (weights.sum() + 1e-4)
        return _total([x * weights[i] for i, x in enumerate(maps)])


class ConvFusion(nn.Module):
    """A convolution per input, then a sum; if adaptive, weighted by a softmax at each pixel."""

    def __init__(self, count: int, width: int, adaptive: bool) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(width, width) for _ in range(count))
        self.gate = Conv(count * width, count) if adaptive else None

    def forward(self, maps: list[Tensor]) -> Tensor:
        maps = [conv(x) for conv, x in zip(self.convs, maps, strict=True)]
        if self.gate is not None:
            weights = self.gate(torch.cat(maps, 1)).softmax(1)
            maps = [x * weights[:, i : i + 1] for i, x in enumerate(maps)]
        return _total(maps)


class Concatenation(nn.Module):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, 1)


def build_fusion(mode: Fusion, count: int, width: int) -> tuple[nn.Module, int]:
    """The module and the width of its output."""
    if mode == "concat":
        return Concatenation(), count * width
    if mode == "bifpn":
        return ScalarFusion(count), width
    return ConvFusion(count, width, adaptive=mode == "adaptive"), width
