"""Generated scenes for the demo. Some shapes never appear in `train`, and are unknown in the other splits."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

from edet.data.records import Record, Split
from edet.labels import UNKNOWN

SIDE = 96
SPLIT_SIZES = {"train": 4000, "val": 200, "test": 200}
_OVERSAMPLING = 3  # drawn large and reduced, for smooth edges


def _polygon(radii: list[float]) -> np.ndarray:
    """Vertices at equal angles, starting from the top: [len(radii), 2]."""
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.array(radii)[:, None] * np.stack([np.sin(angles), -np.cos(angles)], 1)


_KNOWN = {
    "circle": _polygon([1] * 40),
    "square": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "triangle": _polygon([1] * 3),
    "diamond": _polygon([1] * 4),
    "cross": np.array([(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1), (1, 1)]),
    "hourglass": np.array([(0, 0), (6, 0), (4, 3), (6, 6), (0, 6), (2, 3)]),
}
_UNSEEN = {
    "star": _polygon([1, 0.55] * 6),
    "tee": np.array([(0, 0), (5, 0), (5, 2), (3.4, 2), (3.4, 5), (1.6, 5), (1.6, 2), (0, 2)]),
    "chevron": np.array([(0, 0), (3, 0), (6, 3), (3, 6), (0, 6), (2.5, 3)]),
}
_OUTLINES = [(points - points.min(0)) / np.ptp(points, axis=0) for points in (_KNOWN | _UNSEEN).values()]


@dataclass(frozen=True)
class _Shape:
    kind: int
    box: np.ndarray  # [4]
    colour: tuple[int, ...]


def read_split(name: str, split: str) -> Split:
    random = np.random.default_rng(list(SPLIT_SIZES).index(split))
    kinds = len(_KNOWN) if split == "train" else len(_OUTLINES)
    records = []
    for number in range(SPLIT_SIZES[split]):
        shapes = _place_shapes(random, kinds)
        image = partial(_draw, shapes, tuple(random.integers(0, 70, 3).tolist()))
        boxes, labels = [s.box for s in shapes], [s.kind if s.kind < len(_KNOWN) else UNKNOWN for s in shapes]
        records.append(Record.of(f"{number:04d}", image, (SIDE, SIDE), boxes, labels, f"{name} (scene {number})"))
    return Split(name, tuple(_KNOWN), records)


def _place_shapes(random: np.random.Generator, kinds: int) -> list[_Shape]:
    """Two to four shapes, each somewhere in its own quarter of the scene."""
    shapes, half = [], SIDE // 2
    for quarter in random.permutation(4)[: random.integers(2, 5)]:
        side = random.integers(half // 2, half - 6)
        corner = half * np.array(divmod(quarter, 2)) + random.integers(1, half - side, 2)
        colour = tuple(random.integers(110, 256, 3).tolist())
        shapes.append(_Shape(int(random.integers(kinds)), np.concatenate([corner, corner + side]), colour))
    return shapes


def _draw(shapes: list[_Shape], background: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", (SIDE * _OVERSAMPLING,) * 2, background)
    for shape in shapes:
        points = shape.box[:2] + _OUTLINES[shape.kind] * (shape.box[2:] - shape.box[:2])
        ImageDraw.Draw(canvas).polygon((points * _OVERSAMPLING).ravel().tolist(), fill=shape.colour)
    return canvas.reduce(_OVERSAMPLING)
