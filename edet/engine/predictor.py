"""A trained model with its resizing: images in, detections in their own pixels out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from edet.config import Config
from edet.data.images import ImageSource, load_image
from edet.data.transforms import Sample, Size, collate, make_sample
from edet.engine.devices import autocast, choose_device, choose_dtype
from edet.engine.run import Run
from edet.engine.sources import Published, open_source
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError
from edet.models.detector import Detector, DetectorConfig
from edet.structures import Detections

_WINDOW = 32  # images held in memory at once
_DECODING_THREADS = 4
_TRAINING_KEYS = (
    *("seed", "train.", "data.train", "data.fit", "data.unknown", "model.head.cosine_scale"),
    *("model.weights", "model.class_map", "model.attention_heads", "model.box_head.", "model.matcher."),
    *("model.discriminant.shrinkage", "model.discriminant.images"),
)


class Predictor:
    def __init__(
        self, model: Detector, config: Config, device: torch.device, stored: StoredCalibration | None = None
    ) -> None:
        self.model, self.config, self.device, self.stored = model, config, device, stored
        self.dtype = choose_dtype(config.runtime.precision, device)

    def calibrated(self, stored: StoredCalibration | None) -> Predictor:
        """The same weights with `stored` in place of the model's own unknown thresholds. None: with neither."""
        settings, model = self.config.model.without_thresholds(), self.model
        if settings != self.config.model:
            model = _frozen(settings, self.classes, model.state_dict(), self.device)
        return Predictor(model, self.config, self.device, stored)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    def predict(self, images: Iterable[ImageSource] | ImageSource, min_score: float = 0.0) -> list[Detections]:
        """One `Detections` an image, on the CPU. Takes paths, PIL images, [H, W, C] arrays and [C, H, W] tensors."""
        one_array = isinstance(images, np.ndarray | torch.Tensor) and images.ndim < 4
        many = [images] if one_array or isinstance(images, str | Path | Image.Image) else images
        return [found[found.scores >= min_score] for found in self.stream(many)]  # type: ignore[arg-type]

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Detections]:
        """Like `predict`, in constant memory."""
        remaining = iter(images)
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            while window := list(islice(remaining, _WINDOW)):
                # Files decode in parallel; a caller's lazy PIL image may be given twice and is not thread-safe.
                sources = [load_image(item) if isinstance(item, Image.Image) else item for item in window]
                yield from self._predict_window(list(pool.map(self._prepare, sources)))

    def _prepare(self, source: ImageSource) -> tuple[Sample, Size]:
        image, settings = load_image(source), self.config.input
        size = image.height, image.width
        return make_sample(image, settings.resized(*size, settings.test_short_side)), size

    @torch.no_grad()
    def _predict_window(self, prepared: list[tuple[Sample, Size]]) -> list[Detections]:
        # An image is padded to its own bucket, so its detections do not depend on its neighbours.
        by_canvas = defaultdict(list)
        for place, (sample, _) in enumerate(prepared):
            by_canvas[self.config.input.canvas([sample.size])].append(place)
        results: dict[int, Detections] = {}
        per_pass = self.config.runtime.images_per_pass
        for canvas, places in by_canvas.items():
            for first in range(0, len(places), per_pass):
                chosen = places[first : first + per_pass]
                batch = collate([prepared[place][0] for place in chosen], canvas).to(self.device)
                with autocast(self.device, self.dtype):
                    results.update(zip(chosen, self.model.predict(batch), strict=True))
        sizes = [torch.tensor([sample.size, size]) for sample, size in prepared]
        found = [rescaled(results[place], *both) for place, both in enumerate(sizes)]
        return found if self.stored is None else list(map(self.stored.calibration, found))


def rescaled(found: Detections, resized: torch.Tensor, original: torch.Tensor) -> Detections:
    """From one height and width [2] to another."""
    before, after = (size.flip(0).repeat(2).float() for size in (resized, original))
    moved = found.scaled(after / before)
    return replace(moved, boxes=moved.boxes.minimum(after))  # rounding must not push an edge outside


def load(
    run: str | Path,
    device: str | torch.device = "auto",
    best: bool = False,
    overrides: Sequence[str] = (),
    raw: bool = False,
) -> Predictor:
    """Opens a run folder, a hub id or a folder of published weights, to predict with.

    `best` takes the weights that scored best on validation, in place of the final ones. `overrides` change
    test-time settings, such as `model.head.foreground_threshold=0.05`. `raw` leaves out the run's calibration.
    """
    return predictor_of(open_source(run), device, best, overrides, raw=raw)


def for_testing(trained: Config, overrides: Sequence[str]) -> Config:
    config = trained.overridden(overrides)
    if bool(config.model.training_images_to_fit) != bool(trained.model.training_images_to_fit):
        raise EdetError(
            "model.discriminant is fitted in training, so it cannot be added or removed afterwards. "
            "In a run that has one, model.discriminant.ramp=null turns it off."
        )
    for key, (trained_with, _) in trained.differences(config).items():
        if key.startswith(_TRAINING_KEYS):
            raise EdetError(f"{key} acts only in training, so for this run it must stay {trained_with}.")
    return config


def predictor_of(
    opened: Run | Published,
    device: str | torch.device,
    best: bool,
    overrides: Sequence[str],
    weights: dict[str, torch.Tensor] | None = None,
    raw: bool = False,
) -> Predictor:
    """Given the `weights`, it reads no file, and is raw."""
    # The training machine's device and precision may not exist on this one; fp32 always does.
    precision = "fp32" if opened.config.runtime.precision == "fp32" else "auto"
    here = opened.config.overridden([f"runtime.device={device}", f"runtime.precision={precision}"])
    config = for_testing(here, overrides)
    where = choose_device(config.runtime.device)
    stored = None if raw or weights else opened.load_calibration(best)
    if stored is not None and (changed := stored.changed_settings(config)):
        raise EdetError(
            f"{opened.name} was calibrated with another {', '.join(changed)}. Add --raw (raw=True in Python) to do "
            "without the calibration, or put the new value in its config.yaml and run `edet calibrate` again."
        )
    settings = config.model if stored is None else config.model.without_thresholds()
    try:
        model = _frozen(settings, opened.classes, weights or opened.load_weights(best), where)
    except RuntimeError as error:
        raise EdetError(f"The weights in {opened.name} do not fit its configuration: {error}") from error
    return Predictor(model, config, where, stored)


def _frozen(
    config: DetectorConfig, classes: tuple[str, ...], weights: dict[str, torch.Tensor], device: torch.device
) -> Detector:
    with torch.random.fork_rng(devices=[]):  # initial weights are thrown away, so leave the caller's generator be
        model = config.build(classes)
    model.load_state_dict(weights)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.eval().requires_grad_(False)
