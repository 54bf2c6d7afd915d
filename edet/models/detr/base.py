"""What the three detectors share: settings, heads, the loss, detections, and starting from trained weights."""

import logging
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, SerializeAsAny, field_validator, model_validator
from torch import Tensor, nn

from edet.errors import suggest
from edet.evidential import mutual_information
from edet.labels import UNKNOWN, find_class
from edet.models.backbone import Backbone, BackboneConfig
from edet.models.detector import Detector, DetectorConfig
from edet.models.detr import box_heads, heads
from edet.models.detr.box_heads import point
from edet.models.detr.criterion import Supervised, set_losses
from edet.models.detr.grid import Grid
from edet.models.detr.matcher import MatcherConfig
from edet.models.detr.outputs import Targets
from edet.models.unknowns import flag_uncertain
from edet.ops.boxes import clip, take, to_corners
from edet.settings import Fraction, Settings, parse_method
from edet.structures import Batch, Detections

log = logging.getLogger(__name__)

_CACHE_BYTES = 2 * 2**30  # for a frozen encoder's outputs; images beyond it are encoded each time


class DetrBackboneConfig(BackboneConfig):
    frozen_stride: int = Field(default=4, ge=0)


class PostprocessConfig(Settings):
    score_floor: Fraction = 0.0
    max_detections: PositiveInt = 100
    unknown_threshold: Fraction = 1.0  # a detection with u above it is unknown


class SetDetectorConfig(DetectorConfig):
    ORIGINAL_HEAD: ClassVar[str]
    ARCHITECTURE: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("width", "attention_heads", "encoder_layers", "decoder_layers", "queries"), True),
        **dict.fromkeys(("encoder_hidden", "decoder_hidden"), True),
        "backbone": {"name", "options"},
    }

    class_map: dict[str, str] = Field(default_factory=dict)  # a class of the data: the class of `weights` it continues
    backbone: DetrBackboneConfig = DetrBackboneConfig()
    backbone_rate: PositiveFloat = 0.1  # its share of train.learning_rate
    frozen_encoder: bool = False  # trains the decoder and heads alone, and encodes each image only once
    width: PositiveInt = Field(default=256, multiple_of=4)
    attention_heads: PositiveInt = 8
    encoder_layers: PositiveInt = 6
    encoder_hidden: PositiveInt = 1024
    decoder_layers: PositiveInt = 6
    decoder_hidden: PositiveInt = 1024
    queries: PositiveInt = 300
    dropout: float = Field(default=0.1, ge=0, lt=1)
    head: SerializeAsAny[heads.ClassHeadConfig] = Field(default={}, validate_default=True)
    box_head: SerializeAsAny[point.Config] = Field(default={}, validate_default=True)
    matcher: MatcherConfig = MatcherConfig()
    postprocess: PostprocessConfig = PostprocessConfig()

    @field_validator("head", mode="before")
    @classmethod
    def _parse_head(cls, values: Any) -> Any:
        return parse_method(values, heads.__name__, cls.ORIGINAL_HEAD)

    @field_validator("box_head", mode="before")
    @classmethod
    def _parse_box_head(cls, values: Any) -> Any:
        return parse_method(values, box_heads.__name__, "point")

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        for key in ("width", "encoder_width"):
            if (width := getattr(self, key, 0)) % self.attention_heads:
                raise ValueError(f"{key}={width} is not a multiple of attention_heads={self.attention_heads}")
        return self

    @property
    def score_floor(self) -> float:
        return self.postprocess.score_floor

    @property
    def says_unknown(self) -> bool:
        return self.postprocess.unknown_threshold < 1

    def without_thresholds(self) -> Self:
        return self.model_copy(update={"postprocess": self.postprocess.model_copy(update={"unknown_threshold": 1.0})})

    @property
    def last_stride(self) -> int:
        """32, unless the backbone's last stage is dilated."""
        return 16 if self.backbone.options.get("output_stride") == 16 else 32


