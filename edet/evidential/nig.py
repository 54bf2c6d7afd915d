"""The Normal-Inverse-Gamma distribution over a value's mean and variance, and its losses.

Equation numbers are the E-DETR paper's. Losses take `outputs` [..., 4] and a `target` [...].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.evidential.reduction import Reduction, reduce
from edet.evidential.special import at_least_float32, log_gamma_ratio, log_softplus, student_t_bound


class NormalInverseGamma:
    """NIG(γ, ν, α, β) (Eqs. 11–12) for raw outputs [..., 4]: γ as it is, ν and β by softplus, α by 1 + softplus.

    Every property is [...]. It works on logarithms, in float32 or better, and clamps nothing.
    """

    def __init__(self, outputs: Tensor) -> None:
        if outputs.shape[-1:] != (4,):
            raise ValueError(f"outputs must be [..., 4], for γ, ν, α and β, not {list(outputs.shape)}")
        outputs = at_least_float32(outputs)
        self.gamma = outputs[..., 0]
        self.nu, excess, self.beta = F.softplus(outputs[..., 1:]).unbind(-1)
        self.alpha = 1 + excess
        self.log_nu, self._log_excess, self.log_beta = log_softplus(outputs[..., 1:]).unbind(-1)

    @property
    def mean(self) -> Tensor:
        """E[μ] = γ (Eq. 17)."""
        return self.gamma

    @property
    def aleatoric(self) -> Tensor:
        """E[σ²] = β / (α − 1) (Eq. 17)."""
        return (self.log_beta - self._log_excess).exp()

    @property
    def epistemic(self) -> Tensor:
        """Var[μ] = β / (ν (α − 1)) (Eq. 17)."""
        return (self.log_beta - self.log_nu - self._log_excess).exp()

    @property
    def degrees_of_freedom(self) -> Tensor:
        """A new value follows a Student-t with 2α degrees of freedom, centred on γ."""
        return 2 * self.alpha

    @property
    def scale(self) -> Tensor:
        """That Student-t's scale, √(β (1 + ν) / (ν α))."""
        return ((self._log_omega_over_nu - self.degrees_of_freedom.log()) / 2).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        """The Student-t's log density: Eq. 13 negated, and regrouped so that large α does not cancel."""
        squared = (value - self.gamma).square().clamp(min=torch.finfo(self.gamma.dtype).tiny)
        tail = (self.alpha + 0.5) * F.softplus(squared.log() - self._log_omega_over_nu)
        return -(math.log(math.pi) + self._log_omega_over_nu) / 2 - tail - log_gamma_ratio(self.alpha)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new value with probability `level`."""
        reach = self.scale * student_t_bound(self.degrees_of_freedom, level)
        return self.gamma - reach, self.gamma + reach

    def to_torch(self) -> torch.distributions.StudentT:
        """The distribution of a new value as a `torch.distributions` object, to sample from."""
        return torch.distributions.StudentT(self.degrees_of_freedom, self.gamma, self.scale)

    @property
    def _log_omega_over_nu(self) -> Tensor:
        """ln(Ω / ν), with Ω = 2β (1 + ν)."""
        return math.log(2) + self.log_beta + F.softplus(-self.log_nu)


def nig_nll(outputs: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """The negative log marginal likelihood (Eq. 13)."""
    return reduce(-_checked(outputs, target).log_prob(target), reduction)


def nig_regularizer(outputs: Tensor, target: Tensor, reduction: Reduction = "none") -> Tensor:
    """|y − γ| (2ν + α) (Eq. 14): evidence costs in proportion to the error."""
    p = _checked(outputs, target)
    return reduce((target - p.gamma).abs() * (2 * p.nu + p.alpha), reduction)


def nig_loss(
    outputs: Tensor, target: Tensor, regularizer_weight: float = 0.01, reduction: Reduction = "none"
) -> Tensor:
    """Eq. 13 + λ × Eq. 14 (Eq. 15), with λ = `regularizer_weight`."""
    return nig_nll(outputs, target, reduction) + regularizer_weight * nig_regularizer(outputs, target, reduction)


def _checked(outputs: Tensor, target: Tensor) -> NormalInverseGamma:
    if target.shape != outputs.shape[:-1]:
        raise ValueError(
            f"outputs {list(outputs.shape)} need a target of shape {list(outputs.shape[:-1])}, not {list(target.shape)}"
        )
    return NormalInverseGamma(outputs)
