"""Where a trained model comes from: a run folder, a folder of published weights, or the Hugging Face hub."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor

from edet.config import Config
from edet.engine.run import Run
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError
from edet.files import read_text
from edet.models.detr.base import SetDetectorConfig
from edet.models.published import architecture, weights

_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"


def open_source(name: str | Path) -> Run | Published:
    path = Path(name).expanduser()
    # `runs/typo` looks like a hub id too, so the hub is asked only if no such local folder could be meant.
    hub_like = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not path.exists()
    if hub_like and path.parent.exists():
        raise EdetError(f"{name} is not a run folder. As there is a folder {path.parent} here, it is no hub id either.")
    return Published.open(str(name)) if hub_like or (path / _CONFIG).is_file() else Run.open(path)


def with_architecture(config: Config, folder: Path | None = None) -> Config:
    """Follows `model.weights`. A run in `folder` that began from those weights resumes without them."""
    if config.model.weights is None:
        return config
    if folder is not None and Run.has_progress(folder):
        stored = Run.open(folder).config.model
        if (stored.weights, stored.detector) == (config.model.weights, config.model.detector):
            return config.fitted_to(stored)
    return config.fitted_to(open_source(config.model.weights).config.model)


@dataclass(frozen=True)
class Published:
    """Reads like a finished `Run`."""

    name: str
    config: Config
    classes: tuple[str, ...]
    pixel_statistics: Tensor  # [2, 3] mean and standard deviation

    @classmethod
    def open(cls, name: str) -> Self:
        try:
            published, preprocessor = (_read_json(name, file) for file in (_CONFIG, _PREPROCESSOR))
            model = architecture.model_settings(published)
            sections = {"model": model, "input": architecture.input_settings(model["detector"], preprocessor)}
            # A configuration must name training data, which nothing reads here.
            config = Config.model_validate({**sections, "data": {"train": "coco:train2017"}})
            statistics = architecture.pixel_statistics(model["detector"], preprocessor)
            return cls(name, config, architecture.class_names(published), statistics)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise EdetError(f"{name} is not a detector that edet can load: {error}") from error

    @property
    def folder(self) -> Path:
        """For its result files. The weights' own folder is not ours to write in."""
        path = Path(self.name).expanduser()
        return Path("runs") / "published" / (path.resolve().name if path.is_dir() else self.name)

    def load_calibration(self, best: bool = False) -> StoredCalibration | None:
        return None

    def load_weights(self, best: bool = False) -> dict[str, Tensor]:
        if best:
            raise EdetError(f"{self.name} has one set of weights, so there is no best to choose.")
        assert isinstance(self.config.model, SetDetectorConfig)
        try:
            if path := _file(self.name, "model.safetensors"):
                tensors = safetensors.torch.load_file(path)
            elif path := _file(self.name, "pytorch_model.bin"):
                tensors = torch.load(path, map_location="cpu", weights_only=True)
            else:
                raise EdetError(f"{self.name} has neither model.safetensors nor pytorch_model.bin.")
            if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
                raise ValueError("the file must hold the named tensors alone, as transformers saves them")
            renamed = weights.rename(tensors, self.config.model, len(self.classes))
        except (EOFError, RuntimeError, ValueError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
            raise EdetError(f"Cannot read the weights of {self.name}: {error}") from error
        mean, std = 255 * self.pixel_statistics.view(2, 3, 1, 1)
        return {**renamed, "backbone.mean": mean, "backbone.std": std}


def _read_json(name: str, file: str) -> dict[str, Any]:
    path = _file(name, file)
    return {} if path is None else json.loads(read_text(path))


def _file(name: str, file: str) -> Path | None:
    """None if the model has no such file."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the hub client raises many kinds
        if isinstance(error, LocalEntryNotFoundError):  # offline, but the cache also remembers which files are absent
            if try_to_load_from_cache(name, file) is not None:
                return None
        elif isinstance(error, EntryNotFoundError):
            return None
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise EdetError(
            f"{name} is not a run folder, and its {file} could not be fetched from the Hugging Face hub ({cause}). "
            "Check the name and the connection, or download the model and give its folder."
        ) from error
