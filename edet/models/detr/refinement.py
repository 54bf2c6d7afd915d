"""The decoder of Deformable DETR and RT-DETR: each layer looks around a reference, and predicts a box from it."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edet.models.detr.attention import DeformableAttention
from edet.models.detr.base import SetDetectorConfig
from edet.models.detr.box_heads.point import BoxHead
from edet.models.detr.grid import Grid
from edet.models.detr.heads import ClassHead
from edet.models.detr.outputs import Outputs
from edet.models.detr.transformer import DecoderLayer

# none: all layers share the first reference. detached: each starts from the box before, and does not train it.
# look_back: a layer's box loss also reaches the layer before.
Refinement = Literal["none", "detached", "look_back"]


class DeformableDecoder(nn.ModuleList):
    def __init__(self, config: SetDetectorConfig, levels: int, points: int, refinement: Refinement) -> None:
        width, heads = config.width, config.attention_heads
        super().__init__(
            DecoderLayer(
                DeformableAttention(width, heads, levels, points), width, heads, config.decoder_hidden, config.dropout
            )
            for _ in range(config.decoder_layers)
        )
        self.refinement = refinement

    def forward(
        self,
        queries: Tensor,
        references: Tensor,
        positions: Callable[[Tensor], Tensor],
        visible: Tensor | None,
        memory: Tensor,
        grid: Grid,
        head: ClassHead,
        box_head: BoxHead,
    ) -> Outputs:
        """queries [B, Q, D]; references [B or 1, Q, 2 or 4]; `positions` gives their encodings [B or 1, Q, D]."""
        layers, trained_references = [], references
        for number, layer in enumerate(self):
            queries = layer(queries, positions(references), visible, references, memory, grid)
            deltas, spread = box_head(queries, number)
            boxes = _moved(references, deltas)
            looks_back = self.refinement == "look_back" and self.training
            layers.append((head(queries, number), _moved(trained_references, deltas) if looks_back else boxes, spread))
            if self.refinement != "none":
                references, trained_references = boxes.detach(), boxes
        return Outputs.stack(layers)


def best_positions(probabilities: Tensor, count: int) -> Tensor:
    """The positions [B, Q] that become queries, from probabilities [B, P, K]. A tiny image has fewer than `count`."""
    return probabilities.detach().amax(-1).topk(torch.sym_min(count, probabilities.shape[1])).indices


def _moved(references: Tensor, deltas: Tensor) -> Tensor:
    """A reference point has no size, so the deltas give the whole of it."""
    return (deltas + F.pad(references.logit(1e-5), (0, 4 - references.shape[-1]))).sigmoid()
