"""A run's specification: its settings, the version that it is fine-tuned from, and its identity."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from pcb_models.config import Anchors, ModelConfig
from pcb_models.data.shards import Example, read_shards
from pcb_models.errors import InputError
from pcb_models.files import json_digest
from pcb_models.inspection.bundle import Bundle, registered_as
from pcb_models.lineage import Lineage
from pcb_models.training.recipe import Choices, Recipe, choose_anchors, choose_recipe
from pipelines.datasets.dataset import Split
from pipelines.datasets.manifest import read_manifest
from pipelines.fingerprint import source_digests
from pipelines.params import Params, unless_auto
from pipelines.services.storage.stores import Store
from pipelines.training.lineage import current_lineage
from pipelines.training.prepared import Prepared
from pipelines.training.sites import LocalSite, Site
from pipelines.workspace import Workspace

TRAINING_CODE = ("pcb_models.training.loop", "pipelines.evaluation.coco")
# These only choose settings, for all models, and a run's key holds what they chose.
DEFAULTS = ("pcb_models.training.recipe", "pcb_models.config")


class Pretrained(NamedTuple):
    version: str  # such as pcb-defects/3
    sha256: str  # of its weights
    classes: list[str]
    anchors: Anchors | None

    def weights(self, store: Store) -> bytes:
        content = store.read(f"starts/{self.sha256}") or b""
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(f"the stored weights of {self.version} are damaged; run this again")
        return content


def fetch_pretrained(
    workspace: Workspace, params: Params, store: Store
) -> tuple[Pretrained | None, set[str]]:
    """Copy the weights of `train.init` to the workers' store; also return its training images."""
    if params.train.init is None:
        return None, set()
    from pipelines.services.mlflow.registry import UNFUSED, download_model  # workers need no MLflow

    uri = _model_uri(str(params.train.init), params.registry.name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = download_model(workspace, uri, Path(scratch))
        bundle = Bundle.read(folder)
        if not bundle.has_detector:
            raise InputError(f"train.init: {uri} has learnt from good images, and has no detector")
        if not folder.with_name(UNFUSED).exists():
            raise InputError(f"train.init: {uri} was adopted, and has only fused weights")
        weights = folder.with_name(UNFUSED).read_bytes()
        version, trained_on = str(registered_as(folder)), bundle.trained_on(folder)

    config = ModelConfig.from_json(bundle.config)
    if config.architecture != params.model.architecture:
        raise InputError(f"train.init: {version} is a {bundle.name}; set 'model' as it was trained")
    takes, data = bundle.preprocessing, Prepared.read(workspace.prepared).preprocessing
    if (takes.colour, takes.reference) != (data.colour, data.reference):
        raise InputError(f"train.init: {version} takes {takes}; the data is {data}")
    digest = hashlib.sha256(weights).hexdigest()
    store.write(f"starts/{digest}", weights)
    return Pretrained(version, digest, bundle.classes, config.anchors), trained_on


def _model_uri(init: str, registered_model: str) -> str:
    """Expand a version's number or an alias."""
    if ":" in init:
        return init
    return f"models:/{registered_model}{'/' if init.isdecimal() else '@'}{init}"


def seen_validation(workspace: Workspace, prepared: Prepared, trained_on: set[str]) -> list[int]:
    """Return the positions of the validation examples that a pretrained model has trained on.

    There are some if the split has changed since. They must not choose or score anything.
    """
    if not trained_on:
        return []
    dataset = read_manifest(workspace.manifest)
    unseen = {image.sha256 for image in dataset.unseen(dataset.images, trained_on)}
    usable = unseen.intersection(prepared.validation)
    scored: dict[Split, set[str]] = {"validation": usable, "test": unseen}
    for split, digests in scored.items():
        if not any(image.boxes and image.sha256 in digests for image in dataset.in_split(split)):
            raise InputError(
                f"train.init: that model has trained on every defect of the {split} split; "
                "add images, or go back to the split that it was trained with"
            )
    return [number for number, digest in enumerate(prepared.validation) if digest not in usable]


class RunSpec(BaseModel):
    """What a user asks to have trained."""

    params: Params
    site: Site
    lineage: Lineage
    pretrained: Pretrained | None = None
    excluded: list[int] = []  # validation examples that a pretrained model has trained on
    key: str = ""  # names its result; see `specify_run`

    def validation_examples(self, data: Path, pixels: bool = True) -> list[Example]:
        examples = read_shards(data / "validation", pixels)
        return [example for number, example in enumerate(examples) if number not in self.excluded]


def specify_run(
    workspace: Workspace, params: Params, pretrained: Pretrained | None, seen: set[str]
) -> RunSpec:
    """Specify a run on the workspace's prepared data, which does not validate on `seen` images.

    Its key is a digest of data, code and resolved settings, but not of workers or hardware. To be
    the same everywhere, it holds both the settings for a CPU and those for a GPU.
    """
    prepared = Prepared.read(workspace.prepared)
    if not prepared.classes:
        raise InputError(f"{workspace.data}: has no labelled defect to train a detector on")
    lineage = current_lineage(workspace, prepared.generated)
    spec = RunSpec(
        params=params,
        site=LocalSite(prepared=workspace.prepared.resolve(), state=workspace.state.resolve()),
        lineage=replace(lineage, init=pretrained.version if pretrained else None),
        pretrained=pretrained,
        excluded=seen_validation(workspace, prepared, seen),
    )
    architecture = params.model.architecture
    plans = [RunPlan.resolve(spec, gpu) for gpu in (False, True)]
    settings = [params.model.name, architecture.builders, params.train.minutes]
    settings += [asdict(part) for plan in plans for part in (plan.config, plan.recipe)]
    data = [asdict(prepared), list(prepared.classes), spec.excluded]
    code = source_digests(*TRAINING_CODE, *architecture.modules, without=DEFAULTS)
    spec.key = json_digest([settings, data, pretrained and pretrained.sha256, code])[:16]
    return spec


@dataclass(frozen=True)
class RunPlan:
    """A specification with every "auto" resolved for one kind of hardware."""

    spec: RunSpec
    config: ModelConfig
    recipe: Recipe
    prepared: Prepared
    gpu: bool

    @classmethod
    def resolve(cls, spec: RunSpec, gpu: bool) -> "RunPlan":
        data = spec.site.fetch(pixels=False)
        prepared, examples = Prepared.read(data), read_shards(data / "train", pixels=False)
        architecture, settings = spec.params.model.architecture, spec.params.train
        choices = {f.name: unless_auto(getattr(settings, f.name)) for f in fields(Choices)}
        choices["crop"] = choices["crop"] or prepared.crop
        held_out = spec.validation_examples(data, pixels=False)
        recipe = choose_recipe(
            settings.recipe,
            examples,
            Choices(**choices),  # type: ignore[arg-type]
            architecture,
            gpu=gpu,
            fine_tuning=settings.init is not None,
            validation_boxes=sum(len(example.without_ignored().labels) for example in held_out),
        )
        if spec.pretrained:  # its weights were learnt for its own anchors
            anchors = spec.pretrained.anchors
        else:
            anchors = choose_anchors(examples, recipe) if architecture.anchor_based else None
        colour, reference = prepared.preprocessing.colour, prepared.preprocessing.reference
        config = ModelConfig(architecture, len(prepared.classes), colour, reference, anchors)
        return cls(spec, config, recipe, prepared, gpu)

    @property
    def name(self) -> str:
        return self.spec.params.model.name

    @property
    def identity(self) -> str:
        """Names the checkpoints and the MLflow run. Batch and steps may follow the hardware."""
        return json_digest([self.spec.key, self.recipe.batch, self.recipe.steps])[:16]

    def with_steps(self, steps: int) -> "RunPlan":
        """Return the plan for this many steps of the same batch."""
        spec = self.spec.model_copy()
        changes = {"steps": steps, "epochs": None, "batch": self.recipe.batch}
        train = spec.params.train.model_copy(update=changes)
        spec.params = spec.params.model_copy(update={"train": train})
        return RunPlan.resolve(spec, self.gpu)

    def settings(self) -> dict[str, Any]:
        """Return the resolved settings by keys such as "train.steps"."""
        recipe = asdict(self.recipe)
        sections = {
            "model": {"name": self.name} | self.config.architecture.resolved(),
            "train": {"recipe": recipe.pop("name")} | recipe,
            "data": asdict(self.prepared.preprocessing),
        }
        flat = {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}
        return json.loads(json.dumps(flat))  # as the record holds them: MLflow compares their text
