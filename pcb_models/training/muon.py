"""Muon: momentum whose update to each weight matrix is made near-orthogonal."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor, nn

ROUNDS = 4
BLOCK = 64  # rows; the cost of a weight grows with the rows that are treated together


def orthogonalised(matrices: Tensor) -> Tensor:
    """Drives the singular values of (B, rows, columns) towards 1 by Newton-Schulz rounds."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = polynomial @ x
    return x.mT if tall else x


def _as_matrix(weight: Tensor) -> Tensor:
    """A view with one row per output; kernels are stored channels-last."""
    return weight.movedim(1, -1).view(len(weight), -1)


class Muon(torch.optim.Optimizer):
    """Unlike torch's, this one takes convolutions and works on all matrices of a shape at once."""

    def __init__(
        self,
        weights: list[nn.Parameter],
        lr: Tensor,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(weights, {"lr": lr})
        self.momentum, self.weight_decay, self.dtype = momentum, weight_decay, dtype
        self.by_shape = defaultdict(list)
        for weight in weights:
            self.by_shape[_as_matrix(weight).shape].append(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        torch._foreach_mul_(group["params"], 1 - group["lr"] * self.weight_decay)
        for weights in self.by_shape.values():
            self._update(weights, group["lr"])

    def _update(self, weights: list[nn.Parameter], lr: Tensor) -> None:
        gradients = torch.stack([_as_matrix(cast(Tensor, weight.grad)) for weight in weights])
        state = self.state[weights[0]]
        if not state:
            state["velocity"] = torch.zeros_like(gradients)
        velocity = state["velocity"].lerp_(gradients, 1 - self.momentum)
        ahead = gradients.lerp_(velocity, self.momentum).to(self.dtype)

        _, rows, columns = ahead.shape
        block = next(size for size in range(min(rows, BLOCK), 0, -1) if rows % size == 0)
        updates = orthogonalised(ahead.view(-1, block, columns))
        updates = gradients.view_as(updates).copy_(updates).view_as(gradients).mul_(lr)
        # So that each row of an update has a length of about 1, in a tall matrix too.
        gain = max(1, block / columns) ** 0.5
        torch._foreach_add_([_as_matrix(w) for w in weights], updates.unbind(), alpha=-gain)
