"""A checkpoint is a folder: tensors in safetensors, the rest in JSON. Nothing is pickled."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pcb_models.formats import read_versioned, write_json

FORMAT = 1
TENSORS, PROGRESS = "state.safetensors", "state.json"


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_ap: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)


def save_checkpoint(
    folder: Path, models: nn.Module, optimisers: list[torch.optim.Optimizer], progress: Progress
) -> None:
    tensors = {f"models/{name}": tensor for name, tensor in models.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser{number}/{index}/{key}": value for key, value in state.items()}
    save_tensors(folder / TENSORS, tensors)
    write_json(folder / PROGRESS, {"format": FORMAT} | asdict(progress))


def read_progress(folder: Path) -> Progress:
    return Progress(**read_versioned(folder / PROGRESS, FORMAT))


def read_part(folder: Path, prefix: str) -> dict[str, Tensor]:
    tensors = load_file(folder / TENSORS).items()
    return {name.removeprefix(prefix): value for name, value in tensors if name.startswith(prefix)}


def load_checkpoint(
    folder: Path, models: nn.Module, optimisers: list[torch.optim.Optimizer]
) -> Progress:
    progress = read_progress(folder)
    models.load_state_dict(read_part(folder, "models/"))
    for number, optimiser in enumerate(optimisers):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in read_part(folder, f"optimiser{number}/").items():
            index, key = name.split("/")
            weight = weights[int(index)]
            # Fused optimisers walk a weight and its state in memory order, so the two must agree.
            layout = weight if value.shape == weight.shape else value
            state.setdefault(int(index), {})[key] = torch.empty_like(layout).copy_(value)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return progress
