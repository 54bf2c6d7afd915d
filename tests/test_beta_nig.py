"""Beta and NIG parts against mpmath, scipy and Monte Carlo."""

import itertools

import mpmath as mp
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from edet import evidential as ev
from edet.errors import EdetError
from edet.structures import BoxSpread

mp.mp.dps = 80
EXTREMES = (-30.0, -8.0, 0.3, 2.5, 12.0, 30.0)


def assert_matches(function, reference, point, gradient=True):
    """The value, and each partial derivative, to four digits in float32."""
    x = torch.tensor(point, requires_grad=True)
    exact = [mp.mpf(value) for value in x.tolist()]
    value = function(x)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(float(reference(*exact)), rel=1e-4, abs=1e-6), point
    if gradient:
        orders = torch.eye(len(point), dtype=int).tolist()
        expected = [float(mp.diff(reference, exact, order, h=mp.mpf("1e-25"))) for order in orders]
        assert torch.autograd.grad(value, x)[0].tolist() == pytest.approx(expected, rel=2e-4, abs=1e-5), point


def beta_parts(za, zb, y):
    """p, Eq. 7, and the KL by the textbook formula."""
    a, b = mp.exp(za) + 1, mp.exp(zb) + 1
    p, (u, v) = a / (a + b), (1, b) if y else (a, 1)
    kl = -mp.log(mp.beta(u, v)) + (u - 1) * mp.psi(0, u) + (v - 1) * mp.psi(0, v) - (u + v - 2) * mp.psi(0, u + v)
    return p, (y - p) ** 2 + p * (1 - p) / (a + b + 1), kl


@pytest.mark.parametrize("y", [0, 1])
def test_beta_losses_at_extreme_logits(y):
    target, iou = torch.tensor(y), torch.tensor(0.6)
    for point in itertools.product(EXTREMES, repeat=2):
        assert_matches(lambda z: ev.beta_squared_error_risk(z, target), lambda *z: beta_parts(*z, y)[1], point)
        assert_matches(lambda z: ev.beta_kl_regularizer(z, target), lambda *z: beta_parts(*z, y)[2], point)
        p = beta_parts(*point, y)[0]  # held fixed, as Eq. 8 and |y − p| have no gradient

        def eq9(*z, p=p):
            _, risk, kl = beta_parts(*z, y)
            return (risk + 0.1 * abs(y - p) * kl) * (0.6 if y else 0.75 * p**2)

        assert_matches(lambda z: ev.self_calibrated_loss(z, target, ev.iou_aware_weight(z, target, iou)), eq9, point)


def test_standard_loss_and_weights_for_each_class():
    logits, target = torch.randn(5, 3, 2), torch.rand(5, 3) < 0.3
    standard = ev.beta_squared_error_risk(logits, target) + 0.2 * ev.beta_kl_regularizer(logits, target)
    torch.testing.assert_close(ev.self_calibrated_loss(logits, target, None, 0.2, self_calibration=False), standard)
    # A Beta is a Dirichlet of two classes, whose squared error counts both sides.
    torch.testing.assert_close(
        2 * ev.beta_squared_error_risk(logits, target), ev.squared_error_risk(logits, 1 - 1 * target)
    )
    kappa, gamma, p = torch.tensor([0.1, 0.5, 1]), torch.tensor([0.0, 1, 3]), ev.Beta(logits).mean
    weights = ev.iou_aware_weight(logits, target & False, torch.ones(5, 1), kappa, gamma)
    torch.testing.assert_close(weights, torch.stack([0.1 + 0 * p[:, 0], 0.5 * p[:, 1], p[:, 2] ** 3], 1))


def nig_parts(gamma, raw_nu, raw_alpha, raw_beta, y):
    """Eqs. 13 and 14 as printed."""
    nu, excess, beta = (mp.log1p(mp.exp(raw)) for raw in (raw_nu, raw_alpha, raw_beta))
    alpha, omega = 1 + excess, 2 * beta * (1 + nu)
    nll = mp.log(mp.pi / nu) / 2 - alpha * mp.log(omega) + (alpha + 0.5) * mp.log((y - gamma) ** 2 * nu + omega)
    return nll + mp.loggamma(alpha) - mp.loggamma(alpha + 0.5), abs(y - gamma) * (2 * nu + alpha)


@pytest.mark.parametrize("error", [2**-12, 0.25, 50.0])
def test_nig_losses_at_extreme_outputs(error):
    y = torch.tensor(0.5 + error)
    for raw in itertools.product((-30.0, 0.3, 30.0), (-30.0, 2.5, 8.9, 30.0, 1e7), (-30.0, -3.0, 30.0)):

        def eq15(*outputs):
            nll, regularizer = nig_parts(*outputs, 0.5 + error)
            return nll + 0.01 * regularizer

        assert_matches(lambda x: ev.nig_nll(x, y), lambda *x: nig_parts(*x, 0.5 + error)[0], (0.5, *raw))
        assert_matches(lambda x: ev.nig_loss(x, y), eq15, (0.5, *raw))


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=4, max_size=4), st.booleans())
def test_losses_and_gradients_stay_finite_far_out(values, flag):
    x = torch.tensor(values, requires_grad=True)
    target = torch.tensor(flag)
    loss = ev.self_calibrated_loss(x[:2], target, ev.iou_aware_weight(x[:2], target, torch.tensor(0.5)))
    loss = loss + ev.nig_loss(x, x[0].detach() + float(flag)) + sum(ev.Beta(x[2:]).expected_focal_losses())
    loss.backward()
    assert loss.isfinite() and x.grad.isfinite().all()


