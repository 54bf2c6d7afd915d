"""What goes into a detector and what comes out.

Boxes are float `x1 y1 x2 y2` in pixels, 0-based and exclusive.
B images, G object slots an image, N detections.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

UNKNOWN = -1
UNKNOWN_NAME = "unknown"


class _TensorFields:
    """Moves all the tensors of a dataclass together."""

    def _map(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        return replace(self, **{key: change(value) for key, value in vars(self).items() if torch.is_tensor(value)})

    def to(self, device: torch.device | str) -> Self:
        # A copy to the CPU has to block, or the host would read it before it arrives.
        non_blocking = torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))


@dataclass(frozen=True)
class Batch(_TensorFields):
    images: Tensor  # uint8 [B, 3, H, W], padded at the right and bottom
    sizes: Tensor  # [B, 2] height and width before padding
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    mask: Tensor  # bool [B, G], true where the slot holds an object
    seeds: Tensor  # int64 [B], the source of all of a loss's random choices for that image

    def __len__(self) -> int:
        return len(self.images)

    def pin_memory(self) -> Self:
        """Called by the DataLoader."""
        return self._map(Tensor.pin_memory)


@dataclass(frozen=True)
class Detections(_TensorFields):
    """One image's detections, by falling score. Index it like a tensor: `found[found.scores > 0.5]`."""

    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N] in [0, 1]
    labels: Tensor  # [N] indices into `classes`, or -1 for unknown
    uncertainty: Tensor  # [N] u = K / S
    aleatoric: Tensor  # [N] expected entropy of the class, in nats
    epistemic: Tensor  # [N] mutual information between the class and its probabilities, in nats
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Tensor | slice | int | list[int]) -> Self:
        rows = torch.arange(len(self), device=self.scores.device)[index].reshape(-1)  # one index keeps its row
        return self._map(lambda tensor: tensor[rows])

    @property
    def unknown(self) -> Tensor:
        """bool [N]"""
        return self.labels == UNKNOWN

    @property
    def names(self) -> list[str]:
        return [UNKNOWN_NAME if label == UNKNOWN else self.classes[label] for label in self.labels.tolist()]

    def as_dicts(self) -> list[dict[str, Any]]:
        """One JSON-ready object per detection."""
        columns = {
            "box": self.boxes.tolist(),
            "score": self.scores.tolist(),
            "label": self.labels.tolist(),
            "name": self.names,
            "unknown": self.unknown.tolist(),
            "uncertainty": self.uncertainty.tolist(),
            "aleatoric": self.aleatoric.tolist(),
            "epistemic": self.epistemic.tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
