"""Starting from another model's weights, whose classes may differ."""

import safetensors.torch
import torch

from pcb_models.detector import Detector


@torch.no_grad()
def take_over(model: Detector, weights: bytes, theirs: list[str], ours: list[str]) -> None:
    """Classes meet by name. A new one keeps its first, random output."""
    source, (layers, groups, leading) = safetensors.torch.load(weights), model.head.class_outputs()
    by_class = {parameter for layer in layers for parameter in layer.parameters()}
    shared = [name for name in ours if name in theirs]
    new_rows, old_rows = (
        [*range(leading), *(leading + names.index(name) for name in shared)]
        for names in (ours, theirs)
    )
    for name, tensor in model.state_dict(keep_vars=True).items():
        given = source[name].to(tensor.device)
        if tensor in by_class:
            tensor.unflatten(0, (groups, -1))[:, new_rows] = given.unflatten(0, (groups, -1))[
                :, old_rows
            ]
        else:
            tensor.copy_(given)
