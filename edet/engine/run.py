"""The run folder. It stands alone, every write is atomic, and opening it runs no code."""

import io
import json
import pickle
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from edet.config import Config, load_config
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError
from edet.files import atomic, read_text, write_text

FORMAT = 1
_MANIFEST, _CONFIG, _CHECKPOINT, _LOCK = "run.json", "config.yaml", "checkpoint.pt", ".lock"
_WEIGHTS = "weights.safetensors"
# None of these changes what is learnt, so a run may resume with other values.
_FREE_KEYS = ("description", "runtime.", "data.test", "calibration.")


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    classes: tuple[str, ...]

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder) / _MANIFEST
        if not path.is_file():
            raise EdetError(f"{folder} is not a run folder: it has no {_MANIFEST}. `edet train` makes one.")
        try:
            manifest = json.loads(read_text(path))
            if manifest["format"] != FORMAT:
                raise EdetError(
                    f"{folder} has run format {manifest['format']}, and this edet reads {FORMAT}. Upgrade edet."
                )
            classes = tuple(map(str, manifest["classes"]))
        except (KeyError, TypeError, ValueError) as error:
            raise EdetError(f"{path} is damaged: {error!r}") from error
        return cls(Path(folder), load_config(path.with_name(_CONFIG)), classes)

    @staticmethod
    def has_progress(folder: Path) -> bool:
        return any((folder / name).exists() for name in (_CHECKPOINT, _WEIGHTS)) and (folder / _MANIFEST).exists()

    def refuse_if_taken(self) -> None:
        """Raises if writing this run would overwrite another run, or the user's own files."""
        if not self.folder.exists():
            return
        if not (self.folder / _MANIFEST).exists():
            if any(not entry.name.startswith(".") for entry in self.folder.iterdir()):
                raise EdetError(f"{self.folder} is not empty and is not a run. Choose another --out.")
            return
        if not self.has_progress(self.folder):
            return  # an earlier attempt ended before it had anything to keep
        stored = Run.open(self.folder)
        changes = stored.config.differences(self.config)
        if stored.classes != self.classes:
            changes["classes"] = list(stored.classes), list(self.classes)
        free = _FREE_KEYS if self.finished else (*_FREE_KEYS, "data.fit")
        lines = [f"{key}: {old} there, {new} here" for key, (old, new) in changes.items() if not key.startswith(free)]
        if lines:
            raise EdetError(
                "\n  ".join([f"{self.folder} holds a run with another configuration. Choose another --out.", *lines])
            )

    def locked(self) -> AbstractContextManager[Any]:
        try:
            return FileLock(self.folder / _LOCK).acquire(timeout=0)
        except Timeout as error:
            raise EdetError(f"Another command is training into {self.folder}, or calibrating it.") from error

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder or takes it over to resume, and keeps other commands from training into it."""
        self.refuse_if_taken()
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self.refuse_if_taken()  # another command may have had the folder in between
            for leftover in (*self.folder.glob(".*.pt.*partial"), *self.folder.glob(".*.safetensors.*partial")):
                leftover.unlink()
            write_text(self.folder / _MANIFEST, json.dumps({"format": FORMAT, "classes": self.classes}, indent=1))
            write_text(self.folder / _CONFIG, self.config.to_yaml())
            yield

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def finished(self) -> bool:
        return self.weights_path().exists()

    @property
    def has_best(self) -> bool:
        return self.weights_path(best=True).exists()

    def save_weights(self, weights: dict[str, Tensor], best: bool = False) -> None:
        self._calibration_path(best).unlink(missing_ok=True)  # it was fitted to other weights
        with atomic(self.weights_path(best)) as scratch:
            scratch.write_bytes(
                safetensors.torch.save({key: value.cpu().contiguous() for key, value in weights.items()})
            )

    def load_weights(self, best: bool = False) -> dict[str, Tensor]:
        path = self.weights_path(best)
        if not path.exists():
            cause = "no validation split was scored" if best else "training has not ended. Run its `edet train` again"
            raise EdetError(f"{self.folder} has no {path.name}: {cause}.")
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise EdetError(f"{path} is damaged: {error}") from error

    def save_calibration(self, stored: StoredCalibration, best: bool = False) -> None:
        shutil.rmtree(self.folder / results_folder(best, calibrated=True), ignore_errors=True)  # an earlier fit's
        write_text(self._calibration_path(best), stored.model_dump_json())

    def load_calibration(self, best: bool = False) -> StoredCalibration | None:
        path = self._calibration_path(best)
        if not path.exists():
            return None
        try:
            return StoredCalibration.model_validate_json(read_text(path))
        except ValueError as error:
            raise EdetError(f"{path} is damaged. Run `edet calibrate` again, or add --raw.") from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        torch.save(state, content := io.BytesIO())  # on a full disk, its own writing hides the cause
        with atomic(self.folder / _CHECKPOINT) as scratch:
            scratch.write_bytes(content.getbuffer())

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.folder / _CHECKPOINT
        if not path.exists():
            return None
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise EdetError(
                f"{path} is damaged or is no checkpoint. Restore it, or delete it to start again."
            ) from error

    def weights_path(self, best: bool = False) -> Path:
        return self.folder / ("best.safetensors" if best else _WEIGHTS)

    def _calibration_path(self, best: bool) -> Path:
        return self.folder / ("calibration-best.json" if best else "calibration.json")


def results_folder(best: bool, calibrated: bool) -> str:
    return "eval" + "-best" * best + "-calibrated" * calibrated
