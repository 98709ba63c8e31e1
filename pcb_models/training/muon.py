"""Muon: momentum whose update to each weight matrix is made near-orthogonal."""

from collections import defaultdict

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
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[_as_matrix(weight).shape].append(weight)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, momentum = group["params"], group["momentum"]
            gradients = torch.stack([_as_matrix(weight.grad) for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].lerp_(gradients, 1 - momentum)
            ahead = gradients.lerp_(velocity, momentum).to(self.dtype)

            _, rows, columns = ahead.shape
            block = rows if rows % BLOCK else BLOCK
            updates = orthogonalised(ahead.view(-1, block, columns))
            updates = gradients.view_as(updates).copy_(updates).view_as(gradients)
            # So that each row of an update has a length of about 1, in a tall matrix too.
            rate = group["lr"] * max(1, block / columns) ** 0.5
            matrices = [_as_matrix(weight) for weight in weights]
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate)
