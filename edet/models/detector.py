"""All that the engine knows about a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from edet.settings import Settings
from edet.structures import Batch, Detections


class Detector(nn.Module, ABC):
    def __init__(self, classes: tuple[str, ...]) -> None:
        super().__init__()
        self.classes = classes

    @abstractmethod
    def loss(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Weighted scalar terms whose sum is minimised; `progress` runs from 0 to 1 over training.

        Each term is a mean over the batch's images, so that a global batch can be split in any way among
        ranks and accumulation passes. Every trainable parameter gets a gradient, objects or none.
        """

    @abstractmethod
    def detect(self, batch: Batch) -> tuple[Detections, Tensor]:
        """Fields [B, N, ...] by falling score, in the pixels of the batch, and bool [B, N]: which are reported."""

    def predict(self, batch: Batch) -> list[Detections]:
        """Each image's detections, on the CPU."""
        found, reported = self.detect(batch)
        return [image[rows] for image, rows in zip(found.to("cpu").unbind(), reported.cpu(), strict=True)]

    @abstractmethod
    def start_from(self, weights: dict[str, Tensor], classes: tuple[str, ...], config: DetectorConfig) -> None:
        """Loads the weights of this kind of detector, trained on `classes` under `config`, to fine-tune it."""

    def finish_step(self) -> None:
        """Updates state that gradients do not. Called on every rank after each optimiser step."""

    def fit(self, batches: Iterable[Batch]) -> None:
        """If its configuration `needs_fitting`, called once after training. Unknown objects have the label −1."""

    def fit_on_training_images(self, batches: Iterable[Batch]) -> None:
        """Likewise, if it has `training_images_to_fit`."""

    def learning_rate_share(self, name: str) -> float:
        """What the parameter `name` multiplies the learning rate by."""
        return 1.0


class DetectorConfig(Settings, ABC):
    CANVAS_MULTIPLE: ClassVar[int] = 32  # what the sides of a padded batch must be multiples of
    ARCHITECTURE: ClassVar[dict[str, Any]] = {}  # the keys that follow `weights` unless they are set

    detector: str
    weights: str | None = None  # a hub id, a folder of published weights, or an earlier run, to fine-tune

    @abstractmethod
    def build(self, classes: tuple[str, ...], load_pretrained: bool = False) -> Detector: ...

    @property
    @abstractmethod
    def score_floor(self) -> float:
        """The lowest score that a detection can have."""

    @property
    def needs_fitting(self) -> bool:
        return False

    @property
    def training_images_to_fit(self) -> int:
        """At most."""
        return 0

    @property
    def says_unknown(self) -> bool:
        return False

    def without_thresholds(self) -> Self:
        """For the same weights, with no known detection rejected and no unknown one withheld: a calibration decides."""
        return self
