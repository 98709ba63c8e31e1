"""What `pcb tune` searches: keys of params.yaml, each with a list of values or a range."""

import itertools
import math
import random
import re
from typing import Any, NamedTuple

from ruamel.yaml import YAMLError

from pcb_models.errors import InputError
from pipelines.params import PLACEMENT, Params, parse_yaml

Values = dict[str, Any]  # by keys such as "train.crop"

NUMBER = r"\s*(-?\d+(?:\.\d+)?(?:[eE]-?\d+)?)\s*"


class Range(NamedTuple):
    low: float
    high: float
    step: int  # 0 for any number

    def draw(self, rng: random.Random) -> float:
        """Evenly in the logarithm, where the range spans a factor of ten."""
        low, high, step = self
        wide = low > 0 and high / low > 9.99
        value = low * (high / low) ** rng.random() if wide else rng.uniform(low, high)
        if step:
            return step * min(int(high // step), max(math.ceil(low / step), round(value / step)))
        return min(high, max(low, float(f"{value:.3g}")))


def parse_space(texts: list[str]) -> dict[str, Range | list[Any]]:
    space: dict[str, Range | list[Any]] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(\w+)\.(\w+)=(.+)", text)):
            raise InputError(f"{text}: expected SECTION.KEY=A,B,C or SECTION.KEY=LOW..HIGH")
        section, name, values = match.groups()
        if section == "split":
            raise InputError(f"{text}: scores on different splits cannot be compared")
        if section in ("export", "evaluate", "registry", "promote") or name in PLACEMENT:
            raise InputError(f"{text}: this setting has no effect on validation AP")
        if (key := f"{section}.{name}") in space:
            raise InputError(f"{text}: {key} is given twice")
        space[key] = _values(text, values, _step(section, name))
    return space


def _step(section: str, name: str) -> int:
    """What a setting that takes whole numbers must be a multiple of; else 0."""
    fields = Params.model_json_schema()["$defs"].get(section.title(), {}).get("properties", {})
    kinds = fields.get(name, {}).get("anyOf", [fields.get(name, {})])
    return next((kind.get("multipleOf", 1) for kind in kinds if kind.get("type") == "integer"), 0)


def _values(text: str, values: str, step: int) -> Range | list[Any]:
    if ends := re.fullmatch(rf"{NUMBER}\.\.{NUMBER}", values):
        low, high = sorted(map(float, ends.groups()))
        return Range(low, high, step)
    try:
        return parse_yaml(f"[{values}]")
    except YAMLError:
        raise InputError(f"{text}: the values are not valid YAML") from None


def draw_trials(space: dict[str, Range | list[Any]], count: int, seed: int) -> list[Values]:
    """Every combination if there are no more than `count`; else different ones at random."""
    rng, lists = random.Random(seed), [v for v in space.values() if isinstance(v, list)]
    if len(lists) == len(space) and math.prod(map(len, lists)) <= count:
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]
    trials: list[Values] = []
    for _ in range(100 * count):
        drawn = {
            k: v.draw(rng) if isinstance(v, Range) else rng.choice(v) for k, v in space.items()
        }
        if drawn not in trials and len(trials) < count:
            trials.append(drawn)
    return trials


def nested(values: Values) -> dict[str, Values]:
    sections: dict[str, Values] = {}
    for key, value in values.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return sections
