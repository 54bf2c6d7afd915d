"""An experiment's configuration: typed defaults, then a YAML file, then `key=value` overrides."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from edet.calibration.fitted import CalibrationConfig
from edet.data.catalog import parse_name
from edet.data.own import PARTS, parse_own
from edet.data.transforms import InputConfig
from edet.errors import EdetError, suggest
from edet.models.detector import DetectorConfig
from edet.models.detr.deformable import DeformableDetrConfig
from edet.models.detr.detr import DetrConfig
from edet.models.detr.rt_detr import RtDetrConfig
from edet.models.rcnn.faster_rcnn import FasterRcnnConfig
from edet.settings import Fraction, Settings, find_yaml, parse_yaml, read_yaml, shipped, validated

Precision = Literal["auto", "fp32", "bf16", "fp16"]

DETECTORS: dict[str, type[DetectorConfig]] = {
    "faster_rcnn": FasterRcnnConfig,
    "detr": DetrConfig,
    "deformable_detr": DeformableDetrConfig,
    "rt_detr": RtDetrConfig,
}
_OWN_DATA_BASE = "eod_plus_voc_small"
_OWN_DATA = {
    "description": f"The recipe of {_OWN_DATA_BASE}, calibrated",
    "model": {"discriminant": None},  # its ramp was chosen on VOC; here the calibration decides
    "calibration": {"after_training": True},
}


class DataConfig(Settings):
    train: tuple[str, ...] = Field(min_length=1)
    val: tuple[str, ...] = ()  # scored during training; the first picks the best weights
    test: tuple[str, ...] = ()  # scored once, at the end
    fit: tuple[str, ...] = ()  # with unknown objects labelled, for a method that fits on them after training
    unknown: tuple[
        Annotated[str, Field(coerce_numbers_to_str=True)], ...
    ] = ()  # classes of the training data to hold out as unknown

    @field_validator("train", "val", "test", "fit", "unknown", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("train", "val", "test", "fit")
    @classmethod
    def _names_exist(cls, specs: tuple[str, ...]) -> tuple[str, ...]:
        for spec in specs:
            parse_name(spec)
        return specs


class TrainConfig(Settings):
    steps: PositiveInt = 35_000
    batch_size: PositiveInt = 16  # over all ranks
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: PositiveFloat = 0.02
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    warmup: Fraction = 100 / 35_000  # this and the drops are fractions of the run
    drops: tuple[Fraction, ...] = (21 / 32, 29 / 32)  # each multiplies the learning rate by 0.1
    clip_norm: PositiveFloat | None = None
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    evaluations: NonNegativeInt = 7  # times that data.val is scored, evenly spaced


class RuntimeConfig(Settings):
    """How the work is laid out on a machine. These may change when a run resumes."""

    device: str = "auto"
    precision: Precision = "auto"
    images_per_pass: PositiveInt = 4  # on each rank; a larger share of the batch is accumulated
    workers: NonNegativeInt | None = None  # null: none on a CPU, up to 8 a GPU
    log_every: PositiveInt = 20
    checkpoint_every: PositiveInt = 500


class Config(Settings):
    description: str = ""
    seed: int = Field(default=0, ge=0, lt=2**63)
    model: SerializeAsAny[DetectorConfig] = FasterRcnnConfig()
    data: DataConfig
    input: InputConfig = InputConfig()
    train: TrainConfig = TrainConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name = values.get("detector", "faster_rcnn")
        if not isinstance(name, str) or name not in DETECTORS:
            raise ValueError(f"there is no detector named '{name}'. {suggest(str(name), DETECTORS)}")
        return DETECTORS[name].model_validate(values)

    @model_validator(mode="after")
    def _canvas_suits_the_model(self) -> Self:
        if self.input.bucket % self.model.CANVAS_MULTIPLE:
            raise ValueError(f"input.bucket must be a multiple of {self.model.CANVAS_MULTIPLE} for this detector")
        return self

    @model_validator(mode="after")
    def _has_data_to_fit(self) -> Self:
        if self.model.needs_fitting and not self.data.fit:
            raise ValueError("this head is fitted after training: name a split with unknown objects in data.fit")
        return self

    @property
    def data_to_fit(self) -> tuple[str, ...]:
        return self.data.fit if self.model.needs_fitting else ()

    @property
    def data_to_learn(self) -> tuple[str, ...]:
        """The splits without which a run cannot end."""
        return self.data.train + self.data_to_fit

    def fitted_to(self, earlier: DetectorConfig) -> Config:
        """With the architecture of the weights to fine-tune, in every key that this configuration does not set."""
        if earlier.detector != self.model.detector:
            raise EdetError(
                f"model.weights={self.model.weights} is a {earlier.detector}, and this experiment trains a "
                f"{self.model.detector}. Choose an experiment for that detector."
            )
        architecture = earlier.model_dump(mode="json", include=earlier.ARCHITECTURE)
        values = _merge({"model": architecture}, self.model_dump(mode="json", exclude_unset=True))
        fitted = _validate(values, (), f"the architecture of {self.model.weights}")
        # Strict loading cannot tell: no tensor's shape depends on it.
        if (heads := architecture.get("attention_heads")) != getattr(fitted.model, "attention_heads", None):
            raise EdetError(f"model.weights={self.model.weights} needs model.attention_heads={heads}.")
        return fitted

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def overridden(self, overrides: Sequence[str]) -> Config:
        return _validate(self.model_dump(mode="json"), overrides, "the overrides")

    def flattened(self) -> dict[str, Any]:
        """Every value, by its dotted key."""
        return dict(_flatten(self.model_dump(mode="json")))

    def differences(self, other: Config) -> dict[str, tuple[Any, Any]]:
        """For each dotted key that differs, this configuration's value and the other's."""
        ours, theirs = self.flattened(), other.flattened()
        return {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)}


def shipped_experiments() -> dict[str, Path]:
    return shipped("experiments")


def find_experiment(name: str, folder: Path) -> Path:
    return find_yaml(name, folder, shipped_experiments(), "experiment")


def load_config(experiment: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`experiment` is a shipped name or the path of a YAML file. For `FORMAT:PATH` it is the recipe for own data."""
    if own := parse_own(str(experiment)):
        if own.part:
            raise EdetError(
                f"Give the whole data set, without #{own.part}. data.train, data.val and data.test choose parts."
            )
        data = {part: [f"{own.format}:{own.path.absolute()}#{part}"] for part in PARTS}
        values = _merge(load_config(_OWN_DATA_BASE).model_dump(mode="json", exclude_unset=True), _OWN_DATA)
        return _validate(_merge(values, {"data": data}), overrides, str(experiment))
    path = find_experiment(str(experiment), Path())
    values = read_yaml(path)
    if "base" in values:
        base_path = find_experiment(str(values.pop("base")), path.parent)
        base = read_yaml(base_path)
        if "base" in base:
            if base_path not in shipped_experiments().values():
                raise EdetError(f"{path}: its base {base_path} has a base too. Only shipped bases may have one.")
            base = load_config(base_path).model_dump(mode="json", exclude_unset=True)
        values = _merge(base, values)
    return _validate(values, overrides, str(path))


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, new in changes.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            # Another kind of head has other keys, so it starts from its own defaults.
            other_head = key in ("head", "box_head") and "name" in old and new.get("name", old["name"]) != old["name"]
            merged[key] = new if other_head else _merge(old, new)
        else:
            merged[key] = new
    return merged


def _validate(values: dict[str, Any], overrides: Sequence[str], origin: str) -> Config:
    changes: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise EdetError(f"'{override}' is not an override. Write key=value, such as train.steps=100.")
        change = parse_yaml(text, f"'{override}'")
        for part in reversed(key.strip().split(".")):
            change = {part: change}
        changes = _merge(changes, change)
    return validated(Config, _merge(values, changes), origin)


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
