"""A calibration as it is asked for, stored and applied. Applying it is tensor arithmetic, so that it exports."""

from dataclasses import replace
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, field_validator, model_validator
from torch import Tensor

from edet.models.unknowns import flag_uncertain
from edet.settings import Fraction, Settings
from edet.structures import ConformalBox, Detections

OPEN_SET_FLAG_RATE = 0.05
_SMALLEST_UNIT = 0.01  # pixels, for a box that clipping has left with no width


class CalibrationConfig(Settings):
    after_training: bool = False  # on data.val
    flag_rate: float | None = None  # null: 0.05 for a model that says unknown, and 0 for one that does not
    scores: Literal["isotonic", "platt", "raw"] = "isotonic"
    intervals: Literal["spread", "size"] = "spread"  # what they scale with; a model with no spread takes the size

    @field_validator("flag_rate")
    @classmethod
    def _is_a_share(cls, rate: float | None) -> float | None:
        if rate is not None and not 0 <= rate < 1:
            raise ValueError("give a share from 0 to below 1, such as 0.05 for 5% of known objects")
        return rate


class Calibration(Settings):
    """The defaults change nothing."""

    flag_rate: Fraction = 0.0  # as asked for
    uncertainty_threshold: Fraction = 1.0  # a known detection above it becomes unknown
    unknown_floor: Fraction = 0.0  # the model's own unknown detections must score above it
    score_map: tuple[tuple[Fraction, Fraction], ...] = Field(default=((0, 0), (1, 1)), min_length=2)  # joined by lines
    intervals: Literal["spread", "size"] = "size"
    box_errors: tuple[NonNegativeFloat, ...] = ()  # rising: each held-out object's worst edge, in `box_units`

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if any(a >= c or b > d for (a, b), (c, d) in pairwise(self.score_map)):
            raise ValueError("score_map must rise")
        if any(a > b for a, b in pairwise(self.box_errors)):
            raise ValueError("box_errors must rise")
        return self

    def __call__(self, found: Detections) -> Detections:
        """For one image."""
        found, reported = self.apply(found, torch.ones_like(found.unknown))
        return found[reported]

    def apply(self, found: Detections, reported: Tensor) -> tuple[Detections, Tensor]:
        """For detections by falling score, and bool `reported` [..., N]. Their order stays."""
        reported = reported & (~found.unknown | (found.scores > self.unknown_floor))
        if self.flag_rate:
            found, reported = flag_uncertain(found, reported, self.uncertainty_threshold)
        conformal = ConformalBox(self.box_units(found), self.box_errors) if self.box_errors else None
        return replace(found, scores=self._mapped(found.scores), box_conformal=conformal), reported

    def box_units(self, found: Detections) -> Tensor:
        """[..., N, 4]: what an error of 1 is for `x1 y1 x2 y2`, in pixels."""
        sides = found.boxes[..., 2:] - found.boxes[..., :2]
        units = torch.cat([sides, sides], -1)
        if self.intervals == "spread" and found.box_spread is not None:
            # The spread is itself noisy: this geometric mean gives narrower intervals than either of its parts.
            units = (units * found.box_spread.edge_scale()).sqrt()
        return units.clamp(min=_SMALLEST_UNIT)

    def _mapped(self, scores: Tensor) -> Tensor:
        raw, mapped = torch.tensor(self.score_map, dtype=torch.float64, device=scores.device).unbind(1)
        climbed = ((scores.double()[..., None] - raw[:-1]) / (raw[1:] - raw[:-1])).clamp(0, 1)
        return (mapped[0] + (climbed * (mapped[1:] - mapped[:-1])).sum(-1)).float()
