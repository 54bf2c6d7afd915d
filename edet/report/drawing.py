"""Detections drawn on their image: known in solid blue, unknown in dashed orange.

With box intervals, as in the E-DETR paper's Figure 2, the box is green and the intervals are blue.
"""

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from edet.structures import INTERVAL_LEVEL, Detections

Box = tuple[float, float, float, float]
Colour = tuple[int, int, int]

KNOWN_COLOUR, UNKNOWN_COLOUR = (0, 114, 200), (235, 110, 0)  # told apart with any colour blindness
MEAN_COLOUR, INTERVAL_COLOUR = (0, 170, 60), (40, 130, 255)
_INTERVAL_LEVELS, _INTERVAL_SHADE = (0.5, INTERVAL_LEVEL), 55  # the shades add up where the bands overlap
_WORTH_SEEING, _UNKNOWN_WORTH_SEEING = 0.3, 0.1
_MOST_UNKNOWNS = 5  # a photograph has dozens of uncertain boxes, which would bury it
_SMALLEST_PICTURE = 512  # smaller images are enlarged, to leave room for the captions


def worth_seeing(found: Detections) -> Tensor:
    """bool [N]. An unknown needs less, as what makes it one also lowers its score."""
    return (found.scores >= _WORTH_SEEING) | (found.unknown & (found.scores >= _UNKNOWN_WORTH_SEEING))


def draw_detections(image: Image.Image, found: Detections, min_score: float | None = None) -> Image.Image:
    """Each caption gives the name, the score and the uncertainty u. With no `min_score`, a readable selection."""
    found = found[worth_seeing(found) if min_score is None else found.scores >= min_score]
    if min_score is None:
        found = found[~found.unknown | (found.unknown.cumsum(0) <= _MOST_UNKNOWNS)]
    scale = max(1.0, _SMALLEST_PICTURE / max(image.size))
    picture = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    line = max(2, max(picture.size) // 300)
    known_colour = KNOWN_COLOUR
    if found.has_intervals:
        known_colour, line = MEAN_COLOUR, max(2, line // 2)  # a thick line would hide a narrow interval
        _draw_intervals(picture, found, scale)
    captions = []
    for detection in reversed(found.as_dicts()):  # the best end up on top
        x1, y1, x2, y2 = (scale * edge for edge in detection["box"])
        colour = UNKNOWN_COLOUR if detection["unknown"] else known_colour
        if detection["unknown"]:
            _dashed_rectangle(canvas, (x1, y1, x2, y2), colour, line)
        else:
            canvas.rectangle((x1, y1, x2, y2), outline=colour, width=line)
        text = f"{detection['name']} {detection['score']:.2f}  u={detection['uncertainty']:.2g}"
        captions.append((text, colour, (x1, y1, x2, y2)))
    _draw_captions(picture, captions[::-1])
    return picture


def _draw_captions(picture: Image.Image, captions: list[tuple[str, Colour, Box]]) -> None:
    """Above the box or else below it. One that would cover an earlier caption in both places is left out."""
    canvas, taken = ImageDraw.Draw(picture), list[Box]()
    font = ImageFont.load_default(max(14, min(picture.size) // 45))
    for text, colour, (x1, y1, _, y2) in captions:
        width, height = (side + 2 for side in canvas.textbbox((2, 1), text, font=font)[2:])
        left = max(0, min(x1, picture.width - width))
        for top in (max(0, y1 - height), min(y2, picture.height - height)):
            right, bottom = left + width, top + height
            if not any(left < c and a < right and top < d and b < bottom for a, b, c, d in taken):
                taken.append((left, top, right, bottom))
                canvas.rectangle(taken[-1], fill=colour)
                canvas.text((left + 2, top + 1), text, fill="white", font=font)
                break


def _draw_intervals(picture: Image.Image, found: Detections, scale: float) -> None:
    """For each level, the band between the largest box that the interval allows and the smallest."""
    for level in _INTERVAL_LEVELS:
        shade = Image.new("L", picture.size)
        canvas = ImageDraw.Draw(shade)
        outline = 255 if level == INTERVAL_LEVEL else None
        # No corner need lie further out than this, and a wild one would overflow PIL's integers.
        low, high = ((scale * bound).clamp(-2, max(picture.size) + 2).tolist() for bound in found.box_interval(level))
        for (left, top, x2, y2), (x1, y1, right, bottom) in zip(low, high, strict=True):
            for band in (
                (left, top, x1, bottom),
                (x2, top, right, bottom),
                (left, top, right, y1),
                (left, y2, right, bottom),
            ):
                canvas.rectangle(band, fill=_INTERVAL_SHADE)
            canvas.rectangle((left, top, right, bottom), outline=outline)
            if x1 < x2 and y1 < y2:
                canvas.rectangle((x1, y1, x2, y2), outline=outline)
        picture.paste(INTERVAL_COLOUR, mask=shade)


def _dashed_rectangle(canvas: ImageDraw.ImageDraw, box: Box, colour: Colour, line: int) -> None:
    x1, y1, x2, y2 = map(round, box)
    dash = 4 * line
    for x in range(x1, x2, 2 * dash):
        for y in (y1, y2):
            canvas.line((x, y, min(x + dash, x2), y), fill=colour, width=line + 1)
    for y in range(y1, y2, 2 * dash):
        for x in (x1, x2):
            canvas.line((x, y, x, min(y + dash, y2)), fill=colour, width=line + 1)
