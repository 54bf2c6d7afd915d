"""DETR (Carion et al. 2020): dense attention over the backbone's last map, from learnt queries."""

from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from edet.models.backbone import Backbone
from edet.models.detector import Detector
from edet.models.detr.attention import Attention
from edet.models.detr.base import SetDetector, SetDetectorConfig
from edet.models.detr.criterion import Supervised
from edet.models.detr.grid import Grid, flatten
from edet.models.detr.matcher import MatcherConfig
from edet.models.detr.outputs import Outputs, Targets
from edet.models.detr.transformer import DecoderLayer, EncoderLayer
from edet.models.layers import Conv2d
from edet.structures import Batch

_CELL_OFFSET = 1.0  # DETR encodes a cell by its far corner


class DetrMatcherConfig(MatcherConfig):
    class_cost: Literal["probability", "focal"] = "probability"
    class_weight: NonNegativeFloat = 1.0


class DetrConfig(SetDetectorConfig):
    ORIGINAL_HEAD: ClassVar[str] = "softmax"
    CANVAS_MULTIPLE: ClassVar[int] = 1

    detector: Literal["detr"] = "detr"
    encoder_hidden: PositiveInt = 2048
    decoder_hidden: PositiveInt = 2048
    queries: PositiveInt = 100
    matcher: DetrMatcherConfig = DetrMatcherConfig()

    def build(self, classes: tuple[str, ...], load_pretrained: bool = False) -> Detector:
        return Detr(self, classes, load_pretrained).train()


class _Encoder(nn.Module):
    def __init__(self, config: DetrConfig, channels: int) -> None:
        super().__init__()
        width = config.width
        self.projection = Conv2d(channels, width, 1)
        self.layers = nn.ModuleList(
            EncoderLayer(Attention(width, config.attention_heads), width, config.encoder_hidden, config.dropout)
            for _ in range(config.encoder_layers)
        )

    def forward(self, features: Tensor, grid: Grid) -> Tensor:
        tokens = flatten([self.projection(features)])
        positions = grid.encoding(tokens.shape[-1], _CELL_OFFSET)
        for layer in self.layers:
            placed = tokens + positions
            tokens = layer(tokens, placed, placed, tokens, _visible(grid))
        return tokens


class Detr(SetDetector):
    ONE_CLASS_A_QUERY = True

    def __init__(self, config: DetrConfig, classes: tuple[str, ...], load_pretrained: bool) -> None:
        backbone = Backbone(config.backbone, load_pretrained, (config.last_stride,))
        super().__init__(config, classes, backbone, shared_heads=True)
        width, heads = config.width, config.attention_heads
        self.encoder = _Encoder(config, backbone.channels[0])
        self.queries = nn.Parameter(torch.randn(config.queries, width))
        self.decoder = nn.ModuleList(
            DecoderLayer(Attention(width, heads), width, heads, config.decoder_hidden, config.dropout)
            for _ in range(config.decoder_layers)
        )
        self.decoder_norm = nn.LayerNorm(width)

    def encode(self, batch: Batch, grid: Grid) -> Tensor:
        return self.encoder(self.backbone(batch)[0], grid)

    def decode(self, memory: Tensor, grid: Grid, targets: Targets, batch: Batch | None) -> list[Supervised]:
        keys = memory + grid.encoding(self.config.width, _CELL_OFFSET)
        queries, layers = self.queries.new_zeros(memory.shape[0], *self.queries.shape), []
        for number, layer in enumerate(self.decoder):
            queries = layer(queries, self.queries, None, keys, memory, _visible(grid))
            features = self.decoder_norm(queries)
            box_logits, spread = self.box_head(features, number)
            layers.append((self.head(features), box_logits.sigmoid(), spread))
        return [Supervised("", Outputs.stack(layers), targets, self.head, self.box_head)]


def _visible(grid: Grid) -> Tensor | None:
    return None if grid.inside is None else grid.inside[:, None, None]
