"""Special functions, most of them of x ≥ 1 given ln x.

Evidence is exp(logit), so x overflows float32 at a logit of 89, and the textbook formulas lose all their
digits to cancellation long before. From x = 10 up, each of those is its asymptotic series in 1/x.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_LOG_SERIES_START = math.log(10)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _branches(log_x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where the series applies; x where it does not (else 1, to keep that gradient finite); and 1/x."""
    large = log_x >= _LOG_SERIES_START
    return large, log_x.masked_fill(large, 0).exp(), (-log_x).exp()


def digamma_minus_log(log_x: Tensor) -> Tensor:
    """ψ(x) − ln x."""
    large, x, r = _branches(log_x)
    series = -r / 2 - r**2 / 12 + r**4 / 120 - r**6 / 252
    return torch.where(large, series, x.digamma() - log_x)


def gamma_entropy(log_x: Tensor) -> Tensor:
    """h(x) = x + ln Γ(x) + (1 − x) ψ(x), the entropy of Gamma(x, 1)."""
    large, x, r = _branches(log_x)
    series = (math.log(2 * math.pi * math.e) + log_x) / 2 - r / 3 - r**2 / 12 - r**3 / 90 + r**4 / 120
    return torch.where(large, series, x + x.lgamma() + (1 - x) * x.digamma())


def log_gamma_ratio(x: Tensor) -> Tensor:
    """ln Γ(x) − ln Γ(x + ½), given x itself."""
    log_x = x.log()
    large, small, r = _branches(log_x)
    series = -log_x / 2 + r / 8 - r**3 / 192 + r**5 / 640
    return torch.where(large, series, small.lgamma() - (small + 0.5).lgamma())


def log_softplus(z: Tensor) -> Tensor:
    """ln softplus(z), for any z. Far below 0 it is z, where softplus itself would underflow."""
    tiny = z < -40
    return torch.where(tiny, z, F.softplus(z.masked_fill(tiny, 0)).log())


def student_t_bound(degrees_of_freedom: Tensor, level: float) -> Tensor:
    """The t for which a standard Student-t lies within ±t with probability `level`. It has no gradient."""
    from scipy.special import stdtrit  # PyTorch has no such quantile, and importing this package must stay light

    if not 0 < level < 1:
        raise ValueError(f"level is a probability strictly between 0 and 1, such as 0.9, not {level}")
    bound = -stdtrit(degrees_of_freedom.detach().double().cpu().numpy(), (1 - level) / 2)
    return torch.as_tensor(bound).to(degrees_of_freedom)
