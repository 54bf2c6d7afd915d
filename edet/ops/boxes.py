"""Box geometry on `x1 y1 x2 y2`, in float32 whatever the inputs are: a 300 × 300 area overflows fp16."""

import math

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

DeltaWeights = tuple[float, float, float, float]

_MAX_LOG_GROWTH = math.log(1000 / 16)
_IMAGES_AT_ONCE = 8  # on a GPU, NMS keeps one bit for each pair of boxes
_FIRST_TRY = 3  # boxes for each survivor that is wanted


def area(boxes: Tensor) -> Tensor:
    """[..., 4] to [...]"""
    x1, y1, x2, y2 = boxes.float().unbind(-1)
    return (x2 - x1) * (y2 - y1)


def has_area(boxes: Tensor) -> Tensor:
    """[..., 4] to bool [...]; false for NaN."""
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


@torch.no_grad()
def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, 4] and [..., N, 4] to [..., M, N]; leading dimensions broadcast. Empty boxes give 0."""
    # One contiguous plane per coordinate lets the broadcast over N vectorise.
    ax1, ay1, ax2, ay2 = first.float().movedim(-1, 0).contiguous()[..., :, None]
    bx1, by1, bx2, by2 = second.float().movedim(-1, 0).contiguous()[..., None, :]
    overlap = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    overlap *= torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    union = (area(first)[..., :, None] + area(second)[..., None, :]).sub_(overlap)
    return overlap.div_(union.clamp_(min=1e-9))


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU [...] of boxes [..., 4] that broadcast, with gradients. Empty boxes give IoU 0."""
    ax1, ay1, ax2, ay2 = first.float().unbind(-1)
    bx1, by1, bx2, by2 = second.float().unbind(-1)
    overlap = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0) * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    union = (area(first) + area(second) - overlap).clamp(min=1e-12)
    hull = ((ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1))).clamp(min=1e-12)
    return overlap / union, overlap / union - (hull - union) / hull


def to_centres(boxes: Tensor) -> Tensor:
    """[..., 4] to `cx cy w h`."""
    low, high = boxes.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def to_corners(boxes: Tensor) -> Tensor:
    """[..., 4] from `cx cy w h`."""
    centres, sides = boxes.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Keeps boxes [B, N, 4] inside images of `sizes` [B, 2] (height, width)."""
    return torch.minimum(boxes.clamp(min=0), sizes.flip(-1).repeat(1, 2)[:, None])


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x1, y1, x2, y2 = boxes.float().unbind(-1)
    # Padding slots are empty boxes; the floor keeps their masked-out deltas finite.
    return (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1).clamp(min=1e-4), (y2 - y1).clamp(min=1e-4)


def encode(boxes: Tensor, references: Tensor, weights: DeltaWeights) -> Tensor:
    """The R-CNN deltas [..., 4] that move `references` [..., 4] onto `boxes` [..., 4]."""
    x, y, w, h = _centres_and_sides(boxes)
    rx, ry, rw, rh = _centres_and_sides(references)
    deltas = (x - rx) / rw, (y - ry) / rh, (w / rw).log(), (h / rh).log()
    return torch.stack([weight * delta for weight, delta in zip(weights, deltas, strict=True)], -1)


def decode(deltas: Tensor, references: Tensor, weights: DeltaWeights) -> Tensor:
    """The inverse of `encode`, with growth capped so that exp cannot overflow."""
    dx, dy, dw, dh = (delta / weight for delta, weight in zip(deltas.float().unbind(-1), weights, strict=True))
    rx, ry, rw, rh = _centres_and_sides(references)
    x, y = rx + dx * rw, ry + dy * rh
    half_w, half_h = (
        rw * dw.clamp(max=_MAX_LOG_GROWTH).exp() / 2,
        rh * dh.clamp(max=_MAX_LOG_GROWTH).exp() / 2,
    )
    return torch.stack([x - half_w, y - half_h, x + half_w, y + half_h], -1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Each image's chosen rows: values [B, N, ...] and index [B, M] to [B, M, ...]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], index]


def best_after_nms(
    boxes: Tensor, scores: Tensor, candidate: Tensor, groups: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression within each image and group, then each image's `count` best survivors.

    boxes [B, N, 4]; scores and bool candidate [B, N]; groups [N], each below N.
    Returns their indices [B, min(count, N)] by falling score, and a mask of the slots that are filled.
    """
    # A box's fate depends on better ones alone, so a CPU first tries whether the best few leave enough survivors.
    tried, exporting = candidate, torch.compiler.is_exporting()
    if boxes.is_cpu and not exporting and scores.shape[1] > _FIRST_TRY * count:
        cutoff = scores.masked_fill(~candidate, -math.inf).topk(_FIRST_TRY * count, sorted=False).values.amin(1)
        tried = candidate & (scores >= cutoff[:, None])
    survives = (_survivors_operator if exporting else _survivors)(boxes, scores, tried, groups, iou_threshold)
    if tried is not candidate and (short := (survives.sum(1) < count) & (tried != candidate).any(1)).any():
        survives[short] = _survivors(boxes[short], scores[short], candidate[short], groups, iou_threshold)
    order = scores.masked_fill(~survives, -math.inf).argsort(dim=1, descending=True, stable=True)[:, :count]
    return order, survives.gather(1, order)


def _survivors(boxes: Tensor, scores: Tensor, candidate: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    if len(boxes) > _IMAGES_AT_ONCE:
        parts = zip(*(values.split(_IMAGES_AT_ONCE) for values in (boxes, scores, candidate)), strict=True)
        return torch.cat([_survivors(b, s, c, groups, iou_threshold) for b, s, c in parts])
    image, slot = candidate.nonzero(as_tuple=True)
    # In float64, as shifting groups apart in float32 would round a box by its place in the batch.
    inputs = boxes[image, slot].double(), scores[image, slot].double(), image * scores.shape[1] + groups[slot]
    kept = (_nms_in_one_call if boxes.is_cuda else batched_nms)(*inputs, iou_threshold)
    survives = torch.zeros_like(candidate)
    survives[image[kept], slot[kept]] = True
    return survives


# A trace cannot look inside, where shapes depend on values. `edet.engine.export` gives it an ONNX form.
_survivors_operator = torch.library.custom_op("edet::nms_survivors", _survivors, mutates_args=())
_survivors_operator.register_fake(lambda boxes, scores, candidate, groups, iou_threshold: torch.empty_like(candidate))


def _nms_in_one_call(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """`batched_nms` loops over groups when there are many boxes. That suits a CPU, but a GPU waits on each."""
    spacing = boxes.max() - boxes.min() + 1 if len(boxes) else 0
    return nms(boxes + (groups * spacing)[:, None], scores, iou_threshold)
