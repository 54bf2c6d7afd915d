"""Deformable sampling, the matcher, and heads that start from trained classes."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import DETRS, batch_of, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, generalized_box_iou

from edet.config import DETECTORS
from edet.errors import EdetError
from edet.evidential import NormalInverseGamma
from edet.models.detr.matcher import MatcherConfig, match, matching_costs
from edet.models.detr.outputs import Outputs, Targets
from edet.ops.boxes import overlaps, to_centres
from edet.ops.deformable import deformable_sample

SHAPES = ((5, 7), (3, 4), (1, 2))
BATCH = [[[5, 5, 30, 40], [30, 20, 60, 60]], []], [[0, 1], []]


def config_of(kind="detr", **changes):
    values = {**DETRS[kind], **changes}
    return DETECTORS[values["detector"]].model_validate(values)


def by_head(points, weights):
    return points.flatten(3, 4).permute(4, 0, 2, 1, 3), weights.flatten(3).transpose(1, 2)


def by_grid_sample(values, points, weights):
    total = 0
    for level, (rows, shape) in enumerate(zip(values.split([h * w for h, w in SHAPES], 1), SHAPES, strict=True)):
        maps = rows.permute(0, 2, 3, 1).flatten(0, 1).unflatten(-1, shape)
        read = F.grid_sample(maps, 2 * points[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1, align_corners=False)
        total += (read.unflatten(0, (len(values), -1)).permute(0, 3, 1, 4, 2) * weights[:, :, :, level, :, None]).sum(3)
    return total.flatten(2)


@pytest.mark.parametrize("images", [1, 3, 67])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_deformable_sampling_and_its_gradients_equal_grid_sample(images, dtype, monkeypatch):
    monkeypatch.setattr("edet.ops.deformable._CHUNK_POINTS", 80)  # several chunks, the last of them short
    exact = torch.promote_types(dtype, torch.float32)
    values = torch.randn(images, 49, 2, 6).to(dtype).requires_grad_()
    points = (torch.rand(images, 9, 2, 3, 4, 2, dtype=exact) * 1.6 - 0.3).requires_grad_()  # some lie outside
    weights = torch.rand(images, 9, 2, 3, 4, dtype=exact, requires_grad=True)
    ours = deformable_sample(values, SHAPES, *by_head(points, weights))
    theirs = by_grid_sample(values.to(exact), points, weights)
    close = {"atol": 1e-4, "rtol": 1e-4} if dtype == exact else {"atol": 0.05, "rtol": 0.02}
    torch.testing.assert_close(ours, theirs.to(dtype), **close)
    upstream, inputs = torch.randn_like(ours), (values, points, weights)
    expected = torch.autograd.grad(theirs, inputs, upstream.to(exact))
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, upstream), expected, **close)


def test_points_that_are_not_numbers_give_nan_and_no_bad_index():
    points = torch.tensor([torch.nan, torch.inf]).expand(1, 1, 1, 3, 1, 2)
    assert deformable_sample(torch.ones(1, 49, 1, 2), SHAPES, *by_head(points, torch.ones(1, 1, 1, 3, 1))).isnan().all()


def test_overlaps_equal_torchvisions():
    a, b = random_boxes(20), random_boxes(30)
    torch.testing.assert_close(overlaps(a[:, None], b), (box_iou(a, b), generalized_box_iou(a, b)))


@given(st.integers(0, 1000), st.integers(1, 5), st.lists(st.integers(0, 4), min_size=1, max_size=3))
def test_matching_is_the_cheapest_of_all(seed, queries, counts):
    costs = torch.randn(2, len(counts), 4, queries, generator=torch.Generator().manual_seed(seed))
    (chosen,) = match([costs], torch.arange(4) < torch.tensor(counts)[:, None])
    for layer, (image, count) in itertools.product(range(2), enumerate(counts)):
        cost, size = costs[layer, image].tolist(), min(count, queries)
        pairs = [(slot, query) for slot, query in enumerate(chosen[layer, image].tolist()) if query >= 0]
        ways = itertools.product(
            itertools.combinations(range(count), size), itertools.permutations(range(queries), size)
        )
        least = min(sum(cost[slot][query] for slot, query in zip(*way, strict=True)) for way in ways)
        assert len({query for _, query in pairs}) == size and all(slot < count for slot, _ in pairs)
        assert sum(cost[slot][query] for slot, query in pairs) == pytest.approx(least, abs=1e-5)


@pytest.mark.parametrize("kind", DETRS)
def test_a_step_sends_all_costs_to_the_host_at_once(kind, monkeypatch):
    model, transfers, to_host = config_of(kind).build(("a", "b")), [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: (transfers.append(1), to_host(tensor))[1])
    model.loss(batch_of(*BATCH), 0.5)
    assert len(transfers) == 1


def evidential_costs(evidence, class_cost, aware=True, **weights):
    """Costs of the same means, with `evidence` added to every logit of evidence and to ν."""
    torch.manual_seed(0)
    config = config_of(head={"name": "beta"}, box_head={"name": "nig"})
    head, box_head = config.head.build(8, ("a", "b"), 1), config.box_head.build(8, 1, True)
    raw = torch.randn(1, 1, 6, 4, 3) + torch.tensor([2.0**evidence - 1, 3, -2])
    outputs = Outputs(torch.randn(1, 1, 6, 4) + evidence, to_centres(random_boxes(1, 1, 6)) / 60, raw.flatten(3))
    targets = Targets(to_centres(random_boxes(1, 3)) / 60, torch.tensor([[1, 0, 1]]), torch.ones(1, 3, dtype=bool))
    matcher = MatcherConfig(class_cost=class_cost, uncertainty_aware=aware, **weights)
    return matching_costs(outputs, targets, head, box_head, matcher)[0, 0], outputs, targets, head


@pytest.mark.parametrize("class_cost", ["probability", "focal"])
def test_the_uncertainty_aware_cost_becomes_the_usual_one_as_evidence_grows(class_cost):
    gaps = [
        (evidential_costs(evidence, class_cost)[0] - evidential_costs(evidence, class_cost, aware=False)[0]).abs().max()
        for evidence in (0, 5, 10, 25)
    ]
    assert gaps == sorted(gaps, reverse=True) and gaps[0] > 0.1 and gaps[-1] < 1e-4


@pytest.mark.parametrize("class_cost", ["probability", "focal"])
def test_the_expected_class_cost_against_monte_carlo(class_cost):
    costs, outputs, targets, head = evidential_costs(1, class_cost, class_weight=1, l1_weight=0, giou_weight=0)
    p = head.distribution(outputs.logits[0, 0].double()).to_torch().sample((200_000,))[..., targets.labels[0]]
    usual = -p if class_cost == "probability" else -0.25 * (1 - p) ** 2 * p.log() + 0.75 * p**2 * (1 - p).log()
    torch.testing.assert_close(costs, usual.mean(0).T.float(), atol=0.005, rtol=0)


def test_the_box_cost_is_the_bound_from_the_epistemic_variance():
    costs, outputs, targets, _ = evidential_costs(0, "focal", class_weight=0, l1_weight=1, giou_weight=0)
    boxes = outputs.boxes[0, 0]
    p = NormalInverseGamma(torch.cat([boxes[..., None], outputs.spreads.view(6, 4, 3)], -1))
    variance = p.epistemic * boxes[:, [2, 3, 2, 3]] ** 2
    torch.testing.assert_close(costs, ((boxes - targets.boxes[0, :, None]) ** 2 + variance).sqrt().sum(-1))


def test_each_layers_spread_corrects_the_one_before_without_training_it():
    changes = torch.tensor([1.0, 10, 100], requires_grad=True)
    spreads = Outputs.stack([(change, change, change) for change in changes]).spreads
    assert spreads.tolist() == [1, 11, 111] and torch.autograd.grad(spreads[2], changes)[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("kind", "reaches"), [("rt", True), ("deformable_two_stage", False)])
def test_only_rt_detrs_box_loss_reaches_the_layer_before(kind, reaches):
    model = config_of(kind).build(("a", "b"))
    last = model.outputs(batch_of(*BATCH)).outputs.boxes[1].sum()
    (gradient,) = torch.autograd.grad(last, model.box_head.deltas[0].bias, materialize_grads=True)
    assert bool(gradient.abs().sum() > 0) == reaches


@pytest.mark.parametrize("kind", DETRS)
@torch.no_grad()
def test_evidential_heads_start_where_the_trained_ones_left_off(kind, caplog):
    source_config, classes = config_of(kind), ("person", "bicycle", "car")
    source = source_config.build(classes).eval()
    for layer in source.head.layers:
        layer.weight.normal_(std=0.2)
        layer.bias.normal_().add_(-1)
    evidential = {
        "head": {"name": "beta"},
        "box_head": {"name": "nig"},
        "class_map": {"cyclist": "Bicycle", "Car": "carr", "Trma": "car"},
    }
    model = config_of(kind, **evidential).build(("Car", "Cyclist", "Tram", "person")).eval()
    model.start_from(source.state_dict(), classes, source_config)
    assert all(text in caplog.text for text in ("no class for Tram,", "Did you mean 'car'", "Did you mean 'Tram'"))

    features = torch.randn(50, source_config.width)
    before, after = source.head(features, 1), model.head.probabilities(model.head(features, 1))
    log_odds = before[:, :3] - before[:, 3:] if kind == "detr" else before
    expected = (
        (before[:, :3].exp() + 1) / (before[:, :3].exp() + before[:, 3:].exp() + 2)
        if kind == "detr"
        else before.sigmoid()
    )
    torch.testing.assert_close(after[:, [3, 1, 0]], expected, atol=0.003, rtol=0)
    assert after[:, 2].tolist() == pytest.approx([0.01] * 50, abs=0.003)
    boxes = [part.outputs(batch_of(*BATCH)).outputs.boxes[-1].sort(1).values for part in (model, source)]
    if kind != "rt":  # whose choice of queries depends on the classes
        torch.testing.assert_close(*boxes, atol=1e-4, rtol=0)

    # And back again, to the original head with its classes in another order.
    back = source_config.build(("person", "car"))
    back.start_from(model.state_dict(), model.classes, model.config)
    again = back.head(features, 1)
    torch.testing.assert_close(again[:, :2] - again[:, 2:].sum(1, True), log_odds[:, [0, 2]], atol=1e-4, rtol=0)


def test_kappa_and_gamma_are_set_by_class_name():
    config = config_of(
        "deformable_two_stage", head={"name": "beta", "class_kappa": {"b": 0.5}, "class_gamma": {"a": 1}}
    )
    head = config.build(("a", "b")).head
    assert (head.kappa.tolist(), head.gamma.tolist()) == ([0.75, 0.5], [1, 2])
    with pytest.raises(EdetError, match="'b', which is no class"):
        config.build(("a", "c"))


def test_a_frozen_encoder_sees_each_view_once_and_changes_no_loss(monkeypatch):
    model = config_of(frozen_encoder=True).build(("a", "b"))
    batch, calls, encode = batch_of(*BATCH), [], model.encode
    expected = model.loss(batch, 0.5)
    monkeypatch.setattr(model, "encode", lambda *inputs: (calls.append(1), encode(*inputs))[1])
    assert model.loss(batch, 0.5) == expected and len(calls) == 2  # images with no name are never kept
    named = replace(batch, views=("one", "two"))
    assert model.loss(named, 0.5) == model.loss(named, 0.5) == expected and len(calls) == 4
    assert not any(p.requires_grad for p in (*model.backbone.parameters(), *model.encoder.parameters()))


def test_a_diverged_model_gives_nan_terms_and_no_exception():
    model = config_of("rt").build(("a", "b"))
    with torch.no_grad():
        model.encoder.projections[0].conv.weight.fill_(torch.nan)
    assert model.loss(batch_of(*BATCH), 0.5)["giou"].isnan()
