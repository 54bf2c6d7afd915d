"""The detector's parts against torchvision's, and against plain loops written from the paper."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import TINY, batch_of, labelled_rois, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.rpn import RegionProposalNetwork as TorchvisionRpn
from torchvision.ops import FeaturePyramidNetwork, box_iou
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from edet.config import load_config
from edet.errors import EdetError
from edet.evidential import cross_entropy_risk, kl_regularizer, squared_error_risk
from edet.models.backbone import Backbone, BackboneConfig
from edet.models.rcnn.contrastive import ContrastiveConfig, ContrastiveLearner, MemoryBank
from edet.models.rcnn.faster_rcnn import FasterRcnnConfig
from edet.models.rcnn.fpn import FeaturePyramid
from edet.models.rcnn.heads import RoiScores, parse_head_config
from edet.models.rcnn.postprocess import PostprocessConfig, select_detections
from edet.models.rcnn.rois import RoiConfig, sample_rois
from edet.models.rcnn.rpn import Proposals, RegionProposalNetwork, RpnConfig
from edet.ops.pyramid import Pyramid


def random_pyramid():
    strides = (4, 8, 16, 32, 64)
    return Pyramid([torch.randn(2, 6, 64 // s, 64 // s, requires_grad=True) for s in strides], strides)


def random_rpn(**settings):
    rpn = RegionProposalNetwork(RpnConfig(smallest_anchor=8, **settings), 6)
    for parameter in rpn.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return rpn


def test_folded_backbone_equals_timm_with_frozen_norms(monkeypatch):
    def create(*_, **__):
        torch.manual_seed(1)
        trunk = make("resnet18", features_only=True)
        for module in trunk.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                for tensor in (module.weight, module.running_var):
                    tensor.data.uniform_(0.7, 1.3)
                for tensor in (module.bias, module.running_mean):
                    tensor.data.normal_(std=0.2)
        return trunk

    make = timm.create_model
    monkeypatch.setattr(timm, "create_model", create)
    backbone, trunk = Backbone(BackboneConfig(frozen_stride=4), False).train(), create().eval()
    batch = batch_of([[]], [[]], side=128)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    torch.testing.assert_close(backbone(batch), trunk((batch.images / 255 - mean) / std)[1:], atol=1e-4, rtol=1e-4)
    training = {name.split(".")[0] for name, p in backbone.trunk.named_parameters() if p.requires_grad}
    assert training == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        ("test_byobnet", {}),
        ("vit_tiny_patch16_224", {"dynamic_img_size": True, "depth": 3}),
        ("swin_tiny_patch4_window7_224", {"strict_img_size": False, "depths": [1, 1, 1, 1], "embed_dim": 24}),
    ],
)
def test_other_timm_families_give_four_maps_and_gradients_for_all_that_trains(name, options):
    backbone = Backbone(BackboneConfig(name=name, options=options), False)
    maps = backbone(batch_of([[]], [[]], side=96))
    assert [level.shape[1:] for level in maps] == [
        (c, s, s) for c, s in zip(backbone.channels, (24, 12, 6, 3), strict=True)
    ]
    sum(level.sum() for level in maps).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize(("name", "message"), [("vit_tiny_patch16_224", "dynamic_img_size"), ("resnet51", "resnet51")])
def test_unusable_backbones_are_explained(name, message):
    with pytest.raises(EdetError, match=message):
        Backbone(BackboneConfig(name=name), False)


def test_pyramid_matches_torchvision():
    channels = [3, 4, 5, 6]
    ours, theirs = FeaturePyramid(channels, 8), FeaturePyramidNetwork(channels, 8, LastLevelMaxPool())
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    maps = [torch.randn(2, c, 96 // s, 160 // s) for c, s in zip(channels, (4, 8, 16, 32), strict=True)]
    torch.testing.assert_close(ours(maps).maps, list(theirs(dict(enumerate(maps))).values()))


def test_anchors_are_detectron2s():
    finest, *_, coarsest = RegionProposalNetwork(RpnConfig(), 6).anchors(random_pyramid())
    wide = torch.tensor([-22.6274, -11.3137, 22.6274, 11.3137])
    torch.testing.assert_close(finest[0], wide, atol=1e-3, rtol=0)
    assert finest[4].tolist() == [-12, -16, 20, 16]  # the square one, one stride to the right
    assert coarsest[1].tolist() == [-256, -256, 256, 256]


def test_proposals_match_torchvision():
    rpn, pyramid = random_rpn(proposals=40), random_pyramid()
    ours = rpn.propose(pyramid, torch.tensor([[64, 50], [40, 64]]), candidates=30)
    limits = {"training": 30, "testing": 30}, {"training": 40, "testing": 40}
    theirs = TorchvisionRpn(None, None, 0.7, 0.3, 256, 0.5, *limits, nms_thresh=0.7)
    anchors = rpn.anchors(pyramid)
    outputs = torch.cat([rpn.dense_outputs(level) for level in pyramid.maps], 1).detach()
    boxes = torch.stack([BoxCoder((1, 1, 1, 1)).decode_single(row[:, 1:], torch.cat(anchors)) for row in outputs])
    expected, _ = theirs.filter_proposals(boxes, outputs[..., 0], [(64, 50), (40, 64)], [len(a) for a in anchors])
    torch.testing.assert_close(
        [b[f] for b, f in zip(ours.boxes, ours.filled, strict=True)], expected, atol=1e-4, rtol=0
    )


def test_sparse_rpn_loss_has_the_dense_losss_value_and_gradients():
    rpn, pyramid = random_rpn(samples=2048), random_pyramid()  # enough samples to take every anchor
    objects = random_boxes(3)
    ours = rpn.loss(pyramid, batch_of([objects.tolist(), []], [[0, 1, 0], []]))

    anchors = torch.cat(rpn.anchors(pyramid))
    outputs = torch.cat([rpn.dense_outputs(level) for level in pyramid.maps], 1)
    matched = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors))
    positive, used = matched >= 0, matched != Matcher.BETWEEN_THRESHOLDS
    objectness = F.binary_cross_entropy_with_logits(outputs[0, used, 0], positive[used].float(), reduction="sum")
    targets = BoxCoder((1, 1, 1, 1)).encode_single(objects[matched[positive]], anchors[positive])
    theirs = {
        "rpn_objectness": (objectness + F.softplus(outputs[1, :, 0]).sum()) / 4096,
        "rpn_box": (outputs[0, positive, 1:] - targets).abs().sum() / 4096,
    }
    torch.testing.assert_close(ours, theirs)
    inputs = [*rpn.parameters(), *pyramid.maps]
    gradients = [torch.autograd.grad(4096 * sum(terms.values()), inputs) for terms in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_rois_are_labelled_by_overlap_and_include_the_objects():
    boxes = torch.tensor([[[0.0, 0, 20, 10], [0, 0, 20, 9.9], [40, 40, 60, 60], [0, 0, 0, 0]]])
    proposals = Proposals(boxes, torch.tensor([[True, True, True, False]]), torch.arange(4)[None], torch.zeros(1, 4))
    rois = sample_rois(proposals, batch_of([[[0, 0, 20, 20]]], [[1]]), RoiConfig(samples=8), background=5)
    found = sorted(
        zip(
            rois.boxes[rois.filled][:, 3].round(decimals=1).tolist(),
            rois.labels[rois.filled].tolist(),
            strict=True,
        )
    )
    assert found == [(pytest.approx(9.9), 5), (10, 1), (20, 1), (60, 5)]
    assert rois.foreground[0].tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize("step", [0, 10_000, 22_000, 27_000, 34_999])
def test_eod_anneals_as_the_paper_says(step):
    head = load_config("eod_voc", ["model.head.kl_threshold=2"]).model.head.build(8, 3)
    features, rois = torch.randn(1, 6, 8) * 50, labelled_rois([0, 1, 2, 3, 3, 3], 3)
    terms, logits = head.loss(features, rois, step / 35_000), head.classifier(features)
    lam, gamma = min(1, step / 25_000), min(1, max(0, (step - 20_000) / 10_000))
    hybrid = (1 - lam) * cross_entropy_risk(logits, rois.labels) + lam * squared_error_risk(logits, rois.labels)
    kl = kl_regularizer(logits, rois.labels, 2).mean()
    assert kl > 0
    torch.testing.assert_close([terms["hybrid"], terms["kl"]], [hybrid.mean(), gamma * 0.05 * kl])


@given(st.integers(0, 10**6))
def test_memory_bank_matches_plain_queues(seed):
    torch.manual_seed(seed)
    bank, queues = MemoryBank(3, length=5, width=4, admit_count=2), [[], [], []]
    for _ in range(5):
        embeddings, labels = F.normalize(torch.randn(8, 4), dim=1), torch.randint(-1, 4, (8,))
        for part in (slice(3), slice(3, None)):
            bank.offer(embeddings[part], labels[part])
        bank.admit()
        for label, queue in enumerate(queues):
            least_like = sorted(embeddings[labels == label], key=lambda z, q=queue: sum(z @ old for old in q))
            queues[label] = (least_like[:2] + queue)[:5]
            assert bank.queues[label, bank.filled[label]].tolist() == [z.tolist() for z in queues[label]]


@pytest.mark.parametrize("denominator", ["other_classes", "all"])
def test_contrastive_loss_is_equation_13(denominator):
    config = ContrastiveConfig(weight=0.4, decay=False, denominator=denominator, width=4, queue_length=5)
    learner, features = ContrastiveLearner(config, 8, 3), torch.randn(1, 5, 8)
    stored, stored_labels = F.normalize(torch.randn(5, 4), dim=1), torch.tensor([0, 0, 0, 1, 1])
    learner.bank.offer(stored, stored_labels)
    learner.bank.admit()
    # The third RoI's class has no queue yet, the fourth overlaps too little, and the fifth is background.
    rois = labelled_rois([0, 1, 2, 0, 3], 3, iou=torch.tensor([0.9, 0.6, 0.8, 0.5, 0.1]))
    expected = 0
    for z, label in zip(F.normalize(learner.embed(features[0, :2]), dim=1), (0, 1), strict=True):
        rivals = stored if denominator == "all" else stored[stored_labels != label]
        expected -= (
            0.4 * ((stored[stored_labels == label] @ z / 0.1).exp() / (rivals @ z / 0.1).exp().sum()).log().mean() / 2
        )
    torch.testing.assert_close(learner.loss(features, rois, 0.5), expected)
    learner.bank.admit()
    assert learner.bank.lengths.tolist() == [4, 2, 1]  # only IoU > 0.7 is admitted


def algorithm_one(evidence, boxes, postprocess=None, **thresholds):
    head = parse_head_config({"name": "dirichlet", **thresholds}).build(3, 2)
    head.classifier.layer = torch.nn.Identity()
    scores = head.score(torch.tensor([evidence]).log())
    usable = torch.ones(1, len(boxes), dtype=torch.bool)
    found, reported = select_detections(
        torch.tensor([boxes]).float(), usable, scores, postprocess or PostprocessConfig(), ("cat", "dog")
    )
    return found.unbind()[0][reported[0]]


def test_algorithm_one_in_every_branch():
    evidence = [
        [1e4, 1, 1],  # a sure cat
        [1, 100, 1],  # a dog with u = 0.029, above τ_f
        [1, 200, 1],  # a dog with u = 0.015, between τ_b and τ_f
        [1, 1, 200],  # background with u = 0.015, above τ_b
        [1, 1, 1e4],  # sure background
        [1, 1, 150],  # uncertain background on the rejected dog, so NMS among unknowns removes it
        [50, 1, 1],  # an uncertain cat on the sure cat, gone before Algorithm 1 looks
    ]
    boxes = [[x, 0, x + 10, 10] for x in (0, 20, 40, 60, 80, 21, 1)]
    found = algorithm_one(evidence, boxes)
    assert dict(zip(found.boxes[:, 0].tolist(), found.names, strict=True)) == {
        0: "cat",
        20: "unknown",
        40: "dog",
        60: "unknown",
    }
    assert found.labels.tolist() == [0, 1, -1, -1] and found.unknown.tolist() == [False, False, True, True]
    assert found.uncertainty[2].item() == pytest.approx(3 / 105)
    assert found.scores.min() > 0.05 and found.scores.max() <= 1
    assert algorithm_one(evidence, boxes, background_threshold=1).boxes[:, 0].tolist() == [0, 40, 20]


def test_unknowns_never_push_out_known_detections():
    evidence = [[1e3, 1, 1e4]] * 2 + [[1, 1, 3]] * 5  # weak known detections, and strong unknowns
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(7)]
    limits = PostprocessConfig(score_floor=0.05, max_known=100, max_unknown=3)
    assert algorithm_one(evidence, boxes, limits).names == ["unknown"] * 3 + ["cat"] * 2


def test_unknown_scores_keep_the_authors_order():
    logits = torch.randn(1, 200, 3) * math.log(10)
    logits[..., 2] = logits[..., :2].amax(-1) - 1  # foreground: the authors' background branch never fires
    head = parse_head_config({"name": "dirichlet"}).build(3, 2)
    head.classifier.layer = torch.nn.Identity()
    alpha = logits.double().exp() + 1
    authors = (15 * 3 / alpha.sum(-1) + alpha[..., :2].amax(-1) / alpha.sum(-1)) / 2
    assert torch.equal(head.score(logits).unknown.argsort(), authors.argsort())


def test_the_box_spread_leaves_every_other_gradient_as_it_was():
    def gradients(box_head):
        torch.manual_seed(0)
        model = FasterRcnnConfig(**TINY["model"], box_head={"name": box_head}).build(("a", "b"))
        for parameter in model.spread.parameters() if model.spread else ():
            torch.nn.init.normal_(parameter, std=0.1)
        sum(model.loss(batch_of([[[5, 5, 30, 40]]], [[1]]), 0.5).values()).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}

    plain, spread = gradients("point"), gradients("nig")
    assert spread.pop("spread.layer.weight").any() and spread.pop("spread.layer.bias").any()
    torch.testing.assert_close(spread, plain, atol=0, rtol=0)


def test_anchors_match_many_objects_in_parts_as_all_at_once(monkeypatch):
    batch = batch_of(random_boxes(2, 300, extent=64).tolist(), [[0] * 300] * 2, slots=512)
    rpn, anchors = RegionProposalNetwork(RpnConfig(), 6), random_boxes(500, extent=150)
    in_parts = rpn.match(anchors, batch)
    monkeypatch.setattr("edet.models.rcnn.rpn._OBJECTS_AT_ONCE", 512)
    torch.testing.assert_close(in_parts, rpn.match(anchors, batch))
    assert all(kind.any() for kind in in_parts)


def test_a_box_unlike_its_class_is_dropped_and_found_as_unknown():
    head = parse_head_config({"name": "prototype", "contrastive": {"width": 3}}).build(3, 2)
    head.classifier.layer = head.contrastive.embed = torch.nn.Identity()
    head.contrastive.bank.queues[:, 0] = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
    scores = head.score(torch.tensor([[[5.0, 0, 0], [0, 5, 0]]]))  # a cat like the cats; a dog unlike the dogs
    p, u = (math.e**5 + 1) / (math.e**5 + 5), 3 / (math.e**5 + 5)
    torch.testing.assert_close(scores.known[0], torch.tensor([[p, 0], [0, 0]]))
    assert scores.discovered.tolist() == [[False, True]] and not scores.rejected.any()
    assert scores.unknown[0, 1].item() == pytest.approx(math.sqrt((p + (1 - p) / 2) * u))


def test_an_unknown_near_a_prototype_ranks_lower():
    plain, novel = (parse_head_config({"name": "prototype", "novelty_power": power}) for power in (0, 0.5))
    scores = RoiScores.closed_set(torch.full((1, 3, 2), 0.1), *[torch.full((1, 3), 0.5)] * 3)
    likeness = torch.tensor([[[0.96, 0.1], [0.2, 0.75], [-0.5, -0.1]]])
    ratio = novel.by_likeness(scores, likeness).unknown / plain.by_likeness(scores, likeness).unknown
    torch.testing.assert_close(ratio, torch.tensor([[0.2, 0.5, 1]]))


def test_neighbours_support_an_unknown_and_a_known_box_explains_it():
    lone, agreed, half, whole = [0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 45, 10], [40, 0, 50, 10]
    boxes = torch.tensor([[lone, [math.nan] * 4, agreed, agreed, agreed, agreed, half, whole]])
    usable, is_known = (torch.arange(8) != 1)[None], (torch.arange(8) == 7)[None]
    zero = torch.zeros(1, 8)
    scores = RoiScores(0.8 * is_known[..., None], zero + 0.5, zero.bool(), ~is_known, zero, zero, zero)
    config = PostprocessConfig(score_floor=0, weigh_neighbours=True)
    found, reported = select_detections(boxes, usable, scores, config, ("a",))
    assert found.boxes[reported].tolist() == [whole, agreed, lone, half]
    assert found.scores[reported].tolist() == pytest.approx([0.8, 0.5 * 4 / 8, 0.5 / 5, 0.5 / 5 * (1 - 0.5 * 0.8)])
