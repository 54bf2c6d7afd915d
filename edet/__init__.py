"""Object detectors that know how sure they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edet.errors import EdetError

if TYPE_CHECKING:
    from edet.engine.calibrating import calibrate
    from edet.engine.evaluation import evaluate
    from edet.engine.predictor import load
    from edet.engine.training import train
    from edet.structures import Detections

__all__ = ["Detections", "EdetError", "calibrate", "evaluate", "load", "train"]

# Imported on first use, so that `edet --help` and `import edet.evidential` stay light.
_HOMES = {
    "Detections": "edet.structures",
    "calibrate": "edet.engine.calibrating",
    "evaluate": "edet.engine.evaluation",
    "load": "edet.engine.predictor",
    "train": "edet.engine.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
