"""CPCA and the modules that the paper compares it with. All keep the shape (N, C, H, W)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.config import Attention
from pcb_models.layers.conv import Conv
from pcb_models.layers.depthwise import Depthwise

SPACE = (2, 3)


def _mlp(width: int, reduction: int, bias: bool = True) -> nn.Sequential:
    hidden = width // reduction
    return nn.Sequential(
        nn.Linear(width, hidden, bias=bias), nn.ReLU(), nn.Linear(hidden, width, bias=bias)
    )


def _strip(x: Tensor) -> Tensor:
    """Row means, then column means: (N, C, H + W, 1)."""
    return torch.cat([x.mean(3), x.mean(2)], 2)[..., None]


def _gate_by_strip(x: Tensor, strip: Tensor) -> Tensor:
    gate, height = strip.sigmoid(), x.shape[2]
    return x * gate[:, :, :height] * gate[:, :, height:].transpose(2, 3)


class ChannelGate(nn.Module):
    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.mlp = _mlp(width, reduction)

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.stack([x.mean(SPACE), x.amax(SPACE)])
        return x * self.mlp(pooled).sum(0).sigmoid()[..., None, None]


class CPCA(nn.Module):
    """Channel-prior convolutional attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 1)  # one convolution, used three times
        self.channels = ChannelGate(width, 4)
        self.local = Depthwise(width, (5, 5))
        self.strips = nn.ModuleList(
            nn.Sequential(Depthwise(width, (1, k)), Depthwise(width, (k, 1))) for k in (7, 11, 21)
        )

    def forward(self, x: Tensor) -> Tensor:
        prior = self.channels(F.gelu(self.mix(x)))
        local = self.local(prior)
        spatial = sum((strip(local) for strip in self.strips), local)
        return self.mix(self.mix(spatial) * prior)


class SE(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = _mlp(width, 16, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mlp(x.mean(SPACE)).sigmoid()[..., None, None]


class CBAM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = ChannelGate(width, 16)
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.channels(x)
        return x * self.spatial(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()


class SimAM(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        energy = (x - x.mean(SPACE, keepdim=True)).square()
        variance = x.var(SPACE, keepdim=True)
        return x * (energy / (4 * (variance + 1e-4)) + 0.5).sigmoid()


class EMA(nn.Module):
    """Efficient multi-scale attention; its channel groups share their weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.group_width = width // 8
        self.point = nn.Conv2d(self.group_width, self.group_width, 1)
        self.square = nn.Conv2d(self.group_width, self.group_width, 3, padding=1)
        self.norm = nn.GroupNorm(self.group_width, self.group_width)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.group_width, x.shape[2], x.shape[3])
        first = self.norm(_gate_by_strip(groups, self.point(_strip(groups))))
        second = self.square(groups)
        crossed = first.mean(SPACE, keepdim=True).softmax(1) * second
        crossed = crossed + second.mean(SPACE, keepdim=True).softmax(1) * first
        return (groups * crossed.sum(1, keepdim=True).sigmoid()).reshape(x.shape)


class MPCA(nn.Module):
    """Multi-path coordinate attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.along = Conv(width, width, (3, 1))
        self.weigh = Conv(width, width)
        self.overall = Conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        strip = self.along(_strip(x))
        weights = self.weigh(strip).sigmoid()
        self.overall.train(self.training and len(x) > 1)  # one pooled value has no statistics
        overall = self.overall(x.mean(SPACE, keepdim=True)) * weights.mean(2, keepdim=True)
        return _gate_by_strip(x, strip * weights) * overall.sigmoid()


ATTENTION: dict[Attention, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "cpca": CPCA,
    "se": SE,
    "cbam": CBAM,
    "simam": lambda _: SimAM(),
    "ema": EMA,
    "mpca": MPCA,
}
