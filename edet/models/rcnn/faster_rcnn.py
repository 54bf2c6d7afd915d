"""The detector: backbone, pyramid, proposals, and separate towers for class and box."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny
from torch import Tensor, nn

from edet.evidential import Float32Linear
from edet.labels import UNKNOWN
from edet.models.backbone import STRIDES, Backbone, BackboneConfig
from edet.models.detector import Detector, DetectorConfig
from edet.models.layers import fan_in_initialized
from edet.models.rcnn.discriminant import LEVELS, Discriminant, DiscriminantConfig
from edet.models.rcnn.fpn import FeaturePyramid
from edet.models.rcnn.heads import HeadConfig, parse_head_config
from edet.models.rcnn.postprocess import PostprocessConfig, select_detections
from edet.models.rcnn.rois import RoiConfig, SampledRois, sample_rois
from edet.models.rcnn.rpn import RegionProposalNetwork, RpnConfig
from edet.models.rcnn.spread import BoxHeadConfig, SpreadHead
from edet.ops.boxes import clip, decode, encode, has_area
from edet.ops.pyramid import Pyramid
from edet.structures import Batch, Detections

log = logging.getLogger(__name__)

_DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


class FasterRcnnConfig(DetectorConfig):
    detector: Literal["faster_rcnn"] = "faster_rcnn"
    backbone: BackboneConfig = BackboneConfig()
    fpn_width: PositiveInt = 256
    rpn: RpnConfig = RpnConfig()
    roi: RoiConfig = RoiConfig()
    head: Annotated[SerializeAsAny[HeadConfig], BeforeValidator(parse_head_config)] = Field(
        default_factory=lambda: parse_head_config({})
    )
    box_head: BoxHeadConfig = BoxHeadConfig()
    discriminant: DiscriminantConfig | None = None
    postprocess: PostprocessConfig = PostprocessConfig()

    def build(self, classes: tuple[str, ...], load_pretrained: bool = False) -> Detector:
        return FasterRcnn(self, classes, load_pretrained)

    @property
    def score_floor(self) -> float:
        return self.postprocess.score_floor

    @property
    def needs_fitting(self) -> bool:
        return self.head.NEEDS_FITTING

    @property
    def training_images_to_fit(self) -> int:
        return 0 if self.discriminant is None else self.discriminant.images

    @property
    def says_unknown(self) -> bool:
        return self.head.SAYS_UNKNOWN

    def without_thresholds(self) -> Self:
        discriminant = self.discriminant and self.discriminant.model_copy(update={"ramp": None})
        return self.model_copy(update={"head": self.head.without_thresholds(), "discriminant": discriminant})


def _tower(in_features: int, width: int) -> nn.Module:
    first, second = (fan_in_initialized(nn.Linear(inputs, width)) for inputs in (in_features, width))
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


class FasterRcnn(Detector):
    def __init__(self, config: FasterRcnnConfig, classes: tuple[str, ...], load_pretrained: bool) -> None:
        super().__init__(classes)
        self.config = config
        self.backbone = Backbone(config.backbone, load_pretrained)
        self.fpn = FeaturePyramid(self.backbone.channels, config.fpn_width)
        self.rpn = RegionProposalNetwork(config.rpn, config.fpn_width)
        pooled_width, width = config.fpn_width * config.roi.pool_size**2, config.roi.tower_width
        self.class_tower = _tower(pooled_width, width)
        self.box_tower = _tower(pooled_width, width)
        self.box_deltas = Float32Linear(width, 4, std=0.001)  # one box for all classes, unknown included
        self.head = config.head.build(width, len(classes))
        self.spread = SpreadHead(config.box_head, width) if config.box_head.name == "nig" else None
        self.discriminant = (
            None
            if config.discriminant is None
            else Discriminant(config.discriminant, self.backbone.channels, len(classes))
        )

    def loss(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        pyramid, rois, pooled = self._sample(batch)
        first = (slice(None), slice(rois.foreground_slots))  # only foreground has a box loss
        box_features = self.box_tower(pooled[first])
        deltas = self.box_deltas(box_features)
        box_error = (deltas - encode(rois.objects[first], rois.boxes[first], _DELTA_WEIGHTS)).abs().sum(-1)
        terms = {
            **self.rpn.loss(pyramid, batch),
            "box": rois.mean(box_error * rois.foreground[first]),
            **self.head.loss(self.class_tower(pooled), rois, progress),
        }
        if self.spread is not None:
            boxes = clip(decode(deltas, rois.boxes[first], _DELTA_WEIGHTS), batch.sizes)
            terms["nig"] = self.spread.loss(box_features, boxes, rois)
        return terms

    def detect(self, batch: Batch) -> tuple[Detections, Tensor]:
        maps = self.backbone(batch)
        pyramid, maps = self.fpn(maps), maps[-LEVELS:]
        proposals = self.rpn.propose(pyramid, batch.sizes, self.config.rpn.test_candidates)
        pooled = self._pool(pyramid, proposals.boxes)
        del pyramid  # the largest tensors here
        scores = self.head.score(self.class_tower(pooled))
        if power := self.config.postprocess.objectness_power:
            quality = proposals.objectness.sigmoid() ** power
            scores = replace(scores, known=scores.known * quality[..., None], unknown=scores.unknown * quality)
        # Most RoIs are plain background, and need no box.
        wanted = proposals.filled & ((scores.known.amax(-1) > self.config.score_floor) | scores.discovered)
        if torch.compiler.is_exporting():
            features = self.box_tower(pooled)
        else:
            chosen = self.box_tower(pooled[wanted])
            features = chosen.new_zeros(*wanted.shape, chosen.shape[1]).index_put_((wanted,), chosen)
        boxes = clip(decode(self.box_deltas(features), proposals.boxes, _DELTA_WEIGHTS), batch.sizes)
        if self.discriminant is not None:
            scores = self.discriminant.rescore(scores, maps, boxes, batch.sizes)
        spread = None if self.spread is None else self.spread.describe(features, boxes)
        return select_detections(boxes, wanted & has_area(boxes), scores, self.config.postprocess, self.classes, spread)

    def finish_step(self) -> None:
        self.head.finish_step()

    def fit(self, batches: Iterable[Batch]) -> None:
        self.head.fit((self.class_tower(pooled), rois) for _, rois, pooled in map(self._sample, batches))

    def fit_on_training_images(self, batches: Iterable[Batch]) -> None:
        discriminant = self.discriminant
        assert discriminant is not None

        def objects(batch: Batch) -> tuple[Tensor, Tensor]:
            known = batch.mask & (batch.labels != UNKNOWN)
            return discriminant.features(self.backbone(batch), batch.boxes, batch.sizes)[known], batch.labels[known]

        discriminant.fit(map(objects, batches))

    def start_from(self, weights: dict[str, Tensor], classes: tuple[str, ...], config: DetectorConfig) -> None:
        # The body must fit exactly. The head keeps what still means the same and has the same shape.
        head = {key: value for key, value in self.state_dict().items() if key.startswith("head.")}
        fitting = {key for key in head if key in weights and weights[key].shape == head[key].shape}
        kept = fitting if classes == self.classes else set()
        if fresh := [key for key in head if key not in kept]:
            log.info("The classes or the head differ from model.weights, so these start afresh: %s", ", ".join(fresh))
        optional = ("head.", "spread.", "discriminant.")
        loaded = {key: value for key, value in weights.items() if key in kept or not key.startswith(optional)}
        spread = {key: weights.get(key, value) for key, value in self.state_dict().items() if key.startswith("spread.")}
        # An earlier fit would not suit the backbone once that trains.
        unfitted = {key: value for key, value in self.state_dict().items() if key.startswith("discriminant.")}
        self.load_state_dict(head | loaded | spread | unfitted)

    def _sample(self, batch: Batch) -> tuple[Pyramid, SampledRois, Tensor]:
        """The pyramid, labelled RoIs, and their pooled features."""
        pyramid = self.fpn(self.backbone(batch))
        proposals = self.rpn.propose(pyramid, batch.sizes, self.config.rpn.train_candidates)
        rois = sample_rois(proposals, batch, self.config.roi, background=len(self.classes))
        return pyramid, rois, self._pool(pyramid, rois.boxes)

    def _pool(self, pyramid: Pyramid, boxes: Tensor) -> Tensor:
        """boxes [B, R, 4] to [B, R, size² × width], from P2–P5."""
        return pyramid.roi_align(boxes, self.config.roi.pool_size, levels=len(STRIDES)).flatten(2)
