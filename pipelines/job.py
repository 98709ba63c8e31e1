"""One training run: all that decides its weights, and what it leaves behind."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pcb_models.config import ModelConfig
from pcb_models.formats import json_digest
from pcb_models.training.checkpoint import read_part, read_progress, save_tensors
from pcb_models.training.loop import Trainer, Validation
from pcb_models.training.recipe import Choices, Recipe, choose_anchors, fast_recipe, paper_recipe
from pcb_models.training.shards import read_shards
from pipelines.datasets.prepared import Prepared
from pipelines.evaluation.coco import Truth, headline
from pipelines.fingerprint import code_digest
from pipelines.params import Params, given
from pipelines.record import WEIGHTS, Record


@dataclass(frozen=True)
class Job:
    name: str  # of the model
    config: ModelConfig
    recipe: Recipe
    data: Path  # absolute: workers run in another folder
    prepared: Prepared
    code: str

    @classmethod
    def plan(cls, params: Params, data: Path) -> "Job":
        prepared, examples = Prepared.read(data), read_shards(data / "train")
        train, design = params.train, params.model.architecture
        free = given(train.batch), given(train.crop), given(train.learning_rate)
        chosen = Choices(train.steps, train.epochs, *free, train.seed, train.plain_share)
        fast = train.recipe == "fast"
        recipe = fast_recipe(examples, chosen) if fast else paper_recipe(examples, chosen, design)
        config = ModelConfig(
            design,
            len(prepared.classes),
            prepared.preprocessing.colour,
            prepared.preprocessing.reference,
            choose_anchors(examples, recipe) if design.anchor_based else None,
        )
        # The loop and what scores it; the rest of this file shows in the settings.
        code = code_digest(Trainer.__module__) + code_digest(headline.__module__)
        return cls(params.model.name, config, recipe, data.resolve(), prepared, code)

    @property
    def identity(self) -> str:
        """Data, code and settings; not workers or hardware. Ray resumes any run of equal name."""
        parts = [self.name, asdict(self.config), asdict(self.recipe), asdict(self.prepared)]
        return json_digest([*parts, list(self.prepared.classes), self.code])[:16]

    def settings(self) -> dict[str, Any]:
        """Flat, with every "auto" resolved."""
        sections = {
            "model": {"name": self.name} | asdict(self.config.architecture),
            "train": {("recipe" if k == "name" else k): v for k, v in asdict(self.recipe).items()},
            "data": asdict(self.prepared.preprocessing),
        }
        return {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}

    def trainer(self) -> Trainer:
        held_out = read_shards(self.data / "validation")
        truths = [Truth(example.boxes, example.labels) for example in held_out]
        validation = Validation(
            held_out,
            self.prepared.preprocessing,
            lambda found: headline(found, truths, self.config.classes),
        )
        return Trainer(self.config, self.recipe, read_shards(self.data / "train"), validation)

    def write_result(self, checkpoint: Path, lineage: dict[str, Any], folder: Path) -> None:
        """The best weights of a finished run, with its record. The folder appears whole."""
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        save_tensors(partial / WEIGHTS, read_part(checkpoint, "models/best."))
        progress = read_progress(checkpoint)
        Record(
            self.name,
            self.identity,
            asdict(self.config),
            self.settings(),
            lineage,
            progress.seconds,
            progress.best_step,
            progress.history,
        ).write(partial)
        partial.replace(folder)
