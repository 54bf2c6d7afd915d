import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops.poolers import LevelMapper

from edet.ops import winograd
from edet.ops.boxes import _nms_in_one_call, best_after_nms, decode, encode, pairwise_iou
from edet.ops.pyramid import Pyramid
from edet.ops.sampling import random_keys, sample_balanced

seeds = st.integers(0, 10**6)


@given(seeds)
def test_iou_and_box_coding_match_torchvision(seed):
    torch.manual_seed(seed)
    a, b, weights = random_boxes(7), random_boxes(7), (10.0, 10.0, 5.0, 5.0)
    torch.testing.assert_close(pairwise_iou(a, b), torchvision.ops.box_iou(a, b))
    torch.testing.assert_close(encode(a, b, weights), BoxCoder(weights).encode_single(a, b), atol=1e-4, rtol=1e-4)
    deltas = torch.randn(7, 4) * 15
    torch.testing.assert_close(
        decode(deltas, b, weights), BoxCoder(weights).decode_single(deltas, b), atol=1e-3, rtol=1e-5
    )


def test_large_half_precision_boxes_do_not_overflow():
    box = torch.tensor([[0, 0, 300, 300]], dtype=torch.float16)
    assert pairwise_iou(box, box).item() == 1


@pytest.mark.parametrize("route", [torchvision.ops.batched_nms, _nms_in_one_call], ids=["cpu", "cuda"])
@given(seeds, st.integers(1, 40))
def test_nms_matches_one_call_per_image_and_group(route, seed, count):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(3, 30), torch.randn(3, 30)
    candidate, groups = torch.rand(3, 30) < torch.tensor([[0.0], [0.5], [1.0]]), torch.randint(3, (30,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edet.ops.boxes.batched_nms", route)
        patch.setattr("edet.ops.boxes._IMAGES_AT_ONCE", 2 + seed % 2)
        index, filled = best_after_nms(boxes, scores, candidate, groups, 0.3, count)
        assert not best_after_nms(boxes, scores, candidate & False, groups, 0.3, count)[1].any()
    for image in range(3):
        kept = []
        for group in range(3):
            members = (candidate[image] & (groups == group)).nonzero()[:, 0]
            kept += members[torchvision.ops.nms(boxes[image, members], scores[image, members], 0.3)].tolist()
        assert index[image, filled[image]].tolist() == sorted(kept, key=lambda i: -scores[image, i])[:count]


def test_roi_align_matches_torchvision_in_values_and_gradients():
    strides = (4, 8, 16, 32)
    maps = [torch.randn(2, 3, 640 // stride, 704 // stride, requires_grad=True) for stride in strides]
    whole_and_tiny = torch.tensor([[0, 0, 704, 640], [0, 0, 0.5, 0.5], [700, 630, 704, 640]]).expand(2, 3, 4)
    boxes = torch.cat([random_boxes(2, 40, extent=640), whole_and_tiny, torch.tensor([[[9.0, 9, 300, 400]]] * 2)], 1)
    ours = Pyramid(maps, strides).roi_align(boxes, 7, levels=4).flatten(0, 1).permute(0, 3, 1, 2)

    levels = LevelMapper(2, 5)(list(boxes))
    assert set(levels.tolist()) == {0, 1, 2, 3}
    pooled = [
        torchvision.ops.roi_align(m, list(boxes), 7, 1 / s, 2, aligned=True) for m, s in zip(maps, strides, strict=True)
    ]
    theirs = torch.stack(pooled)[levels, torch.arange(len(levels))]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    upstream = torch.randn_like(ours)
    gradients = [torch.autograd.grad(output, maps, upstream) for output in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=0)


@given(seeds, st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.booleans())
def test_winograd_matches_direct_convolution(seed, images, height, width, with_bias):
    torch.manual_seed(seed)
    inputs = [torch.randn(images, 5, height, width), torch.randn(7, 5, 3, 3), *[torch.randn(7)] * with_bias]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_BAND_VALUES", 400)
        patch.setattr(winograd, "_LEAST_TILES", 1)
        ours = winograd.conv3x3(*inputs[:2], inputs[2] if with_bias else None)
        theirs = F.conv2d(*(tensor.double() for tensor in inputs), padding=1).float()
        upstream = torch.randn_like(theirs)
        results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (ours, theirs)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


@given(seeds, st.integers(0, 30), st.integers(0, 30))
def test_sampling_fills_its_quotas_with_positives_first(seed, positives, negatives):
    kinds = torch.tensor([[1] * positives + [0] * negatives + [-1] * 3])
    keys = random_keys(torch.tensor([seed]), torch.arange(kinds.shape[1]))
    index, positive, filled = sample_balanced(kinds == 1, kinds == 0, keys, 16, 4)
    drawn = min(positives, 4)
    assert kinds[0, index[filled]].tolist() == [1] * drawn + [0] * min(negatives, 16 - drawn)
    assert positive.sum() == drawn and len(set(index[0].tolist())) == index.shape[1]


def test_sampling_is_uniform():
    keys = random_keys(torch.arange(4000), torch.arange(50))
    everything = torch.ones_like(keys, dtype=torch.bool)
    index, _, _ = sample_balanced(~everything, everything, keys, 10, 1)
    counts = index.flatten().bincount()
    assert (counts - 800).abs().max() < 4 * (4000 * 0.2 * 0.8) ** 0.5
