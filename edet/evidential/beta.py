"""The Beta distribution over one class's probability. Equation numbers are the E-DETR paper's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.evidential.special import at_least_float32, digamma_minus_log


class Beta:
    """Beta(α, β) with α = exp(z_α) + 1 and β = exp(z_β) + 1 (Eq. 5), for logits [..., 2] holding z_α and z_β.

    Every property is [...]. Like `Dirichlet` it works on logarithms and clamps nothing, so only `alpha`,
    `beta` and `strength` can overflow.
    """

    def __init__(self, logits: Tensor) -> None:
        if logits.shape[-1:] != (2,):
            raise ValueError(f"logits must be [..., 2], the evidence for and against, not {list(logits.shape)}")
        self.log_alpha, self.log_beta = F.softplus(at_least_float32(logits)).unbind(-1)

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha.exp()

    @property
    def beta(self) -> Tensor:
        return self.log_beta.exp()

    @property
    def strength(self) -> Tensor:
        """S = α + β"""
        return self.log_strength.exp()

    @property
    def log_strength(self) -> Tensor:
        return torch.logaddexp(self.log_alpha, self.log_beta)

    @property
    def mean(self) -> Tensor:
        """p = α / S (Eq. 6)."""
        return F.logsigmoid(self.log_alpha - self.log_beta).exp()  # sigmoid's own gradient rounds to 0 near 1

    @property
    def complement(self) -> Tensor:
        """1 − p, with all its digits even where p rounds to 1."""
        return F.logsigmoid(self.log_beta - self.log_alpha).exp()

    @property
    def uncertainty(self) -> Tensor:
        """u = 2 / S (Eq. 6)."""
        return 2 * (-self.log_strength).exp()

    @property
    def variance(self) -> Tensor:
        """p (1 − p) / (S + 1) (Eq. 18)."""
        return self.mean * self.complement * (-self.log_strength).sigmoid()

    @property
    def aleatoric(self) -> Tensor:
        """The paper takes the variance as the class's aleatoric uncertainty."""
        return self.variance

    def expected_focal_losses(self) -> tuple[Tensor, Tensor]:
        """E[−(1 − p)² ln p] and E[−p² ln(1 − p)]: the focal loss with γ = 2 if the class is present, and if not."""
        log_s = self.log_strength
        log_s_plus_2 = log_s + torch.log1p(2 * (-log_s).exp())

        def expected(log_right: Tensor, log_wrong: Tensor) -> Tensor:
            # wrong (wrong + 1) / (S (S + 1)) × (ψ(S + 2) − ψ(right))
            moment = (log_wrong - log_s + F.softplus(log_wrong) - F.softplus(log_s)).exp()
            digammas = digamma_minus_log(log_s_plus_2) - digamma_minus_log(log_right)
            return moment * (log_s_plus_2 - log_right + digammas)

        return expected(self.log_alpha, self.log_beta), expected(self.log_beta, self.log_alpha)

    def to_torch(self) -> torch.distributions.Beta:
        """The same distribution as a `torch.distributions` object, to sample from."""
        return torch.distributions.Beta(self.alpha, self.beta)


def binary_entropy(probability: Tensor) -> Tensor:
    """In nats, element by element."""
    return torch.special.entr(probability) + torch.special.entr(1 - probability)


def mutual_information(probabilities: Tensor, dim: int = 0) -> Tensor:
    """How much an ensemble along `dim` disagrees on a binary outcome: H(mean p) − mean H(p), in nats.

    With decoder layers as the ensemble, this is the paper's epistemic uncertainty of a class.
    """
    probabilities = at_least_float32(probabilities)
    return (binary_entropy(probabilities.mean(dim)) - binary_entropy(probabilities).mean(dim)).clamp(min=0)
