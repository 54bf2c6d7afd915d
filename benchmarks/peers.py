"""The peers' side: Faster R-CNN in torchvision and detectron2, and transformers' DETRs, with their original heads.

They get the same precision, channels-last tensors and a fused optimiser.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import LEARNING_RATE, Work, Workload
from edet.engine.devices import autocast
from edet.models.rcnn.faster_rcnn import FasterRcnnConfig
from edet.ops.boxes import to_centres

# The model, its loss on images [B, 3, H, W] in [0, 1], and its final boxes for them.
Peer = tuple[nn.Module, Callable[[Tensor], Tensor], Callable[[Tensor], object]]


def peers_of(load: Workload) -> list[str]:
    return ["torchvision", *["detectron2"] * bool(find_spec("detectron2"))] if load.is_rcnn else ["transformers"]


def prepare(name: str, load: Workload) -> Work:
    pixels, boxes, labels = load.data()
    build = {"torchvision": _torchvision, "detectron2": _detectron2, "transformers": _transformers}[name]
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
    clip_norm = load.config.train.clip_norm
    optimizer = (
        torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9, weight_decay=1e-4, fused=True)
        if load.is_rcnn
        else torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
    )
    scaler = torch.amp.GradScaler(load.device.type, enabled=load.dtype == torch.float16)

    def step() -> None:
        with autocast(load.device, load.dtype):
            total = loss(images())
        scaler.scale(total).backward()
        if clip_norm is not None:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def _rcnn_settings(load: Workload) -> tuple[FasterRcnnConfig, int]:
    """With the ResNet's depth."""
    settings = load.config.model
    assert isinstance(settings, FasterRcnnConfig)
    return settings, int(settings.backbone.name.split(".")[0].removeprefix("resnet"))


def _torchvision(load: Workload, boxes: Tensor, labels: Tensor) -> Peer:
    """It keeps its one box tower, where edet has two."""
    from torchvision.models import get_model
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
    from torchvision.ops import FrozenBatchNorm2d

    settings, depth = _rcnn_settings(load)
    rpn, roi, trunk = settings.rpn, settings.roi, get_model(f"resnet{depth}", norm_layer=FrozenBatchNorm2d)
    _quieten(trunk, "bn2.weight" if depth < 50 else "bn3.weight")
    for early in (trunk.conv1, trunk.layer1):
        early.requires_grad_(not settings.backbone.frozen_stride)
    channels = [trunk.inplanes // share for share in (8, 4, 2, 1)]
    model = FasterRCNN(
        BackboneWithFPN(trunk, {f"layer{n + 1}": str(n) for n in range(4)}, channels, settings.fpn_width),
        min_size=min(load.size),
        max_size=max(load.size),
        rpn_pre_nms_top_n_train=rpn.train_candidates,
        rpn_pre_nms_top_n_test=rpn.test_candidates,
        rpn_post_nms_top_n_train=rpn.proposals,
        rpn_post_nms_top_n_test=rpn.proposals,
        box_head=TwoMLPHead(settings.fpn_width * roi.pool_size**2, roi.tower_width),
        box_predictor=FastRCNNPredictor(roi.tower_width, load.num_classes + 1),
        box_batch_size_per_image=roi.samples,
    )
    targets = [{"boxes": own, "labels": kinds + 1} for own, kinds in zip(boxes, labels, strict=True)]

    def loss(images: Tensor) -> Tensor:
        return torch.stack(list(model(list(images), targets).values())).sum()

    return model, loss, lambda images: model(list(images))


def _detectron2(load: Workload, boxes: Tensor, labels: Tensor) -> Peer:
    """It keeps its one box tower too."""
    from detectron2 import model_zoo
    from detectron2.modeling import build_model
    from detectron2.structures import Boxes, Instances
    from detectron2.utils.events import EventStorage

    settings, depth = _rcnn_settings(load)
    rpn, roi, config = settings.rpn, settings.roi, model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    changes = {
        "DEVICE": str(load.device),
        "PIXEL_MEAN": [0.5] * 3,
        "BACKBONE.FREEZE_AT": 2 if settings.backbone.frozen_stride else 0,
        "RESNETS.DEPTH": depth,
        "RESNETS.RES2_OUT_CHANNELS": 64 if depth < 50 else 256,
        "RESNETS.STRIDE_IN_1X1": False,
        "FPN.OUT_CHANNELS": settings.fpn_width,
        "ANCHOR_GENERATOR.SIZES": [[rpn.smallest_anchor * 2**level] for level in range(5)],
        "RPN.PRE_NMS_TOPK_TRAIN": rpn.train_candidates,
        "RPN.PRE_NMS_TOPK_TEST": rpn.test_candidates,
        "RPN.POST_NMS_TOPK_TRAIN": rpn.proposals,
        "RPN.POST_NMS_TOPK_TEST": rpn.proposals,
        "ROI_HEADS.NUM_CLASSES": load.num_classes,
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": roi.samples,
        "ROI_BOX_HEAD.FC_DIM": roi.tower_width,
        "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    }
    config.merge_from_list([part for key, value in changes.items() for part in (f"MODEL.{key}", value)])
    model = build_model(config)
    _quieten(model, "conv2.norm.weight" if depth < 50 else "conv3.norm.weight")
    objects = [
        Instances(load.size, gt_boxes=Boxes(own), gt_classes=kinds) for own, kinds in zip(boxes, labels, strict=True)
    ]

    def run(images: Tensor) -> Any:
        with EventStorage():
            return model([{"image": image, "instances": own} for image, own in zip(images, objects, strict=True)])

    return model, lambda images: torch.stack(list(run(images).values())).sum(), run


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
