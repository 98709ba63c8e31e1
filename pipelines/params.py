"""params.yaml, validated. The file itself explains each key."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from pcb_models.config import ARCHITECTURES, Architecture, Attention, Fusion, NeckBlock
from pcb_models.errors import InputError
from pipelines.messages import first_problem

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
HeldOut = Annotated[float, Field(gt=0, le=0.45)]
Paintable = Literal["open", "short", "mousebite", "spur", "copper", "pin-hole", "missing-hole"]
ModelName = Literal[*ARCHITECTURES]  # type: ignore[valid-type]


class Section(BaseModel, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, 1)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean '{close[0]}'?" if close else f"known: {known}"
                raise ValueError(f"unknown key '{key}'; {hint}")
        return given


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise ValueError("expected an encoding, such as gbk, shift_jis or cp1252") from error
    return name


class Data(Section):
    reference: Literal["auto", "none"] = "auto"
    reference_pattern: tuple[re.Pattern[str], str] | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    bit_depth: Annotated[int, Field(ge=8, le=16, strict=True)] | Auto = "auto"
    scale: Annotated[float, Field(gt=0, le=8)] | Auto = "auto"


class Split(Section):
    validation: HeldOut = 0.1
    test: HeldOut = 0.1
    keep_own: bool = True
    board_pattern: re.Pattern[str] | None = None
    seed: Seed = 0


class Augment(Section):
    style: Literal["auto", "fast", "yolo-ums", "yolo-dhgc"] = "auto"
    copies: Annotated[float, Field(ge=0, le=100)] | Auto = "auto"
    recapture: Annotated[float, Field(ge=0, le=1)] = 0.3
    paint: Annotated[float, Field(ge=0, le=1000)] = 0
    paint_classes: dict[str, Paintable] | Auto = "auto"
    copper: str = "auto"
    seed: Seed = 0


class Model(Section):
    name: ModelName = "yolo-ums"
    backbone: str | None = None
    neck: str | None = None
    head: str | None = None
    rg_elan: bool | None = None
    aifi: bool | None = None
    umsfpn: bool | None = None
    attention: Attention | None = None
    fusion: Fusion | None = None
    neck_block: NeckBlock | None = None
    edge_stream: bool | None = None

    @property
    def architecture(self) -> Architecture:
        switches = self.model_dump(exclude={"name"}, exclude_none=True)
        return dataclasses.replace(ARCHITECTURES[self.name], **switches)

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        _ = self.architecture
        return self


class Train(Section):
    recipe: Literal["fast", "paper"] = "fast"
    init: Count | str | None = None
    steps: Count | Auto = "auto"
    epochs: Count | None = None
    minutes: Positive | None = None
    batch: Count | Auto = "auto"
    crop: Annotated[int, Field(ge=64, le=2048, multiple_of=32)] | Auto = "auto"
    learning_rate: Positive | Auto = "auto"
    plain_share: Fraction | Auto = "auto"
    seed: Seed = 0
    validations: Count | Auto = "auto"
    patience: Count | None = None
    workers: Count = 1
    min_workers: Count = 1
    checkpoint_seconds: Positive = 120
    compile: bool | Auto = "auto"

    @model_validator(mode="after")
    def _workers_in_order(self) -> Self:
        if self.min_workers > self.workers:
            raise ValueError(f"min_workers is {self.min_workers}, but workers only {self.workers}")
        return self


# Where and how a run executes. They are no part of its identity, and may change while it runs.
PLACEMENT = {"workers", "min_workers", "checkpoint_seconds", "compile"}


class Anomaly(Section):
    use: Literal["auto", "beside", "alone"] = "auto"
    size: Annotated[int, Field(ge=64, le=1024, multiple_of=32)] | Auto = "auto"
    false_alarms: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    backbone: str = "timm/resnet18.tv_in1k"


class Export(Section, coerce_numbers_to_str=True):
    escape_budget: Annotated[float, Field(ge=0, le=0.5)] = 0.02
    formats: list[Literal["openvino", "int8"]] = Field(default=["openvino", "int8"])
    good_classes: list[str] | Auto = "auto"
    partial_views: bool = False
    find_unknown: bool = True


class Evaluate(Section):
    sizes: Literal["coco", "tinyperson"] = "coco"
    deeppcb: bool | Auto = "auto"


class Registry(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "pcb-defects"


class Promote(Section):
    max_escapes: Fraction = 0.3
    max_class_escapes: Fraction = 0.5
    max_false_rejects: Fraction = 0.5
    max_false_calls: Annotated[float, Field(ge=0)] = 5
    min_ap50: Fraction = 0.3
    min_images: Annotated[int, Field(ge=1)] = 5
    keep_runtimes: bool = True
    min_gain: Annotated[float, Field(ge=-1, le=1)] = 0.0
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.8
    max_class_drop: Fraction = 0.03
    max_recall_loss: Fraction = 0.005
    max_false_call_rise: Annotated[float, Field(ge=0)] = 0.05
    max_slowdown: Positive = 2
    max_milliseconds: Positive | None = None


class Params(Section):
    data: Data = Data()
    split: Split = Split()
    augment: Augment = Augment()
    model: Model = Model()
    train: Train = Train()
    anomaly: Anomaly = Anomaly()
    export: Export = Export()
    evaluate: Evaluate = Evaluate()
    registry: Registry = Registry()
    promote: Promote = Promote()

    @model_validator(mode="after")
    def _scale_has_effect(self) -> Self:
        if self.train.recipe == "paper" and self.data.scale != "auto":
            raise ValueError("data.scale must be auto: the paper recipe resizes every image to 640")
        return self

    @model_validator(mode="after")
    def _choose_style(self) -> Self:
        """Resolve it here, so that a new model reruns `augment` only if it changes the style."""
        if self.augment.style == "auto":
            paper = self.model.architecture.defaults.paper
            style = paper if self.train.recipe == "paper" else "fast"
            self.augment = self.augment.model_copy(update={"style": style})
        return self


def unless_auto[T](value: T | Auto) -> T | None:
    return None if value == "auto" else value


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML 1.2, as DVC does with the same files. In 1.1, 0700 is 448 and 1:30 is 90."""
    return YAML(typ="safe", pure=True).load(text)


