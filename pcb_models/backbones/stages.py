"""Plain backbones: a stem, then stages. Those of YOLO11n and YOLOv5 each halve the resolution."""

from torch import Tensor, nn

from pcb_models.layers.blocks import C3, RGELAN, SPPF, c3k2
from pcb_models.layers.conv import Conv
from pcb_models.layers.transformer import AIFI, C2PSA


class Stages(nn.Module):
    def __init__(self, stem: nn.Module, stages: list[nn.Sequential], widths: list[int]) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)
        self.widths = widths

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        return [x := stage(x) for stage in self.stages]


def yolo11n(channels: int, rg_elan: bool, aifi: bool) -> Stages:
    def stage(inputs: int, halved: int, outputs: int, deep: bool) -> nn.Sequential:
        block = (
            RGELAN(halved, outputs)
            if rg_elan
            else c3k2(halved, outputs, c3k=deep, expansion=0.5 if deep else 0.25)
        )
        return nn.Sequential(Conv(inputs, halved, 3, 2), block)

    stages = [
        stage(16, 32, 64, deep=False),
        stage(64, 64, 128, deep=False),
        stage(128, 128, 128, deep=True),
        stage(128, 256, 256, deep=True),
    ]
    stages[-1].extend([AIFI(256) if aifi else SPPF(256, 256), C2PSA(256)])
    return Stages(Conv(channels, 16, 3, 2), stages, [64, 128, 128, 256])


def yolov5(channels: int, stem_width: int) -> Stages:
    widths = [stem_width * 2**level for level in range(1, 5)]
    stages = [
        nn.Sequential(Conv(width // 2, width, 3, 2), C3(width, width, depth))
        for width, depth in zip(widths, (1, 2, 3, 1), strict=True)
    ]
    stages[-1].append(SPPF(widths[-1], widths[-1]))
    return Stages(Conv(channels, stem_width, 6, 2), stages, widths)
