"""The DETRs' own box head: a point estimate, trained by L1 and GIoU. Other box heads build on it."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from edet.evidential import Float32Linear
from edet.ops.boxes import overlaps, to_corners
from edet.settings import Settings
from edet.structures import BoxSpread


class Config(Settings):
    name: str
    l1_weight: NonNegativeFloat = 5.0
    giou_weight: NonNegativeFloat = 2.0

    def build(self, width: int, layers: int, shared: bool) -> BoxHead:
        return BoxHead(self, width, layers, shared)


class BoxHead(nn.Module):
    def __init__(self, config: Config, width: int, layers: int, shared: bool) -> None:
        super().__init__()
        self.config = config
        count, std = 1 if shared else layers, width**-0.5
        self.towers = nn.ModuleList(
            nn.Sequential(Float32Linear(width, width, std), nn.ReLU(), Float32Linear(width, width, std), nn.ReLU())
            for _ in range(count)
        )
        self.deltas = nn.ModuleList(Float32Linear(width, 4) for _ in range(count))

    def forward(self, features: Tensor, layer: int = 0) -> tuple[Tensor, Tensor]:
        """[..., D] to what this layer adds to the box's logits [..., 4] and to its spread [..., S]."""
        hidden = self.towers[layer % len(self.towers)](features)
        return self.deltas[layer % len(self.deltas)](hidden), self.spread_change(hidden, layer)

    def spread_change(self, hidden: Tensor, layer: int) -> Tensor:
        return hidden[..., :0]

    def losses(self, boxes: Tensor, spreads: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Weighted terms [...] for boxes and their targets [..., 4]."""
        _, giou = overlaps(to_corners(boxes), to_corners(targets))
        l1 = (boxes - targets).abs().sum(-1)
        return {"l1": self.config.l1_weight * l1, "giou": self.config.giou_weight * (1 - giou)}

    def describe(self, boxes: Tensor, spreads: Tensor) -> BoxSpread | None:
        """How sure the head is of boxes [..., 4], in their units, if it says."""
        return None
