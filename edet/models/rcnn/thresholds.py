"""Reading high uncertainty as unknown: the scores that EOD's Algorithm 1 takes."""

from dataclasses import replace
from typing import ClassVar, Self

from torch import Tensor

from edet.models.rcnn.heads import HeadConfig, RoiScores
from edet.settings import Fraction


class ThresholdConfig(HeadConfig):
    SAYS_UNKNOWN: ClassVar[bool] = True

    foreground_threshold: Fraction = 0.02  # τ_f; 1 turns the branch off
    background_threshold: Fraction = 0.01  # τ_b; likewise

    def without_thresholds(self) -> Self:
        return self.model_copy(update={"foreground_threshold": 1.0, "background_threshold": 0.0})

    def flag_unknowns(self, scores: RoiScores, background: Tensor) -> RoiScores:
        """background: [B, R], its probability."""
        u, best_known = scores.uncertainty, scores.known.amax(-1)
        is_background = background > best_known
        # The authors rank unknowns by 15u + class score; x / (1 + x) keeps that order inside [0, 1].
        # A background proposal has no class, so it takes its probability of being any object.
        rank = 15 * u + best_known.where(~is_background, 1 - background)
        return replace(
            scores,
            unknown=rank / (1 + rank),
            rejected=u > self.foreground_threshold,
            discovered=is_background & (u > self.background_threshold),
        )
