"""Published tensors under edet's names. A name that no rule knows is kept, so that strict loading reports it."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from edet.models.detr.base import SetDetectorConfig
from edet.models.detr.deformable import DeformableDetrConfig

Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

_TRUNK = r"^backbone\.trunk\."
_PART = {"convolution": "conv", "normalization": "bn"}
_DEEP_STEM = {"convolution": ("conv1.0", "conv1.3", "conv1.6"), "normalization": ("conv1.1", "conv1.4", "bn1")}

# Applied in order, each to the result of those before.
_SHARED: Rules = [
    (r"^model\.", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone.trunk."),
    (_TRUNK + r"embedder\.embedder\.(\d)\.(\w+)", lambda m: f"backbone.trunk.{_DEEP_STEM[m[2]][int(m[1])]}"),
    (_TRUNK + r"embedder\.embedder\.(\w+)", lambda m: f"backbone.trunk.{_PART[m[1]]}1"),
    (_TRUNK + r"encoder\.stages\.(\d)\.layers", lambda m: f"backbone.trunk.layer{int(m[1]) + 1}"),
    (r"\.layer\.(\d)\.(convolution|normalization)", lambda m: f".{_PART[m[2]]}{int(m[1]) + 1}"),
    (r"^encoder\.(encoder|aifi)\.0\.", "encoder."),
    (r"^(encoder\.layers\.\d+)\.self_attn", r"\1.attention"),
    (r"^decoder\.layers\.", "decoder."),
    (r"\.self_attn", ".self_attention"),
    (r"\.encoder_attn", ".attention"),
    (r"attention_layer_norm", "attention_norm"),
    (r"\.final_layer_norm", ".output_norm"),
    (r"^((?:encoder|decoder)\..*?)(\.mlp)?\.fc1", r"\1.expand"),
    (r"^((?:encoder|decoder)\..*?)(\.mlp)?\.fc2", r"\1.contract"),
    (r"attention\.q_proj", "attention.query"),
    (r"attention\.k_proj", "attention.key"),
    (r"attention\.(v|value)_proj", "attention.value"),
    (r"attention\.(o|out|output)_proj", "attention.output"),
    (r"\.sampling_offsets", ".offsets"),
    (r"\.attention_weights", ".weights"),
    (r"^query_position_embeddings\.weight", "queries"),
    (r"^(decoder\.)?class_embed", "head.layers"),
    (r"^(decoder\.)?bbox_embed", "box_head"),
]
_PLAIN_SHORTCUTS: Rules = [(r"shortcut\.convolution", "downsample.0"), (r"shortcut\.normalization", "downsample.1")]
_OWN: dict[str, Rules] = {
    "detr": [
        *_PLAIN_SHORTCUTS,
        (r"^input_projection", "encoder.projection"),
        (r"^decoder\.layernorm", "decoder_norm"),
        (r"^class_labels_classifier", "head.layers.0"),
        (r"^bbox_predictor", "box_head.0"),
    ],
    "deformable_detr": [
        *_PLAIN_SHORTCUTS,
        (r"^input_proj", "encoder.projections"),
        (r"^level_embed", "encoder.level_encodings"),
        (r"^enc_output\.", "proposal_features.0."),
        (r"^enc_output_norm", "proposal_features.1"),
        (r"^pos_trans\.", "proposal_queries.0."),
        (r"^pos_trans_norm", "proposal_queries.1"),
    ],
    "rt_detr": [
        (r"shortcut\.(1\.)?convolution", "downsample.1"),
        (r"shortcut\.(1\.)?normalization", "downsample.2"),
        (r"^(en|de)coder_input_proj\.(\d)\.0", r"\1coder_input_proj.\2.conv"),
        (r"^(en|de)coder_input_proj\.(\d)\.1", r"\1coder_input_proj.\2.norm"),
        (r"^encoder_input_proj", "encoder.projections"),
        (r"^decoder_input_proj", "encoder.outputs"),
        (r"\.lateral_convs", ".laterals"),
        (r"\.downsample_convs", ".reductions"),
        (r"\.bottlenecks\.(\d)\.conv1", r".blocks.\1.wide"),
        (r"\.bottlenecks\.(\d)\.conv2", r".blocks.\1.narrow"),
        (r"(_blocks\.\d)\.conv(\d)", lambda m: f"{m[1]}.{('main', 'bypass', 'output')[int(m[2]) - 1]}"),
        (r"\.fpn_blocks", ".top_down"),
        (r"\.pan_blocks", ".bottom_up"),
        (r"^enc_output", "proposal_features"),
        (r"^enc_score_head", "proposal_head.layers.0"),
        (r"^enc_bbox_head", "proposal_box_head.0"),
        (r"^decoder\.query_pos_head\.layers\.(\d)", lambda m: f"positions.{2 * int(m[1])}"),
        (r"^denoising_class_embed", "label_queries"),
    ],
}
_BOX_HEADS: Rules = [
    (r"box_head\.(\d+)\.layers\.2", r"box_head.deltas.\1"),
    (r"box_head\.(\d+)\.layers\.(\d)", lambda m: f"box_head.towers.{m[1]}.{2 * int(m[2])}"),
]


def rename(tensors: dict[str, Tensor], config: SetDetectorConfig, num_classes: int) -> dict[str, Tensor]:
    rules = [*_SHARED, *_OWN[config.detector], *_deformable_heads(config), *_BOX_HEADS]
    renamed: dict[str, Tensor] = {}
    for original, tensor in tensors.items():
        key = original
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        # Older files repeat a shared head under each of its names.
        if not key.endswith("num_batches_tracked") and not renamed.setdefault(key, tensor).equal(tensor):
            raise ValueError(f"{original} differs from another copy of the same layer")
    if isinstance(config, DeformableDetrConfig):
        _complete_deformable_heads(renamed, config)
    if config.detector == "rt_detr":  # absent if it was trained without denoising
        renamed.setdefault("label_queries.weight", torch.zeros(num_classes + 1, config.width))
    return renamed


def _deformable_heads(config: SetDetectorConfig) -> Rules:
    if not isinstance(config, DeformableDetrConfig):
        return []
    head = r"^(head\.layers|box_head)\."
    if not config.refine_boxes:
        return [(head + r"\d+", r"\1.0")]
    return [(head + rf"{config.decoder_layers}\.", r"proposal_\1.0.")]  # the head after the decoder's last


def _complete_deformable_heads(weights: dict[str, Tensor], config: DeformableDetrConfig) -> None:
    # With refinement but one stage, transformers 5 shares the class head among the layers and saves it once.
    first = {key: value for key, value in weights.items() if key.startswith("head.layers.")}
    if config.refine_boxes and all(key.startswith("head.layers.0.") for key in first):
        for layer in range(1, config.decoder_layers):
            weights |= {key.replace(".0.", f".{layer}."): value for key, value in first.items()}
    # The first stage is trained with every object as class 0, so its other rows say nothing.
    weights |= {key: value[:1] for key, value in weights.items() if key.startswith("proposal_head.")}
