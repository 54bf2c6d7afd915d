"""The 15 common corruptions of Hendrycks and Dietterich (2019), by the imagecorruptions library."""

import threading
import zlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from edet.data.records import Record, Split
from edet.errors import EdetError, MissingDataError

KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_SEVERITIES = range(1, 6)
_TAKE_A_SEED = ("impulse_noise", "glass_blur")  # the others draw from numpy's global generator
_GLOBAL_GENERATOR = threading.Lock()


def splits_of(part: str) -> tuple[str, ...]:
    """`PART` draws a kind and a severity for each image, and `PART-KIND-SEVERITY` gives all the same."""
    return part, *(f"{part}-{kind}-{severity}" for kind in KINDS for severity in _SEVERITIES)


def corrupted(clean: Split, split: str) -> Split:
    if find_spec("imagecorruptions") is None:
        advice = "Run `pip install '.[corruptions]'` in edet's folder."
        raise MissingDataError(clean.name, "the library that corrupts images is not installed", advice)
    _, *chosen = split.split("-")

    def corrupt(record: Record) -> Record:
        assert isinstance(record.image, Path)
        seed = zlib.crc32(record.id.encode())  # so an image is the same in every run, and in any order
        kind, severity = chosen or (KINDS[seed % len(KINDS)], _SEVERITIES[seed // len(KINDS) % len(_SEVERITIES)])
        image = _Corrupted(record.image, kind, int(severity), seed)
        return replace(record, image=image, origin=f"{record.origin} with {kind} {severity}", copy_of=record.scene)

    return replace(clean, records=list(map(corrupt, clean.records)))


@dataclass(frozen=True)
class _Corrupted:
    file: Path
    kind: str
    severity: int
    seed: int

    def __call__(self) -> Image.Image:
        # Here, as checking a configuration needs neither, and both are slow to import.
        from imagecorruptions import corrupt

        from edet.data.images import load_image

        pixels, options = np.asarray(load_image(self.file)), {"seed": self.seed} if self.kind in _TAKE_A_SEED else {}
        with _GLOBAL_GENERATOR:
            callers_state = np.random.get_state()
            np.random.seed(self.seed)
            try:
                return Image.fromarray(corrupt(pixels, self.severity, self.kind, **options))
            except AttributeError as error:  # how the library refuses an image
                raise EdetError(f"Cannot corrupt {self.file}: {error}") from error
            finally:
                np.random.set_state(callers_state)
