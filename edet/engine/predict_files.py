"""Predicting on files and folders, into detections.json and pictures."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from edet.data.images import SUFFIXES, load_image
from edet.engine.predictor import Predictor
from edet.errors import EdetError
from edet.files import atomic, files_in
from edet.progress import progress_bar
from edet.report.drawing import draw_detections
from edet.structures import Detections

log = logging.getLogger(__name__)

_OTHER_PICTURES = {".arw", ".avif", ".cr2", ".cr3", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".nef"}


def predict_files(predictor: Predictor, inputs: Sequence[Path], out: Path, min_score: float | None = None) -> None:
    """With no `min_score`, the JSON has every detection and the pictures those that are worth seeing.

    Images that cannot be read are named and passed over, and raise an error once the rest are done.
    """
    pictures = out / "pictures"
    paths = _find_images(inputs, pictures)
    # Pictures keep the folders below the inputs' common one, so that equal file names do not collide.
    absolute = {path: Path(os.path.abspath(path)) for path in paths}  # noqa: PTH100 (resolving would follow links)
    common = os.path.commonpath([path.parent for path in absolute.values()])
    done = 0
    with atomic(out / "detections.json") as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write("[")
        for path, image, found in _predict_readable(predictor, paths):
            kept = found[found.scores >= (min_score or 0)]
            entry = {
                "image": str(path),
                "width": image.width,
                "height": image.height,
                "detections": kept.as_dicts(),
            }
            file.write(("," if done else "") + "\n" + json.dumps(entry))
            target = pictures / f"{absolute[path].relative_to(common)}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            draw_detections(image, kept, min_score).save(target, quality=92)
            done += 1
        file.write("\n]\n")
    log.info("Wrote detections.json and pictures for %d images to %s", done, out)
    if done < len(paths):
        raise EdetError(f"{len(paths) - done} of {len(paths)} images could not be read.")


def _find_images(inputs: Sequence[Path], own_pictures: Path) -> list[Path]:
    paths = []
    for path in inputs:
        if path.is_file():
            paths.append(path)
            continue
        if not path.is_dir():
            raise EdetError(f"There is no image or folder {path}.")
        files = files_in(path, SUFFIXES | _OTHER_PICTURES)
        files = [file for file in files if not file.resolve().is_relative_to(own_pictures.resolve())]
        found = [file for file in files if file.suffix.lower() in SUFFIXES]
        if others := sorted({*files} - {*found}):
            log.warning("%d files, such as %s, are passed over. Convert them to JPEG or PNG.", len(others), others[0])
        if not found:
            raise EdetError(f"{path} holds no images ({' '.join(sorted(SUFFIXES))}) outside {own_pictures}.")
        paths += found
    return list(dict.fromkeys(paths))


def _predict_readable(predictor: Predictor, paths: list[Path]) -> Iterator[tuple[Path, Image.Image, Detections]]:
    per_pass = predictor.config.runtime.images_per_pass
    with progress_bar(desc="predicting", total=len(paths), unit="image", leave=False) as bar:
        for first in range(0, len(paths), per_pass):
            images = {}
            for path in paths[first : first + per_pass]:
                try:
                    images[path] = load_image(path)
                except EdetError as error:
                    log.error("%s", error)
                bar.update()
            yield from zip(images, images.values(), predictor.stream(images.values()), strict=True)
