"""Contrastive denoising: extra training queries that are noisy copies of the objects.

A group holds a near copy of each object, which should be restored, then a far copy, which should be rejected.
N counts the slots of all groups.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from edet.models.detr.outputs import Targets
from edet.ops.boxes import to_centres, to_corners
from edet.ops.sampling import random_keys
from edet.settings import Fraction, Settings
from edet.structures import Batch

_DRAWS = 10  # a slot: four distances, four signs, whether its label changes, and to what


class DenoisingConfig(Settings):
    pairs: NonNegativeInt = 100  # of a near and a far copy; 0 turns denoising off
    label_noise: Fraction = 0.25
    box_noise: NonNegativeFloat = 1.0


@dataclass(frozen=True)
class NoisyQueries:
    labels: Tensor  # [B, N]; K where an image has no such object
    boxes: Tensor  # [B, N, 4]
    group: Tensor  # [N]
    targets: Targets  # [B, N], true at the near copies
    groups: int
    used: int  # slots; the rest keep N the same from step to step

    def visible(self, ordinary_queries: int) -> Tensor:
        """bool [N + Q, N + Q]: every query sees the ordinary ones, and a copy sees its own group too."""
        group = torch.cat([self.group, self.group.new_full((ordinary_queries,), -1)])
        return (group[:, None] == group) | (group == -1)


def noisy_queries(targets: Targets, batch: Batch, num_classes: int, config: DenoisingConfig) -> NoisyQueries:
    """The layout follows the global batch and the noise each image's seed, so neither depends on the ranks."""
    most = max(1, batch.totals.most_objects)
    groups = max(1, config.pairs // most) if batch.totals.objects else 0
    slots = torch.arange(2 * max(config.pairs, targets.mask.shape[1]), device=targets.mask.device)
    group, far, source = slots // (2 * most), slots // most % 2 == 1, slots % most
    boxes, labels, real = (
        targets.boxes[:, source],
        targets.labels[:, source],
        targets.mask[:, source] & (group < groups),
    )

    keys = random_keys(batch.seeds, torch.arange(len(slots) * _DRAWS, device=slots.device))
    keys = keys.view(len(batch), -1, _DRAWS)
    uniform = keys / 2**32
    noisy_labels = torch.where(uniform[..., 8] < config.label_noise, keys[..., 9] % num_classes, labels)
    steps = (uniform[..., :4] + far[:, None]) * (keys[..., 4:8] % 2 * 2 - 1)
    corners = to_corners(boxes) + steps * boxes[..., 2:].repeat(1, 1, 2) / 2 * config.box_noise
    return NoisyQueries(
        labels=noisy_labels.masked_fill(~real, num_classes),
        boxes=to_centres(corners.clamp(0, 1)).clamp(1e-5, 1 - 1e-5),
        group=group,
        targets=Targets(boxes, labels, real & ~far),
        groups=groups,
        used=2 * most * groups,
    )
