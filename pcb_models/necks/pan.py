"""The baselines' neck: a top-down pass (FPN), then a bottom-up pass (PAN)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pcb_models.layers.blocks import C3, RGELAN, c3k2
from pcb_models.layers.conv import Conv, upsample


class PAN(nn.Module):
    """`block(inputs, outputs, level)` makes a node; `reduce` narrows maps before they go up."""

    def __init__(
        self,
        inputs: list[int],
        widths: list[int],
        block: Callable[[int, int, int], nn.Module],
        reduce: bool,
    ) -> None:
        super().__init__()
        b3, b4, b5 = inputs[-3:]
        o3, o4, o5 = self.widths = widths
        r5, r4 = (o4, o3) if reduce else (b5, o4)
        self.reduce5 = Conv(b5, r5) if reduce else nn.Identity()
        self.t4 = block(r5 + b4, o4, 4)
        self.reduce4 = Conv(o4, r4) if reduce else nn.Identity()
        self.o3 = block(r4 + b3, o3, 3)
        self.down3 = Conv(o3, o3, 3, 2)
        self.o4 = block(o3 + r4, o4, 4)
        self.down4 = Conv(o4, o4, 3, 2)
        self.o5 = block(o4 + r5, o5, 5)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        b3, b4, b5 = maps[-3:]
        r5 = self.reduce5(b5)
        r4 = self.reduce4(self.t4(torch.cat([upsample(r5), b4], 1)))
        o3 = self.o3(torch.cat([upsample(r4), b3], 1))
        o4 = self.o4(torch.cat([self.down3(o3), r4], 1))
        o5 = self.o5(torch.cat([self.down4(o4), r5], 1))
        return [o3, o4, o5]


def yolo11_pan(inputs: list[int], rg_elan: bool) -> PAN:
    def block(a: int, b: int, level: int) -> nn.Module:
        return RGELAN(a, b) if rg_elan else c3k2(a, b, c3k=level == 5)

    return PAN(inputs, [64, 128, 256], block, reduce=False)


def yolov5_pan(inputs: list[int]) -> PAN:
    return PAN(inputs, inputs[-3:], lambda a, b, _: C3(a, b, residual=False), reduce=True)
