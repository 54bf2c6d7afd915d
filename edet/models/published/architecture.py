"""A published config.json and preprocessor_config.json, as edet's settings."""

from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NO_LIMIT = 100_000
# Settings that would change what the model computes without changing its weights' shapes, and what edet builds.
_FIXED: dict[str, Json] = {
    "detr": {"activation_function": "relu", "position_embedding_type": "sine"},
    "deformable_detr": {"activation_function": "relu", "position_embedding_type": "sine"},
    "rt_detr": {
        "activation_function": "silu",
        "encoder_activation_function": "gelu",
        "decoder_activation_function": "relu",
        "encode_proj_layers": [2],
        "feat_strides": [8, 16, 32],
        "num_feature_levels": 3,
        "normalize_before": False,
        "learn_initial_query": False,
        "eval_size": None,
        "positional_encoding_temperature": 10_000,
        "layer_norm_eps": 1e-5,
        "batch_norm_eps": 1e-5,
    },
}
_FIXED_RESNET: Json = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}
_RENAMED = {
    "d_model": "width",
    "decoder_attention_heads": "attention_heads",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "encoder_ffn_dim": "encoder_hidden",
    "decoder_ffn_dim": "decoder_hidden",
    "num_queries": "queries",
    "decoder_n_points": "points",
    "encoder_hidden_dim": "encoder_width",
}


def model_settings(published: Json) -> Json:
    """The `model` section. A key that the file leaves out has the same default there as here."""
    kind = published.get("model_type")
    if kind not in _FIXED:
        raise ValueError(f"its model_type is {kind!r}, and edet builds {', '.join(_FIXED)}")
    heads = published.get("decoder_attention_heads", 8)
    _require(published, {**_FIXED[kind], "encoder_attention_heads": heads})
    settings = {"detector": kind, **{ours: published[key] for key, ours in _RENAMED.items() if key in published}}
    settings["backbone"] = _backbone(published, kind)
    if kind == "deformable_detr":
        settings["levels"] = published.get("num_feature_levels", 4)
        settings["refine_boxes"] = published.get("with_box_refine", False)
        settings["two_stage"] = published.get("two_stage", False)
        if settings["two_stage"]:
            settings["queries"] = published.get("two_stage_num_proposals", 300)
    if kind == "rt_detr":
        settings["fusion_width"] = int(published.get("encoder_hidden_dim", 256) * published.get("hidden_expansion", 1))
        settings["first_shortcut"] = settings["backbone"]["name"] == "resnet18d"
    return settings


def class_names(published: Json) -> tuple[str, ...]:
    names = published.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # the default is not saved
    return tuple(str(names[str(index)]) for index in range(len(names)))


def input_settings(kind: str, preprocessor: Json) -> Json:
    """The `input` section: the model's own test size, and no padding that it was not evaluated with."""
    size = preprocessor.get("size") or ({"height": 640, "width": 640} if kind == "rt_detr" else 800)
    if not isinstance(size, dict):
        size = {"shortest_edge": size, "longest_edge": preprocessor.get("max_size")}
    bucket = 32 if kind == "rt_detr" else 1
    if "height" in size:  # stretched, so the short side alone decides the size
        shape = {"aspect_ratio": size["width"] / size["height"], "test_short_side": min(size["height"], size["width"])}
        return {**shape, "max_long_side": _NO_LIMIT, "bucket": bucket}
    sides = [size[key] for key in ("shortest_edge", "longest_edge", "max_height", "max_width") if size.get(key)]
    longest = max(sides) if len(sides) > 1 else 1333
    return {"test_short_side": min(sides), "max_long_side": longest, "round_down": True, "bucket": bucket}


def pixel_statistics(kind: str, preprocessor: Json) -> Tensor:
    """[2, 3]: the mean and standard deviation that pixels in [0, 1] are normalised by."""
    statistics = preprocessor.get("image_mean", _IMAGENET[0]), preprocessor.get("image_std", _IMAGENET[1])
    if not preprocessor.get("do_normalize", kind != "rt_detr"):
        statistics = 0, 1
    return torch.stack([torch.tensor(values, dtype=torch.float32).expand(3) for values in statistics])


def _backbone(published: Json, kind: str) -> Json:
    nested = published.get("backbone_config") or {}
    family = nested.get("model_type", "rt_detr_resnet" if kind == "rt_detr" else "timm_backbone")
    if family == "timm_backbone":
        dilated = published.get("dilation") or nested.get("output_stride") == 16
        name = nested.get("backbone") or published.get("backbone") or "resnet50"
        if ":" in name or "/" in name:  # timm would fetch from wherever that points
            raise ValueError(f"its backbone {name!r} is not the plain name of a timm model")
        return {"name": name, "options": {"output_stride": 16} if dilated else {}}
    if family not in ("resnet", "rt_detr_resnet"):
        raise ValueError(f"its backbone is a {family}, and edet builds timm models and ResNets")
    _require(nested, _FIXED_RESNET)
    basic = nested.get("layer_type") == "basic"
    channels = [count if basic else count // 4 for count in nested.get("hidden_sizes", (256, 512, 1024, 2048))]
    options = {"layers": nested.get("depths", [3, 4, 6, 3]), "channels": channels}
    name = "resnet18" if basic else "resnet50"
    if family == "resnet":
        return {"name": name, "options": options}
    return {"name": f"{name}d", "options": {**options, "stem_width": nested.get("embedding_size", 64) // 2}}


def _require(published: Json, fixed: Json) -> None:
    for key, value in fixed.items():
        if published.get(key, value) != value:
            raise ValueError(f"its {key} is {published[key]!r}, and edet builds {value!r}")
