"""pcb-lite's backbone. Fused, it is a chain of dense convolutions, which processors run best."""

import torch
from torch import Tensor, nn

from pcb_models.backbones.stages import Stages
from pcb_models.layers.conv import Conv, SkipConv

PATCH = 4
WIDTHS = [32, 64, 96]


class Patches(Conv):
    """A 4×4 convolution of stride 4, straight from the bytes (N, H, W, planes).

    Four pixels of a row lie together in memory, so they serve as channels without being moved.
    """

    def __init__(self, planes: int, outputs: int, reference: bool) -> None:
        super().__init__(PATCH * planes, outputs)
        self.conv = nn.Conv2d(PATCH * planes, outputs, (PATCH, 1), (PATCH, 1), bias=False)
        with torch.no_grad():
            if reference:  # half of the filters start as the image minus the reference
                kernels = self.conv.weight[: outputs // 2].unflatten(1, (PATCH, 2, -1))
                kernels[:, :, 1] = -kernels[:, :, 0]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[0], x.shape[1], -1, self.conv.in_channels)
        # Centred but not scaled: so bfloat16 holds every level, and OpenVINO keeps to int8.
        return super().forward(rows.permute(0, 3, 1, 2).float() - 128)


def lite(planes: int, reference: bool) -> Stages:
    """Maps at strides 4, 8 and 16."""
    fine, middle, coarse = WIDTHS
    stages = [
        nn.Sequential(SkipConv(fine)),
        nn.Sequential(Conv(fine, middle, 3, 2), SkipConv(middle), SkipConv(middle)),
        nn.Sequential(Conv(middle, coarse, 3, 2), SkipConv(coarse), SkipConv(coarse)),
    ]
    return Stages(Patches(planes, fine, reference), stages, WIDTHS)
