"""Every label and result format, on drawn scenes: saved in any usual way a file reads the same, and damaged it is
either read or refused by name."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import kitti_line, noise, voc_xml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.images import load_image, upright_size
from edet.engine.scoring import score_files
from edet.errors import EdetError
from edet.metrics.boxes import iou, touching_pairs

WIDTH, HEIGHT = 64, 48
quickly = settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])


def coco(stem, objects, folder=""):
    names = ("person", "car")
    content = {
        "images": [{"id": int(stem) if stem.isdigit() else 7, "file_name": f"{stem}.jpg", "width": 64, "height": 48}],
        "categories": [{"id": 3 * number, "name": name} for number, name in enumerate(names)],
    }
    content["annotations"] = [
        {"image_id": content["images"][0]["id"], "category_id": 3 * names.index(n), "bbox": [a, b, c - a, d - b]}
        for n, (a, b, c, d) in objects
    ]
    return {f"coco/annotations/instances_{folder}.json" if folder else "labels.json": content}


def voc(stem, objects, folder="VOCdevkit/VOC2007", split="test"):
    text = voc_xml([(f" {name.upper()}", (a + 1, b + 1, c, d)) for name, (a, b, c, d) in objects])
    return {
        f"{folder}/Annotations/{stem}.xml": text.replace("><", ">\n<"),
        f"{folder}/ImageSets/Main/{split}.txt": stem,
    }


def kitti(stem, objects):
    lines = [kitti_line(name.replace("person", "pedestrian"), box) for name, box in objects]
    return {f"kitti/training/label_2/{stem}.txt": "\n".join(lines), "kitti/ImageSets/val.txt": stem}


def yolo(stem, objects):
    rows = [(n == "car", (a + c) / 128, (b + d) / 96, (c - a) / 64, (d - b) / 48) for n, (a, b, c, d) in objects]
    lines = [" \t".join(map(str, (int(label), *box))) for label, *box in rows]
    return {f"labels/{stem}.txt": "\n".join(lines), "data.yaml": "names:\n  0: person\n  1: car"}


def bdd(stem, objects):
    labels = [{"category": n, "box2d": {"x1": a, "y1": b, "x2": c - 1, "y2": d - 1}} for n, (a, b, c, d) in objects]
    return {"bdd100k/labels/det_20/det_val.json": [{"name": f"{stem}.jpg", "labels": labels}]}


def nuimages(stem, objects):
    kinds = {"car": "vehicle.car", "person": "human.pedestrian.adult"}
    tables = {
        "object_ann": [{"sample_data_token": "t", "category_token": name, "bbox": box} for name, box in objects],
        "category": [{"token": token, "name": name} for token, name in kinds.items()],
        "sample_data": [{"token": "t", "filename": f"{stem}.jpg", "width": 64, "height": 48, "is_key_frame": True}],
    }
    return {f"nuimages/v1.0-val/{name}.json": rows for name, rows in tables.items()}


# By split: the files, with the boxes' first, and the folder of the image.
LABELS = {
    "coco:{root}/labels.json": (coco, "."),
    "coco:val2017": (lambda *scene: coco(*scene, "val2017"), "coco/val2017"),
    "voc2007:test": (voc, "VOCdevkit/VOC2007/JPEGImages"),
    "voc:{root}": (voc, "VOCdevkit/VOC2007/JPEGImages"),
    "sim10k:trainval10k": (lambda *scene: voc(*scene, "sim10k/VOC2012", "trainval10k"), "sim10k/VOC2012/JPEGImages"),
    "kitti:val": (kitti, "kitti/training/image_2"),
    "kitti:{root}/kitti": (kitti, "kitti/training/image_2"),
    "yolo:{root}": (yolo, "images"),
    "bdd100k:val": (bdd, "bdd100k/images/100k/val"),
    "nuimages:val": (nuimages, "nuimages"),
}
# By split: files that find every object.
RESULTS = {
    "voc2007:test": lambda stem, objects: {
        f"found/{kind}.txt": "\n".join(
            f"{stem} 1e-1 {a + 1} {b + 1} {c} {d}" for n, (a, b, c, d) in objects if n == kind
        )
        for kind in dict(objects)
    },
    "kitti:val": lambda stem, objects: {
        f"found/{stem}.txt": "\n".join(f"{kitti_line(n.replace('person', 'Pedestrian'), b)} .9" for n, b in objects)
    },
    "coco:val2017": lambda *scene: {
        "found": [
            {**item, "image_id": float(item["image_id"]), "category_id": str(item["category_id"]), "score": 0.9}
            for item in coco(*scene)["labels.json"]["annotations"]
        ]
    },
}


@st.composite
def objects_apart(draw, fewest=0):
    """Each in a column of its own."""
    found = []
    for left in range(0, 16 * draw(st.integers(fewest, 4)), 16):
        x, y, width, height = (draw(st.integers(*span)) for span in ((0, 6), (0, 20), (3, 10), (3, 28)))
        found.append((draw(st.sampled_from(["car", "person"])), [left + x, y, left + x + width, y + height]))
    return found


stems = st.sampled_from(["000012", "my photo", "猫.v2", "a#b&c%20"])
ways_of_saving = st.tuples(st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", " \r\n\r\n", "\n\n"]))
damages = st.tuples(
    st.floats(0, 1),
    st.integers(0, 12),
    st.sampled_from([b"", b"-", b"nan", b"1e999", b"null", b"[]", b"\xff", b"\0", b",", b'"', b"\n", b"9" * 30]),
)


def save(root, files, way=("", "\n")):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes((way[0] + (text + "\n").replace("\n", way[1])).encode())
    return root / next(iter(files))


def damage(path, where, length, insert):
    content = path.read_bytes()
    start = int(where * len(content))
    path.write_bytes(content[:start] + insert + content[start + length :])


@pytest.fixture
def lay_out(tmp_path_factory, monkeypatch):
    def write(spec, stem, objects, way=("", "\n")):
        (labels, folder), root = LABELS[spec], tmp_path_factory.mktemp("set")
        monkeypatch.setenv("EDET_DATA", str(root))
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1280, 720) if labels is bdd else (WIDTH, HEIGHT)).save(root / folder / f"{stem}.jpg")
        return root, save(root, labels(stem, objects), way)

    return write


def read(spec):
    (split,) = read_checked(Catalog(), [spec])
    return [
        [
            (split.classes[label].lower().replace("pedestrian", "person"), box)
            for label, box in zip(record.labels, record.boxes.round(6).tolist(), strict=True)
        ]
        for record in split.records
    ]


@pytest.mark.parametrize("spec", LABELS)
@quickly
@given(stems, objects_apart(), ways_of_saving)
def test_labels_come_back_however_they_were_saved(lay_out, spec, stem, objects, way):
    root, _ = lay_out(spec, stem, objects, way)
    assert read(spec.format(root=root)) == [objects]


@pytest.mark.parametrize("spec", LABELS)
@settings(quickly, max_examples=30)
@given(objects_apart(fewest=1), damages)
def test_damaged_labels_are_sound_or_refused_by_name(lay_out, spec, objects, how):
    root, file = lay_out(spec, "000012", objects)
    damage(file, *how)
    try:
        scenes = read(spec.format(root=root))
    except EdetError as error:
        assert str(root) in str(error)
    else:
        assert all(-9 < a < c < 2000 and -9 < b < d < 2000 for scene in scenes for _, (a, b, c, d) in scene)


@pytest.mark.parametrize("spec", RESULTS)
@quickly
@given(stems, objects_apart(fewest=1), ways_of_saving, damages)
def test_results_score_however_they_were_saved_or_are_refused_by_name(lay_out, spec, stem, objects, way, how):
    root, _ = lay_out(spec, stem, objects)
    file = save(root, RESULTS[spec](stem, objects), way)
    metrics = score_files(root / "found", [spec])[0].metrics
    assert metrics["mAP_K" if "voc" in spec else "AP"] == pytest.approx(100)
    damage(file, *how)
    try:
        metrics = score_files(root / "found", [spec])[0].metrics
    except EdetError as error:
        assert str(root / "found") in str(error)
    else:
        assert all(value is None or np.isfinite(value) for value in metrics.values())


@quickly
@given(objects_apart())
def test_cityscapes_masks_give_their_boxes(tmp_path_factory, monkeypatch, objects):
    mask, root = np.full((HEIGHT, WIDTH), 7, np.uint16), tmp_path_factory.mktemp("set")
    for number, (name, (a, b, c, d)) in enumerate(objects):
        mask[b:d, a:c] = {"person": 24000, "car": 26000}[name] + number
    for file in ("gtFine/val/x/a_gtFine_instanceIds.png", "leftImg8bit/val/x/a_leftImg8bit.png"):
        (root / "cityscapes" / file).parent.mkdir(parents=True)
        Image.fromarray(mask).save(root / "cityscapes" / file)
    monkeypatch.setenv("EDET_DATA", str(root))
    assert sorted(read("cityscapes:val")[0]) == sorted(objects)


@pytest.mark.parametrize("spec", ["yolo:{root}", "voc:{root}", "kitti:{root}/kitti"])
def test_names_that_differ_only_in_case_keep_their_own_labels(lay_out, spec):
    scenes = {"A": [("car", [1, 2, 30, 40])], "a": [("person", [5, 6, 20, 30])]}
    root, _ = lay_out(spec, "A", scenes["A"])
    if (root / LABELS[spec][1] / "a.jpg").exists():
        pytest.skip("this file system ignores case")
    noise(WIDTH, HEIGHT).save(root / LABELS[spec][1] / "a.jpg")
    save(root, LABELS[spec][0]("a", scenes["a"]))
    assert read(spec.format(root=root)) == list(scenes.values())


def test_two_images_of_one_label_file_are_refused(lay_out):
    root, _ = lay_out("yolo:{root}", "a", [])
    noise(WIDTH, HEIGHT).save(root / "images/a.png")
    with pytest.raises(EdetError, match=r"a\.txt could be the labels of .*a\.jpg or of .*a\.png"):
        read(f"yolo:{root}")


def test_a_name_that_is_not_utf8_gets_an_id_that_can_be_written(lay_out):
    root, _ = lay_out("yolo:{root}", os.fsdecode(b"caf\xe9"), [])
    assert Catalog().read(f"yolo:{root}").image_ids == (r"images/caf\xe9",)


def test_coco_files_from_windows_and_from_converters(tmp_path):
    content = coco("photos\\a", [("car", [1, 2, 30, 40])])["labels.json"]
    content["categories"][1]["name"] = 1
    save(tmp_path, {"labels.json": content, "photos/note": ""})
    noise(WIDTH, HEIGHT).save(tmp_path / "photos/a.jpg")
    assert read(f"coco:{tmp_path}/labels.json") == [[("1", [1, 2, 30, 40])]]
    content["categories"][1]["name"] = None
    with pytest.raises(EdetError, match="the category 3 has no name"):
        read(f"coco:{save(tmp_path, {'labels.json': content})}")


@pytest.mark.parametrize(
    "change",
    [("object>", "Object>"), ("<annotation>", '<?xml version="1.0" encoding="ansi"?><annotation>')],
    ids=["tag", "encoding"],
)
def test_voc_files_that_would_read_as_empty_or_not_at_all_are_named(lay_out, change):
    _, file = lay_out("voc2007:test", "1", [("car", [1, 2, 30, 40])])
    file.write_text(file.read_text().replace(*change))
    with pytest.raises(EdetError, match=r"1\.xml is not a valid VOC label file"):
        read("voc2007:test")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_the_checked_size_is_the_loaded_one_at_every_orientation(tmp_path, suffix):
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[0x0112] = orientation
        noise(30, 20).save(path, exif=exif)
        expected = (20, 30) if orientation > 4 else (30, 20)
        assert upright_size(path) == upright_size(path, verify=False) == load_image(path).size == expected


def test_the_check_finds_an_orientation_that_follows_a_pngs_pixels(tmp_path):
    exif, path = Image.Exif(), tmp_path / "late.png"
    exif[0x0112] = 6
    noise(30, 20).save(path, exif=exif)
    content = path.read_bytes()
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert upright_size(path) == load_image(path).size == (20, 30)


@pytest.mark.parametrize("values", [np.full((4, 4), 70_000, np.int32), np.full((4, 4), 200, np.float32)])
def test_pixels_of_no_known_range_are_found_by_the_check(tmp_path, values):
    Image.fromarray(values).save(path := Path(tmp_path, "deep.tif"))
    with pytest.raises(EdetError, match=r"deep\.tif: Pixels must be"):
        upright_size(path)


def test_crowded_images_are_matched_in_little_memory():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 3000, (2, 4000, 2))
    (boxes, objects), images = np.concatenate([corners, corners + 30], -1), np.arange(4000) // 1000
    tracemalloc.start()
    found, near = touching_pairs(images, boxes, images, objects)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # the four million pairs at once take 400 MB
    for row in range(0, 4000, 37):
        touching = (iou(boxes[[row] * 4000], objects) > 0) & (images == images[row])
        assert near[found == row].tolist() == np.flatnonzero(touching).tolist()
