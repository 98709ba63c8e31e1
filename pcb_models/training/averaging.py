"""A running average of the weights, BatchNorm statistics included."""

import math

import torch
from torch import Tensor, nn


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def update_average(average: nn.Module, model: nn.Module, updates: int) -> None:
    """The memory starts short and grows, so that the first, poor weights are soon forgotten."""
    decay = 0.9999 * (1 - math.exp(-updates / 2000))
    torch._foreach_lerp_(_floats(average), _floats(model), 1 - decay)
