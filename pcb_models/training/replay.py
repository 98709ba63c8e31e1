"""A step is thousands of small kernels. A CUDA graph launches them all with one call."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Work = Callable[[list[list[Tensor]]], Tensor]

DDP_SETTLES_AFTER = 11  # calls, as torch's notes on CUDA graphs require


def on_device(passes: list[list[np.ndarray]], device: torch.device) -> list[list[Tensor]]:
    """A copy from pinned memory does not make the host wait."""
    pin = Tensor.pin_memory if device.type == "cuda" else Tensor.contiguous
    return [
        [pin(torch.from_numpy(array)).to(device, non_blocking=True) for array in arrays]
        for arrays in passes
    ]


class Replayed:
    """Records `work` once for the inputs' shapes. It must keep its state in lasting tensors."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.plain_calls = DDP_SETTLES_AFTER
        self.inputs: list[Tensor] = []
        self.recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, passes: list[list[Tensor]]) -> Tensor:
        inputs = [tensor for tensors in passes for tensor in tensors]
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self.inputs]:
            # A new shape may need compiling, which cannot be recorded.
            self.recorded, self.plain_calls = None, max(1, self.plain_calls)
        if self.recorded:
            torch._foreach_copy_(self.inputs, inputs)
        else:
            self.inputs = inputs
            if self.plain_calls:
                self.plain_calls -= 1
                return self.work(passes)
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.recorded = graph, self.work(passes)
        graph, output = self.recorded
        graph.replay()
        return output.clone()
