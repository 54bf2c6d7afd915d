"""Choosing and labelling the boxes that the second stage trains on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from edet.models.rcnn.rpn import Proposals
from edet.ops.boxes import pairwise_iou, take
from edet.ops.sampling import random_keys, sample_balanced
from edet.settings import Fraction, Settings
from edet.structures import Batch


class RoiConfig(Settings):
    samples: PositiveInt = 512
    foreground_fraction: Fraction = 0.25
    foreground_iou: Fraction = 0.5
    pool_size: PositiveInt = 7
    tower_width: PositiveInt = 1024


@dataclass(frozen=True)
class SampledRois:
    boxes: Tensor  # [B, R, 4]
    labels: Tensor  # [B, R]; C is background
    objects: Tensor  # [B, R, 4], the box of the best-matching object
    iou: Tensor  # [B, R], with that object
    objectness: Tensor  # [B, R] the RPN's logit; infinite for an object's own box
    foreground: Tensor  # bool [B, R]
    filled: Tensor  # bool [B, R]
    foreground_slots: int  # all foreground lies within each image's first this many slots

    def mean(self, losses: Tensor) -> Tensor:
        """Averages over each image's RoIs, then over images. losses: [B, R], or only the first slots."""
        counted = losses * self.filled[:, : losses.shape[1]]
        return (counted.sum(1) / self.filled.sum(1).clamp(min=1)).mean()


def sample_rois(proposals: Proposals, batch: Batch, config: RoiConfig, background: int) -> SampledRois:
    """Draws from the proposals and the objects' own boxes."""
    boxes = torch.cat([proposals.boxes, batch.boxes], 1)
    usable = torch.cat([proposals.filled, batch.mask], 1)
    iou, matched = pairwise_iou(boxes, batch.boxes).max(2)
    positive = usable & (iou >= config.foreground_iou) & (iou > 0)

    # Keyed by anchor, not by slot, so that rounding which reorders two proposals does not change the draw.
    object_ids = -1 - torch.arange(batch.mask.shape[1], device=boxes.device).expand_as(batch.mask)
    keys = random_keys(batch.seeds + 1, torch.cat([proposals.anchor_ids, object_ids], 1))
    slots = max(1, int(config.samples * config.foreground_fraction))
    index, foreground, filled = sample_balanced(positive, usable & ~positive, keys, config.samples, slots)

    matched = take(matched, index)
    labels = take(batch.labels, matched).masked_fill(~foreground, background)
    objectness = take(F.pad(proposals.objectness, (0, batch.mask.shape[1]), value=torch.inf), index)
    return SampledRois(
        take(boxes, index), labels, take(batch.boxes, matched), take(iou, index), objectness, foreground, filled, slots
    )
