"""YOLO-DHGC's backbone: HRNet with dense blocks in its branches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.layers.conv import Conv, batch_norm, upsample

WIDTHS = [32, 64, 128, 256]
MODULES = {2: 1, 3: 4, 4: 3}  # by the stage's number of branches


class ResidualBottleneck(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            Conv(inputs, 64, act=F.relu), Conv(64, 64, 3, act=F.relu), Conv(64, 256, act=None)
        )
        self.shortcut = nn.Identity() if inputs == 256 else Conv(inputs, 256, act=None)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class DenseBlock(nn.Module):
    """Four layers that each add a quarter of the width, then a 1×1 that halves the total."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        growth = width // 4
        self.layers = nn.ModuleList(
            nn.Sequential(
                batch_norm(inputs),
                nn.ReLU(inplace=True),
                Conv(inputs, width, kernel, act=F.relu),
                nn.Conv2d(width, growth, 3, padding=1, bias=False),
            )
            for inputs in range(width, 2 * width, growth)
        )
        self.halve = nn.Sequential(
            batch_norm(2 * width), nn.ReLU(inplace=True), nn.Conv2d(2 * width, width, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.halve(x)


class Upward(nn.Module):
    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        self.conv = Conv(WIDTHS[source], WIDTHS[target], act=None)
        self.factor = 2 ** (source - target)

    def forward(self, x: Tensor) -> Tensor:
        return upsample(self.conv(x), self.factor)


def _bridge(source: int, target: int) -> nn.Module:
    """Brings one branch to another's resolution and width."""
    if source >= target:
        return Upward(source, target) if source > target else nn.Identity()
    width = WIDTHS[source]
    steps = [Conv(width, width, 3, 2, act=F.relu) for _ in range(target - source - 1)]
    return nn.Sequential(*steps, Conv(width, WIDTHS[target], 3, 2, act=None))


class Exchange(nn.Module):
    """A dense block on each branch; then each output, from `first` on, sums all branches."""

    def __init__(self, branches: int, kernel: int, first: int) -> None:
        super().__init__()
        self.branches = branches
        self.blocks = nn.ModuleList(DenseBlock(width, kernel) for width in WIDTHS[:branches])
        self.bridges = nn.ModuleList(
            _bridge(source, target)
            for target in range(first, branches)
            for source in range(branches)
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [block(x) for block, x in zip(self.blocks, maps, strict=True)]
        terms = [bridge(maps[i % self.branches]) for i, bridge in enumerate(self.bridges)]
        starts = range(0, len(terms), self.branches)
        return [sum(terms[i + 1 : i + self.branches], terms[i]).relu_() for i in starts]


class DenseHRNet(nn.Module):
    """`slim` makes each dense layer's first convolution 1×1.

    Without `finest` the stride-4 map is not made: weights that nothing reads would break DDP.
    """

    def __init__(self, channels: int, slim: bool, finest: bool) -> None:
        super().__init__()
        self.widths = WIDTHS if finest else WIDTHS[1:]
        self.stem = Conv(channels, 64, 3, 2, act=F.relu)
        self.trunk = nn.Sequential(
            Conv(64, 64, 3, 2, act=F.relu), *(ResidualBottleneck(w) for w in (64, 256, 256, 256))
        )
        self.first_branch = Conv(256, WIDTHS[0], 3, act=F.relu)
        self.new_branches = nn.ModuleList(
            Conv(inputs, outputs, 3, 2, act=F.relu)
            for inputs, outputs in zip([256, *WIDTHS[1:-1]], WIDTHS[1:], strict=True)
        )
        self.stages = nn.ModuleList()
        for branches, count in MODULES.items():
            firsts = [0] * (count - 1) + [int(branches == len(WIDTHS) and not finest)]
            modules = (Exchange(branches, 1 if slim else 3, first) for first in firsts)
            self.stages.append(nn.Sequential(*modules))

    def forward(self, x: Tensor) -> list[Tensor]:
        coarsest = self.trunk(self.stem(x))
        maps = [self.first_branch(coarsest)]
        for branch, stage in zip(self.new_branches, self.stages, strict=True):
            maps = stage([*maps, branch(coarsest)])
            coarsest = maps[-1]
        return maps
