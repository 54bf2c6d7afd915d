"""Losses for a Beta head. Equation numbers are the E-DETR paper's.

Each takes raw `logits` [..., 2] and a `target` [...] of 0 and 1 (or bool), and with `reduction="none"` returns [...].
"""

import torch
from torch import Tensor

from edet.evidential.beta import Beta
from edet.evidential.reduction import Reduction, reduce


def beta_squared_error_risk(logits: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """(y − p)² + p (1 − p) / (α + β + 1) (Eq. 7)."""
    p = Beta(logits)
    return reduce(_error(p, target) ** 2 + p.variance, reduction)


def beta_kl_regularizer(logits: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """The KL divergence from uniform of the wrong side's evidence b alone: ln b − 1 + 1 / b."""
    p = Beta(logits)
    log_b = torch.where(_present(p, target), p.log_beta, p.log_alpha)
    return reduce(log_b + torch.expm1(-log_b), reduction)


def iou_aware_weight(
    logits: Tensor, target: Tensor, iou: Tensor, kappa: float | Tensor = 0.75, gamma: float | Tensor = 2.0
) -> Tensor:
    """κ p^γ where the class is absent, and the box's IoU q where it is present (Eq. 8). It has no gradient.

    `iou`, `kappa` and `gamma` broadcast against `target`, so a [K] tensor sets κ or γ for each class.
    """
    p = Beta(logits.detach())
    return torch.where(_present(p, target), iou.detach(), kappa * p.mean**gamma)


def unweighted_probability(logits: Tensor, kappa: float | Tensor = 0.75, gamma: float | Tensor = 2.0) -> Tensor:
    """The probability P [...] that a head trained with `iou_aware_weight` means by its p.

    The weighted squared error is stationary where P (1 − p) = (1 − P) κ p^γ p, if present objects weigh 1.
    """
    p = Beta(logits)
    in_favour = kappa * p.mean ** (gamma + 1)
    return in_favour / (in_favour + p.complement)


def self_calibrated_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    kl_weight: float = 0.1,
    self_calibration: bool = True,
    reduction: Reduction = "none",
) -> Tensor:
    """(Eq. 7 + λ |y − p| KL) × W (Eq. 9), with λ = `kl_weight` and W = `weight`, usually `iou_aware_weight`.

    |y − p| has no gradient. With no `weight` and no `self_calibration` this is Sensoy's standard loss.
    """
    factor = _error(Beta(logits.detach()), target) if self_calibration else 1
    loss = beta_squared_error_risk(logits, target) + kl_weight * factor * beta_kl_regularizer(logits, target)
    return reduce(loss if weight is None else loss * weight, reduction)


def _present(p: Beta, target: Tensor) -> Tensor:
    if target.shape != p.log_alpha.shape:
        raise ValueError(f"the target must be 0 or 1 in the shape {list(p.log_alpha.shape)}, not {list(target.shape)}")
    return target.bool()


def _error(p: Beta, target: Tensor) -> Tensor:
    """|y − p|"""
    return torch.where(_present(p, target), p.complement, p.mean)
