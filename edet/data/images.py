"""Any image as 8-bit RGB, by one rule for training and prediction: upright, as a viewer shows it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from edet.errors import EdetError

ImageSource = str | Path | Image.Image | np.ndarray | torch.Tensor | Callable[[], Image.Image]

SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (EdetError, OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise EdetError(f"Cannot read the image {path}: {error}") from error


def upright_size(path: Path, verify: bool = True) -> tuple[int, int]:
    """Width and height. With `verify`, the file must also decode to its end."""
    with _opened(path) as image:
        # Pillow turns a TIFF itself, and versions differ in whether they do so on opening it or on decoding it.
        if (image.format == "TIFF" and _is_turned(image)) or (verify and _is_deep(image)):
            return load_image(image).size
        width, height = image.size
        if verify:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()  # which also finds a PNG's EXIF if that follows its pixels
        return (height, width) if _is_turned(image) else (width, height)


def _is_turned(image: Image.Image) -> bool:
    # Image's own method reads the header alone, where a PNG's would decode the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def load_image(source: ImageSource) -> Image.Image:
    """Arrays are [H, W] or [H, W, C] and tensors [H, W] or [C, H, W]: uint8, uint16, or floats in [0, 1]."""
    if isinstance(source, str | Path):
        with _opened(source) as image:
            return load_image(image)
    if isinstance(source, torch.Tensor):
        pixels = source.detach().cpu()
        pixels = pixels.float() if pixels.is_floating_point() else pixels
        return _from_array((pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy())
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        if _is_deep(upright):  # PIL would clip these at 255, not scale them
            values = np.asarray(upright)
            fits = values.dtype.kind != "f" and values.min() >= 0 and values.max() < 2**16
            return _from_array(values.astype(np.uint16) if fits else values)
        return upright.convert("RGB")
    if callable(source):
        return source()
    raise EdetError(f"An image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}.")


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.size == 0 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise EdetError(
            f"An image with height, width and channels {pixels.shape} makes no sense. "
            "Give arrays as [H, W, C] and tensors as [C, H, W], with 1, 3 or 4 channels."
        )
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise EdetError(
            "Pixels must be uint8, uint16, or floats in [0, 1], "
            f"not {pixels.dtype} from {pixels.min()} to {pixels.max()}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
