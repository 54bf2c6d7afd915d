"""Collectives that also work in a single process."""

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def sum_over_ranks(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


def gather_tensors(tensor: Tensor) -> list[Tensor]:
    """Every rank's tensor, in rank order. All must have one shape."""
    if world_size() == 1:
        return [tensor]
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def gather_objects[T](value: T) -> list[T]:
    """Every rank's value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def copy_from_main(tensor: Tensor) -> None:
    if world_size() > 1:
        dist.broadcast(tensor, src=0)


def value_of_main[T](value: T) -> T:
    """The first rank's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]
