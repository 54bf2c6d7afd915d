"""ORE (Joseph et al. 2021): likely objects among the background teach the unknown class, features cluster around
class prototypes, and Weibull fits to the energy of known and of labelled unknown objects tell the two apart."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.stats import weibull_min
from torch import Tensor

from edet.errors import EdetError
from edet.labels import UNKNOWN
from edet.models.rcnn.contrastive import MemoryBank
from edet.models.rcnn.heads import Head, RoiScores
from edet.models.rcnn.heads.softmax import cross_entropy
from edet.models.rcnn.rois import SampledRois
from edet.models.rcnn.unknown_class import UnknownClassConfig, UnknownClassHead
from edet.settings import Fraction

_FEWEST_TO_FIT = 20  # RoIs of each kind
_HALF_WINDOW = 0.5  # of energy, over which the two densities are compared


class Config(UnknownClassConfig):
    NEEDS_FITTING: ClassVar[bool] = True

    spare_logits: NonNegativeInt = 0
    clustering_weight: NonNegativeFloat = 0.1
    clustering_start: Fraction = 1000 / 32_000  # this and the period are fractions of the run
    update_period: float = Field(default=3000 / 32_000, gt=0)
    momentum: Fraction = 0.99
    queue_length: PositiveInt = 20
    margin: PositiveFloat = 2.0
    norm: float = Field(default=10, ge=1)  # the authors' code passes its configured margin as the norm's order
    fit_temperature: PositiveFloat = 1.5
    test_temperature: PositiveFloat = 1.0

    def build(self, in_features: int, num_classes: int) -> Head:
        return OreHead(self, in_features, num_classes)


class OreHead(UnknownClassHead):
    config: Config
    prototypes: Tensor  # [N, D], one a logit
    updates: Tensor  # of the prototypes, so far
    weibulls: Tensor  # [2, 3]: shape, location and scale for known, then unknown; zero until fitted

    def __init__(self, config: Config, in_features: int, num_classes: int) -> None:
        super().__init__(config, in_features, num_classes)
        outputs, length = len(self.classifier.weight), config.queue_length
        self.bank = MemoryBank(outputs, length, in_features, admit_count=length, prefers_novel=False)
        self.register_buffer("prototypes", torch.zeros(outputs, in_features))
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("weibulls", torch.zeros(2, 3, dtype=torch.float64))
        self._updates_due = 0

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        config, rois = self.config, self.with_likely_unknowns(rois)
        self.bank.offer(features.float().flatten(0, 1), rois.labels.masked_fill(~rois.filled, -1).flatten())
        self._updates_due = int((progress - config.clustering_start) // config.update_period) + 1
        clustering = config.clustering_weight * (self.updates > 0) * self.clustering_loss(features, rois)
        return {**cross_entropy(self.classifier(features), rois), "clustering": clustering}

    def with_likely_unknowns(self, rois: SampledRois) -> SampledRois:
        """Each image's background RoI of highest objectness becomes an unknown object."""
        background = rois.filled & ~rois.foreground
        best = rois.objectness.masked_fill(~background, -torch.inf).argmax(1, keepdim=True)
        chosen = torch.zeros_like(background).scatter(1, best, True) & background
        labels = rois.labels.masked_fill(chosen, len(self.prototypes) - 1)
        return replace(rois, labels=labels, foreground=rois.foreground | chosen)

    def clustering_loss(self, features: Tensor, rois: SampledRois) -> Tensor:
        """The mean, over objects' RoIs and all prototypes, of d to its own and max(0, margin − d) to the others."""
        objects, slots = rois.foreground.float().topk(min(rois.foreground_slots + 1, features.shape[1]))
        features, labels = features.take_along_dim(slots[..., None], 1).float(), rois.labels.gather(1, slots)
        distances = torch.linalg.vector_norm(features[:, :, None] - self.prototypes, self.config.norm, dim=-1)
        own = labels[..., None] == torch.arange(len(self.prototypes), device=labels.device)
        losses = distances.where(own, (self.config.margin - distances).relu()).mean(-1)
        return ((losses * objects).sum(1) / objects.sum(1).clamp(min=1)).mean()

    def finish_step(self) -> None:
        super().finish_step()
        self.bank.admit()
        share = torch.where(self.updates > 0, 1 - self.config.momentum, 1.0) * (self.updates < self._updates_due)
        self.prototypes.lerp_(self.bank.centroids, share)
        self.updates.clamp_(min=self._updates_due)

    def energy(self, logits: Tensor, temperature: float) -> Tensor:
        """T ln Σ exp(z / T) over the known classes: [..., N] to [...]."""
        return temperature * (logits[..., : self.num_classes] / temperature).logsumexp(-1)

    def fit(self, examples: Iterable[tuple[Tensor, SampledRois]]) -> None:
        energies, labels = [], []
        for features, rois in examples:
            energies.append(self.energy(self.classifier(features), self.config.fit_temperature)[rois.foreground].cpu())
            labels.append(rois.labels[rois.foreground].cpu())
        energy, unknown = torch.cat(energies).double(), torch.cat(labels) == UNKNOWN
        for row, (kind, values) in enumerate({"known": energy[~unknown], "unknown": energy[unknown]}.items()):
            if len(values) < _FEWEST_TO_FIT:
                raise EdetError(
                    f"ORE needs {_FEWEST_TO_FIT} boxes on {kind} objects to fit, and data.fit gave {len(values)}. "
                    "Run the command again with a larger data.fit; the training is kept."
                )
            # Started near the data, as scipy's own first guess can end far from the best fit.
            low, spread = values.min().item(), values.std().item()
            location = low - 0.1 * spread
            fitted = weibull_min.fit(values.numpy(), 2.0, loc=location, scale=values.mean().item() - location)
            self.weibulls[row] = torch.tensor(fitted)

    def score_logits(self, logits: Tensor) -> RoiScores:
        scores, (shape, location, scale) = super().score_logits(logits), self.weibulls.T
        energy = self.energy(logits, self.config.test_temperature).double()[..., None]
        beyond_low, beyond_high = (
            (-(((energy + side - location) / scale).clamp(min=0) ** shape)).exp()
            for side in (-_HALF_WINDOW, _HALF_WINDOW)
        )
        as_known, as_unknown = (beyond_low - beyond_high).unbind(-1)
        rejected = (as_unknown > as_known) & (scale > 0).all()  # validation during training comes before the fit
        unknown = scores.unknown.maximum(scores.known.amax(-1))
        return replace(scores, unknown=unknown, rejected=rejected, discovered=scores.discovered & rejected)
