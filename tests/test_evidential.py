import math
import subprocess
import sys
from functools import partial

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from edet.evidential import (
    CosineLinear,
    Dirichlet,
    DirichletHead,
    cross_entropy_risk,
    hybrid_loss,
    kl_regularizer,
    linear_ramp,
    squared_error_risk,
    type2_likelihood_loss,
)

mp.mp.dps = 60


# The references are the paper's formulas as printed, in 60 digits.
def exact_type2(alpha, y):
    return mp.log(sum(alpha)) - mp.log(alpha[y])


def exact_cross_entropy(alpha, y):
    return mp.digamma(sum(alpha)) - mp.digamma(alpha[y])


def exact_squared_error(alpha, y):
    s = sum(alpha)
    return sum(((k == y) - a / s) ** 2 + a / s * (1 - a / s) / (s + 1) for k, a in enumerate(alpha))


def exact_hybrid(alpha, y):
    return 0.7 * exact_cross_entropy(alpha, y) + 0.3 * exact_squared_error(alpha, y)


def exact_kl(alpha, y, threshold=0):
    kept = [a for k, a in enumerate(alpha) if k != y and a >= threshold]  # the rest are 1, and add only to S
    s = mp.mpf(len(alpha) - len(kept)) + sum(kept)
    digamma_s = mp.digamma(s)
    terms = ((a - 1) * (mp.digamma(a) - digamma_s) - mp.loggamma(a) for a in kept)
    return mp.loggamma(s) - mp.loggamma(len(alpha)) + sum(terms)


LOSSES = {
    "type2": (type2_likelihood_loss, exact_type2),
    "cross_entropy": (cross_entropy_risk, exact_cross_entropy),
    "squared_error": (squared_error_risk, exact_squared_error),
    "hybrid": (partial(hybrid_loss, mse_weight=0.3), exact_hybrid),
    "sensoy": (kl_regularizer, exact_kl),
    "weak": (partial(kl_regularizer, threshold=1000), partial(exact_kl, threshold=1000)),
}
each_loss = pytest.mark.parametrize("name", LOSSES)


def assert_matches_mpmath(name, values, y, places):
    loss, exact = LOSSES[name]
    logits = torch.tensor([values], requires_grad=True)
    value = loss(logits, torch.tensor([y]))
    (gradient,) = torch.autograd.grad(value.sum(), logits)

    def reference(place=None, step=0):
        return exact([mp.exp(mp.mpf(z) + step * (k == place)) + 1 for k, z in enumerate(logits[0].tolist())], y)

    assert value.item() == pytest.approx(float(reference()), rel=1e-4, abs=1e-4)
    for place in places:
        step = mp.mpf("1e-15")
        slope = (reference(place, step) - reference(place, -step)) / (2 * step)
        assert gradient[0, place].item() == pytest.approx(float(slope), rel=1e-4, abs=1e-4)


@each_loss
@given(values=st.lists(st.floats(-30, 30, width=32), min_size=2, max_size=6), data=st.data())
def test_values_and_gradients_match_mpmath(name, values, data):
    assert_matches_mpmath(name, values, data.draw(st.integers(0, len(values) - 1)), range(len(values)))


@each_loss
@pytest.mark.parametrize("classes", [21, 81])
def test_many_classes_match_mpmath(name, classes):
    rows = [(torch.rand(classes) * 2 - 1) * scale for scale in (3, 30)]
    rows += [torch.full((classes,), level) for level in (-30.0, -4.0, math.log(9), 30.0)]
    rows += [torch.full((classes,), rest).index_fill(0, torch.tensor(1), 20.0) for rest in (0.0, -30.0)]
    for row in rows:
        assert_matches_mpmath(name, row.tolist(), 0, (0, 1, classes - 1))


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_finite_far_beyond_the_range_and_unmoved_by_autocast(name, dtype):
    logits = torch.tensor([[1e4, -1e4, 0], [200, 200, 100], [-200, -200, -200]], dtype=dtype, requires_grad=True)
    target = torch.tensor([1, 0, 2])
    plain = LOSSES[name][0](logits.float(), target)
    with torch.autocast("cpu", torch.bfloat16):
        value = LOSSES[name][0](logits, target)
    assert torch.equal(value, plain) and value.dtype == torch.float32
    assert value.isfinite().all() and torch.autograd.grad(value.sum(), logits)[0].isfinite().all()


