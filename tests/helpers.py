"""Small models and data sets, written to each format's specification."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from edet.data.transforms import collate, make_sample
from edet.models.rcnn.rois import SampledRois

ROOT = Path(__file__).parents[1]

TINY = {
    "model": {
        "backbone": {"name": "test_resnet", "pretrained": False},
        "fpn_width": 16,
        "rpn": {
            "smallest_anchor": 16,
            "samples": 32,
            "train_candidates": 40,
            "test_candidates": 40,
            "proposals": 24,
        },
        "roi": {"samples": 16, "pool_size": 3, "tower_width": 32},
        "head": {
            "name": "dirichlet",
            "kl_threshold": 1.05,
            "contrastive": {"width": 8, "queue_length": 6, "admit_count": 2},
        },
    },
    "input": {"train_short_sides": [48, 64], "test_short_side": 64, "max_long_side": 96, "bucket": 32},
    "train": {"steps": 6, "batch_size": 4, "learning_rate": 0.003, "ema_decay": 0.9, "evaluations": 2},
    "runtime": {"device": "cpu", "precision": "fp32", "log_every": 1, "checkpoint_every": 2},
}
_TINY_DETR = {
    "backbone": {"name": "test_resnet", "pretrained": False, "frozen_stride": 0},
    **{"width": 32, "attention_heads": 2, "encoder_hidden": 32, "decoder_hidden": 32, "dropout": 0},
    **{"encoder_layers": 1, "decoder_layers": 2, "queries": 8},
}
_TINY_DEFORMABLE = {**_TINY_DETR, "detector": "deformable_detr", "levels": 3, "points": 2}
EVIDENTIAL = {"head": {"name": "beta"}, "box_head": {"name": "nig"}}
DETRS = {
    "detr": {**_TINY_DETR, "detector": "detr"},
    "deformable": _TINY_DEFORMABLE,
    "deformable_two_stage": {**_TINY_DEFORMABLE, "refine_boxes": True, "two_stage": True},
    "rt": {**_TINY_DETR, "detector": "rt_detr", "encoder_width": 16, "fusion_width": 8, "denoising": {"pairs": 4}},
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_coco(folder, count, empty=(), categories=((1, "red"), (23, "green"), (56, "blue")), seed=0):
    """`count` images, each with two coloured blocks unless its number is in `empty`. Returns the split's name."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    images, annotations = [], []
    for number in range(count):
        width, height = (80, 60) if number % 3 else (60, 80)
        pixels = random.integers(0, 60, (height, width, 3), dtype=np.uint8)
        for left in () if number in empty else (2, 31):
            kind = int(random.integers(len(categories)))
            y, w, h = (int(value) for value in random.integers((0, 16, 16), (28, 28, 30)))
            pixels[y : y + h, left : left + w, kind % 3] = 255
            annotations.append({"image_id": number, "category_id": categories[kind][0], "bbox": [left, y, w, h]})
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
    names = [{"id": number, "name": name} for number, name in categories]
    (folder / "labels.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": names}))
    return f"coco:{folder / 'labels.json'}"


def write_experiment(folder, **data):
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump({**TINY, "data": data}))
    return path


