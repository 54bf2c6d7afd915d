"""What the report shows of one model on one split."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from edet.data.records import Record, Split
from edet.errors import EdetError
from edet.labels import UNKNOWN, UNKNOWN_NAME
from edet.metrics.boxes import Objects, Results, best_overlaps
from edet.metrics.calibration import LEAST_SCORE, MATCH_IOU
from edet.metrics.curves import Curve
from edet.metrics.matching import Matcher, top_detections
from edet.report.drawing import worth_seeing
from edet.report.tables import Scores
from edet.structures import Detections, joined

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Example:
    record: Record
    found: Detections
    caption: str


@dataclass(frozen=True)
class Findings:
    name: str
    split: Split  # labelled by the model's classes, as are the objects
    detections: list[Detections]
    results: Results  # the same detections, in the same order
    objects: Objects
    labelled: np.ndarray  # bool [classes]: those that the split has labels for
    scores: Scores

    @cached_property
    def _all(self) -> Detections:
        return joined(self.detections)

    @cached_property
    def _matches(self) -> tuple[np.ndarray, np.ndarray]:
        """Each detection's object or −1, and whether it can be judged at all."""
        matched, _, counted = Matcher(self.results, self.objects).match(MATCH_IOU)
        return matched, counted & np.append(self.labelled, True)[self.results.labels]

    def judged(self, unknown: bool) -> tuple[np.ndarray, np.ndarray, int]:
        """Of the known classes together, or of the unknown one: scores, which are right, and the number of objects."""
        matched, counted = self._matches
        rows = counted & ((self.results.labels == UNKNOWN) == unknown)
        objects = ((self.objects.labels == UNKNOWN) == unknown) & ~self.objects.ignored
        return self.results.scores[rows], matched[rows] >= 0, int(objects.sum())

    @cached_property
    def uncertainties(self) -> tuple[np.ndarray, np.ndarray]:
        """The u of each object's best detection: for the known objects that have one, and for the unknown."""
        best = top_detections(self.results, self.objects, MATCH_IOU)
        seen, unknown = (best >= 0) & ~self.objects.ignored, self.objects.labels == UNKNOWN
        u = self._all.uncertainty.numpy()
        return u[best[seen & ~unknown]], u[best[seen & unknown]]

    def coverage(self) -> Curve:
        """`box_coverage` against the level that is asked for."""
        matched, counted = self._matches
        hit = (matched >= 0) & counted & (self.results.labels != UNKNOWN) & (self.results.scores >= LEAST_SCORE)
        errors, found = np.abs(self.results.boxes[hit] - self.objects.boxes[matched[hit]]), self._all[torch.tensor(hit)]
        shares = {}
        for level in _LEVELS if hit.any() else ():
            with suppress(EdetError):  # no intervals, or too few held-out objects for this level
                shares[level] = (errors <= found.edge_reach(level).numpy()).all(1).mean()
        return Curve(np.array(list(shares)), np.array(list(shares.values())))

    def confident_mistakes(self, count: int) -> list[Example]:
        """The best-scoring false detections, one an image. Unknown ones come last, as their scores only rank."""
        (matched, counted), results, objects = self._matches, self.results, self.objects
        rows = _best_of_each_image(
            results, counted & (matched < 0), results.scores - (results.labels == UNKNOWN), count
        )
        overlaps, nearest = best_overlaps(results.images[rows], results.boxes[rows], objects.images, objects.boxes)
        examples = []
        for row, overlap, near in zip(rows, overlaps, nearest, strict=True):
            cause = "No labelled object is there."
            if near >= 0:
                name = (*self.split.classes, UNKNOWN_NAME)[objects.labels[near]]
                repeats = overlap >= MATCH_IOU and objects.labels[near] == results.labels[row]
                cause = "A second box on one object." if repeats else f"Nearest label: {name}, at IoU {overlap:.2f}."
            found = self._all[int(row)]
            caption = f"Called {found.names[0]}, with score {results.scores[row]:.2f}. {cause}"
            examples.append(Example(self.split.records[results.images[row]], found, caption))
        return examples

    def uncertain_images(self, count: int) -> list[Example]:
        """By the greatest u among an image's detections that are worth seeing."""
        u = self._all.uncertainty.numpy()
        rows = _best_of_each_image(self.results, worth_seeing(self._all).numpy(), u, count)
        return [
            Example(self.split.records[self.results.images[row]], self._all[int(row)], f"u = {u[row]:.3g}")
            for row in rows
        ]


def _best_of_each_image(results: Results, eligible: np.ndarray, key: np.ndarray, count: int) -> np.ndarray:
    """Rows of the `count` images whose best is greatest."""
    rows = np.flatnonzero(eligible)[np.argsort(-key[eligible], kind="stable")]
    return rows[np.sort(np.unique(results.images[rows], return_index=True)[1])][:count]