def test_risks_and_moments_match_monte_carlo():
    logits, target = torch.randn(6, 4) * 2, torch.randint(4, (6,))
    p = torch.distributions.Dirichlet(logits.double().exp() + 1).sample((200_000,))
    y, dirichlet = F.one_hot(target, 4), Dirichlet(logits)
    entropy = -(p * p.log()).sum(-1)
    for closed_form, draws in [
        (cross_entropy_risk(logits, target), -(y * p.log()).sum(-1)),
        (squared_error_risk(logits, target), ((y - p) ** 2).sum(-1)),
        ((-type2_likelihood_loss(logits, target)).exp(), (y * p).sum(-1)),
        (dirichlet.mean, p),
        (dirichlet.variance, (p - p.mean(0)) ** 2),
        (dirichlet.aleatoric, entropy),
        (dirichlet.epistemic, (p * (p / p.mean(0)).log()).sum(-1)),
        (dirichlet.kl_to_uniform(), dirichlet.to_torch().log_prob(p) - math.lgamma(4)),
    ]:
        assert ((closed_form - draws.mean(0)).abs() < 5 * draws.std(0) / math.sqrt(len(draws))).all()


def test_uncertainty_is_classes_over_strength_with_no_clamp():
    logits = torch.tensor([[0.0, 1, 2], [15, 0, 0], [25, 0, 0], [-30, -30, -30]])
    expected = 3 / (logits.double().exp() + 1).sum(-1)
    torch.testing.assert_close(Dirichlet(logits).uncertainty, expected.float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(Dirichlet(logits).strength, (3 / expected).float())


def test_weak_regulariser_has_a_gradient_above_its_threshold_and_none_below():
    edge = math.log(1000 - 1)  # the logit at which α = τ
    logits = torch.tensor([[25.0, edge - 0.01, edge + 0.01, 0.0], [0.0, 28.0, 0.0, 0.0]], requires_grad=True)
    kl_regularizer(logits, torch.tensor([0, 0]), threshold=1000, reduction="sum").backward()
    assert (logits.grad != 0).tolist() == [[False, False, True, False], [False, True, False, False]]
    assert logits.grad[0, 2] > 1 and logits.grad[1, 1] > 1

    below = torch.tensor([[25.0, edge - 0.01, 0.0]])
    assert kl_regularizer(below, torch.tensor([0]), threshold=1000) == 0
    assert kl_regularizer(below, torch.tensor([0])) > 1


@each_loss
def test_any_leading_shape_reductions_and_ignored_targets(name):
    loss = LOSSES[name][0]
    logits, target = torch.randn(2, 3, 5) * 9, torch.randint(5, (2, 3))
    each = loss(logits, target)
    torch.testing.assert_close(each.flatten(), loss(logits.flatten(0, 1), target.flatten()))
    torch.testing.assert_close(each[0, 0], loss(logits[0, 0], target[0, 0]))
    torch.testing.assert_close(loss(logits, target, reduction="sum"), each.sum())
    target[0] = -100
    torch.testing.assert_close(loss(logits, target, reduction="mean"), each[1].mean())
    assert loss(torch.zeros(0, 5), torch.zeros(0, dtype=torch.long), reduction="mean") == 0


def test_bad_arguments_are_named():
    logits, target = torch.zeros(4, 3), torch.zeros(4, dtype=torch.long)
    for call, message in [
        (lambda: hybrid_loss(logits, F.one_hot(target, 3)), "class indices of shape"),
        (lambda: hybrid_loss(logits, target, mse_weight=2), "mse_weight"),
        (lambda: hybrid_loss(logits, target, reduction="avg"), "reduction"),
        (lambda: kl_regularizer(logits, target, threshold=0), "threshold"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="out of bounds"):
        hybrid_loss(logits, target + 3)


@pytest.mark.parametrize("cosine_scale", [None, 20.0])
def test_heads_stay_float32_under_autocast(cosine_scale):
    head, features = DirichletHead(8, 3, cosine_scale), torch.randn(2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(features)
    assert torch.equal(logits, head(features))


def test_cosine_layer_gives_scaled_cosines():
    layer, features = CosineLinear(8, 3), torch.randn(5, 8)
    layer.weight.data *= 3
    expected = 20 * F.cosine_similarity(features[:, None], layer.weight[None], dim=-1)
    torch.testing.assert_close(layer(features), expected)
    layer.renormalize()
    torch.testing.assert_close(layer(features), expected)
    torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(3))


@pytest.mark.parametrize("threshold", [None, 1000])
def test_eighty_classes_overfit_with_the_kl_term_on(threshold):
    features, target, head = torch.randn(160, 64), torch.arange(160) % 80, DirichletHead(64, 80)
    optimizer = torch.optim.Adam(head.parameters(), 0.03)
    for step in range(120):
        logits = head(features)
        loss = hybrid_loss(logits, target, linear_ramp(step, 0, 85)) + 0.05 * kl_regularizer(logits, target, threshold)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    assert head.distribution(features).mean[torch.arange(160), target].min() > 0.5


def test_importing_loads_nothing_heavier_than_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import edet.evidential;"
        "print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'edet'}"
