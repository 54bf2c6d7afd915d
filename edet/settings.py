"""The base of every configuration section. Each section is declared beside the code that reads it."""

import pkgutil
from importlib import import_module
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from edet.errors import suggest

Fraction = Annotated[float, Field(ge=0, le=1)]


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
