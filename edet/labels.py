"""Class names, and the label of an object of no known class."""

UNKNOWN = -1
UNKNOWN_NAME = "unknown"

# COCO's names for six of VOC's classes.
_SYNONYMS = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}


def find_class(name: str, classes: tuple[str, ...]) -> int:
    """The index of `name` among `classes`, whatever its letter case, or -1."""

    def canonical(text: str) -> str:
        folded = text.strip().casefold()
        return _SYNONYMS.get(folded, folded)

    if name in classes:
        return classes.index(name)
    same = (
        index for key in (str.casefold, canonical) for index, other in enumerate(classes) if key(other) == key(name)
    )
    return next(same, UNKNOWN)
