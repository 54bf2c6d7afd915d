"""Each baseline against its formula, worked out in plain loops, and against scipy and pycocotools where they apply."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from helpers import labelled_rois, random_boxes, write_coco
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.cocoeval import COCOeval

import edet
from edet.engine.run import Run
from edet.errors import EdetError
from edet.metrics.coco import _data_set
from edet.models.detr import heads as detr_heads
from edet.models.detr.outputs import Assignment, Targets
from edet.models.rcnn.heads import parse_head_config
from edet.ops.boxes import to_centres
from edet.settings import parse_method

seeds = st.integers(0, 10**6)
LABELS = [0, 1, 2, 0, 3, 3, 3, 3, 3]  # three classes, and background


def rcnn_head(name, **settings):
    return parse_head_config({"name": name, **settings}).build(8, 3)


def softmax(row):
    return [math.exp(z) / sum(map(math.exp, row)) for z in row]


def unknown_once_deleted(row, label):
    return softmax([z for index, z in enumerate(row) if index != label])[-1]


def cross_entropy(rows, labels):
    return np.mean([-math.log(softmax(row)[label]) for row, label in zip(rows, labels, strict=True)])


def test_proser_teaches_unknown_to_come_second():
    head, features = rcnn_head("proser"), torch.randn(1, 9, 8)
    terms, rows = head.loss(features, labelled_rois(LABELS, 3), 0.5), head.classifier(features)[0].tolist()
    placeholder = np.mean([-math.log(unknown_once_deleted(*pair)) for pair in zip(rows, LABELS, strict=True)])
    assert terms["cross_entropy"].item() == pytest.approx(cross_entropy(rows, LABELS), rel=1e-5)
    assert terms["placeholder"].item() == pytest.approx(0.1 * placeholder, rel=1e-5)


@given(seeds, st.integers(0, 4))
def test_opendet_mines_the_least_certain_rois(seed, objects):
    torch.manual_seed(seed)
    labels = LABELS[4 - objects :]
    head, features = rcnn_head("opendet", cosine_scale=4), torch.randn(1, len(labels), 8)
    rows, rois, losses = head.classifier(features)[0].tolist(), labelled_rois(labels, 3), []
    for pool in (range(objects), range(objects, len(labels))):
        for index in sorted(pool, key=lambda i: max(rows[i][:-1]))[: min(3, objects)]:
            p = softmax(rows[index])[labels[index]]
            losses.append(-p * (1 - p) * math.log(unknown_once_deleted(rows[index], labels[index])))
    assert head.loss(features, rois, 0.5)["unknown"].item() == pytest.approx(np.mean(losses or [0]), rel=1e-4)
    assert head.loss(features, rois, 99 / 32_000)["unknown"] == 0


def test_ore_labels_the_likeliest_background_unknown_and_clusters_around_prototypes():
    head, rois = rcnn_head("ore", queue_length=3), labelled_rois(LABELS, 3)
    relabelled, (first, second, third) = [*LABELS[:-1], 4], torch.rand(3, 1, 9, 8) * 3
    for features, step, updates in ((first, 999, 0), (second, 1001, 1), (second, 3999, 1)):
        waiting = head.updates == 0
        assert (head.loss(features, rois, step / 32_000)["clustering"] == 0) == waiting
        head.finish_step()
        assert head.updates == updates
        if step == 1001:  # class 0 has two RoIs a step, so its queue holds one of the first step's
            torch.testing.assert_close(head.prototypes[0], (second[0, 0] + second[0, 3] + first[0, 0]) / 3)
            torch.testing.assert_close(head.prototypes[4], (first[0, 8] + second[0, 8]) / 2)

    terms, prototypes, hinges = head.loss(third, rois, 4001 / 32_000), head.prototypes.clone(), []
    for feature, label in zip(third[0].tolist(), relabelled, strict=True):
        for kind, prototype in enumerate(prototypes.tolist()) if label != 3 else ():
            d = sum((a - b) ** 10 for a, b in zip(feature, prototype, strict=True)) ** 0.1
            hinges.append(d if kind == label else max(0, 2 - d))
    assert terms["clustering"].item() == pytest.approx(0.1 * np.mean(hinges), rel=1e-5)
    expected = cross_entropy(head.classifier(third)[0].tolist(), relabelled)
    assert terms["cross_entropy"].item() == pytest.approx(expected, rel=1e-5)
    head.finish_step()
    torch.testing.assert_close(head.prototypes[4], 0.99 * prototypes[4] + 0.01 * (2 * second + third)[0, 8] / 3)


def test_ore_fits_weibulls_and_takes_the_likelier():
    head, truths = rcnn_head("ore"), [scipy.stats.weibull_min(3, 4, 8), scipy.stats.weibull_min(2, 2, 4)]
    head.classifier = torch.nn.Identity()

    def with_energy(values):
        return F.pad(torch.tensor(values).float()[None, :, None], (0, 4), value=-100)

    assert not head.score(with_energy([3.0])).rejected.any()
    samples = np.concatenate([truth.rvs(2000, random_state=0) for truth in truths])
    with torch.no_grad():
        head.fit([(with_energy(samples), labelled_rois([0] * 2000 + [-1] * 2000, 3))])
    np.testing.assert_allclose(head.weibulls, [truth.args for truth in truths], rtol=0.1)
    energies = np.array([3, 5, 7, 9, 14, 20.0])
    known, unknown = (truth.cdf(energies + 0.5) - truth.cdf(energies - 0.5) for truth in truths)
    assert head.score(with_energy(energies)).rejected[0].tolist() == (unknown > known).tolist() == [1, 1, 1, 0, 0, 0]


def test_ore_is_fitted_after_training_and_never_on_test_images(experiment, tmp_path):
    kinds, run = ((1, "red"), (70, "novel")), tmp_path / "run"
    few, enough = (write_coco(tmp_path / str(count), count, categories=kinds) for count in (1, 30))
    overrides = ["model.head.name=ore", "train.steps=2"]
    for more, message in [
        ([], "name a split with unknown objects in data.fit"),
        ([f"data.fit={few}", f"data.test={few}"], "shares 1 images"),
        ([f"data.fit={few}"], "larger data.fit; the training is kept"),
    ]:
        with pytest.raises(EdetError, match=message):
            edet.train(experiment, overrides + more, run)
    edet.train(experiment, [*overrides, f"data.fit={enough}"], run)
    assert all((Run.open(run).load_weights(best)["head.weibulls"][:, 2] > 0).all() for best in (False, True))


@pytest.mark.parametrize("cosine_scale", [8, None])
@torch.no_grad()
def test_dropout_sampling_calls_high_entropy_unknown(cosine_scale):
    head, features = rcnn_head("dropout", cosine_scale=cosine_scale, entropy_threshold=0.7), torch.randn(1, 40, 8) * 90
    scores, weight = head.score(features), head.classifier.weight
    assert set(head.masks.unique().tolist()) == {0, 2} and head.masks.shape == (30, 8)
    for roi, x in enumerate(features[0]):
        passes = [weight @ (mask * (8 * x / x.norm() if cosine_scale else x)) for mask in head.masks]
        row = torch.stack(passes).mean(0).tolist()
        unsure, unknown = scipy.stats.entropy(softmax(row)) > 0.7, softmax([0] * 81 + [max(row)])[-1]
        assert scores.known[0, roi].tolist() == pytest.approx([0] * 3 if unsure else softmax(row)[:3], abs=1e-4)
        assert scores.unknown[0, roi].item() == pytest.approx(unknown, abs=1e-4)
        assert scores.discovered[0, roi] == (unsure and unknown > 0.05)
    assert 0 < (scores.known.sum(-1) == 0).sum() < 40 and scores.epistemic.min() > 0


@torch.no_grad()
def test_energy_thresholding_is_a_threshold_on_the_energy():
    head, features = rcnn_head("energy", foreground_threshold=0.02, background_threshold=0.01), torch.randn(1, 200, 8)
    scores, logits = head.score(features), head.classifier(features)
    energy = -logits.logsumexp(-1)
    assert torch.equal(scores.rejected, energy > -math.log(4 / 0.02 - 4)) and 0 < scores.rejected.sum() < 200
    assert torch.equal(scores.discovered, (energy > -math.log(4 / 0.01 - 4)) & (logits.argmax(-1) == 3))


def test_test_time_heads_load_a_softmax_run(experiment, tmp_path):
    run = edet.train(experiment, ["model.head={name: softmax, cosine_scale: 9}", "train.steps=1"], tmp_path / "run")
    for name, unsure in {"energy": "foreground_threshold", "dropout": "unknown_floor: 0, entropy_threshold"}.items():
        with pytest.raises(EdetError, match="must stay 9"):
            edet.load(run, overrides=[f"model.head.name={name}"])
        predictor = edet.load(run, overrides=[f"model.head={{name: {name}, cosine_scale: 9, {unsure}: 0}}"])
        assert predictor.predict(np.zeros((60, 80), np.uint8))[0].unknown.any()


def detr_case(name, **settings):
    """3 layers, 2 images, 12 queries and 3 classes. Objects crowd each other, and queries lie near them."""
    head = parse_method({"name": name, **settings}, detr_heads.__name__, name).build(8, ("a", "b", "c"), 1)
    objects = to_centres(random_boxes(2, 1, extent=1) + 0.04 * torch.rand(2, 4, 4))
    targets = Targets(objects, torch.randint(2, (2, 4)), torch.tensor([[True] * 4, [True, False, False, False]]))
    present = torch.zeros(3, 2, 12, 3, dtype=torch.bool)
    for image, slot in targets.mask.nonzero().tolist():
        present[:, image, slot, targets.labels[image, slot]] = True
    boxes = objects.repeat(3, 1, 3, 1) * (1 + 0.15 * torch.rand(3, 2, 12, 4))
    counted = torch.ones(12, dtype=torch.bool)
    return head, 2 * torch.randn(3, 2, 12, 3), Assignment(present, present[..., :1], counted, 5, 24, 1, boxes, targets)


def focal(z, y):
    p = 1 / (1 + np.exp(-z))
    weight = (0.25 * y + 0.75 * (1 - y)) * (1 - p * y - (1 - p) * (1 - y)) ** 2
    return np.sum(weight * (-y * np.log(p) - (1 - y) * np.log1p(-p)))


@given(seeds, st.sampled_from(["subtract", "scale"]))
def test_cal_detr_modulates_the_last_layer_and_mixes_matched_logits(seed, modulation):
    torch.manual_seed(seed)
    head, logits, assignment = detr_case("cal_detr", modulation=modulation)
    z, y = logits.double().numpy(), assignment.present.double().numpy()
    u = np.tanh(z.var(0, ddof=1))
    z[-1] = z[-1] - u if modulation == "subtract" else z[-1] * (1 - u)
    mixed, soft = z.copy(), y.copy()
    for layer in range(3):
        matches = np.argwhere(y[layer]).tolist()
        classes = [label for _, _, label in matches]
        prototype = np.mean([z[layer, b, q] / classes.count(label) for b, q, label in matches], axis=0)
        for b, q, label in matches:
            mixed[layer, b, q] = 0.9 * z[layer, b, q] + 0.1 * prototype
            soft[layer, b, q, classes] = 0.1 / (len(matches) - 1)
            soft[layer, b, q, label] = 0.9
    terms = head.loss(logits, assignment, 0.5)
    assert terms["class"].item() == pytest.approx(2 * focal(z, y) / 5, rel=1e-4)
    assert terms["mixing"].item() == pytest.approx(0.5 * focal(mixed, soft) / 5, rel=1e-4)


def coco_matches(scores, boxes, targets):
    """pycocotools' verdict on each image's 20 best pairs, as (class, score, whether it is right)."""

    def entry(image, label, box, **more):
        x, y, w, h = box.tolist()
        return {"image_id": image, "category_id": label, "bbox": [x - w / 2, y - h / 2, w, h], "area": w * h, **more}

    slots = targets.mask.nonzero().tolist()
    truth = [entry(b, int(targets.labels[b, g]), targets.boxes[b, g], iscrowd=0) for b, g in slots]
    best = [(b, *divmod(int(pair), 3)) for b in range(2) for pair in scores[b].flatten().argsort()[-20:]]
    found = [entry(b, k, boxes[b, q], score=scores[b, q, k].item()) for b, q, k in best]
    sides = ([{**item, "id": number} for number, item in enumerate(part, 1)] for part in (truth, found))
    evaluator = COCOeval(*(_data_set([0, 1], 3, side) for side in sides), "bbox")
    evaluator.params.iouThrs, evaluator.params.areaRng = [0.5], [[0, 9]]
    evaluator.evaluate()
    for result in filter(None, evaluator.evalImgs):
        for score, match in zip(result["dtScores"], result["dtMatches"][0], strict=True):
            yield result["category_id"], score, match > 0


@given(seeds)
def test_bpc_sorts_detections_by_cocos_matching(seed):
    torch.manual_seed(seed)
    head, logits, assignment = detr_case("bpc", detections=20)
    expected, targets = 0, assignment.targets
    for layer in range(3):
        sums = {label: dict.fromkeys(("AC", "AN", "IC", "IN"), 0) for label in targets.labels[targets.mask].tolist()}
        for label, s, right in coco_matches(logits[layer].sigmoid(), assignment.boxes[layer], targets):
            t = math.tanh(s)
            kinds = {"AC": s * t, "AN": s * (1 - t), "IC": (1 - s) * t, "IN": (1 - s) * (1 - t)}
            if label in sums:
                kind = "IA"[int(right)] + "NC"[s >= 0.5]
                sums[label][kind] += kinds[kind]
        ratios = [(n["AN"] + n["IC"]) / (n["AC"] + n["IN"]) for n in sums.values() if n["AC"] + n["IN"] > 0]
        expected += np.mean(np.log1p(ratios or [0]))
    assert head.loss(logits, assignment, 0.5)["bpc"].item() == pytest.approx(5 * expected, rel=1e-4)
    assert head.loss(logits, replace(assignment, share=0.2), 0.5)["bpc"].item() == pytest.approx(expected, rel=1e-4)
