"""The peers' side: torchvision's Faster R-CNN and transformers' DETRs, with their original heads.

They get the same precision, channels-last tensors and a fused optimiser. Neither side is compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import LEARNING_RATE, Work, Workload
from edet.engine.devices import autocast
from edet.ops.boxes import to_centres

# The model, its loss on images [B, 3, H, W] in [0, 1], and its final boxes for them.
Peer = tuple[nn.Module, Callable[[Tensor], Tensor], Callable[[Tensor], object]]


def prepare(load: Workload) -> Work:
    pixels, boxes, labels = load.data()
    build = _torchvision if load.family == "rcnn" else _transformers
    model, loss, detect = build(load, boxes.to(load.device), labels.to(load.device))
    model.to(load.device, memory_format=torch.channels_last).train(load.training)  # type: ignore[call-overload]

    def images() -> Tensor:
        return pixels.to(load.device).permute(0, 3, 1, 2) / 255

    @torch.no_grad()
    def predict() -> object:
        with autocast(load.device, load.dtype):
            return detect(images())

    if not load.training:
        model.requires_grad_(False)
        return predict
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = (
        torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9, weight_decay=1e-4, fused=True)
        if load.family == "rcnn"
        else torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
    )
    scaler = torch.amp.GradScaler(load.device.type, enabled=load.dtype == torch.float16)

    def step() -> None:
        with autocast(load.device, load.dtype):
            total = loss(images())
        scaler.scale(total).backward()
        if load.family != "rcnn":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def _torchvision(load: Workload, boxes: Tensor, labels: Tensor) -> Peer:
    """It keeps its one box tower, where edet has two."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=5)
    _quieten(backbone, "bn3.weight")
    sizes = {"min_size": min(load.size), "max_size": max(load.size)}
    model = FasterRCNN(backbone, load.num_classes + 1, rpn_post_nms_top_n_train=1000, **sizes)
    targets = [{"boxes": own, "labels": kinds + 1} for own, kinds in zip(boxes, labels, strict=True)]

    def loss(images: Tensor) -> Tensor:
        return torch.stack(list(model(list(images), targets).values())).sum()

    return model, loss, lambda images: model(list(images))


def _transformers(load: Workload, boxes: Tensor, labels: Tensor) -> Peer:
    import transformers

    name = {"detr": "Detr", "deformable": "DeformableDetr", "rt": "RTDetr"}[load.family]
    config = getattr(transformers, f"{name}Config")(num_labels=load.num_classes, auxiliary_loss=load.training)
    model = getattr(transformers, f"{name}ForObjectDetection")(config)
    processor = getattr(transformers, f"{name}ImageProcessor")()
    _quieten(model, "layer.2.normalization.weight")
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # gains near 0, as these start, would fill it with slow subnormals
            nn.init.ones_(module.weight)
    if load.frozen_backbone:
        model.model.freeze_backbone()
    fractions = to_centres(boxes / boxes.new_tensor(load.size[::-1] * 2))
    targets = [{"boxes": own, "class_labels": kinds} for own, kinds in zip(fractions, labels, strict=True)]

    def detect(images: Tensor) -> Any:
        return processor.post_process_object_detection(model(images), 0.0, [load.size] * load.images)

    return model, lambda images: model(images, labels=targets).loss, detect


def _quieten(model: nn.Module, last_gain: str) -> None:
    """Starts each residual branch at zero, as timm does. With frozen norms, random activations would explode."""
    for name, tensor in model.state_dict().items():
        if name.endswith(last_gain):
            tensor.zero_()
