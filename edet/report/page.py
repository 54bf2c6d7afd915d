"""The report as one HTML page, which loads nothing and runs no script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

import jinja2
import torch
from PIL import Image, ImageDraw

from edet.data.images import load_image
from edet.report.charts import all_charts, colour_of
from edet.report.drawing import draw_detections
from edet.report.findings import Example, Findings
from edet.report.tables import HEADLINE_METRICS, cell, per_class_rows, protocol_notes

_EXAMPLES, _PICTURE_SIDE = 8, 512


def report_page(models: Sequence[Findings], pictured: Sequence[Findings]) -> str:
    """Tables and charts show all the `models`, and galleries the `pictured` ones."""
    metrics = {
        key: (meaning, [cell(model.scores.metrics.get(key)) for model in models])
        for key, meaning in HEADLINE_METRICS.items()
        if any(model.scores.metrics.get(key) is not None for model in models)
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"inline": _inline, "picture": _picture}
    return environment.from_string((files("edet.report") / "page.html").read_text(encoding="utf-8")).render(
        split=models[0].split,
        models=[(model.name, colour_of(number), *per_class_rows(model.scores)) for number, model in enumerate(models)],
        metrics=metrics,
        charts=all_charts(models),
        galleries={
            "The most confident mistakes": [(model.name, model.confident_mistakes(_EXAMPLES)) for model in pictured],
            "The most uncertain images": [(model.name, model.uncertain_images(_EXAMPLES)) for model in pictured],
        },
        notes=dict.fromkeys(line for model in models for line in protocol_notes([model.scores]).splitlines()),
    )


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(example: Example) -> str:
    """The detection over the labels, which are thin and white. A large image is cut down to the box's surroundings."""
    image = load_image(example.record.image)
    x1, y1, x2, y2 = example.found.boxes[0].tolist()
    side = max(3 * (x2 - x1), 3 * (y2 - y1), 320)
    width, height = min(image.width, round(side * 4 / 3)), min(image.height, round(side))
    left = round(min(max(0, (x1 + x2 - width) / 2), image.width - width))
    top = round(min(max(0, (y1 + y2 - height) / 2), image.height - height))
    scale, corner = _PICTURE_SIDE / max(width, height), (left, top) * 2
    size = max(1, round(width * scale)), max(1, round(height * scale))
    view = image.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    for box in (example.record.boxes - corner) * scale:
        ImageDraw.Draw(view).rectangle(box.tolist(), outline="white", width=2)
    boxes = (example.found.boxes - torch.tensor(corner)) * scale
    found = replace(example.found, boxes=boxes, box_spread=None, box_conformal=None)  # bands would hide the object
    draw_detections(view, found, min_score=0).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return _inline(jpeg.getvalue(), "jpeg")
