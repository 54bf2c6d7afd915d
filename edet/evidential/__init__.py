"""Evidential distributions, heads and losses for any PyTorch model. Imports torch and nothing heavier."""

from edet.evidential.dirichlet import Dirichlet
from edet.evidential.dirichlet_losses import (
    cross_entropy_risk,
    hybrid_loss,
    kl_regularizer,
    squared_error_risk,
    type2_likelihood_loss,
)
from edet.evidential.heads import CosineLinear, DirichletHead, Float32Linear
from edet.evidential.schedules import linear_ramp

__all__ = [
    "CosineLinear",
    "Dirichlet",
    "DirichletHead",
    "Float32Linear",
    "cross_entropy_risk",
    "hybrid_loss",
    "kl_regularizer",
    "linear_ramp",
    "squared_error_risk",
    "type2_likelihood_loss",
]
