"""Depthwise convolution whose large kernels train quickly on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Depthwise(nn.Conv2d):
    """Stride 1; keeps the shape (N, C, H, W)."""

    def __init__(self, width: int, kernel: tuple[int, int], bias: bool = True) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2)
        super().__init__(width, width, kernel, padding=padding, groups=width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu and max(self.kernel_size) > 3):
            return super().forward(x)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return _LargeKernel.apply(x, self.weight.to(x.dtype), bias, self.padding)


class _LargeKernel(torch.autograd.Function):
    """oneDNN has a fast weight gradient only up to 3×3, but a fast forward pass at any size.

    So both gradients are written as forward passes.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return F.conv2d(x, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        n, c, h, w = x.shape
        for_x = F.conv2d(gradient, weight.flip(2, 3), padding=ctx.padding, groups=c)
        # Every channel of every image is a group of its own, with its gradient as the kernel.
        stacked = x.permute(2, 3, 0, 1).reshape(1, h, w, n * c).permute(0, 3, 1, 2)
        kernels = gradient.reshape(n * c, 1, h, w)
        per_image = F.conv2d(stacked, kernels, padding=ctx.padding, groups=n * c)
        for_weight = per_image.reshape(n, *weight.shape).sum(0)
        for_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return for_x, for_weight, for_bias, None