def read_yaml(path: Path, parse: Callable[[bytes], Any] = parse_yaml) -> Any:
    try:
        return parse(path.read_bytes()) or {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML ({error})") from error
    except (YAMLError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", "not text")
        raise InputError(f"{path}{place}: not valid YAML ({cause})") from error


def validate[S: Section](kind: type[S], content: Any, source: object) -> S:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{source}: {first_problem(error)}") from error


def load_params(path: Path | None, settings: Sequence[str] = ()) -> Params:
    """Read params.yaml, or take the defaults, with `settings` such as data.encoding=gbk."""
    content = read_yaml(path) if path else {}
    params = validate(Params, content, path)
    return validate(Params, _with_settings(content, settings), "--set") if settings else params


def change_params(path: Path, settings: Sequence[str]) -> None:
    """Write settings into params.yaml, and keep its comments."""
    document = YAML()
    document.width = 1000
    document.representer.add_representer(
        type(None), lambda own, _: own.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document.dump(_with_settings(document.load(path), settings), path)


def _with_settings(content: Any, settings: Sequence[str]) -> Any:
    for setting in settings:
        if not (match := re.fullmatch(r"(\w+)\.(\w+)=(.+)", setting)):
            raise InputError(f"--set {setting}: expected SECTION.KEY=VALUE, as in params.yaml")
        section, key, text = match.groups()
        try:
            value = parse_yaml(text)
        except YAMLError:  # such as a regular expression
            value = text
        content.setdefault(section, {})[key] = value
    return content
