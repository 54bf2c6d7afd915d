"""RT-DETR (Zhao et al. 2024): a hybrid encoder whose best positions become the queries, and denoising."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from edet.models.backbone import Backbone
from edet.models.detector import Detector
from edet.models.detr.attention import linear
from edet.models.detr.base import DetrBackboneConfig, PostprocessConfig, SetDetector, SetDetectorConfig
from edet.models.detr.criterion import Supervised
from edet.models.detr.denoising import DenoisingConfig, noisy_queries
from edet.models.detr.grid import Grid
from edet.models.detr.hybrid_encoder import HybridEncoder
from edet.models.detr.outputs import Outputs, Targets
from edet.models.detr.refinement import DeformableDecoder, best_positions
from edet.ops.boxes import take
from edet.structures import Batch

_STRIDES = (8, 16, 32)


class RtBackboneConfig(DetrBackboneConfig):
    name: str = "resnet50d.ra2_in1k"
    frozen_stride: int = Field(default=0, ge=0)


class RtPostprocessConfig(PostprocessConfig):
    max_detections: PositiveInt = 300


class RtDetrConfig(SetDetectorConfig):
    ORIGINAL_HEAD: ClassVar[str] = "varifocal"
    ARCHITECTURE: ClassVar[dict[str, Any]] = {
        **SetDetectorConfig.ARCHITECTURE,
        **dict.fromkeys(("encoder_width", "fusion_width", "points", "first_shortcut"), True),
    }

    detector: Literal["rt_detr"] = "rt_detr"
    backbone: RtBackboneConfig = RtBackboneConfig()
    first_shortcut: bool = False  # the published ResNet-18 and -34 project their first block's shortcut; timm's do not
    encoder_layers: PositiveInt = 1
    encoder_width: PositiveInt = Field(default=256, multiple_of=4)
    fusion_width: PositiveInt = 256
    points: PositiveInt = 4
    dropout: float = Field(default=0.0, ge=0, lt=1)
    denoising: DenoisingConfig = DenoisingConfig()
    postprocess: RtPostprocessConfig = RtPostprocessConfig()

    def build(self, classes: tuple[str, ...], load_pretrained: bool = False) -> Detector:
        return RtDetr(self, classes, load_pretrained).train()


class RtDetr(SetDetector):
    MASKS_PADDING = False
    config: RtDetrConfig

    def __init__(self, config: RtDetrConfig, classes: tuple[str, ...], load_pretrained: bool) -> None:
        backbone = Backbone(config.backbone, load_pretrained, _STRIDES, config.first_shortcut)
        super().__init__(config, classes, backbone, shared_heads=False)
        width = config.width
        self.encoder = HybridEncoder(config, backbone.channels, config.encoder_width, config.fusion_width)
        self.proposal_features = nn.Sequential(linear(width, width), nn.LayerNorm(width))
        self.proposal_head = config.head.build(width, classes, 1)
        self.proposal_box_head = config.box_head.build(width, 1, shared=True)
        self.positions = nn.Sequential(linear(4, 2 * width), nn.ReLU(), linear(2 * width, width))
        self.decoder = DeformableDecoder(config, len(_STRIDES), config.points, "look_back")
        self.label_queries = nn.Embedding(len(classes) + 1, width, padding_idx=len(classes))
        self.label_queries.requires_grad_(config.denoising.pairs > 0)

    def encode(self, batch: Batch, grid: Grid) -> Tensor:
        return self.encoder(self.backbone(batch))

    def decode(self, memory: Tensor, grid: Grid, targets: Targets, batch: Batch | None) -> list[Supervised]:
        features, proposals = self._propose(memory, grid)
        queries, references, visible, noisy = features.detach(), proposals.boxes[0].detach(), None, None
        if batch is not None and self.training and self.config.denoising.pairs:
            noisy = noisy_queries(targets, batch, len(self.classes), self.config.denoising)
            visible = noisy.visible(queries.shape[1])
            queries = torch.cat([self.label_queries(noisy.labels), queries], 1)
            references = torch.cat([noisy.boxes, references], 1)

        heads = self.head, self.box_head
        outputs = self.decoder(queries, references, self.positions, visible, memory, grid, *heads)
        first = queries.shape[1] - features.shape[1]
        sets = [
            Supervised("", outputs.queries(slice(first, None)), targets, *heads),
            Supervised("proposal_", proposals, targets, self.proposal_head, self.proposal_box_head),
        ]
        if noisy is not None:
            own_slots = torch.arange(first, device=memory.device).masked_fill(~noisy.targets.mask, -1)
            denoised = outputs.queries(slice(first))
            sets.append(Supervised("denoising_", denoised, noisy.targets, *heads, own_slots, noisy.groups, noisy.used))
        return sets

    def _propose(self, memory: Tensor, grid: Grid) -> tuple[Tensor, Outputs]:
        """The best positions' features [B, Q, D] and predictions. Only those have a loss, or need a gradient."""
        priors, usable = grid.priors()
        memory = memory * usable
        with torch.no_grad():
            probabilities = self.proposal_head.probabilities(self.proposal_head(self.proposal_features(memory)))
        best = best_positions(probabilities, self.config.queries)
        features = self.proposal_features(take(memory, best))
        deltas, spread = self.proposal_box_head(features)
        return features, Outputs.stack([(self.proposal_head(features), (priors[0, best] + deltas).sigmoid(), spread)])

    def _take_classes(
        self, weights: dict[str, Tensor], classes: tuple[str, ...], config: SetDetectorConfig, sources: list[int]
    ) -> None:
        super()._take_classes(weights, classes, config, sources)
        self._convert_head(weights, "proposal_head", config.head, classes, sources)
        if "label_queries.weight" in weights:  # −1 is the padding row, of zeros
            weights["label_queries.weight"] = weights["label_queries.weight"][[*sources, -1]]
