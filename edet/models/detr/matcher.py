"""Hungarian matching of queries to objects, by the usual cost or its expectation under the predictions."""

from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from edet.models.detr.box_heads.point import BoxHead
from edet.models.detr.heads import ClassHead
from edet.models.detr.outputs import Outputs, Targets
from edet.ops.boxes import overlaps, to_corners
from edet.settings import Settings

_FOCAL_KAPPA = 0.25
_LEAST_EXCESS = 0.1  # of α over 1: the epistemic variance has a pole there, though the predictive scale has none


class MatcherConfig(Settings):
    class_cost: Literal["probability", "focal"] = "focal"
    class_weight: NonNegativeFloat = 2.0
    l1_weight: NonNegativeFloat = 5.0
    giou_weight: NonNegativeFloat = 2.0
    uncertainty_aware: bool = True  # changes nothing for heads that give point estimates


@torch.no_grad()
def matching_costs(
    outputs: Outputs, targets: Targets, head: ClassHead, box_head: BoxHead, config: MatcherConfig
) -> Tensor:
    """[L, B, G, Q]"""
    class_costs = _class_costs(outputs.logits, head, config).mT
    class_costs = class_costs.take_along_dim(targets.labels[None, :, :, None], dim=2)

    boxes, objects = outputs.boxes[:, :, None], targets.boxes[:, :, None]
    distances = (boxes - objects).abs()
    spread = box_head.describe(outputs.boxes, outputs.spreads) if config.uncertainty_aware else None
    if spread is not None:  # E|μ − y| ≤ √(error² + Var[μ])
        # Var[μ] is at most the predictive variance, scale² α / (α − 1).
        alpha = spread.degrees_of_freedom / 2
        variance = spread.epistemic.minimum(spread.scale**2 * alpha / (alpha - 1).clamp(min=_LEAST_EXCESS))
        distances = (distances**2 + variance[:, :, None]).sqrt()
    _, giou = overlaps(to_corners(boxes), to_corners(objects))
    return config.class_weight * class_costs + config.l1_weight * distances.sum(-1) - config.giou_weight * giou


def _class_costs(logits: Tensor, head: ClassHead, config: MatcherConfig) -> Tensor:
    """[..., K]: the cost of giving a query an object of each class."""
    p = head.probabilities(logits)
    if config.class_cost == "probability":
        return -p  # linear in p, so it is its own expectation
    distribution = head.distribution(logits) if config.uncertainty_aware else None
    if distribution is None:
        if_present, if_absent = -((1 - p) ** 2) * (p + 1e-8).log(), -(p**2) * (1 - p + 1e-8).log()
    else:
        if_present, if_absent = distribution.expected_focal_losses()
    return _FOCAL_KAPPA * if_present - (1 - _FOCAL_KAPPA) * if_absent


def match(costs: list[Tensor], mask: Tensor) -> list[Tensor]:
    """For each of costs [L, B, G, Q], each object's query [L, B, G]: −1 for empty slots, and if queries run out.

    The objects are the first slots of mask [B, G]. Everything leaves the device in one transfer.
    """
    parts = [mask.sum(1).float(), *(cost.flatten().float() for cost in costs)]
    # A diverged model must reach the loop's check, which names the term and the images, not fail in scipy.
    on_host = torch.cat(parts).nan_to_num(0, 1e30, -1e30).cpu().split([len(part) for part in parts])
    counts, matches = on_host[0].long().tolist(), []
    for cost, values in zip(costs, on_host[1:], strict=True):
        problems, queries = values.view(cost.shape).numpy(), np.full(cost.shape[:3], -1)
        for layer, image in np.ndindex(*cost.shape[:2]):
            objects, chosen = linear_sum_assignment(problems[layer, image, : counts[image]])
            queries[layer, image, objects] = chosen
        matches.append(torch.from_numpy(queries).to(cost.device, non_blocking=True))
    return matches
