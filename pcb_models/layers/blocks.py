"""Cross-stage blocks. All map (N, inputs, H, W) to (N, outputs, H, W)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.layers.conv import Conv, RepConv


class Bottleneck(nn.Module):
    def __init__(self, width: int, kernel: int, ratio: float = 1, residual: bool = True) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.body = nn.Sequential(Conv(width, hidden, kernel), Conv(hidden, width, 3))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.residual else self.body(x)


class C3(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, depth: int = 1, kernel: int = 1, residual: bool = True
    ) -> None:
        super().__init__()
        half = outputs // 2
        units = [Bottleneck(half, kernel, residual=residual) for _ in range(depth)]
        self.deep = nn.Sequential(Conv(inputs, half), *units)
        self.shallow = Conv(inputs, half)
        self.merge = Conv(2 * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.deep(x), self.shallow(x)], 1))


class SplitFrame(nn.Module):
    """Splits in halves, runs units in series on the second, and merges every map on the way."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        unit: Callable[[int], nn.Module],
        depth: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(outputs * expansion)
        self.split = Conv(inputs, 2 * hidden)
        self.units = nn.ModuleList(unit(hidden) for _ in range(depth))
        self.merge = Conv((2 + depth) * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.split(x)]
        y = maps[0].chunk(2, 1)[1]
        for unit in self.units:
            y = unit(y)
            maps.append(y)
        return self.merge(torch.cat(maps, 1))


def c3k2(
    inputs: int, outputs: int, c3k: bool = False, depth: int = 1, expansion: float = 0.5
) -> SplitFrame:
    def unit(width: int) -> nn.Module:
        return C3(width, width, depth=2, kernel=3) if c3k else Bottleneck(width, 3, ratio=0.5)

    return SplitFrame(inputs, outputs, unit, depth, expansion)


def c2f(inputs: int, outputs: int, depth: int = 2) -> SplitFrame:
    return SplitFrame(inputs, outputs, lambda width: Bottleneck(width, 3, residual=False), depth)


class RGELAN(nn.Module):
    """YOLO-UMS's reparameterized ghost block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, quarter = outputs // 2, outputs // 4
        self.split = Conv(inputs, 2 * half)
        self.rep = RepConv(half, quarter)
        self.ghost = Conv(quarter, quarter)
        self.merge = Conv(half + 2 * quarter, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.split(x).chunk(2, 1)
        worked = self.rep(worked)
        return self.merge(torch.cat([kept, worked, self.ghost(worked)], 1))


class SPPF(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = Conv(inputs, inputs // 2)
        self.merge = Conv(inputs * 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.reduce(x)]
        for _ in range(3):
            maps.append(F.max_pool2d(maps[-1], 5, 1, 2))
        return self.merge(torch.cat(maps, 1))
