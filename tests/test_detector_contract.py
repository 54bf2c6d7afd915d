"""What the engine relies on, for every detector with every head."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from helpers import DETRS, EVIDENTIAL, TINY, batch_of, torchrun, write_coco

import edet
from edet.config import Config
from edet.engine.run import Run

MODELS = {
    "rcnn-cosine": {**TINY["model"], "head": {"name": "softmax"}},
    "rcnn-linear": {**TINY["model"], "head": {"name": "softmax", "cosine_scale": None}},
    "rcnn-dirichlet": {**TINY["model"], "box_head": {"name": "nig"}},
    **{f"{kind}-original": model for kind, model in DETRS.items()},
    **{f"{kind}-evidential": {**model, **EVIDENTIAL} for kind, model in DETRS.items()},
}
# Any head fits any DETR.
CROSSED = {
    f"{kind}-{head}-{box_head}": {**DETRS[kind], "head": {"name": head}, "box_head": {"name": box_head}}
    for kind, heads in {
        "detr": ("focal", "varifocal", "beta"),
        "deformable_two_stage": ("softmax", "varifocal", "beta"),
        "rt": ("softmax", "focal", "beta"),
    }.items()
    for head, box_head in zip(heads, ("nig", "point", "point"), strict=True)
}
EVERY = MODELS | CROSSED
BOXES, LABELS = [[[5, 5, 30, 40], [30, 20, 60, 60]], [], [[10, 10, 50, 50]]], [[0, 1], [], [2]]


def build(name):
    return Config.model_validate({"model": EVERY[name], "data": {"train": "shapes:train"}}).model.build(("a", "b", "c"))


def with_fixed_norms(model):
    """Live batch norm mixes a batch's images, which the contract allows."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    return model


def write_experiment(path, name, data):
    path.write_text(yaml.safe_dump({**TINY, "model": EVERY[name], "data": {"train": [data]}}))
    return path


@pytest.mark.parametrize("name", EVERY)
def test_losses_are_finite_float32_and_reach_every_parameter(name):
    model, empty, full = build(name), batch_of([[], []], [[], []]), batch_of(BOXES, LABELS)
    dtypes = [None, torch.bfloat16, torch.float16] if name in MODELS else [None]
    for batch, dtype in [(empty, None), *((full, dtype) for dtype in dtypes)]:
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            terms = model.loss(batch, 0.9)
        sum(terms.values()).backward()
        model.finish_step()
        assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
        assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", EVERY)
def test_a_batchs_loss_is_the_mean_of_its_images_whatever_the_object_slots(name):
    model = with_fixed_norms(build(name))
    model.loss(batch_of(BOXES, LABELS), 0.0)
    model.finish_step()  # fills the memory bank
    whole, roomy = model.loss(batch_of(BOXES, LABELS), 0.9), batch_of(BOXES, LABELS, slots=16)
    parts = [model.loss(roomy[i : i + 1], 0.9) for i in range(3)]
    torch.testing.assert_close(
        whole, {term: sum(part[term] for part in parts) / 3 for term in whole}, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize(("name", "term"), [("rcnn-dirichlet", "rpn_objectness"), ("rt-original", "denoising_l1")])
def test_sampling_follows_the_batchs_seeds(name, term):
    model, batch = build(name), batch_of(BOXES, LABELS)
    first, again, other = (model.loss(b, 0.5) for b in (batch, batch, replace(batch, seeds=batch.seeds + 7)))
    assert first == again and first[term] != other[term]


@pytest.mark.parametrize("name", EVERY)
@torch.no_grad()
def test_an_images_detections_do_not_depend_on_its_batch(name):
    model, batch = build(name).eval(), batch_of(BOXES, LABELS)
    together, alone = model.predict(batch)[2], model.predict(batch[2:])[0]
    torch.testing.assert_close(together.scores, alone.scores, atol=1e-4, rtol=0)
    assert together.scores.diff().le(0).all() and together.boxes.ge(0).all() and together.boxes.le(64).all()
    assert (together.box_spread is not None) == (EVERY[name].get("box_head") == {"name": "nig"})
    json.dumps(together.as_dicts(), allow_nan=False)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_overfits_a_few_images_and_survives_save_and_load(name, tmp_path):
    data, rcnn = write_coco(tmp_path / "set", 3), name.startswith("rcnn")
    overrides = [
        *("train.steps=150", "train.batch_size=3", "train.optimizer=adamw", "train.drops=[0.85]"),
        *("train.ema_decay=null", "train.evaluations=0", "model.backbone.frozen_norms=false"),
        *("input.flip=0", "input.train_short_sides=[64]", "runtime.checkpoint_every=150", "runtime.log_every=50"),
        *(["train.learning_rate=0.004"] if rcnn else ["train.learning_rate=0.003", "train.clip_norm=0.1"]),
        *([] if rcnn else ["input.aspect_ratio=1"]),
        *(["model.head.kl_threshold=1000", "model.head.foreground_threshold=1"] if "dirichlet" in name else []),
    ]
    path = write_experiment(tmp_path / "tiny.yaml", name, data)
    # Now and then a start loses an object for good, and rounding decides which. So there is a second try.
    runs = (edet.train(path, [*overrides, f"seed={seed}"], tmp_path / str(seed)) for seed in range(2))
    assert any(edet.evaluate(run, data)[data]["mAP_K"] > 80 for run in runs)


@pytest.mark.slow
def test_two_ranks_with_one_of_them_empty_learn_what_one_rank_does(tmp_path):
    """One launch trains them all, as starting the ranks is most of the time."""
    data = write_coco(tmp_path / "set", 2, empty=[1])
    paths = [write_experiment(tmp_path / f"{name}.yaml", name, data) for name in EVERY]
    overrides = ["train.steps=2", "train.batch_size=2", "train.evaluations=0", "train.ema_decay=null", "train.warmup=0"]
    overrides += ["train.clip_norm=1", "runtime.images_per_pass=1"]  # live batch norms then see one image either way
    result = torchrun(2, Path(__file__).with_name("train_each.py"), json.dumps(overrides), *paths)
    assert result.returncode == 0, result.stderr
    for path in paths:
        alone = Run.open(edet.train(path, overrides, tmp_path / "alone" / path.stem)).load_weights()
        shared = Run.open(path.with_suffix("")).load_weights()
        learnt = [key for key in alone if "running_" not in key and "num_batches" not in key]
        torch.testing.assert_close(
            *({key: weights[key] for key in learnt} for weights in (shared, alone)), atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize("name", MODELS)
def test_a_box_whose_area_overflows_fp16_has_finite_losses(name):
    with torch.autocast("cpu", torch.float16):
        terms = build(name).loss(batch_of([[[10, 10, 310, 310]]], [[0]], side=320), 0.9)
    assert all(term.isfinite() for term in terms.values())
