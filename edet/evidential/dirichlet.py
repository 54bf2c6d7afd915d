"""The Dirichlet distribution over class probabilities. Equation numbers are the EOD paper's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.evidential.special import at_least_float32, digamma_minus_log, gamma_entropy


class Dirichlet:
    """Dir(α) with α = exp(logits) + 1 (Eqs. 1–2), for logits [..., K].

    Works on ln α, in float32 or better whatever autocast says, and clamps nothing. Only `evidence`,
    `alpha` and `strength` can overflow, and nothing else here is computed from them.
    """

    def __init__(self, logits: Tensor) -> None:
        self.logits = at_least_float32(logits)
        self.num_classes = logits.shape[-1]
        self.log_alpha = F.softplus(self.logits)

    @property
    def evidence(self) -> Tensor:
        """e, [..., K]"""
        return self.logits.exp()

    @property
    def alpha(self) -> Tensor:
        """α, [..., K]"""
        return self.evidence + 1

    @property
    def strength(self) -> Tensor:
        """S = Σ α, [...]"""
        return self.alpha.sum(-1)

    @property
    def log_strength(self) -> Tensor:
        """ln S, [...]"""
        return self.log_alpha.logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        """The expected probabilities p̂ = α / S (Eq. 3), [..., K]."""
        return self.log_alpha.softmax(-1)

    @property
    def log_mean(self) -> Tensor:
        """ln p̂, [..., K]"""
        return self.log_alpha.log_softmax(-1)

    @property
    def variance(self) -> Tensor:
        """p̂ (1 − p̂) / (S + 1), [..., K]"""
        mean = self.mean
        return mean * (1 - mean) * (-self.log_strength).sigmoid()[..., None]

    @property
    def expected_log(self) -> Tensor:
        """E[ln p] = ψ(α) − ψ(S), [..., K]"""
        return self.log_mean + digamma_minus_log(self.log_alpha) - digamma_minus_log(self.log_strength)[..., None]

    @property
    def uncertainty(self) -> Tensor:
        """u = K / S (Eq. 3), [...]: 1 with no evidence, and towards 0 as evidence grows."""
        return (-self._log_mean_evidence).sigmoid()

    @property
    def aleatoric(self) -> Tensor:
        """The expected entropy of the class, in nats, [...]: the doubt that more data would not remove."""
        return (-(self.mean * self.log_mean).sum(-1) - self.epistemic).clamp(min=0)

    @property
    def epistemic(self) -> Tensor:
        """The mutual information between the class and p, in nats, [...]."""

        def excess(log_x: Tensor) -> Tensor:  # ψ(x + 1) − ln x
            return digamma_minus_log(log_x) + (-log_x).exp()

        return (self.mean * excess(self.log_alpha)).sum(-1) - excess(self.log_strength)

    def kl_to_uniform(self) -> Tensor:
        """KL(Dir(α) ‖ Dir(1)) (Eq. 11), [...].

        Written as h(S) + (K − 1) ψ(S) − Σ h(α) − ln Γ(K), with h a Gamma's entropy, which does not cancel
        at large α. Each term is taken relative to its value at α = 1, so that it does not at large K.
        """
        log_k = self.logits.new_full((), math.log(self.num_classes))
        log_s_over_k = F.softplus(self._log_mean_evidence)
        log_s = log_k + log_s_over_k
        digamma_growth = log_s_over_k + (digamma_minus_log(log_s) - digamma_minus_log(log_k))
        entropy_growth = gamma_entropy(log_s) - gamma_entropy(log_k)
        return entropy_growth + (self.num_classes - 1) * digamma_growth - (gamma_entropy(self.log_alpha) - 1).sum(-1)

    def to_torch(self) -> torch.distributions.Dirichlet:
        """The same distribution as a `torch.distributions` object, to sample from."""
        return torch.distributions.Dirichlet(self.alpha)

    @property
    def _log_mean_evidence(self) -> Tensor:
        return self.logits.logsumexp(-1) - math.log(self.num_classes)
