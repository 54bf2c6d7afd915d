"""The three DETRs against transformers, with the same weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import noise
from peers import CONFIGS, NAMES, save_peer
from transformers.loss.loss_deformable_detr import DeformableDetrForObjectDetectionLoss
from transformers.models.rt_detr import modeling_rt_detr

import edet
from edet.data.transforms import collate, make_sample
from edet.models.detr.denoising import DenoisingConfig, noisy_queries
from edet.models.detr.outputs import Targets
from edet.ops.boxes import to_centres, to_corners

BOXES = [[[5, 8, 60, 50], [40, 20, 90, 70], [2, 30, 20, 66]], [], [[30, 10, 70, 60]]]
LABELS = [[1, 3, 3], [], [2]]
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return (
        request.param,
        save_peer(request.param, folder),
        edet.load(folder, "cpu", overrides=["model.dropout=0"]).model.requires_grad_(),
    )


def batch_for(kind, padded):
    canvas = (96, 160) if kind.startswith("rt") else (101, 139)
    sizes = [canvas, (70, 139), (96, 77)] if padded else [canvas] * 3
    samples = [
        make_sample(noise(100, 75, seed), size, np.reshape(boxes, (-1, 4)), labels, seed=seed)
        for seed, (size, boxes, labels) in enumerate(zip(sizes, BOXES, LABELS, strict=True))
    ]
    return collate(samples, canvas)


def peer_inputs(kind, batch):
    """Prepared here as transformers' image processors do it, not by edet."""
    pixels, mask = batch.images / 255, torch.zeros_like(batch.images[:, 0], dtype=torch.long)
    if not kind.startswith("rt"):
        pixels = (pixels - torch.tensor([[[0.485]], [[0.456]], [[0.406]]])) / torch.tensor(
            [[[0.229]], [[0.224]], [[0.225]]]
        )
    labels = []
    for row, (height, width) in enumerate(batch.sizes.tolist()):
        mask[row, :height, :width] = 1
        frame = torch.tensor((mask.shape[:0:-1] if kind.startswith("rt") else (width, height)) * 2)
        kept = batch.mask[row]
        labels.append({"class_labels": batch.labels[row, kept], "boxes": to_centres(batch.boxes[row, kept] / frame)})
    return {"pixel_values": pixels * mask[:, None], "pixel_mask": mask}, labels


def total(loss_dict, prefix, weight=1):
    return weight * sum(value for name, value in loss_dict.items() if name.startswith(prefix))


@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_logits_and_boxes(pair, padded):
    kind, peer, model = pair
    batch = batch_for(kind, padded)
    ours, theirs = model.eval().outputs(batch).outputs, peer.eval()(**peer_inputs(kind, batch)[0])
    assert model.classes == tuple(NAMES.values())
    assert theirs.pred_boxes.std(1).mean() > 1e-3, "the queries must differ, or this would show little"
    torch.testing.assert_close(ours.logits[-1], theirs.logits, **CLOSE)
    torch.testing.assert_close(ours.boxes[-1], theirs.pred_boxes, **CLOSE)


@pytest.mark.parametrize("padded", [False, True])
def test_original_loss(pair, padded, monkeypatch):
    kind, peer, model = pair
    batch = batch_for(kind, padded)
    inputs, labels = peer_inputs(kind, batch)
    ours = model.train().loss(batch, 0.0)
    if kind.startswith("detr"):
        theirs = detr_loss(peer, inputs, labels)
    elif kind.startswith("deformable"):
        theirs = deformable_loss(peer, inputs, labels)
    else:
        theirs = rt_loss(peer, inputs, labels, model, batch, monkeypatch)
        for term in ("class", "l1", "giou"):  # transformers counts the proposals as one more layer
            ours[term] = ours[term] + ours.pop(f"proposal_{term}")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)

    # Gradients, at the last layer and at the first that trains.
    if kind in ("detr", "deformable"):
        ours_head = model.head.layers[0].weight
        peer_head = (peer.class_labels_classifier if kind == "detr" else peer.class_embed[0]).weight
        stem = model.backbone.trunk.layer2[0].conv1.weight, peer.model.backbone.model.layer2[0].conv1.weight
        gradients = torch.autograd.grad(sum(ours.values()), [ours_head, stem[0]])
        expected = torch.autograd.grad(sum(theirs.values()), [peer_head, stem[1]])
        for found, wanted in zip(gradients, expected, strict=True):  # as a whole: rounding can flip one ReLU
            assert (found - wanted).norm() < 0.01 * wanted.norm()


