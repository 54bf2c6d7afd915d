"""From predictions and objects to loss terms, for all layers and images at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from edet.models.detr.box_heads.point import BoxHead
from edet.models.detr.heads import ClassHead
from edet.models.detr.matcher import MatcherConfig, match, matching_costs
from edet.models.detr.outputs import Assignment, Outputs, Targets
from edet.ops.boxes import overlaps, to_corners
from edet.structures import Batch


@dataclass(frozen=True)
class Supervised:
    """A set of predictions with a loss of its own: the decoder's, the encoder's proposals, or denoised queries."""

    prefix: str  # of its terms' names
    outputs: Outputs
    targets: Targets
    head: ClassHead
    box_head: BoxHead
    queries: Tensor | None = None  # [B, G] each target's query or −1, if that is known without matching
    copies: int = 1  # of each object among the targets
    used_queries: int | None = None  # if only the first so many count


def set_losses(sets: list[Supervised], batch: Batch, matcher: MatcherConfig, progress: float) -> dict[str, Tensor]:
    """Each term is summed over layers and normalised by the global batch, as `Detector.loss` asks."""
    unmatched = [part for part in sets if part.queries is None]
    costs = [matching_costs(part.outputs, part.targets, part.head, part.box_head, matcher) for part in unmatched]
    matches, terms = iter(match(costs, batch.mask)), {}
    for part in sets:
        queries = next(matches) if part.queries is None else part.queries.expand(len(part.outputs.boxes), -1, -1)
        for name, term in _losses(part, queries, batch, progress).items():
            terms[part.prefix + name] = term * (batch.totals.images / len(batch))
    return terms


def _losses(part: Supervised, queries: Tensor, batch: Batch, progress: float) -> dict[str, Tensor]:
    """queries: [L, B, G]"""
    outputs, targets, matched = part.outputs, part.targets, queries >= 0
    rows = queries.clamp(min=0)[..., None]
    boxes, spreads = (values.take_along_dim(rows, dim=2) for values in (outputs.boxes, outputs.spreads))
    objects = targets.boxes.expand_as(boxes)
    iou, _ = overlaps(to_corners(boxes.detach()), to_corners(objects))

    count = outputs.boxes.shape[2]
    used = count if part.used_queries is None else part.used_queries

    def by_query(values: Tensor, elsewhere: int) -> Tensor:
        """[L, B, G] to [L, B, Q, 1]. Unmatched targets land in a spare column."""
        spread_out = values.new_full((*queries.shape[:2], count + 1), elsewhere)
        return spread_out.scatter(2, queries.masked_fill(~matched, count), values)[..., :count, None]

    assignment = Assignment(
        present=by_query(targets.labels.expand_as(queries), -1)
        == torch.arange(part.head.num_classes, device=iou.device),
        iou=by_query(iou, 0),
        counted=torch.arange(count, device=iou.device) < used,
        objects=batch.totals.objects * part.copies,
        queries=batch.totals.images * used,
        share=len(batch) / batch.totals.images,
        boxes=outputs.boxes.detach(),
        targets=targets,
    )
    box_terms = part.box_head.losses(boxes, spreads, objects)
    return {
        **part.head.loss(outputs.logits, assignment, progress),
        **{name: (term * matched).sum() / max(1, assignment.objects) for name, term in box_terms.items()},
    }
