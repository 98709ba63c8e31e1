"""The training loop. It runs alone, or as one rank of the process group that it finds."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn

from pcb_models.config import ModelConfig
from pcb_models.data.shards import Example
from pcb_models.detector import Detector, as_network
from pcb_models.errors import InputError
from pcb_models.inspection.postprocessing import Detections
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.scales import add_large_defects
from pcb_models.inspection.tiling import detect
from pcb_models.layers.conv import fuse_model, measure_statistics
from pcb_models.training import checkpoint, distributed
from pcb_models.training.hardware import Hardware
from pcb_models.training.history import LogEntry
from pcb_models.training.optimisers import update_ema
from pcb_models.training.recipe import Recipe
from pcb_models.training.step import TrainStep

REPORT_EVERY = 10  # steps
BATCHNORM_BATCHES = 16  # on which its statistics are measured before a validation


class Diverged(InputError):
    """The loss or the weights are no longer finite."""


class Validation(NamedTuple):
    examples: list[Example]
    preprocessing: Preprocessing
    score: Callable[[list[Detections]], dict[str, float]]  # must give "ap"


class Report(NamedTuple):
    entry: LogEntry
    save: bool  # whether a checkpoint is due; all ranks agree


class Trainer:
    """Trains one model by one recipe, and keeps the weights that validate best."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        examples: list[Example],
        validation: Validation | None,
        hardware: Hardware,
    ) -> None:
        hardware.prepare()
        torch.manual_seed(recipe.seed)
        self.recipe, self.validation, self.hardware = recipe, validation, hardware
        self.model = Detector(config).to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        distributed.broadcast_state(self.model)  # random numbers can differ between processors
        self.models = nn.ModuleDict({"raw": self.model, "best": copy.deepcopy(self.model)})
        if recipe.ema:
            self.models["average"] = copy.deepcopy(self.model)  # the EMA
        self.train_step = TrainStep(self.model, recipe, examples, hardware)
        self.optimiser, self.progress = self.train_step.optimiser, checkpoint.Progress()

    def checkpoint(self) -> bytes:
        return checkpoint.save_checkpoint(self.models, self.optimiser.parts, self.progress)

    def resume(self, content: bytes) -> None:
        self.progress = checkpoint.load_checkpoint(content, self.models, self.optimiser.parts)

    def load_pretrained(
        self, weights: bytes, source_classes: list[str], classes: list[str]
    ) -> None:
        """Start from the weights of a model that was trained on `source_classes`."""
        for model in self.models.values():
            checkpoint.load_pretrained(cast(Detector, model), weights, source_classes, classes)

    def best_weights(self) -> bytes:
        return checkpoint.serialize(self.models["best"].state_dict())

    @property
    def finished(self) -> bool:
        out_of_patience = self.progress.setbacks == self.recipe.patience
        return self.progress.step >= self.recipe.steps or out_of_patience

    def run(self, checkpoint_seconds: float = np.inf) -> Iterator[Report]:
        """Train from the current step to the end, and report every few steps."""
        progress = self.progress
        started, saved_at = time.perf_counter() - progress.seconds, progress.seconds
        losses = []
        while not self.finished:
            losses.append(self.train_step(progress.step))
            progress.step += 1
            if self.recipe.ema:
                update_ema(self.models["average"], self.model, progress.step)
            validate = self._validates_after(progress.step)
            if progress.step % REPORT_EVERY != 0 and not validate:
                continue
            overdue = time.perf_counter() - started - saved_at > checkpoint_seconds
            # Summed over the ranks, so that they all stop, and all save, at the same step.
            own = torch.stack([torch.stack(losses).mean(), losses[0].new_full((), overdue)])
            loss, overdue_ranks = distributed.all_reduce_sum(own).tolist()
            losses.clear()
            save = validate or overdue_ranks > 0
            if not np.isfinite(loss) or (save and not self._weights_are_finite()):
                advice = "lower train.learning_rate"
                raise Diverged(f"training diverged before step {progress.step}: {advice}")
            if save:
                distributed.equalise_replicas(self.model)
            now = time.time()
            scores = self._validate() if validate else {}
            entry = LogEntry(progress.step, now, loss, self.optimiser.learning_rate, scores)
            progress.history.append(entry)
            progress.seconds = time.perf_counter() - started
            if save:
                saved_at = progress.seconds
            yield Report(entry, save and not self.finished)

    def score(self, model: Detector) -> dict[str, float]:
        """Score a model on the validation images. Each rank detects on its part of them."""
        if self.validation is None:
            return {}
        examples, preprocessing, score = self.validation
        network = as_network(fuse_model(model), self.hardware.autocast)

        def candidates(index: int) -> Detections:
            found = detect(network, examples[index].pixels, preprocessing)
            return add_large_defects(found, network, examples[index].pixels, preprocessing)

        own = distributed.local_range(len(examples))
        detections = distributed.all_gather(list(map(candidates, own)))
        return distributed.run_and_broadcast(lambda: score(detections))

    def _validates_after(self, step: int) -> bool:
        count, steps = self.recipe.validations, self.recipe.steps
        return step * count // steps > (step - 1) * count // steps

    def _weights_are_finite(self) -> bool:
        total = torch.stack([t.float().sum() for t in self.model.state_dict().values()]).sum()
        return bool(distributed.all_reduce_sum(total).isfinite())

    def _validate(self) -> dict[str, float]:
        """Score the weights, and keep them if no earlier ones did better."""
        progress, steps = self.progress, self.recipe.steps
        candidate = cast(Detector, self.models["average" if self.recipe.ema else "raw"])
        if not self.recipe.ema:
            images = self.train_step.images(range(steps, steps + BATCHNORM_BATCHES))
            measure_statistics(candidate, images, self.hardware.autocast)
        distributed.broadcast_state(candidate)  # each rank has statistics of its own
        scores = self.score(candidate)
        progress.setbacks += 1
        if scores.get("ap", 0) >= progress.best_ap:
            progress.best_ap, progress.best_step = scores.get("ap", 0), progress.step
            progress.setbacks = 0
            self.models["best"].load_state_dict(candidate.state_dict())
        return scores
