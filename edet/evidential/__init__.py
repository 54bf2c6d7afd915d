"""Evidential distributions, heads and losses for any PyTorch model. Imports torch and nothing heavier."""

from edet.evidential.beta import Beta, mutual_information
from edet.evidential.beta_losses import (
    beta_kl_regularizer,
    beta_squared_error_risk,
    iou_aware_weight,
    self_calibrated_loss,
    unweighted_probability,
)
from edet.evidential.dirichlet import Dirichlet
from edet.evidential.dirichlet_losses import (
    cross_entropy_risk,
    hybrid_loss,
    kl_regularizer,
    squared_error_risk,
    type2_likelihood_loss,
)
from edet.evidential.heads import BetaHead, CosineLinear, DirichletHead, Float32Linear, NigHead
from edet.evidential.nig import NormalInverseGamma, nig_loss, nig_nll, nig_regularizer
from edet.evidential.schedules import linear_ramp

__all__ = [
    "Beta",
    "BetaHead",
    "CosineLinear",
    "Dirichlet",
    "DirichletHead",
    "Float32Linear",
    "NigHead",
    "NormalInverseGamma",
    "beta_kl_regularizer",
    "beta_squared_error_risk",
    "cross_entropy_risk",
    "hybrid_loss",
    "iou_aware_weight",
    "kl_regularizer",
    "linear_ramp",
    "mutual_information",
    "nig_loss",
    "nig_nll",
    "nig_regularizer",
    "self_calibrated_loss",
    "squared_error_risk",
    "type2_likelihood_loss",
    "unweighted_probability",
]
