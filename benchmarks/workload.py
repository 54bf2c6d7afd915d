"""What both sides of a case are given."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edet.config import Config, load_config

# Each family's experiment, image size, and images in a training step.
FAMILIES = {
    "rcnn": ("eod_voc", (608, 800), 2),
    "detr": ("edetr_kitti", (384, 1248), 2),
    "deformable": ("edetr_deformable_kitti", (384, 1248), 2),
    "rt": ("edetr_rt_kitti", (384, 1248), 2),
    "small": ("eod_voc_small", (256, 320), 8),
}
CASES = tuple(f"{family}-{task}" for family in FAMILIES for task in ("train", "predict"))
DEFAULT_CASES = tuple(case for case in CASES if not case.startswith("small"))
LEARNING_RATE = 1e-7  # the weights are random, and must stay as they are for every repeat to do the same work

Work = Callable[[], object]

_OBJECTS = 7  # an image, as in COCO and about as in KITTI


@dataclass(frozen=True)
class Workload:
    family: str
    training: bool
    size: tuple[int, int]  # height and width
    images: int
    device: torch.device
    dtype: torch.dtype

    @property
    def config(self) -> Config:
        overrides = [f"train.batch_size={self.images}", f"train.learning_rate={LEARNING_RATE}"]
        frozen = ["model.backbone.frozen_stride=32"] * self.frozen_backbone
        return load_config(FAMILIES[self.family][0], overrides + frozen)

    @property
    def is_rcnn(self) -> bool:
        return self.family in ("rcnn", "small")

    @property
    def num_classes(self) -> int:
        return 20 if self.is_rcnn else 3

    @property
    def frozen_backbone(self) -> bool:
        return self.family in ("detr", "deformable")

    def data(self) -> tuple[Tensor, Tensor, Tensor]:
        """On the host: uint8 pixels [B, H, W, 3], boxes [B, G, 4] in pixels, and labels [B, G]."""
        random = torch.Generator().manual_seed(0)
        pixels = torch.randint(256, (self.images, *self.size, 3), generator=random, dtype=torch.uint8)
        corners, sides = torch.rand(2, self.images, _OBJECTS, 2, generator=random)
        boxes = torch.cat([0.6 * corners, 0.6 * corners + 0.05 + 0.35 * sides], -1) * torch.tensor(self.size[::-1] * 2)
        return pixels, boxes, torch.randint(self.num_classes, (self.images, _OBJECTS), generator=random)
