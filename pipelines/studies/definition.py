"""A study file: variants of params.yaml, each to be trained with several seeds."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from pipelines.params import Params, Section, Seed, read_yaml, validated

Overrides = dict[str, dict[str, Any]]


class Trial(NamedTuple):
    variant: str
    seed: int
    params: Params


class Study(Section, coerce_numbers_to_str=True):
    baseline: str
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    params: Overrides = Field({})
    variants: dict[str, Overrides]

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        if self.baseline not in self.variants:
            raise ValueError(f"the baseline '{self.baseline}' is not one of the variants")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice")
        for overrides in (self.params, *self.variants.values()):
            if "split" in overrides or "seed" in overrides.get("train", {}):
                raise ValueError("all variants share the workspace's split and the study's seeds")
        return self


def _overlaid(*layers: Overrides) -> Overrides:
    sections = {section for layer in layers for section in layer}
    return {s: {k: v for layer in layers for k, v in layer.get(s, {}).items()} for s in sections}


def merged(base: Overrides, *layers: Overrides) -> Overrides:
    """The workspace's switches belong to its own model, and its epochs would overrule steps."""
    overrides = _overlaid(*layers)
    content = _overlaid(base, overrides)
    if "name" in overrides.get("model", {}):
        content["model"] = overrides["model"]
    if "steps" in overrides.get("train", {}):
        content["train"]["epochs"] = overrides["train"].get("epochs")
    return content


def load_study(path: Path, base: dict[str, Any]) -> tuple[Study, list[Trial]]:
    """Trials come seed by seed, so that an unfinished study has whole pairs."""
    study = validated(Study, read_yaml(path), path)
    trials = []
    for seed in study.seeds:
        for name, variant in study.variants.items():
            content = merged(base, study.params, variant, {"train": {"seed": seed}})
            trials.append(Trial(name, seed, validated(Params, content, f"{path}, variant {name}")))
    return study, trials