def test_autocast_changes_nothing_and_heads_take_any_leading_shape():
    features, heads = torch.randn(2, 3, 8) * 100, (ev.BetaHead(8, 5), ev.NigHead(8, 5))
    target = torch.rand(2, 3, 5)

    def losses():
        return ev.self_calibrated_loss(heads[0](features), target > 0.5), ev.nig_loss(heads[1](features), target)

    exact = losses()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(losses(), exact, atol=0, rtol=0)
    assert exact[0].shape == heads[0].distribution(features).mean.shape == heads[1].distribution(features).scale.shape
    assert ev.nig_loss(heads[1](features), target, reduction="mean").item() == pytest.approx(
        exact[1].mean().item(), rel=1e-5
    )


def test_wrong_shapes_are_refused():
    for call in (
        lambda: ev.Beta(torch.zeros(4, 3)),
        lambda: ev.self_calibrated_loss(torch.zeros(4, 3, 2), torch.zeros(4)),
        lambda: ev.NormalInverseGamma(torch.zeros(4, 3)),
        lambda: ev.nig_loss(torch.zeros(4, 4), torch.zeros(4, 1)),
        lambda: ev.NormalInverseGamma(torch.zeros(4)).interval(90),
    ):
        with pytest.raises(ValueError, match=r"must be|need a target|probability"):
            call()


def test_beta_moments_and_expected_focal_losses_against_monte_carlo():
    p = ev.Beta(torch.tensor([[-3.0, -3], [0, 2], [3, -1], [4, 4], [1, 6]], dtype=torch.float64))
    x = p.to_torch().sample((400_000,))
    close = {"rtol": 0.02, "atol": 1e-6}
    torch.testing.assert_close((p.mean, p.aleatoric), (x.mean(0), x.var(0)), **close)
    sampled = (-((1 - x) ** 2) * x.log()).mean(0), (-(x**2) * (1 - x).log()).mean(0)
    torch.testing.assert_close(p.expected_focal_losses(), sampled, **close)
    torch.testing.assert_close(p.uncertainty, 2 / (p.alpha + p.beta))


def test_expected_focal_losses_at_extreme_logits():
    def reference(za, zb):
        a, b = mp.exp(za) + 1, mp.exp(zb) + 1
        return b * (b + 1) / ((a + b) * (a + b + 1)) * (mp.psi(0, a + b + 2) - mp.psi(0, a))

    for point in itertools.product(EXTREMES, repeat=2):
        assert_matches(lambda z: ev.Beta(z).expected_focal_losses()[0], reference, point, gradient=False)


def test_nig_against_sampling_its_hierarchy():
    p = ev.NormalInverseGamma(torch.tensor([[1.0, 0.5, 5, 2], [-2, 4, 9, -1]], dtype=torch.float64))
    variance = 1 / torch.distributions.Gamma(p.alpha, p.beta).sample((400_000,))
    mean = p.gamma + torch.randn_like(variance) * (variance / p.nu).sqrt()
    value = mean + torch.randn_like(variance) * variance.sqrt()
    torch.testing.assert_close((p.aleatoric, p.epistemic), (variance.mean(0), mean.var(0)), rtol=0.015, atol=0)
    low, high = p.interval(0.9)
    assert ((low < value) & (value < high)).double().mean(0).tolist() == pytest.approx([0.9, 0.9], abs=0.002)
    torch.testing.assert_close(p.log_prob(value[:9]), p.to_torch().log_prob(value[:9]))


def test_mutual_information_over_layers():
    p = torch.tensor([[0.0, 0.3, 0.1], [1.0, 0.3, 0.7]])
    entropy = scipy.stats.bernoulli.entropy
    expected = [entropy(0.5), 0, entropy(0.4) - (entropy(0.1) + entropy(0.7)) / 2]
    assert ev.mutual_information(p).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("freedom", [2.5, 6.0, 1e4])
@pytest.mark.parametrize("scales", [(1, 2, 2, 4), (3, 1, 1, 9)])
def test_a_box_interval_holds_all_four_edges_at_least_as_often_as_it_says(freedom, scales):
    scale, degrees = torch.tensor([scales], dtype=torch.float64), torch.full((1, 4), freedom, dtype=torch.float64)
    spread = BoxSpread(scale, scale, scale, degrees)
    centre, size = torch.distributions.StudentT(degrees[0], 0, scale[0]).sample((200_000,)).chunk(2, -1)
    inside = torch.cat([centre - size / 2, centre + size / 2], -1).abs() <= spread.edge_reach(0.9)
    assert 0.895 < inside.all(1).double().mean() < 0.95
    with pytest.raises(EdetError, match=r"such as 0\.9"):
        spread.edge_reach(90)


@pytest.mark.parametrize(("kappa", "gamma"), [(0.75, 2.0), (0.3, 1.0)])
def test_training_with_the_weight_inflates_p_and_unweighting_gives_the_true_share_back(kappa, gamma):
    shares = torch.tensor([0.1, 0.3, 0.6, 0.9])
    target, odds = torch.arange(10) < (10 * shares).round()[:, None], torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.Rprop([odds])
    for _ in range(80):
        logits = torch.stack([odds + 12, torch.full_like(odds, 12)], -1)  # so much evidence that only the mean counts
        each = logits[:, None].expand(4, 10, 2)
        optimizer.zero_grad()
        weight = ev.iou_aware_weight(each, target, torch.ones(4, 10), kappa, gamma)
        ev.self_calibrated_loss(each, target, weight, kl_weight=0).sum().backward()
        optimizer.step()
    assert (ev.Beta(logits).mean > shares + 0.01).all()
    torch.testing.assert_close(ev.unweighted_probability(logits, kappa, gamma), shares, atol=1e-3, rtol=0)
