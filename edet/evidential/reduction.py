"""The `reduction` argument that every loss takes."""

from typing import Literal

from torch import Tensor

Reduction = Literal["none", "mean", "sum"]


def reduce(loss: Tensor, reduction: Reduction, counted: Tensor | None = None) -> Tensor:
    """Elements outside the bool mask `counted` cost 0 and stay out of the mean."""
    if counted is not None:
        loss = loss.masked_fill(~counted, 0)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    if reduction == "mean":
        return loss.sum() / (max(1, loss.numel()) if counted is None else counted.sum().clamp(min=1))
    raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
