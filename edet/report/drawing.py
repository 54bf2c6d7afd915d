"""Detections drawn on their image: known in solid blue, unknown in dashed orange."""

from PIL import Image, ImageDraw, ImageFont

from edet.structures import Detections

KNOWN_COLOUR, UNKNOWN_COLOUR = (0, 114, 200), (235, 110, 0)  # told apart with any colour blindness
_WORTH_SEEING, _MOST_UNKNOWNS = 0.3, 5  # a photograph has dozens of uncertain boxes, which would bury it
_SMALLEST_PICTURE = 512  # smaller images are enlarged, to leave room for the captions


def draw_detections(image: Image.Image, found: Detections, min_score: float | None = None) -> Image.Image:
    """Each caption gives the name, the score and the uncertainty u. With no `min_score`, a readable selection."""
    found = found[found.scores >= (_WORTH_SEEING if min_score is None else min_score)]
    if min_score is None:
        found = found[~found.unknown | (found.unknown.cumsum(0) <= _MOST_UNKNOWNS)]
    scale = max(1.0, _SMALLEST_PICTURE / max(image.size))
    picture = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    line = max(2, max(picture.size) // 300)
    font = ImageFont.load_default(max(14, max(picture.size) // 60))
    for detection in reversed(found.as_dicts()):  # the best end up on top
        x1, y1, x2, y2 = (scale * edge for edge in detection["box"])
        colour = UNKNOWN_COLOUR if detection["unknown"] else KNOWN_COLOUR
        if detection["unknown"]:
            _dashed_rectangle(canvas, (x1, y1, x2, y2), colour, line)
        else:
            canvas.rectangle((x1, y1, x2, y2), outline=colour, width=line)
        caption = f"{detection['name']} {detection['score']:.2f}  u={detection['uncertainty']:.2g}"
        _, _, width, height = canvas.textbbox((2, 1), caption, font=font)
        left, top = max(0, min(x1, picture.width - width - 2)), max(0, y1 - height - 2)
        canvas.rectangle((left, top, left + width + 2, top + height + 2), fill=colour)
        canvas.text((left + 2, top + 1), caption, fill="white", font=font)
    return picture


def _dashed_rectangle(
    canvas: ImageDraw.ImageDraw,
    box: tuple[float, float, float, float],
    colour: tuple[int, int, int],
    line: int,
) -> None:
    x1, y1, x2, y2 = map(round, box)
    dash = 4 * line
    for x in range(x1, x2, 2 * dash):
        for y in (y1, y2):
            canvas.line((x, y, min(x + dash, x2), y), fill=colour, width=line + 1)
    for y in range(y1, y2, 2 * dash):
        for x in (x1, x2):
            canvas.line((x, y, x, min(y + dash, y2)), fill=colour, width=line + 1)
