"""Auxiliary contrastive learning against a memory bank (EOD, Eqs. 12–13).

Q entries a class, E embedding width, F foreground slots an image.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from edet import distributed
from edet.evidential import Float32Linear
from edet.models.layers import fan_in_initialized
from edet.models.rcnn.rois import SampledRois
from edet.settings import Fraction, Settings


class ContrastiveConfig(Settings):
    # As printed, Eq. 13 is {weight: 0.4, decay: false, denominator: other_classes}, which measured worse.
    weight: NonNegativeFloat = 0.05  # ν
    decay: bool = True  # whether the weight falls linearly to 0 over the run
    denominator: Literal["other_classes", "all"] = "all"
    temperature: PositiveFloat = 0.1
    width: PositiveInt = 128
    anchor_iou: Fraction = 0.5
    queue_length: PositiveInt = 256
    admit_iou: Fraction = 0.7
    admit_count: PositiveInt = 16


class MemoryBank(nn.Module):
    """One queue of embeddings a class. It is the same on every rank, however the batch was split."""

    queues: Tensor  # [C, Q, E], newest first and zero past the length
    lengths: Tensor  # [C]

    def __init__(self, num_classes: int, length: int, width: int, admit_count: int, prefers_novel: bool = True) -> None:
        super().__init__()
        self.admit_count, self.prefers_novel = admit_count, prefers_novel
        self.register_buffer("queues", torch.zeros(num_classes, length, width))
        self.register_buffer("lengths", torch.zeros(num_classes, dtype=torch.long))
        self._offers: list[tuple[Tensor, Tensor]] = []

    @property
    def filled(self) -> Tensor:
        """bool [C, Q]"""
        return torch.arange(self.queues.shape[1], device=self.queues.device) < self.lengths[:, None]

    @property
    def centroids(self) -> Tensor:
        """[C, E]"""
        return self.queues.sum(1) / self.lengths.clamp(min=1)[:, None]

    def offer(self, embeddings: Tensor, labels: Tensor) -> None:
        """Notes candidates [N, E] for the next `admit`. Those whose label [N] is no class are passed over."""
        self._offers.append((embeddings.detach(), labels))

    @torch.no_grad()
    def admit(self) -> None:
        """Enqueues, for each class, the candidates of all ranks that are least like its queue, or else the first."""
        embeddings, labels = (torch.cat(parts) for parts in zip(*self._offers, strict=True))
        self._offers.clear()
        classes = torch.arange(len(self.queues), device=labels.device)
        likeness = (self.prefers_novel * self.centroids @ embeddings.T).masked_fill(
            labels != classes[:, None], torch.inf
        )
        likeness = F.pad(likeness, (0, self.admit_count), value=torch.inf)
        embeddings = F.pad(embeddings, (0, 0, 0, self.admit_count))

        # Each rank sends a shortlist of one fixed shape. Stable sorts break ties by place in the global batch.
        local = likeness.sort(dim=1, stable=True)
        shortlist = torch.cat(
            [local.values[:, : self.admit_count, None], embeddings[local.indices[:, : self.admit_count]]], 2
        )
        pooled = torch.cat(distributed.gather_tensors(shortlist), 1)
        order = pooled[..., 0].argsort(dim=1, stable=True)[:, : self.admit_count]
        admitted = pooled.take_along_dim(order[..., None], 1)
        counts = admitted[..., 0].isfinite().sum(1, keepdim=True)

        place = torch.arange(self.queues.shape[1], device=labels.device)
        source = torch.where(place < counts, place, place - counts + self.admit_count)
        self.queues.copy_(torch.cat([admitted[..., 1:], self.queues], 1).take_along_dim(source[..., None], 1))
        self.lengths.add_(counts[:, 0]).clamp_(max=len(place))


class ContrastiveLearner(nn.Module):
    def __init__(self, config: ContrastiveConfig, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Sequential(
            fan_in_initialized(nn.Linear(in_features, in_features)),
            nn.ReLU(),
            fan_in_initialized(Float32Linear(in_features, config.width)),
        )
        self.bank = MemoryBank(num_classes, config.queue_length, config.width, config.admit_count)

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> Tensor:
        """Eq. 12 for features [B, R, D]: the mean over each image's anchors, then over images."""
        config = self.config
        first = (slice(None), slice(rois.foreground_slots))
        labels, iou, foreground = rois.labels[first], rois.iou[first], rois.foreground[first]
        embeddings = F.normalize(self.embed(features[first]), dim=-1)
        self.bank.offer(embeddings.flatten(0, 1), labels.masked_fill(iou <= config.admit_iou, -1).flatten())

        losses, defined = self.anchor_losses(embeddings, labels.masked_fill(~foreground, 0))
        anchors = foreground & (iou > config.anchor_iou) & defined
        weight = config.weight * (1 - progress if config.decay else 1)
        return weight * ((losses * anchors).sum(1) / anchors.sum(1).clamp(min=1)).mean()

    def anchor_losses(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 13 without ν, for unit embeddings [..., E] and labels [...]; and where its sums are not empty."""
        bank, temperature = self.bank, self.config.temperature
        with torch.autocast(embeddings.device.type, enabled=False):
            similarity = (embeddings / temperature) @ bank.queues.flatten(0, 1).T  # [..., C × Q]
        attraction = (embeddings * bank.centroids[labels]).sum(-1) / temperature
        rivals = bank.filled.expand(*labels.shape, -1, -1)
        if self.config.denominator == "other_classes":
            rivals = rivals & (labels[..., None] != torch.arange(len(bank.queues), device=labels.device))[..., None]
        rivals = rivals.flatten(-2)
        # Far below any similarity, but not so far that exp underflows, which is slow on a CPU.
        repulsion = similarity.masked_fill(~rivals, -1 / temperature - 40).logsumexp(-1)
        return repulsion - attraction, (bank.lengths[labels] > 0) & rivals.any(-1)