def detr_loss(peer, inputs, labels):
    """With auxiliary_loss, transformers feeds each layer's normalised output onward, which DETR does not."""
    decoder = peer.model.decoder
    layers = decoder.layernorm(torch.stack(peer(**inputs, output_hidden_states=True).decoder_hidden_states[1:-1]))
    layers = [*layers, peer(**inputs).last_hidden_state]
    losses = [
        peer.loss_function(
            peer.class_labels_classifier(x), labels, "cpu", peer.bbox_predictor(x).sigmoid(), peer.config
        )[1]
        for x in layers
    ]
    terms = {"class": ("loss_ce", 1), "l1": ("loss_bbox", 5), "giou": ("loss_giou", 2)}
    return {name: sum(total(layer, *term) for layer in losses) for name, term in terms.items()}


def deformable_loss(peer, inputs, labels):
    """The authors weigh the class term by 2, and supervise the first stage. transformers does neither."""
    terms = {"class": ("loss_ce", 2), "l1": ("loss_bbox", 5), "giou": ("loss_giou", 2)}
    output = peer(**inputs, labels=labels)
    losses = {name: total(output.loss_dict, *term) for name, term in terms.items()}
    if peer.config.two_stage:
        objects = [{**image, "class_labels": image["class_labels"] * 0} for image in labels]
        one_class = hf.DeformableDetrConfig(num_labels=1, class_cost=2)
        logits, boxes = output.enc_outputs_class[..., :1], output.enc_outputs_coord_logits.sigmoid()
        _, first, _ = DeformableDetrForObjectDetectionLoss(logits, objects, "cpu", boxes, one_class)
        losses |= {f"proposal_{name}": total(first, *term) for name, term in terms.items()}
    return losses


def rt_loss(peer, inputs, labels, model, batch, monkeypatch):
    """transformers lays out the denoising groups and their mask; only the noise is edet's."""
    frames = torch.tensor(batch.images.shape[:1:-1] * 2).expand(len(batch), 4)
    noisy = noisy_queries(Targets.of(batch, frames), batch, len(NAMES), model.config.denoising)
    lay_out = modeling_rt_detr.get_contrastive_denoising_training_group

    def with_our_noise(**arguments):
        _, boxes, mask, layout = lay_out(**arguments)
        used = boxes.shape[1]
        return arguments["class_embed"](noisy.labels[:, :used]), noisy.boxes[:, :used].logit(), mask, layout

    monkeypatch.setattr(modeling_rt_detr, "get_contrastive_denoising_training_group", with_our_noise)
    found = peer.train()(**inputs, labels=labels).loss_dict
    denoising = {name: found.pop(name) for name in list(found) if "_dn_" in name}
    terms = {"class": "loss_vfl", "l1": "loss_bbox", "giou": "loss_giou"}
    return {
        **{name: total(found, term) for name, term in terms.items()},
        **{f"denoising_{name}": total(denoising, term) for name, term in terms.items()},
    }


@torch.no_grad()
def test_detections(pair):
    kind, peer, model = pair
    batch = batch_for(kind, padded=False)
    family = {
        "detr": hf.DetrImageProcessor,
        "deformable": hf.DeformableDetrImageProcessor,
        "rt": hf.RTDetrImageProcessor,
    }
    outputs = peer.eval()(**peer_inputs(kind, batch)[0])
    expected = family[kind.split("_")[0]]().post_process_object_detection(outputs, 0.0, batch.sizes)
    for found, theirs in zip(model.eval().predict(batch), expected, strict=True):
        order = theirs["scores"].argsort(descending=True)
        found = found[: len(order)]  # transformers keeps as many RT-DETR detections as there are queries
        inside = theirs["boxes"].clamp(min=0).minimum(batch.sizes[0].flip(0).repeat(2))
        assert len(order) >= 10 and found.labels.tolist() == theirs["labels"][order].tolist()
        torch.testing.assert_close(found.scores, theirs["scores"][order], **CLOSE)
        torch.testing.assert_close(found.boxes, inside[order], atol=0.02, rtol=0)


def test_denoising_noise_follows_its_specification():
    batch = replace(batch_for("rt", False)[:1], seeds=torch.tensor([5]))
    targets = Targets(torch.tensor([[[0.5, 0.5, 0.2, 0.1]] * 4]), batch.labels * 0, batch.mask)

    noisy = noisy_queries(targets, batch, 1000, DenoisingConfig(pairs=3000))
    shifts = (to_corners(noisy.boxes[0]) - to_corners(targets.boxes[0, 0])) / torch.tensor([0.1, 0.05] * 2)
    near = noisy.targets.mask[0]
    far = ~near & (noisy.boxes[0, :, 2:] > 1e-4).all(1)  # a far copy may turn inside out
    assert noisy.groups == 1000 and near.sum() == 3000
    assert shifts[near].abs().max() < 1.001 and shifts[near].abs().mean() == pytest.approx(0.5, abs=0.02)
    assert shifts[near].mean() == pytest.approx(0, abs=0.02)
    assert shifts[far].abs().min() > 0.999 and shifts[far].abs().max() < 2.001
    assert (noisy.labels != 0).float().mean() == pytest.approx(0.25, abs=0.02)
