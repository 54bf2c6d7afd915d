"""All that the engine knows about a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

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
    def predict(self, batch: Batch) -> list[Detections]:
        """Each image's detections, in the pixels of the batch."""

    @abstractmethod
    def finish_step(self) -> None:
        """Updates state that gradients do not. Called on every rank after each optimiser step."""

    @abstractmethod
    def start_from(self, weights: dict[str, Tensor], classes: tuple[str, ...]) -> None:
        """Loads the weights of a model that was trained on `classes`, to fine-tune it."""
