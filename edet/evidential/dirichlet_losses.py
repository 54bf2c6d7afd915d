"""Losses for a Dirichlet head. Equation numbers are the EOD paper's.

Each takes raw `logits` [..., K] and class indices `target` [...], and with `reduction="none"` returns [...].
As in `torch.nn.functional.cross_entropy`, a target of −100 is ignored: it costs 0 and stays out of the mean.
"""

import math

import torch
from torch import Tensor

from edet.evidential.dirichlet import Dirichlet
from edet.evidential.reduction import Reduction, reduce

IGNORE_INDEX = -100
_NO_EVIDENCE = -1e4  # exp of this is exactly 0, and unlike −inf it keeps gradients finite


def type2_likelihood_loss(logits: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """The negative log marginal likelihood, ln S − ln α_y."""
    y = _one_hot(logits, target)
    return _reduce(-(y * Dirichlet(logits).log_mean).sum(-1), target, reduction)


def cross_entropy_risk(logits: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """The Bayes risk of cross-entropy, ψ(S) − ψ(α_y) (Eq. 5)."""
    y = _one_hot(logits, target)
    return _reduce(-(y * Dirichlet(logits).expected_log).sum(-1), target, reduction)


def squared_error_risk(logits: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """The Bayes risk of squared error, Σ (y − p̂)² + p̂ (1 − p̂) / (S + 1) (Eq. 6)."""
    y, p = _one_hot(logits, target).float(), Dirichlet(logits)
    return _reduce(((y - p.mean) ** 2 + p.variance).sum(-1), target, reduction)


def hybrid_loss(logits: Tensor, target: Tensor, mse_weight: float = 0.5, reduction: Reduction = "none") -> Tensor:
    """(1 − λ) × Eq. 5 + λ × Eq. 6 (Eq. 7), with λ = `mse_weight`."""
    if not 0 <= mse_weight <= 1:
        raise ValueError(f"mse_weight must lie in [0, 1], not {mse_weight}")
    cross_entropy = cross_entropy_risk(logits, target, reduction)
    return (1 - mse_weight) * cross_entropy + mse_weight * squared_error_risk(logits, target, reduction)


def kl_regularizer(
    logits: Tensor, target: Tensor, threshold: float | None = None, reduction: Reduction = "none"
) -> Tensor:
    """KL(Dir(α̂) ‖ Dir(1)) (Eqs. 8–11, without the weight β), where α̂ keeps only the wrong classes' evidence.

    With `threshold=None` this is Sensoy's term. With a number τ it is the weak regulariser, which also
    spares each wrong class whose α is below τ.
    """
    spared = _one_hot(logits, target)
    if threshold is not None:
        if threshold <= 0:
            raise ValueError(f"threshold is a bound on α and must be positive, not {threshold}")
        spared = spared | (Dirichlet(logits).log_alpha < math.log(threshold))
    return _reduce(Dirichlet(logits.masked_fill(spared, _NO_EVIDENCE)).kl_to_uniform(), target, reduction)


def _one_hot(logits: Tensor, target: Tensor) -> Tensor:
    """bool [..., K]"""
    if target.shape != logits.shape[:-1] or target.is_floating_point():
        raise ValueError(
            f"logits {list(logits.shape)} need integer class indices of shape {list(logits.shape[:-1])}, "
            f"not {target.dtype} {list(target.shape)}"
        )
    index = target.long()
    index = index.masked_fill(index == IGNORE_INDEX, 0)[..., None]
    return torch.zeros_like(logits, dtype=torch.bool).scatter(-1, index, True)


def _reduce(loss: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    return reduce(loss, reduction, counted=target.long() != IGNORE_INDEX)
