"""Small randomly initialised transformers detectors, saved as the hub keeps them."""

import torch
import transformers as hf

NAMES = {0: "N/A", 1: "person", 2: "bicycle", 3: "car"}
_SHARED = {
    "id2label": NAMES,
    "d_model": 64,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
    "decoder_layers": 3,
    "num_queries": 12,
    "dropout": 0.0,
}


def _resnet(kind, basic, **more):
    sizes = [16, 24, 32, 40] if basic else [32, 48, 64, 80]
    return kind(layer_type="basic" if basic else "bottleneck", depths=[1, 2, 1, 1], hidden_sizes=sizes, **more)


def _deformable(**more):
    settings = {"backbone": "test_resnet", "encoder_layers": 2, "auxiliary_loss": True, "two_stage_num_proposals": 10}
    return hf.DeformableDetrConfig(**_SHARED, **{**settings, "class_cost": 2, **more})


def _rt(basic):
    backbone = _resnet(hf.RTDetrResNetConfig, basic, embedding_size=16, out_indices=[2, 3, 4])
    return hf.RTDetrConfig(
        **_SHARED,
        backbone_config=backbone,
        encoder_in_channels=backbone.hidden_sizes[1:],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        hidden_expansion=0.5 if basic else 1.0,
    )


CONFIGS = {
    "detr": lambda: hf.DetrConfig(**_SHARED, backbone="test_resnet", encoder_layers=2),
    "detr_own_resnet": lambda: hf.DetrConfig(
        **_SHARED, backbone_config=_resnet(hf.ResNetConfig, False, out_features=["stage4"]), encoder_layers=1
    ),
    "deformable": _deformable,
    "deformable_single_scale_dc5": lambda: _deformable(num_feature_levels=1, dilation=True, backbone="resnet18"),
    "deformable_refined": lambda: _deformable(with_box_refine=True),
    "deformable_two_stage": lambda: _deformable(with_box_refine=True, two_stage=True),
    "rt_bottleneck": lambda: _rt(basic=False),
    "rt_basic": lambda: _rt(basic=True),
}


def save_peer(kind, folder):
    """Every tensor is redrawn: zeros and ones, as many start, would hide a wrong name or a wrong formula."""
    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(CONFIGS[kind]()).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim > 1:
                tensor.normal_(std=1 if "embed" in name.split(".")[1] else tensor[0].numel() ** -0.5)
            elif name.endswith(("weight", "running_var")):
                tensor.uniform_(0.7, 1.3)
            else:
                tensor.normal_(std=0.2)
        if kind.startswith("rt"):
            model.model.denoising_class_embed.weight[-1] = 0
    model.save_pretrained(folder)
    return model
