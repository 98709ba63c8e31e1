"""All-reduce, all-gather and broadcast of ranks. Without a process group there is one."""

import hashlib
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pcb_models.errors import log

collectives_entered = 0  # by this rank; if ranks hang, the one with the fewest keeps them waiting


def _enter() -> bool:
    """Count a collective, and return whether there are ranks to run it with."""
    global collectives_entered
    collectives_entered += 1
    return dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_range(count: int) -> range:
    """Return this rank's indices. Parts may be uneven or empty; nothing is repeated as padding."""
    return range(rank() * count // world_size(), (rank() + 1) * count // world_size())


def all_reduce_sum(value: Tensor) -> Tensor:
    if _enter():
        dist.all_reduce(value)
    return value


def all_gather[T](own: list[T]) -> list[T]:
    """Return every rank's results for its `local_range`, in their order."""
    if not _enter():
        return own
    parts: list[list[T]] = [[] for _ in range(world_size())]
    dist.all_gather_object(parts, own)
    return [result for part in parts for result in part]


def run_and_broadcast[T](work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and return its result on every rank."""
    results = [work() if rank() == 0 else None]
    if _enter():
        dist.broadcast_object_list(results)
    return cast(T, results[0])


def broadcast_state(model: nn.Module) -> None:
    """Copy rank 0's weights and BatchNorm statistics to the other ranks."""
    if _enter():
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, 0)


def equalise_replicas(model: nn.Module) -> None:
    """Compare the ranks' weights, and give all those of rank 0 if any differ."""
    if world_size() == 1:
        return
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    digests = all_gather([hashlib.sha256(weights.cpu().numpy().data).digest()])
    if others := [str(number) for number, own in enumerate(digests) if own != digests[0]]:
        cause = "other hardware rounds differently; they take those of rank 0"
        log.warning("the weights of rank %s had drifted, as when %s", ", ".join(others), cause)
        broadcast_state(model)
