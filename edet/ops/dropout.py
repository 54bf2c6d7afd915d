"""Dropout on a residual branch."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16


def add_with_dropout(tokens: Tensor, change: Tensor, rate: float) -> Tensor:
    """`tokens + F.dropout(change, rate)`. A CPU draws one number at a time, so there each draw decides four values,
    and the rate is rounded to 16 bits."""
    if not (rate and change.is_cpu):
        return tokens + F.dropout(change, rate)
    draws = torch.empty(-(-change.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = draws.view(torch.int16)[: change.numel()].view_as(change) >= dropped - _LEVELS // 2
    return torch.add(tokens, change * kept.view(torch.uint8), alpha=_LEVELS / (_LEVELS - dropped))
