"""Fused convolutions, kept kernels, dropout and compiled code, each against its plain form."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import yaml
from helpers import DETRS, TINY, write_coco
from hypothesis import given
from hypothesis import strategies as st

import edet
from edet.models.detr.hybrid_encoder import ConvNorm
from edet.models.resnet import fold_norms
from edet.ops import deformable
from edet.ops.convolution import Geometry, Kernel
from edet.ops.dropout import add_with_dropout

ACTIVATIONS = {"none": lambda y: y, "relu": F.relu, "silu": F.silu}


@given(
    *(st.integers(0, 1000), st.sampled_from([1, 3]), st.integers(1, 2), st.integers(1, 2), st.integers(1, 2)),
    *(st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans()),
)
@pytest.mark.parametrize("reduced", [False, True])
def test_every_route_of_a_kernel_is_the_same_convolution(
    reduced, seed, side, stride, dilation, groups, name, adds, keep
):
    torch.manual_seed(seed)
    x, weight, bias = torch.randn(2, 4, 7, 9), torch.randn(6, 4 // groups, side, side) / 4, torch.randn(6)
    kernel = Kernel(weight, bias if seed % 2 else None, Geometry((1, 1), (stride,) * 2, (dilation,) * 2, groups))
    plain = F.conv2d(x, weight, kernel.bias, stride, 1, dilation, groups)
    residual = torch.randn_like(plain) if adds else None
    expected, before = ACTIVATIONS[name](plain + residual if adds else plain), copy.deepcopy((x, residual))
    with torch.autocast("cpu", enabled=reduced):
        found = (kernel.prepared(x[:1, :, :5]) if keep else kernel)(x, name, residual)
    assert found.dtype == (torch.bfloat16 if reduced else torch.float32)
    torch.testing.assert_close(found.float(), expected, atol=0.08 if reduced else 1e-5, rtol=0)
    torch.testing.assert_close((x, residual), before, atol=0, rtol=0)


def test_a_kept_kernel_follows_every_change_of_its_weights():
    layer, x = ConvNorm(4, 4, 3).eval().requires_grad_(False), torch.randn(2, 4, 6, 6)

    def output(module):
        with torch.autocast("cpu"):
            return module(x)

    def train_once():
        optimizer = torch.optim.SGD(layer.train().requires_grad_().parameters(), 1.0, fused=True)
        output(layer).sum().backward()
        optimizer.step()
        layer.eval().requires_grad_(False)

    def load():
        layer.load_state_dict(ConvNorm(4, 4, 3).state_dict())

    for change in (load, train_once, lambda: torch._foreach_mul_(list(layer.parameters()), 2)):
        before = output(layer)
        change()
        assert torch.equal(output(layer), output(copy.deepcopy(layer))) and not torch.equal(output(layer), before)


@pytest.mark.parametrize("name", ["test_resnet", "resnet14t", "seresnet18", "resnext26ts", "resnetblur18"])
def test_a_rewritten_resnet_has_timms_outputs_and_gradients(name):
    plain, x = timm.create_model(name, features_only=True).eval(), torch.randn(2, 3, 64, 64)
    for module in plain.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1)
            module.running_mean.normal_(std=0.1)
    folded = timm.create_model(name, features_only=True).eval()
    fold_norms(folded)
    folded.load_state_dict(plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(folded(x), plain(x), atol=1e-4, rtol=1e-4)
    first = [torch.autograd.grad(net(x)[-1].mean(), next(net.parameters())) for net in (folded, plain)]
    torch.testing.assert_close(*first, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("rate", [0, 0.1, 0.75])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    change = torch.ones(100_001, 5, requires_grad=True)
    added = add_with_dropout(torch.full_like(change, 3), change, rate) - 3
    dropped = added == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=0.003)
    assert (dropped[:, 0] & dropped[:, 1]).float().mean() == pytest.approx(rate**2, abs=0.006)
    assert added.detach().mean() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(torch.autograd.grad(added.sum(), change)[0], added)


@pytest.fixture
def compile_with(monkeypatch):
    """Compiles deformable sampling at any size, by the given backend."""

    def choose(backend):
        torch.compiler.reset()
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
        monkeypatch.setattr(deformable, "_COMPILED_POINTS", 0)
        monkeypatch.setattr(deformable._point_gradients, "_compiled", None)

    return choose


def broken_compiler(graph, inputs):
    raise RuntimeError("no working C++ compiler")


@pytest.mark.parametrize("backend", ["inductor", broken_compiler])
@pytest.mark.slow
def test_sampling_has_the_same_gradients_compiled_or_without_a_compiler(backend, compile_with, caplog):
    inputs = [torch.randn(2, 26, 2, 8), torch.rand(2, 2, 2, 9, 8) * 1.4 - 0.2, torch.rand(2, 2, 9, 8)]
    values, points, weights = (tensor.requires_grad_() for tensor in inputs)

    def gradients():
        sums = deformable.deformable_sample(values, ((4, 5), (2, 3)), points, weights)
        return torch.autograd.grad(sums.square().sum(), inputs)

    plain = gradients()
    compile_with(backend)
    torch.testing.assert_close([gradients(), gradients()], [plain, plain], atol=1e-4, rtol=1e-4)
    assert backend == "inductor" or caplog.text.count("torch.compile failed") == 1


def test_a_run_with_mixed_image_sizes_compiles_a_bounded_number_of_times(compile_with, tmp_path):
    graphs, sizes = [], set()

    def counting(graph, inputs):
        graphs.append(graph)
        return lambda *values: (sizes.add(str([getattr(v, "shape", v) for v in values])), graph(*values))[1]

    compile_with(counting)
    data = {"train": write_coco(tmp_path / "set", 12)}
    mixed = {"train_short_sides": list(range(40, 104, 8)), "max_long_side": 160, "bucket": 8}
    (tmp_path / "mixed.yaml").write_text(
        yaml.safe_dump({**TINY, "model": DETRS["deformable"], "data": data, "input": mixed})
    )
    edet.train(
        tmp_path / "mixed.yaml", ["train.steps=12", "train.batch_size=1", "train.evaluations=0"], tmp_path / "run"
    )
    assert len(sizes) >= 10 and len(graphs) <= 3
