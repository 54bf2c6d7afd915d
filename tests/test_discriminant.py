"""The backbone discriminant against scikit-learn and torchvision, and through a run."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, random_boxes, write_coco, write_experiment
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torchvision.ops import roi_align

import edet
from edet.config import load_config
from edet.engine.run import Run
from edet.errors import EdetError
from edet.models.rcnn.discriminant import Discriminant, DiscriminantConfig
from edet.models.rcnn.heads import RoiScores
from edet.ops.pyramid import box_means


def fitted(counts, seed=0, **settings):
    """On correlated Gaussians of 8 features, with `counts` objects of each class."""
    torch.manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = (3 * torch.randn(len(counts), 8)[labels] + torch.randn(len(labels), 8)) @ (torch.eye(8) + 0.3)
    discriminant = Discriminant(DiscriminantConfig(**settings), [2, 3], len(counts))
    discriminant.fit(zip(features.split(7), labels.split(7), strict=True))
    return discriminant, features, labels


def test_box_means_equal_a_one_bin_roi_align():
    level, boxes = torch.randn(2, 5, 4, 6), random_boxes(2, 30, extent=64).clamp(0, 64)
    expected = roi_align(level, list(boxes), 1, 1 / 16, sampling_ratio=6, aligned=True).view(2, 30, 5)
    torch.testing.assert_close(box_means(level, 16, boxes), expected)


@given(st.lists(st.integers(20, 60), min_size=3, max_size=6), st.integers(0, 100))
def test_likeness_is_the_cosine_in_scikit_learns_discriminant_space(counts, seed):
    discriminant, features, labels = fitted(counts, seed, shrinkage=1e-9)
    peer, queries = LinearDiscriminantAnalysis(tol=1e-9).fit(features.double(), labels), 3 * torch.randn(10, 8)
    means, points = (torch.tensor(peer.transform(np.asarray(x, float))) for x in (peer.means_, queries.tolist()))
    expected = F.cosine_similarity(points[:, None] - means.mean(0), means - means.mean(0), dim=-1)
    torch.testing.assert_close(discriminant.likeness(queries), expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("counts", "spared"), [([40, 3, 40, 0, 20], [0, 1, 0, 1, 0]), ([40], [1]), ([40, 40, 19], [1, 1, 1])]
)
def test_classes_that_cannot_be_fitted_keep_their_scores(counts, spared, caplog):
    likeness = fitted(counts)[0].likeness(9 * torch.randn(50, 8))
    assert (likeness == 1).all(0).tolist() == spared and likeness.isfinite().all() and "20 objects" in caplog.text


def test_an_unlike_box_loses_its_class_and_may_be_unknown(monkeypatch):
    discriminant, zero = Discriminant(DiscriminantConfig(ramp=(0.2, 0.6)), [2, 3], 2), torch.zeros(1, 4)
    monkeypatch.setattr(discriminant, "features", lambda *_: None)
    monkeypatch.setattr(discriminant, "likeness", lambda _: torch.tensor([[[0.9, 0], [0.5, 0], [0.1, 0.7], [0, 0]]]))
    unknown = torch.tensor([[0.1, 0.1, 0.1, 0]])  # the last is as from a closed-set head
    scores = RoiScores(torch.tensor([[[0.8, 0.1]] * 4]), unknown, zero.bool(), zero.bool(), zero, zero, zero)
    scores = discriminant.rescore(scores, None, None, None)
    torch.testing.assert_close(scores.known[0], torch.tensor([[0.8, 0], [0.6, 0], [0, 0.1], [0, 0]]))
    assert scores.discovered.tolist() == [[False, False, True, False]]


def test_a_falling_ramp_is_refused():
    with pytest.raises(EdetError, match="two cosines"):
        load_config("eod_plus_voc_small", ["model.discriminant.ramp=[0.6,0.4]"])


def test_a_run_fits_it_on_its_training_images_and_fine_tuning_starts_without(tmp_path):
    train = write_coco(tmp_path / "train", 48, empty=[5])
    experiment = write_experiment(tmp_path, train=[train], val=[write_coco(tmp_path / "val", 1, seed=2)])
    run = edet.train(experiment, ["model.discriminant={}", "train.steps=2"], tmp_path / "run")
    for best in (False, True):
        lengths = Run.open(run).load_weights(best)["discriminant.directions"].norm(dim=1)
        torch.testing.assert_close(lengths, torch.ones(3))

    def known_scores(predictor):
        (found,) = predictor.predict(tmp_path / "val/0.png")
        return found.scores[~found.unknown].sum()

    rejecting_none = ["model.head.foreground_threshold=1"]
    predictor = edet.load(run, overrides=rejecting_none)
    without = known_scores(edet.load(run, overrides=[*rejecting_none, "model.discriminant.ramp=null"]))
    assert 0 < known_scores(predictor) < without == known_scores(predictor.calibrated(None))
    with pytest.raises(EdetError, match="acts only in training"):
        edet.load(run, overrides=["model.discriminant.shrinkage=1"])
    with pytest.raises(EdetError, match="ramp=null turns it off"):
        edet.load(run, overrides=["model.discriminant=null"])

    earlier = Run.open(run)
    for settings in ({"discriminant": {}}, {}):
        model = type(earlier.config.model).model_validate(TINY["model"] | settings).build(("x", "y"))
        model.start_from(earlier.load_weights(), earlier.classes, earlier.config.model)
        assert torch.equal(model.box_deltas.weight, earlier.load_weights()["box_deltas.weight"])
        assert not settings or not model.discriminant.directions.any()
