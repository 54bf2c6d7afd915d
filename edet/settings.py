"""The base of every configuration section, and reading YAML into one. Each is declared beside the code that uses it."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from edet.errors import EdetError, suggest
from edet.files import read_text

Fraction = Annotated[float, Field(ge=0, le=1)]

_YAML_MEGABYTES, _MOST_YAML_VALUES = 1, 200_000


def _rising(ramp: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= ramp[0] <= ramp[1] <= 1:
        raise ValueError("give [start, end] as fractions of the run, with 0 ≤ start ≤ end ≤ 1, not as steps")
    return ramp


Ramp = Annotated[tuple[float, float], AfterValidator(_rising)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"there is no key '{key}'. {suggest(str(key), cls.model_fields)}")
        return values


def parse_method(values: Any, package: str, default: str) -> Any:
    """The `Config` of the module in `package` that `values["name"]` picks. A new method is then one new file."""
    if not isinstance(values, dict):
        return values
    names = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
    name = values.get("name", default)
    if name not in names:
        raise ValueError(f"there is no head named '{name}'. {suggest(str(name), names)}")
    return import_module(f"{package}.{name}").Config.model_validate({**values, "name": name})


def validated[Section: Settings](section: type[Section], values: dict[str, Any], origin: str) -> Section:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        ]
        raise EdetError("\n  ".join([f"Bad configuration in {origin}:", *faults])) from error


def shipped(kind: str) -> dict[str, Path]:
    """The experiments or the tables, by name: inside the package once installed from a wheel, else beside it."""
    package = Path(__file__).parent
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_yaml(name: str, folder: Path, choices: dict[str, Path], kind: str) -> Path:
    if name in choices:
        return choices[name]
    if (folder / name).is_file():
        return folder / name
    raise EdetError(f"'{name}' is neither a YAML file nor a shipped {kind}. {suggest(name, choices)}")


def parse_yaml(text: str, origin: str, as_text: bool = False) -> Any:
    """`as_text` leaves every value a string. Neither loader builds objects or runs code."""
    try:
        _check_tree(yaml.compose(text, yaml.SafeLoader), origin, count())
        return yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        raise EdetError(f"{origin} is not valid YAML: {error}") from error


def _check_tree(node: yaml.Node | None, origin: str, visits: Iterator[int]) -> None:
    """PyYAML lets a repeated key replace the first, and a few nested aliases stand for billions of values."""
    if next(visits) > _MOST_YAML_VALUES:
        raise EdetError(f"{origin} stands for more than {_MOST_YAML_VALUES:,} values.")
    if isinstance(node, yaml.MappingNode):
        keys = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {key.start_mark.line + 1} is not a word")
            if key.value in keys and key.value != "<<":
                raise EdetError(
                    f"{origin}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Join the two."
                )
            keys.add(key.value)
            _check_tree(value, origin, visits)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_tree(item, origin, visits)


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    values = parse_yaml(read_text(path, _YAML_MEGABYTES), str(path), as_text)
    if not isinstance(values, dict):
        raise EdetError(f"{path} must hold `key: value` lines.")
    return values
