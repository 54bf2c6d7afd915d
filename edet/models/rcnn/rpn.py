"""The region proposal network."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from edet.evidential import Float32Linear
from edet.models.layers import Conv2d
from edet.ops.boxes import best_after_nms, clip, decode, encode, has_area, pairwise_iou, take
from edet.ops.pyramid import Pyramid
from edet.ops.sampling import random_keys, sample_balanced
from edet.settings import Fraction, Settings
from edet.structures import Batch

_DELTA_WEIGHTS = (1.0, 1.0, 1.0, 1.0)
_OBJECTS_AT_ONCE = 128  # thousands of objects against all anchors would take tens of gigabytes


class RpnConfig(Settings):
    smallest_anchor: PositiveFloat = 32  # on P2; it doubles with each level
    aspect_ratios: tuple[PositiveFloat, ...] = Field(default=(0.5, 1.0, 2.0), min_length=1)  # height / width
    negative_iou: Fraction = 0.3
    positive_iou: Fraction = 0.7
    samples: PositiveInt = 256
    positive_fraction: Fraction = 0.5
    train_candidates: PositiveInt = 2000  # a level, before NMS
    test_candidates: PositiveInt = 1000
    nms_iou: Fraction = 0.7
    proposals: PositiveInt = 1000


@dataclass(frozen=True)
class Proposals:
    boxes: Tensor  # [B, R, 4], zero in the slots that are not filled
    filled: Tensor  # bool [B, R]
    anchor_ids: Tensor  # [B, R]
    objectness: Tensor  # [B, R] logits


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: RpnConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.anchors_per_position = len(config.aspect_ratios)
        self.conv = Conv2d(width, width, 3, padding=1)
        nn.init.normal_(self.conv.weight, std=0.01)
        assert self.conv.bias is not None
        nn.init.zeros_(self.conv.bias)
        self.predictor = Float32Linear(width, 5 * self.anchors_per_position)  # a logit and four deltas each

    def anchors(self, pyramid: Pyramid) -> list[Tensor]:
        """One [H × W × ratios, 4] a level, centred at index × stride."""
        device = pyramid.maps[0].device
        root = torch.tensor(self.config.aspect_ratios).sqrt()
        unit_boxes = (torch.stack([-1 / root, -root, 1 / root, root], -1) / 2).to(device, non_blocking=True)
        levels = []
        for (height, width), stride in zip(pyramid.shapes, pyramid.strides, strict=True):
            y, x = torch.meshgrid(
                torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij"
            )
            centres = stride * torch.stack([x, y, x, y], -1).view(-1, 1, 4)
            side = self.config.smallest_anchor * stride / pyramid.strides[0]
            levels.append((centres + side * unit_boxes).view(-1, 4))
        return levels

    def dense_outputs(self, level: Tensor) -> Tensor:
        """A map [B, C, H, W] to each anchor's logit and deltas, [B, H × W × ratios, 5]."""
        return self.predictor(self.conv.convolve(level, "relu").permute(0, 2, 3, 1)).reshape(level.shape[0], -1, 5)

    def sparse_outputs(self, pyramid: Pyramid, anchor_ids: Tensor) -> Tensor:
        """The rows of `dense_outputs` for anchors [B, N] alone: [B, N, 5].

        The loss reads a few hundred anchors, so this gives the same gradients with no dense backward pass.
        """
        patches = pyramid.neighbourhoods(anchor_ids // self.anchors_per_position).flatten(2)
        hidden = F.linear(patches, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        outputs = self.predictor(hidden).unflatten(-1, (-1, 5))
        return outputs.take_along_dim((anchor_ids % self.anchors_per_position)[..., None, None], 2).squeeze(2)

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, sizes: Tensor, candidates: int) -> Proposals:
        """The best boxes after NMS among each level's top `candidates`."""
        anchors = self.anchors(pyramid)
        outputs, ids, levels, first_id = [], [], [], 0
        for number, level in enumerate(pyramid.maps):
            dense = self.dense_outputs(level)
            positions = dense.shape[1]
            if torch.compiler.is_exporting():  # one count for any size of image, which halves the time to trace
                dense, count = F.pad(dense, (0, 0, 0, candidates), value=-torch.inf), candidates
            else:
                count = min(candidates, positions)
            best = dense[..., 0].topk(count).indices
            outputs.append(take(dense, best))
            ids.append(best.clamp(max=positions - 1) + first_id)
            levels.append(torch.full_like(best[0], number))
            first_id += positions
        output, anchor_ids = torch.cat(outputs, 1), torch.cat(ids, 1)
        logits = output[..., 0]
        boxes = clip(decode(output[..., 1:], torch.cat(anchors)[anchor_ids], _DELTA_WEIGHTS), sizes)
        usable = has_area(boxes) & logits.isfinite()
        index, filled = best_after_nms(
            boxes, logits, usable, torch.cat(levels), self.config.nms_iou, self.config.proposals
        )
        chosen = take(boxes, index).masked_fill(~filled[..., None], 0)
        return Proposals(chosen, filled, take(anchor_ids, index), take(logits, index))

    def match(self, anchors: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Which of the anchors [A, 4] are positive and which negative: two bool [B, A]."""
        anchor_best = anchors.new_zeros(len(batch), len(anchors))
        best_of_an_object = anchor_best.bool()
        for boxes in batch.boxes.split(_OBJECTS_AT_ONCE, 1):
            iou = pairwise_iou(boxes, anchors)  # [B, G, A]; 0 for empty slots
            anchor_best, object_best = anchor_best.maximum(iou.amax(1)), iou.amax(2, keepdim=True)
            # Every object also gets its best anchors, however poor, ties included.
            best_of_an_object |= (iou == object_best.masked_fill(object_best == 0, -1)).any(1)
        positive = (anchor_best >= self.config.positive_iou) | best_of_an_object
        return positive, (anchor_best < self.config.negative_iou) & ~positive

    def loss(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        anchors = torch.cat(self.anchors(pyramid))
        keys = random_keys(batch.seeds, torch.arange(len(anchors), device=anchors.device))
        index, positive, filled = sample_balanced(
            *self.match(anchors, batch), keys, config.samples, int(config.samples * config.positive_fraction)
        )
        sampled = anchors[index]
        objects = take(batch.boxes, pairwise_iou(sampled, batch.boxes).argmax(2))
        outputs = self.sparse_outputs(pyramid, index)
        objectness = F.binary_cross_entropy_with_logits(outputs[..., 0], positive.float(), reduction="none")
        box_error = (outputs[..., 1:] - encode(objects, sampled, _DELTA_WEIGHTS)).abs().sum(-1)
        slots = config.samples * len(batch)
        return {
            "rpn_objectness": (objectness * filled).sum() / slots,
            "rpn_box": (box_error * positive).sum() / slots,
        }
