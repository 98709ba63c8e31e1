"""The training loop. It runs alone, or as one rank of the process group that it finds."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pcb_models.config import ModelConfig
from pcb_models.detector import Detector, as_network
from pcb_models.errors import InputError
from pcb_models.heads.boxes import Targets
from pcb_models.inspection.merging import Detections
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.tiling import detect
from pcb_models.layers.conv import fused, measure_statistics
from pcb_models.training import ranks
from pcb_models.training.averaging import update_average
from pcb_models.training.batches import collate, quilts
from pcb_models.training.checkpoint import Progress, load_checkpoint, save_checkpoint
from pcb_models.training.crops import CropSampler
from pcb_models.training.hardware import Hardware, keep_freed_memory
from pcb_models.training.mosaic import MosaicSampler
from pcb_models.training.optimisers import FastOptimiser, PaperOptimiser
from pcb_models.training.recipe import Recipe
from pcb_models.training.shards import Example

REPORT_EVERY = 10
CHECKPOINT_SECONDS = 120
GRADIENT_LIMIT = 10.0
STATISTICS_BATCHES = 16


class Validation(NamedTuple):
    examples: list[Example]
    preprocessing: Preprocessing
    score: Callable[[list[Detections]], dict[str, float]]  # must give "ap"


class Report(NamedTuple):
    metrics: dict[str, float]  # step, loss and rate; after a validation, its scores too
    save: bool  # whether a checkpoint is due, on all ranks alike


class Trainer:
    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        examples: list[Example],
        validation: Validation | None = None,
    ) -> None:
        keep_freed_memory()
        torch.manual_seed(recipe.seed)
        self.recipe, self.validation = recipe, validation
        self.hardware = Hardware.detect()
        self.model = Detector(config).to(self.hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.weights = list(self.model.parameters())
        self.models = nn.ModuleDict({"raw": self.model, "best": copy.deepcopy(self.model)})
        self.sample: Callable[[int, int], Example]
        self.optimiser: FastOptimiser | PaperOptimiser
        if recipe.name == "fast":
            self.sample = CropSampler(examples, recipe)
            self.optimiser = FastOptimiser(self.model, recipe, self.hardware)
        else:
            self.sample = MosaicSampler(examples, recipe)
            self.optimiser = PaperOptimiser(self.model, recipe, self.hardware)
            self.models["average"] = copy.deepcopy(self.model)
        self.parallel = None
        if ranks.world_size() > 1:
            self.parallel = DistributedDataParallel(self.model, broadcast_buffers=False)
        self.progress = Progress()

    def save(self, folder: Path) -> None:
        save_checkpoint(folder, self.models, self.optimiser.parts, self.progress)

    def load(self, folder: Path) -> None:
        self.progress = load_checkpoint(folder, self.models, self.optimiser.parts)

    def run(self) -> Iterator[Report]:
        """Trains to the recipe's last step, from wherever `load` left off."""
        recipe, progress = self.recipe, self.progress
        started, saved = time.perf_counter() - progress.seconds, progress.seconds
        losses = []
        while progress.step < recipe.steps:
            rate = self.optimiser.schedule(progress.step)
            losses.append(self.step(progress.step))
            progress.step += 1
            validate = recipe.validates_after(progress.step)
            if progress.step % REPORT_EVERY and not validate:
                continue
            # Summed over the ranks, so that they all stop, and all save, at the same step.
            late = time.perf_counter() - started - saved > CHECKPOINT_SECONDS
            own = torch.stack([torch.stack(losses).mean(), losses[0].new_tensor(late)])
            loss, lates = ranks.summed(own).tolist()
            losses.clear()
            save = validate or lates > 0
            if not np.isfinite(loss) or (save and not self._finite()):
                raise InputError(
                    f"training diverged before step {progress.step}: lower train.learning_rate"
                )
            metrics = {"step": progress.step, "loss": loss, "learning_rate": rate}
            progress.history.append(metrics | (self._validate() if validate else {}))
            progress.seconds = time.perf_counter() - started
            saved = progress.seconds if save else saved
            yield Report(progress.history[-1], save)

    def step(self, step: int) -> Tensor:
        """One update from the global batch. Returns this rank's part of the mean loss."""
        recipe = self.recipe
        passes = self._passes(step)
        total = torch.zeros((), device=self.hardware.device)
        for samples in passes:
            pixels, targets = self._tensors(samples)
            more = samples is not passes[-1]
            with self.parallel.no_sync() if self.parallel and more else contextlib.nullcontext():
                with self.hardware.autocast():
                    levels = (self.parallel or self.model)(pixels)
                loss = self.model.head.loss(levels, targets, recipe.class_weight) * len(samples)
                # Gradients are summed over all samples; DDP divides by the number of ranks.
                (loss * ranks.world_size()).backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.weights, GRADIENT_LIMIT, foreach=True)
        for part in self.optimiser.parts:
            part.step()
            part.zero_grad()
        if "average" in self.models:
            update_average(self.models["average"], self.model, step + 1)
        return total / recipe.batch

    def _passes(self, step: int) -> list[list[Example]]:
        """This rank's samples, in as few forward passes as memory allows."""
        recipe = self.recipe
        own = [self.sample(step, index) for index in ranks.own_share(recipe.batch)]
        count = -(-len(own) // self.hardware.images_per_pass(recipe.pass_size, recipe.crop))
        return [own[number::count] for number in range(count)]

    def _tensors(self, samples: list[Example]) -> tuple[Tensor, Targets]:
        return collate(quilts(samples, self.recipe.quilt), self.hardware.device)

    def _finite(self) -> bool:
        total = torch.stack([t.float().sum() for t in self.model.state_dict().values()]).sum()
        return bool(ranks.summed(total).isfinite())

    def _validate(self) -> dict[str, float]:
        """Scores the weights, and keeps them if none did better."""
        if "average" in self.models:
            candidate = self.models["average"]
        else:
            candidate = self.model
            steps = range(self.recipe.steps, self.recipe.steps + STATISTICS_BATCHES)
            with self.hardware.autocast():
                measure_statistics(candidate, (self._tensors(self._passes(s)[0])[0] for s in steps))
        ranks.share_statistics(candidate)
        scores: dict[str, float] = {}
        if self.validation is not None:
            examples, preprocessing, score = self.validation
            assert isinstance(candidate, Detector)
            network = as_network(fused(candidate), self.hardware.autocast)
            own = [
                detect(network, examples[i].pixels, preprocessing.tile, preprocessing.overlap)
                for i in ranks.own_share(len(examples))
            ]
            scores = score(ranks.gathered(own))
        if scores.get("ap", 0) >= self.progress.best_ap:
            self.progress.best_ap, self.progress.best_step = scores.get("ap", 0), self.progress.step
            self.models["best"].load_state_dict(candidate.state_dict())
        return {f"validation/{name}": value for name, value in scores.items()}
