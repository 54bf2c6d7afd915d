"""The base of every configuration section. Each section is declared beside the code that reads it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from edet.errors import suggest

Fraction = Annotated[float, Field(ge=0, le=1)]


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
