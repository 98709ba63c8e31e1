"""YOLO-DHGC's second stream, and the step that joins it to the backbone's maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.layers.canny import canny
from pcb_models.layers.conv import Conv, batch_norm

EDGE_WIDTH = 32
JOINED_WIDTHS = [128, 256, 512]


class GatedRound(nn.Module):
    """Halves the stream's width, and lets a deeper map say where edges matter."""

    def __init__(self, width: int, guide_width: int) -> None:
        super().__init__()
        half = width // 2
        self.residual = nn.Sequential(
            Conv(width, width, 3, act=F.relu), Conv(width, width, 3, act=None)
        )
        self.halve = nn.Conv2d(width, half, 1)
        self.guide = nn.Conv2d(guide_width, 1, 1)
        self.gate = nn.Sequential(
            batch_norm(half + 1),
            nn.Conv2d(half + 1, half + 1, 1),
            nn.ReLU(),
            nn.Conv2d(half + 1, 1, 1),
            batch_norm(1),
            nn.Sigmoid(),
        )
        self.mix = nn.Conv2d(half, half, 1, bias=False)

    def forward(self, stream: Tensor, guide: Tensor) -> Tensor:
        stream = self.halve((stream + self.residual(stream)).relu_())
        guide = F.interpolate(self.guide(guide), stream.shape[2:], mode="bilinear")
        both = torch.cat([stream, guide], 1).contiguous(memory_format=torch.channels_last)
        return self.mix(stream * (1 + self.gate(both)))


class EdgeStream(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.entry = Conv(widths[0], 64, act=F.relu)
        self.rounds = nn.ModuleList(
            GatedRound(width, guide) for width, guide in zip((64, 32, 16), widths[1:], strict=True)
        )
        self.join = Conv(8 + 16, EDGE_WIDTH)
        self.down = nn.ModuleList(Conv(EDGE_WIDTH, EDGE_WIDTH, 3, 2) for _ in range(3))

    def forward(self, maps: list[Tensor], image: Tensor) -> list[Tensor]:
        """Maps at strides 4 to 32 and the image from 0 to 255, to maps at strides 8 to 32."""
        stream = self.entry(maps[0])
        for gated, guide in zip(self.rounds, maps[1:], strict=True):
            stream = gated(stream, guide)
        edges = F.pixel_unshuffle(canny(image), 4).to(stream.dtype)
        edges = edges.contiguous(memory_format=torch.channels_last)
        stream = self.join(torch.cat([stream, edges], 1))
        return [stream := down(stream) for down in self.down]


class StreamJoin(nn.Module):
    """Brings the maps at strides 8 to 32, with or without edges, to YOLOv5s's widths."""

    def __init__(self, widths: list[int], edge_stream: bool) -> None:
        super().__init__()
        self.widths = widths[:-3] + JOINED_WIDTHS
        self.edges = EdgeStream(widths) if edge_stream else None
        self.convs = nn.ModuleList(
            Conv(inputs + EDGE_WIDTH * edge_stream, outputs)
            for inputs, outputs in zip(widths[-3:], JOINED_WIDTHS, strict=True)
        )

    def forward(self, maps: list[Tensor], image: Tensor) -> list[Tensor]:
        coarse = maps[-3:]
        if self.edges is not None:
            coarse = [torch.cat(p, 1) for p in zip(coarse, self.edges(maps, image), strict=True)]
        return maps[:-3] + [conv(x) for conv, x in zip(self.convs, coarse, strict=True)]
