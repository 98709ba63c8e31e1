"""Self-attention over the stride-32 map. Both blocks keep the shape (N, C, H, W)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.layers.conv import Conv


class C2PSA(nn.Module):
    """YOLO11's attention block: half of the channels go through one transformer layer."""

    HEADS = 2

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.value_width = half // self.HEADS
        self.split = Conv(width, width)
        self.qkv = Conv(half, 2 * half, act=None)
        self.position = Conv(half, half, 3, act=None, depthwise=True)
        self.project = Conv(half, half, act=None)
        self.feed_forward = nn.Sequential(Conv(half, width), Conv(width, half, act=None))
        self.merge = Conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        kept, y = self.split(x).chunk(2, 1)
        y = y + self._attend(y)
        y = y + self.feed_forward(y)
        return self.merge(torch.cat([kept, y], 1))

    def _attend(self, x: Tensor) -> Tensor:
        key_width = self.value_width // 2
        qkv = self.qkv(x).reshape(x.shape[0], self.HEADS, 2 * self.value_width, -1)
        query, key, value = qkv.transpose(2, 3).split([key_width, key_width, self.value_width], 3)
        attended = F.scaled_dot_product_attention(query, key, value)
        attended, value = (t.transpose(2, 3).reshape(x.shape) for t in (attended, value))
        return self.project(self.position(value) + attended)


class AIFI(nn.Module):
    """One post-norm transformer layer with a fixed position code on queries and keys."""

    HEADS = 8

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // self.HEADS
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.frequencies: Tensor
        frequencies = 10000 ** -(torch.arange(width // 4) / (width // 4))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).transpose(1, 2)
        placed = tokens + self.position_code(x.shape[2], x.shape[3]).to(tokens.dtype)
        query, key, value = (
            project(source).reshape(x.shape[0], -1, self.HEADS, self.head_width).transpose(1, 2)
            for project, source in zip(self.projections, (placed, placed, tokens), strict=False)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = self.norms[0](tokens + self.projections[3](attended))
        tokens = self.norms[1](tokens + self.feed_forward(tokens))
        return tokens.transpose(1, 2).reshape(x.shape)

    def position_code(self, height: int, width: int) -> Tensor:
        """(H·W, C): sine and cosine of the row, then of the column."""
        rows, columns = (torch.arange(n, device=self.frequencies.device) for n in (height, width))
        grid = torch.meshgrid(rows.float(), columns.float(), indexing="ij")
        angles = [axis.reshape(-1, 1) * self.frequencies for axis in grid]
        return torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
