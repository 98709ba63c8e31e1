"""UMSFPN's multi-scale and upsampling blocks."""

import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.layers.blocks import SplitFrame
from pcb_models.layers.conv import Conv, upsample


class ShuffledPointwise(nn.Conv2d):
    """A channel shuffle in pairs, then a 1×1 convolution.

    Moving the weights instead of the channels gives the same sums and copies no feature map.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.reshape(self.out_channels, 2, -1).transpose(1, 2)
        return F.conv2d(x, weight.reshape(self.out_channels, -1, 1, 1), self.bias)


class MSCB(nn.Module):
    """An inverted residual whose middle is a sum of depthwise kernels of several sizes."""

    def __init__(self, width: int, kernels: tuple[int, ...]) -> None:
        super().__init__()
        hidden = 2 * width
        self.expand = Conv(width, hidden, act=F.relu6)
        self.scales = nn.ModuleList(
            Conv(hidden, hidden, kernel, act=F.relu6, depthwise=True) for kernel in kernels
        )
        self.project = Conv(hidden, width, act=None)
        self.project.conv = ShuffledPointwise(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        expanded = self.expand(x)
        first, *others = (scale(expanded) for scale in self.scales)
        return x + self.project(sum(others, first))


def cspms(inputs: int, outputs: int, kernels: tuple[int, ...]) -> SplitFrame:
    return SplitFrame(inputs, outputs, lambda width: MSCB(width, kernels), depth=2)


class EUCB(nn.Module):
    """(N, C, H, W) to (N, C, 2H, 2W)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.smooth = Conv(width, width, 3, act=F.relu, depthwise=True)
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.smooth(upsample(x)))
