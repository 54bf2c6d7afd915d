"""Any timm feature extractor, as maps at the strides that a detector asks for."""

import math

import timm
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from timm.layers import freeze_batch_norm_2d
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from edet.errors import EdetError
from edet.models.resnet import fold_norms
from edet.settings import Settings
from edet.structures import Batch

STRIDES = (4, 8, 16, 32)


class BackboneConfig(Settings):
    name: str = "resnet50.tv_in1k"
    pretrained: bool = True
    frozen_norms: bool = True
    frozen_stride: NonNegativeInt = 0  # layers up to this stride do not train: 4 is the stem and first stage
    options: dict[str, bool | int | float | list[int]] = Field(default_factory=dict)  # passed to timm.create_model


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        config: BackboneConfig,
        load_pretrained: bool,
        strides: tuple[int, ...] = STRIDES,
        first_shortcut: bool = False,
    ) -> None:
        """`first_shortcut` gives a ResNet's first block a projected shortcut."""
        super().__init__()
        self.strides = strides
        self.trunk = _create(config, pretrained=config.pretrained and load_pretrained)
        statistics = timm.data.resolve_model_data_config(self.trunk)
        self.register_buffer("mean", 255 * torch.tensor(statistics["mean"]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(statistics["std"]).view(3, 1, 1))

        info = self.trunk.feature_info
        assert isinstance(info, timm.models.FeatureInfo)
        self.reductions: list[int] = info.get("reduction")
        self.channels: list[int] = [info.get("num_chs")[self._tap(stride)] for stride in strides]

        if first_shortcut:
            _project_first_shortcut(self.trunk)
        if config.frozen_norms:
            fold_norms(self.trunk)
            freeze_batch_norm_2d(self.trunk)
        self._freeze_layers(config)

    def forward(self, batch: Batch) -> list[Tensor]:
        """One [B, C, H / stride, W / stride] per stride, with sides rounded up."""
        height, width = batch.images.shape[2:]
        rows = torch.arange(height, device=self.mean.device)[:, None] < batch.sizes[:, 0, None, None, None]
        columns = torch.arange(width, device=self.mean.device) < batch.sizes[:, 1, None, None, None]
        pixels = ((batch.images - self.mean) / self.std).masked_fill_(~(rows & columns), 0)
        return self._maps(pixels.contiguous(memory_format=torch.channels_last), self.strides)

    def _tap(self, stride: int) -> int:
        """The deepest map that comes nearest to `stride`. A plain ViT gives its last map to all."""
        return min(reversed(range(len(self.reductions))), key=lambda i: abs(math.log(self.reductions[i] / stride)))

    def _maps(self, pixels: Tensor, strides: tuple[int, ...]) -> list[Tensor]:
        features = self.trunk(pixels)
        maps = []
        for stride in strides:
            level = features[self._tap(stride)]
            if getattr(self.trunk, "output_fmt", None) == "NHWC":
                level = level.permute(0, 3, 1, 2)
            shape = tuple((side + stride - 1) // stride for side in pixels.shape[2:])
            maps.append(level if level.shape[2:] == shape else F.interpolate(level, shape, mode="bilinear"))
        return maps

    @torch.enable_grad()
    def _freeze_layers(self, config: BackboneConfig) -> None:
        """Freezes what feeds the early maps, and what feeds none (DDP needs a gradient for all the rest).

        Autograd says which parameters those are, since every family names its layers differently.
        """
        early = tuple(stride for stride in STRIDES if self.reductions[self._tap(stride)] <= config.frozen_stride)
        self.trunk.eval()
        try:
            maps = self._maps(torch.zeros(1, 3, 64, 96), self.strides + early)
        except (AssertionError, RuntimeError) as error:
            raise EdetError(
                f"The backbone {config.name} does not take images of any size ({error}). Allow that in "
                "model.backbone.options: {dynamic_img_size: true} for a ViT, {strict_img_size: false} for a Swin."
            ) from error
        self.trunk.train()
        trainable = _parameters_behind(maps) - _parameters_behind(maps[len(self.strides) :])
        for parameter in self.trunk.parameters():
            parameter.requires_grad_(parameter in trainable)


def _create(config: BackboneConfig, pretrained: bool) -> nn.Module:
    try:
        return timm.create_model(config.name, pretrained=pretrained, features_only=True, **config.options)  # type: ignore[arg-type]
    except Exception as error:  # timm and the hub client raise many kinds
        what = "backbone and its pretrained weights" if pretrained else "backbone"
        raise EdetError(f"Could not get the timm {what} '{config.name}': {error}") from error


def _parameters_behind(outputs: list[Tensor]) -> set[Tensor]:
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


def _project_first_shortcut(trunk: nn.Module) -> None:
    block = next((module for module in trunk.modules() if isinstance(module, BasicBlock)), None)
    if block is None:
        raise EdetError("model.first_shortcut needs a ResNet of basic blocks, such as resnet18d.")
    conv = nn.Conv2d(block.conv1.in_channels, block.conv2.out_channels, 1, bias=False)
    nn.init.dirac_(conv.weight)
    block.downsample = nn.Sequential(nn.Identity(), conv, nn.BatchNorm2d(conv.out_channels))
