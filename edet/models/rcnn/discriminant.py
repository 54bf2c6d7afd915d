"""A second opinion on each box's class, from a linear discriminant on the backbone's own features.

The towers keep little but what tells the known classes apart. A pretrained backbone still sees that a zebra is not
quite a horse. N objects, F feature width.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from edet.models.backbone import STRIDES
from edet.models.rcnn.heads import RoiScores
from edet.ops.pyramid import box_means
from edet.settings import Settings

log = logging.getLogger(__name__)

LEVELS = 2  # the backbone's coarsest maps, which it reads
_FEWEST_OBJECTS = 20  # a class with fewer has no reliable mean, and keeps its scores
_FEWEST_CLASSES = 3  # with two, every cosine would be ±1


class DiscriminantConfig(Settings):
    ramp: tuple[float, float] | None = (0.4, 0.65)  # the cosines at which a class keeps none and all of its score
    shrinkage: PositiveFloat = 0.1  # added to each variance, as a share of their mean
    images: PositiveInt = 3000  # the most training images to fit on

    @model_validator(mode="after")
    def _ramp_rises(self) -> Self:
        if self.ramp is not None and not -1 <= self.ramp[0] < self.ramp[1] <= 1:
            raise ValueError("give ramp as two cosines, with −1 ≤ first < second ≤ 1, or as null to turn it off")
        return self


class Discriminant(nn.Module):
    centre: Tensor  # [F], the mean of the class means
    projection: Tensor  # [F, C]: whitens, and keeps the directions in which the class means differ
    directions: Tensor  # [C, C], each class's projected mean at unit length; zero for one that was not fitted

    def __init__(self, config: DiscriminantConfig, channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.config, width = config, sum(channels[-LEVELS:]) + channels[-1]
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("projection", torch.zeros(width, num_classes))
        self.register_buffer("directions", torch.zeros(num_classes, num_classes))

    def features(self, maps: Sequence[Tensor], boxes: Tensor, sizes: Tensor) -> Tensor:
        """[B, R, F] for boxes [B, R, 4]: their means on each map, and their whole image's on the coarsest."""
        whole = F.pad(sizes.flip(-1).float(), (2, 0))[:, None]
        parts = [box_means(*level, boxes) for level in zip(maps[-LEVELS:], STRIDES[-LEVELS:], strict=True)]
        parts.append(box_means(maps[-1], STRIDES[-1], whole))
        # The root brings skewed activations nearer to the Gaussians that a discriminant assumes.
        parts = [F.normalize(part.sign() * part.abs().sqrt(), dim=-1) for part in parts]
        return torch.cat([part.expand(-1, boxes.shape[1], -1) for part in parts], -1)

    def likeness(self, features: Tensor) -> Tensor:
        """[..., F] to cosines [..., C]. A class that was not fitted gets 1."""
        with torch.autocast(features.device.type, enabled=False):
            cosines = F.normalize((features - self.centre) @ self.projection, dim=-1) @ self.directions.T
        return cosines.where(self.directions.abs().sum(1) > 0, 1.0)

    def rescore(self, scores: RoiScores, maps: Sequence[Tensor], boxes: Tensor, sizes: Tensor) -> RoiScores:
        """Lowers the classes that a box does not resemble. One that loses most of its best score may be unknown."""
        if self.config.ramp is None:
            return scores
        low, high = self.config.ramp
        known = scores.known * ((self.likeness(self.features(maps, boxes, sizes)) - low) / (high - low)).clamp(0, 1)
        doubted = (known.amax(-1) < scores.known.amax(-1) / 2) & (scores.unknown > 0)
        return replace(scores, known=known, discovered=scores.discovered | doubted)

    def fit(self, examples: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From features [N, F] and their labels [N], in memory that does not grow with their number."""
        width, classes = self.projection.shape
        scatter, sums, counts = (
            self.centre.new_zeros(shape, dtype=torch.float64)
            for shape in [(width, width), (classes, width), (classes,)]
        )
        for features, labels in examples:
            scatter.addmm_(features.double().T, features.double())
            sums.index_add_(0, labels, features.double())
            counts += labels.bincount(minlength=classes)
        for buffer in self.buffers():
            buffer.zero_()
        fitted, means = counts >= _FEWEST_OBJECTS, sums / counts.clamp(min=1)[:, None]
        rank = int(fitted.sum()) - 1
        if rank + 1 < _FEWEST_CLASSES:
            log.warning(
                "The discriminant is left off: it needs %d classes with %d objects each among its images.",
                *(_FEWEST_CLASSES, _FEWEST_OBJECTS),
            )
            return
        if spared := classes - rank - 1:
            log.warning("The discriminant passes over %d classes with under %d objects.", spared, _FEWEST_OBJECTS)
        covariance = (scatter - means.T @ sums) / counts.sum()
        covariance.diagonal().add_(self.config.shrinkage * covariance.diagonal().mean() + 1e-12)
        root, centre = torch.linalg.cholesky(covariance), means[fitted].mean(0)
        whitened = torch.linalg.solve_triangular(root, ((means - centre) * fitted[:, None]).T, upper=False)
        basis = torch.linalg.svd(whitened, full_matrices=False).U[:, :rank]
        self.centre.copy_(centre)
        self.projection[:, : basis.shape[1]] = torch.linalg.solve_triangular(root.T, basis, upper=True)
        self.directions[:, : basis.shape[1]] = F.normalize(whitened.T @ basis, dim=1)
