"""Deformable DETR (Zhu et al. 2021): plain, with box refinement, or in two stages."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from edet.evidential import Float32Linear
from edet.models.backbone import Backbone
from edet.models.detector import Detector
from edet.models.detr.attention import DeformableAttention, linear
from edet.models.detr.base import SetDetector, SetDetectorConfig
from edet.models.detr.criterion import Supervised
from edet.models.detr.grid import Grid, flatten, sine_encoding
from edet.models.detr.outputs import Outputs, Targets
from edet.models.detr.refinement import DeformableDecoder, best_positions
from edet.models.detr.transformer import EncoderLayer
from edet.models.layers import Conv2d
from edet.ops.boxes import take
from edet.structures import Batch

_NORM_GROUPS = 32
_OBJECTNESS = ("object",)


class DeformableDetrConfig(SetDetectorConfig):
    ORIGINAL_HEAD: ClassVar[str] = "focal"
    CANVAS_MULTIPLE: ClassVar[int] = 1
    ARCHITECTURE: ClassVar[dict[str, Any]] = {
        **SetDetectorConfig.ARCHITECTURE,
        **dict.fromkeys(("levels", "points", "refine_boxes", "two_stage"), True),
    }

    detector: Literal["deformable_detr"] = "deformable_detr"
    levels: Literal[1, 3, 4] = 4  # the last map alone; strides 8 to 32; or those and 64
    points: PositiveInt = 4
    refine_boxes: bool = False
    two_stage: bool = False
    sampling_rate: PositiveFloat = 1.0  # the offsets' and reference points' share of train.learning_rate

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.two_stage and not self.refine_boxes:
            raise ValueError("two_stage needs refine_boxes=true")
        if self.width % _NORM_GROUPS:
            raise ValueError(f"width must be a multiple of {_NORM_GROUPS}")
        if self.levels > 1 and self.last_stride != 32:
            raise ValueError("a dilated backbone needs levels=1")
        return self

    def build(self, classes: tuple[str, ...], load_pretrained: bool = False) -> Detector:
        return DeformableDetr(self, classes, load_pretrained).train()


class _Encoder(nn.Module):
    def __init__(self, config: DeformableDetrConfig, channels: list[int]) -> None:
        super().__init__()
        width = config.width
        convolutions = [Conv2d(count, width, 1) for count in channels]
        if config.levels > len(channels):
            convolutions.append(Conv2d(channels[-1], width, 3, stride=2, padding=1))
        self.projections = nn.ModuleList(
            nn.Sequential(conv, nn.GroupNorm(_NORM_GROUPS, width)) for conv in convolutions
        )
        self.level_encodings = nn.Parameter(torch.randn(config.levels, width))
        self.layers = nn.ModuleList(
            EncoderLayer(
                DeformableAttention(width, config.attention_heads, config.levels, config.points),
                *(width, config.encoder_hidden, config.dropout),
            )
            for _ in range(config.encoder_layers)
        )

    def forward(self, maps: list[Tensor], grid: Grid) -> Tensor:
        tokens = flatten([project(level) for project, level in zip(self.projections, [*maps, maps[-1]], strict=False)])
        positions = grid.encoding(tokens.shape[-1], 0.5) + self.level_encodings.index_select(0, grid.levels)
        positions = positions.to(tokens.dtype)
        for layer in self.layers:
            tokens = layer(tokens, tokens + positions, grid.centres, tokens, grid)
        return tokens


class DeformableDetr(SetDetector):
    config: DeformableDetrConfig

    def __init__(self, config: DeformableDetrConfig, classes: tuple[str, ...], load_pretrained: bool) -> None:
        strides = (config.last_stride,) if config.levels == 1 else (8, 16, 32, 64)[: config.levels]
        backbone = Backbone(config.backbone, load_pretrained, strides[:3])
        super().__init__(config, classes, backbone, shared_heads=not config.refine_boxes)
        self.strides, width = strides, config.width
        self.encoder = _Encoder(config, backbone.channels)
        self.decoder = DeformableDecoder(
            config, config.levels, config.points, "detached" if config.refine_boxes else "none"
        )
        if config.two_stage:
            self.proposal_features = nn.Sequential(linear(width, width), nn.LayerNorm(width))
            self.proposal_head = config.head.for_objectness().build(width, _OBJECTNESS, 1)
            self.proposal_box_head = config.box_head.build(width, 1, shared=True)
            self.proposal_queries = nn.Sequential(linear(2 * width, 2 * width), nn.LayerNorm(2 * width))
        else:
            self.queries = nn.Parameter(torch.randn(config.queries, 2 * width))  # a position, then a content
            self.reference_points = Float32Linear(width, 2, std=width**-0.5)

    def encode(self, batch: Batch, grid: Grid) -> Tensor:
        return self.encoder(self.backbone(batch), grid)

    def decode(self, memory: Tensor, grid: Grid, targets: Targets, batch: Batch | None) -> list[Supervised]:
        others = []
        if self.config.two_stage:
            references, proposals = self._propose(memory, grid, everywhere=batch is not None)
            positions, contents = self.proposal_queries(sine_encoding(references, self.config.width // 2)).chunk(2, -1)
            objects = replace(targets, labels=torch.zeros_like(targets.labels))
            others.append(Supervised("proposal_", proposals, objects, self.proposal_head, self.proposal_box_head))
        else:
            positions, contents = self.queries.expand(memory.shape[0], -1, -1).chunk(2, -1)
            references = self.reference_points(positions).sigmoid()
        outputs = self.decoder(contents, references, lambda _: positions, None, memory, grid, self.head, self.box_head)
        return [Supervised("", outputs, targets, self.head, self.box_head), *others]

    def _propose(self, memory: Tensor, grid: Grid, everywhere: bool) -> tuple[Tensor, Outputs]:
        """The best boxes [B, Q, 4], and the predictions behind them. Training needs those of every position."""
        priors, usable = grid.priors()
        features = self.proposal_features(memory * usable)
        logits, priors = self.proposal_head(features), priors.expand(memory.shape[0], -1, -1)
        best = best_positions(self.proposal_head.probabilities(logits), self.config.queries)
        if not everywhere:
            features, logits, priors = (take(values, best) for values in (features, logits, priors))
        deltas, spread = self.proposal_box_head(features)
        boxes = (priors + deltas).sigmoid()
        return (take(boxes, best) if everywhere else boxes).detach(), Outputs.stack([(logits, boxes, spread)])

    def learning_rate_share(self, name: str) -> float:
        samples = ".offsets." in name or name.startswith("reference_points.")
        return self.config.sampling_rate if samples else super().learning_rate_share(name)

    def _take_classes(
        self, weights: dict[str, Tensor], classes: tuple[str, ...], config: SetDetectorConfig, sources: list[int]
    ) -> None:
        super()._take_classes(weights, classes, config, sources)
        if self.config.two_stage:
            self._convert_head(weights, "proposal_head", config.head.for_objectness(), _OBJECTNESS, [0])
