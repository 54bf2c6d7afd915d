"""What the engine relies on, for every head."""

from dataclasses import replace

import pytest
import torch
from helpers import batch_of, write_coco, write_experiment

import edet
from edet.config import load_config
from edet.structures import Batch

HEADS = {
    "cosine": ["model.head.name=softmax"],
    "linear": ["model.head.name=softmax", "model.head.cosine_scale=null"],
    "dirichlet": [],
}
pytestmark = pytest.mark.parametrize("head", HEADS)
BOXES, LABELS = [[[5, 5, 30, 40], [30, 20, 60, 60]], [], [[10, 10, 50, 50]]], [[0, 1], [], [2]]


@pytest.fixture
def model(experiment, head):
    return load_config(experiment, HEADS[head]).model.build(("a", "b", "c"))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("empty", [False, True])
def test_losses_are_finite_float32_and_reach_every_parameter(model, empty, dtype):
    batch = batch_of([[], []], [[], []]) if empty else batch_of(BOXES, LABELS)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = model.loss(batch, 0.9)
    sum(terms.values()).backward()
    model.finish_step()
    assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_a_batchs_loss_is_the_mean_of_its_images_whatever_the_object_slots(model):
    model.loss(batch_of(BOXES, LABELS), 0.0)
    model.finish_step()  # fills the memory bank
    whole, roomy = model.loss(batch_of(BOXES, LABELS), 0.9), batch_of(BOXES, LABELS, slots=16)
    parts = [model.loss(Batch(*(field[i : i + 1] for field in vars(roomy).values())), 0.9) for i in range(3)]
    torch.testing.assert_close(whole, {name: sum(part[name] for part in parts) / 3 for name in whole})


def test_sampling_follows_the_batchs_seeds(model):
    batch = batch_of(BOXES, LABELS)
    first, again, other = (model.loss(b, 0.5) for b in (batch, batch, replace(batch, seeds=batch.seeds + 7)))
    assert first == again and first["rpn_objectness"] != other["rpn_objectness"]


def test_overfits_a_few_images_and_survives_save_and_load(head, tmp_path):
    data = write_coco(tmp_path / "set", 3)
    overrides = [
        *HEADS[head],
        *("train.steps=150", "train.batch_size=3", "train.optimizer=adamw", "train.learning_rate=0.004"),
        *(
            "train.ema_decay=null",
            "model.backbone.frozen_norms=false",
            "train.drops=[0.85]",
            "input.flip=0",
            "input.train_short_sides=[64]",
        ),
        *("runtime.checkpoint_every=150", "runtime.log_every=50"),
        *(["model.head.kl_threshold=1000", "model.head.foreground_threshold=1"] if head == "dirichlet" else []),
    ]
    run = edet.train(write_experiment(tmp_path, train=[data]), overrides, tmp_path / "run")
    assert edet.evaluate(run, data)[data]["mAP_K"] > 80
