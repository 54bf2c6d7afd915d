"""EOD's head (Wang et al. 2024): Dirichlet evidence, with high uncertainty read as unknown."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from edet.evidential import DirichletHead, hybrid_loss, kl_regularizer, linear_ramp
from edet.models.rcnn.contrastive import ContrastiveConfig, ContrastiveLearner
from edet.models.rcnn.heads import Head, RoiScores
from edet.models.rcnn.rois import SampledRois
from edet.models.rcnn.thresholds import ThresholdConfig
from edet.settings import Ramp


class Config(ThresholdConfig):
    # Ramps run from 0 to 1 between two fractions of the run; the paper's has 35,000 steps.
    mse_ramp: Ramp = (0, 25 / 35)  # λ_t; [0, 0] is Eq. 6, [1, 1] Eq. 5
    kl_ramp: Ramp = (20 / 35, 30 / 35)  # γ_t
    kl_weight: NonNegativeFloat = 0.05  # β
    kl_threshold: PositiveFloat | None = 1000.0  # τ; null gives Sensoy's term
    contrastive: ContrastiveConfig | None = ContrastiveConfig()

    def build(self, in_features: int, num_classes: int) -> Head:
        return EvidentialHead(self, in_features, num_classes)


class EvidentialHead(Head):
    def __init__(self, config: Config, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.config = config
        self.classifier = DirichletHead(in_features, num_classes + 1, config.cosine_scale)
        self.contrastive = (
            None if config.contrastive is None else ContrastiveLearner(config.contrastive, in_features, num_classes)
        )

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        """L_Hybrid + γ_t L_wr + L_CL (Eq. 4)."""
        config = self.config
        logits = self.classifier(features)
        mse_weight = linear_ramp(progress, *config.mse_ramp)
        kl_weight = config.kl_weight * linear_ramp(progress, *config.kl_ramp)
        terms = {
            "hybrid": rois.mean(hybrid_loss(logits, rois.labels, mse_weight)),
            "kl": kl_weight * rois.mean(kl_regularizer(logits, rois.labels, config.kl_threshold)),
        }
        if self.contrastive is not None:
            terms["contrastive"] = self.contrastive.loss(features, rois, progress)
        return terms

    def score(self, features: Tensor) -> RoiScores:
        dirichlet = self.classifier.distribution(features)
        mean = dirichlet.mean
        scores = RoiScores.closed_set(mean[..., :-1], dirichlet.uncertainty, dirichlet.aleatoric, dirichlet.epistemic)
        return self.config.flag_unknowns(scores, mean[..., -1])

    def finish_step(self) -> None:
        super().finish_step()
        if self.contrastive is not None:
            self.contrastive.bank.admit()
