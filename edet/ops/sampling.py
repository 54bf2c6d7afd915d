"""Random choices that depend on each image's seed alone, not on its batch, rank or device."""

import torch
from torch import Tensor

_BITS = 0xFFFFFFFF


def random_keys(seeds: Tensor, ids: Tensor) -> Tensor:
    """Hashes seeds [B] and integer ids [N] or [B, N] to uniform int64 keys [B, N] below 2³²."""

    def mix(x: Tensor) -> Tensor:
        for _ in range(2):
            x = ((x ^ (x >> 16)) * 0x45D9F3B) & _BITS
        return x ^ (x >> 16)

    return mix(mix(seeds & _BITS)[:, None] ^ mix(ids & _BITS))


def sample_balanced(
    positive: Tensor, negative: Tensor, keys: Tensor, count: int, max_positive: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Draws up to `max_positive` positives an image, then fills up to `count` with negatives.

    positive, negative (bool) and keys are [B, N]. Returns indices [B, min(count, N)] with the positives
    first, a mask of the positive slots, and a mask of the filled slots.
    """
    total = keys.shape[1]
    best_keys, best = keys.masked_fill(~positive, -1).topk(min(max_positive, total))
    drawn = torch.zeros_like(positive).scatter(1, best, best_keys >= 0)
    priority = torch.where(drawn, keys + _BITS + 1, keys.masked_fill(~negative, -1))
    priority, index = priority.topk(min(count, total))
    return index, priority > _BITS, priority >= 0