class SetDetector(Detector):
    """A subclass gives `encode` and `decode`. All that `encode` trains lies in `backbone` and `encoder`."""

    MASKS_PADDING: ClassVar[bool] = True
    ONE_CLASS_A_QUERY: ClassVar[bool] = False
    encoder: nn.Module

    def __init__(
        self, config: SetDetectorConfig, classes: tuple[str, ...], backbone: Backbone, shared_heads: bool
    ) -> None:
        super().__init__(classes)
        self.config, self.backbone, self.strides = config, backbone, backbone.strides
        self.head = config.head.build(config.width, classes, 1 if shared_heads else config.decoder_layers)
        self.box_head = config.box_head.build(config.width, config.decoder_layers, shared_heads)
        self._encoded: dict[str, Tensor] = {}
        self._encoded_bytes = 0

    @abstractmethod
    def encode(self, batch: Batch, grid: Grid) -> Tensor:
        """[B, P, D]"""

    @abstractmethod
    def decode(self, memory: Tensor, grid: Grid, targets: Targets, batch: Batch | None) -> list[Supervised]:
        """The decoder's predictions first. Given the `batch`, also those that only training needs."""

    def loss(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        grid = Grid.of(batch, self.strides, self.MASKS_PADDING)
        memory = self._encode_once(batch) if self.config.frozen_encoder else self.encode(batch, grid)
        sets = self.decode(memory, grid, Targets.of(batch, self._frames(batch)), batch)
        with torch.autocast(memory.device.type, enabled=False):
            return set_losses(sets, batch, self.config.matcher, progress)

    def outputs(self, batch: Batch) -> Supervised:
        """The decoder's raw predictions."""
        grid = Grid.of(batch, self.strides, self.MASKS_PADDING)
        return self.decode(self.encode(batch, grid), grid, Targets.of(batch, self._frames(batch)), None)[0]

    def detect(self, batch: Batch) -> tuple[Detections, Tensor]:
        outputs, frames = self.outputs(batch).outputs, self._frames(batch)[:, None]
        by_layer = self.head.probabilities(outputs.logits)
        queries, labels, scores = self._best_pairs(self.head.scores(outputs.logits[-1]))
        per_class = (*self.head.uncertainties(outputs.logits[-1]), mutual_information(by_layer))
        boxes = take(outputs.boxes[-1], queries)
        spread = self.box_head.describe(boxes, take(outputs.spreads[-1], queries))
        uncertainty, aleatoric, epistemic = (
            take(v.flatten(1), queries * len(self.classes) + labels) for v in per_class
        )
        found = Detections(
            *(clip(to_corners(boxes) * frames, batch.sizes), scores, labels, uncertainty, aleatoric, epistemic),
            classes=self.classes,
            box_spread=spread and spread.scaled(frames),
        )
        reported = scores >= self.config.score_floor
        if self.config.says_unknown:
            return flag_uncertain(found, reported, self.config.postprocess.unknown_threshold)
        return found, reported

    def _best_pairs(self, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, Q, K] to the queries, labels and scores [B, N] of the detections, by falling score."""
        most = self.config.postprocess.max_detections
        if self.ONE_CLASS_A_QUERY:
            best, labels = probabilities.max(-1)
            scores, queries = best.topk(min(most, best.shape[1]))
            return queries, take(labels, queries), scores
        scores, pairs = probabilities.flatten(1).topk(min(most, probabilities.shape[1] * len(self.classes)))
        return pairs // len(self.classes), pairs % len(self.classes), scores

    def _frames(self, batch: Batch) -> Tensor:
        """[B, 4]: the width and height, twice, that boxes are fractions of."""
        if self.MASKS_PADDING:
            return batch.sizes.flip(1).repeat(1, 2).float()
        height, width = (torch.full_like(batch.sizes[:, 0], side) for side in batch.images.shape[2:])
        return torch.stack([width, height, width, height], 1).float()

    @torch.no_grad()
    def _encode_once(self, batch: Batch) -> Tensor:
        """Image by image, so that rounding does not depend on which others were met before a resume."""
        memories = []
        for row, view in enumerate(batch.views):
            memory = self._encoded.get(view)
            if memory is None:
                image = batch[row : row + 1]
                memory = self.encode(image, Grid.of(image, self.strides, self.MASKS_PADDING))
                if view and self._encoded_bytes + memory.nbytes <= _CACHE_BYTES:
                    self._encoded[view] = memory
                    self._encoded_bytes += memory.nbytes
            memories.append(memory)
        return torch.cat(memories)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.frozen_encoder:
            for part in (self.backbone, self.encoder):
                part.eval().requires_grad_(False)
        return self

    def learning_rate_share(self, name: str) -> float:
        return self.config.backbone_rate if name.startswith("backbone.") else 1.0

    def start_from(self, weights: dict[str, Tensor], classes: tuple[str, ...], config: DetectorConfig) -> None:
        """Everything must fit exactly, but for what belongs to a class and a box spread that one side lacks."""
        assert isinstance(config, SetDetectorConfig)
        for ours, theirs in self.config.class_map.items():
            if find_class(ours, self.classes) == UNKNOWN:
                log.warning("model.class_map: the data has no class '%s'. %s", ours, suggest(ours, self.classes))
            elif find_class(theirs, classes) == UNKNOWN:
                log.warning("model.class_map: model.weights has no class '%s'. %s", theirs, suggest(theirs, classes))
        sources = [self._source_class(name, classes) for name in self.classes]
        if fresh := [name for name, source in zip(self.classes, sources, strict=True) if source == UNKNOWN]:
            log.warning(
                "model.weights has no class for %s, so they start untrained. model.class_map can name one for each.",
                ", ".join(fresh),
            )
        weights = dict(weights)
        self._take_classes(weights, classes, config, sources)
        if config.box_head.name != self.config.box_head.name:
            weights = {key: value for key, value in weights.items() if "box_head.spreads." not in key}
            weights |= {key: value for key, value in self.state_dict().items() if "box_head.spreads." in key}
        self.load_state_dict(weights)

    def _source_class(self, name: str, classes: tuple[str, ...]) -> int:
        mapped = [source for key, source in self.config.class_map.items() if find_class(key, (name,)) == 0]
        return next((index for other in (*mapped, name) if (index := find_class(other, classes)) != UNKNOWN), UNKNOWN)

    def _take_classes(
        self, weights: dict[str, Tensor], classes: tuple[str, ...], config: SetDetectorConfig, sources: list[int]
    ) -> None:
        """Rewrites the entries of `weights` that have a row for each of the earlier `classes`."""
        self._convert_head(weights, "head", config.head, classes, sources)

    def _convert_head(
        self,
        weights: dict[str, Tensor],
        name: str,
        method: heads.ClassHeadConfig,
        classes: tuple[str, ...],
        sources: list[int],
    ) -> None:
        ours, prefix = getattr(self, name), f"{name}."
        earlier = method.build(self.config.width, classes, len(ours.layers))
        earlier.load_state_dict({k.removeprefix(prefix): weights.pop(k) for k in list(weights) if k.startswith(prefix)})
        ours.take_classes(earlier, sources)
        weights |= ours.state_dict(prefix=prefix)
