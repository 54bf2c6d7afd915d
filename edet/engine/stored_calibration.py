"""A calibration as a run keeps it: with what it is valid for, and what it must not be scored on."""

from typing import Any, Self

from pydantic import field_validator

from edet.calibration.fitted import Calibration, CalibrationConfig
from edet.config import Config
from edet.data.fingerprints import seen_before
from edet.data.records import Split
from edet.errors import EdetError
from edet.settings import Settings

# Keys that an older fit does not name, at the values that give the scores it was made on.
_LATER_KEYS: dict[tuple[str, str], dict[str, Any]] = {
    ("model.head.name", "beta"): {"model.head.undo_weight": False},
    ("model.head.name", "prototype"): {"model.head.novelty_power": 0.0},
    ("model.detector", "faster_rcnn"): {"model.postprocess.weigh_neighbours": False},
}


class StoredCalibration(Settings):
    fitted_on: str
    calibration: Calibration
    defaults: CalibrationConfig  # the run's, as they were
    settings: dict[str, Any]  # the dotted keys that shape the raw detections, as they were
    images: tuple[str, ...]  # fingerprints

    @field_validator("settings")
    @classmethod
    def _with_later_keys(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for (key, value), later in _LATER_KEYS.items():
            if settings.get(key) == value:
                settings = later | settings
        return settings

    @classmethod
    def of(cls, calibration: Calibration, config: Config, fitted_on: str, images: set[str]) -> Self:
        return cls(
            fitted_on=fitted_on,
            calibration=calibration,
            defaults=config.calibration,
            settings=_settings(config),
            images=tuple(sorted(images)),
        )

    def changed_settings(self, config: Config) -> list[str]:
        now = _settings(config)
        return [key for key, value in self.settings.items() if now.get(key) != value]

    def require_unseen(self, split: Split) -> None:
        shared = seen_before(split.records, set(self.images))
        if any(shared):
            raise EdetError(
                f"{split.name} shares {sum(shared):,} images, such as {split.records[shared.index(True)].id}, with "
                f"{self.fitted_on}, on which the run was calibrated. Its calibrated figures would be too good. "
                "Score other images, or add --raw."
            )


def _settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.flattened().items() if key.startswith(("model.", "input."))}
