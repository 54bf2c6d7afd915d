"""How often a training step waits for its device, and every detector on a GPU where there is one."""

import copy

import pytest
import torch
from helpers import DETRS, TINY, batch_of
from torch.utils._python_dispatch import TorchDispatchMode

from edet.config import Config
from edet.engine.learner import Learner
from edet.ops import boxes

MODELS = {
    "rcnn": TINY["model"],
    **{kind: {**model, "head": {"name": "beta"}, "box_head": {"name": "nig"}} for kind, model in DETRS.items()},
}
BATCH = [[[5, 5, 30, 40], [30, 20, 60, 60]], [], [[10, 10, 50, 50]]], [[0, 1], [], [2]]
pytestmark = pytest.mark.parametrize("kind", MODELS)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def learner_of(kind, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    train = {"batch_size": 3, "clip_norm": 1, "ema_decay": 0.9, "optimizer": "sgd" if kind == "rcnn" else "adamw"}
    config = Config.model_validate({"model": MODELS[kind], "train": train, "data": {"train": "shapes:train"}})
    return Learner(config.model.build(("a", "b", "c")), config.train, torch.device(device), dtype)


class Waits(TorchDispatchMode):
    """Notes each operation whose result, or whose result's size, the host would have to wait for on a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags) or name == "nms"
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits:
            self.seen.append(name)
        return operation(*arguments, **options or {})


def test_a_training_step_waits_at_most_twice(kind, monkeypatch):
    learner, batch, waits, to_host = learner_of(kind), batch_of(*BATCH), Waits(), torch.Tensor.cpu
    learner.step([batch])
    monkeypatch.setattr(boxes, "batched_nms", boxes._nms_in_one_call)  # this and the next: the route that a GPU takes
    monkeypatch.setattr(boxes, "_FIRST_TRY", 10**6)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: (waits.seen.append("cpu"), to_host(tensor))[1])
    with waits:
        learner.step([batch])
    assert waits.seen == (["nonzero", "nms"] if kind == "rcnn" else ["cpu"])


@needs_cuda
def test_cuda_gives_the_cpus_losses_and_detections(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu, batch = learner_of(kind).model, batch_of(*BATCH)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    close = {"atol": 2e-3, "rtol": 2e-3, "check_device": False}
    torch.testing.assert_close(on_gpu.loss(batch.to("cuda"), 0.9), on_cpu.loss(batch, 0.9), **close)
    with torch.no_grad():
        found, expected = on_gpu.eval().predict(batch.to("cuda"))[0], on_cpu.eval().predict(batch)[0]
    torch.testing.assert_close(found.scores[:5], expected.scores[:5], **close)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cuda_trains_in_mixed_precision(kind, dtype):
    learner, exact = learner_of(kind, "cuda", dtype), learner_of(kind).step([batch_of(*BATCH)])
    steps = [learner.step([batch_of(*BATCH)]) for _ in range(3)]
    assert all(value.isfinite() for step in steps for value in step.values())
    first, expected = (
        sum(float(v) for name, v in step.items() if name != "gradient_norm") for step in (steps[0], exact)
    )
    assert first == pytest.approx(expected, rel=0.1)