def voc_xml(objects, size=(64, 48)):
    """objects: (name, (xmin, ymin, xmax, ymax)) and optionally more XML."""
    body = "".join(
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
        f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>"
        for name, box, *more in objects
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{body}</annotation>"


def write_voc(root, split, labels, year=2007):
    """labels: for each image id, the objects that `voc_xml` takes."""
    folder = root / "VOCdevkit" / f"VOC{year}"
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for image_id, objects in labels.items():
        (folder / "Annotations" / f"{image_id}.xml").write_text(voc_xml(objects))
        noise(64, 48).save(folder / "JPEGImages" / f"{image_id}.jpg")
    (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(labels) + "\n")
    return folder


def write_official_coco(root, part, labels):
    """labels: for each integer image id, a list of (category name, bbox, iscrowd)."""
    categories = {"person": 1, "couch": 63, "zebra": 24}
    content = {
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
        "images": [{"id": number, "file_name": f"{number:012d}.jpg", "width": 64, "height": 48} for number in labels],
        "annotations": [
            {"id": 1, "image_id": number, "category_id": categories[name], "bbox": box, "iscrowd": crowd}
            for number, objects in labels.items()
            for name, box, crowd in objects
        ],
    }
    for folder in ("annotations", part):
        (root / "coco" / folder).mkdir(parents=True, exist_ok=True)
    (root / "coco/annotations" / f"instances_{part}.json").write_text(json.dumps(content))
    for image in content["images"]:
        noise(64, 48).save(root / "coco" / part / image["file_name"])


def batch_of(boxes_per_image, labels_per_image, side=64, slots=4):
    samples = [
        make_sample(noise(side, side, seed), (side, side), np.array(boxes).reshape(-1, 4), np.array(labels), seed=seed)
        for seed, (boxes, labels) in enumerate(zip(boxes_per_image, labels_per_image, strict=True))
    ]
    return collate(samples, (side, side), slots)


def labelled_rois(labels, background, iou=0.9):
    """One image's. Objectness rises along them."""
    labels, boxes = torch.tensor([labels]), torch.zeros(1, len(labels), 4)
    filled, objectness = torch.ones_like(labels, dtype=torch.bool), torch.arange(labels.numel()).float()[None]
    iou = torch.zeros(labels.shape) + iou
    return SampledRois(boxes, labels, boxes, iou, objectness, labels != background, filled, labels.numel())


def random_boxes(*shape, extent=60.0):
    corners = torch.rand(*shape, 2) * extent * 0.6
    return torch.cat([corners, corners + 1 + torch.rand(*shape, 2) * (extent * 0.4 - 1)], -1)


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*command, f"--nproc-per-node={ranks}", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
    )


def logged(run, tag):
    """A TensorBoard scalar's values by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # File by file, by age: TensorBoard goes by name, which misorders two files begun within one second.
    values = {}
    for path in sorted((run / "tensorboard").iterdir(), key=lambda path: path.stat().st_mtime_ns):
        events = EventAccumulator(str(path)).Reload()
        if tag in events.Tags()["scalars"]:
            values |= {event.step: event.value for event in events.Scalars(tag)}
    assert values
    return values


def kitti_line(kind, box, truncation=0, occlusion=0):
    return f"{kind} {truncation} {occlusion} -1.5 {' '.join(map(str, box))} 1.5 1.6 3.9 0.5 1.7 20 -1.5"


def write_kitti(root, split, frames, images=True):
    """frames: for each frame's id, its label lines. Every other frame is a JPEG."""
    folder = root / "kitti"
    for part in ("training/label_2", "training/image_2", "ImageSets"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number, (frame, lines) in enumerate(frames.items()):
        (folder / f"training/label_2/{frame}.txt").write_text("".join(f"{line}\n" for line in lines))
        if images:
            noise(130 + number, 60, number).save(folder / f"training/image_2/{frame}.{'jpg' if number % 2 else 'png'}")
    (folder / f"ImageSets/{split}.txt").write_text("\n".join(frames))
    return folder


def write_yolo(folder, count, part="", seed=0):
    """`write_coco`'s images in YOLO's layout, without class names. Returns the COCO file's content."""
    write_coco(folder / "images" / part, count, seed=seed)
    labels = folder / "images" / part / "labels.json"
    content = json.loads(labels.read_text())
    labels.unlink()
    (folder / "labels" / part).mkdir(parents=True, exist_ok=True)
    for image in content["images"]:
        lines = [
            f"{(1, 23, 56).index(item['category_id'])} {(x + w / 2) / image['width']} {(y + h / 2) / image['height']} "
            f"{w / image['width']} {h / image['height']}\n"
            for item in content["annotations"]
            for x, y, w, h in [item["bbox"]]
            if item["image_id"] == image["id"]
        ]
        (folder / "labels" / part / f"{image['id']}.txt").write_text("".join(lines))
    return content
