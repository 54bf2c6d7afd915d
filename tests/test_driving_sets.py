"""The sets behind a sign-in, on files written to each one's specification."""

import json
import shutil

import numpy as np
import pytest
from helpers import noise, voc_xml, write_official_coco
from PIL import Image

import edet
from edet.cli import main
from edet.data import corruptions
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.images import load_image
from edet.engine.scoring import require_apart
from edet.errors import EdetError


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def objects(spec):
    """Of a split's first image, once it has passed the checks."""
    (split,) = read_checked(Catalog(), [spec])
    record = split.records[0]
    names = [(*split.classes, "unknown")[label] for label in record.labels]
    return list(zip(names, record.boxes.tolist(), record.crowd.tolist(), strict=True))


@pytest.fixture
def cityscapes(data_root):
    mask = np.full((48, 64), 7, np.uint16)  # road
    mask[10:20, 5:25], mask[12:30, 20:22] = 26000, 24001  # a person in front of a car
    mask[40:42, 0:3] = mask[44:46, 60:64] = 33  # bicycles that could not be told apart
    mask[0:5, 40:50] = 29000  # a caravan, which is not evaluated
    folder, stem = data_root / "cityscapes", "lindau/lindau_000000_000019"
    put(folder / f"gtFine/val/{stem}_gtFine_instanceIds.png", Image.fromarray(mask))
    put(folder / f"leftImg8bit/val/{stem}_leftImg8bit.png", noise(64, 48))
    put(folder / f"leftImg8bit_foggy/val/{stem}_leftImg8bit_foggy_beta_0.02.png", noise(64, 48, 1))
    return folder


def test_cityscapes_boxes_surround_the_masks(cityscapes):
    expected = [
        ("bicycle", [0, 40, 64, 46], True),
        ("person", [20, 12, 22, 30], False),
        ("car", [5, 10, 25, 20], False),
    ]
    assert objects("cityscapes:val") == objects("foggy_cityscapes:val") == objects("cityscapes_c:val") == expected
    clear, foggy = (Catalog().read(f"{name}:val").records[0] for name in ("cityscapes", "foggy_cityscapes"))
    assert clear.areas.tolist() == [14, 36, 184] and clear.origin != foggy.origin
    for copy in ("foggy_cityscapes:val", "cityscapes_c:val"):
        with pytest.raises(EdetError, match="shares 1 images"):
            require_apart(Catalog().read("cityscapes:val"), Catalog().read(copy))
    with pytest.raises(EdetError, match=r"beta_0\.01\.png.*leftImg8bit_trainvaltest_foggy\.zip"):
        objects("foggy_cityscapes:val-0.01")
    noise(64, 48).save(next(cityscapes.glob("gtFine/val/*/*")))
    with pytest.raises(EdetError, match=r"instanceIds\.png is not a valid Cityscapes instance mask"):
        objects("cityscapes:val")


def bdd_object(category, **attributes):
    return {"category": category, "attributes": attributes, "box2d": {"x1": 10, "y1": 20, "x2": 29.5, "y2": 720}}


BDD_2018 = [*map(bdd_object, ("person", "motor", "bike", "traffic sign")), {"category": "lane", "poly2d": []}]
BDD_FILES = {
    "det_20/det_val.json": [
        {"name": "a.jpg", "labels": list(map(bdd_object, ("pedestrian", "motorcycle", "bicycle", "traffic sign")))},
        {"name": "b.jpg"},
    ],
    "bdd100k_labels_images_val.json": [{"name": "a.jpg", "labels": BDD_2018}, {"name": "b.jpg", "labels": None}],
    "100k/val/a.json": {"name": "a", "frames": [{"timestamp": 10000, "objects": BDD_2018}]},
}


@pytest.fixture
def bdd(data_root):
    for name in "ab":
        put(data_root / f"bdd100k/images/100k/val/{name}.jpg", Image.new("RGB", (1280, 720)))
    return data_root / "bdd100k/labels"


@pytest.mark.parametrize("file", BDD_FILES)
def test_every_bdd_format_gives_the_same_objects(bdd, file):
    put(bdd / file, BDD_FILES[file])
    for view, names in {
        "": ("person", "motorcycle", "bicycle", "traffic sign"),
        "@cityscapes": ("person", "motorcycle", "bicycle", "unknown"),
        "@kitti": ("Pedestrian", "unknown", "unknown", "unknown"),
    }.items():
        assert objects(f"bdd100k:val{view}") == [(name, [10, 20, 30.5, 720], False) for name in names]


def test_bdd_ignores_crowds_and_distractors_and_names_what_it_cannot_read(bdd):
    labels = [bdd_object("car", crowd=True), bdd_object("trailer"), bdd_object("other person"), bdd_object("van")]
    put(bdd / "det_20/det_val.json", [{"name": "a.jpg", "labels": labels}])
    put(bdd / "bdd100k_labels_images_val.json", [{"name": "a.jpg", "labels": [bdd_object("cra")]}])
    found = [(name, crowd) for name, _, crowd in objects("bdd100k:val")]
    assert found == [("car", True), ("truck", True), ("person", True), ("car", False)]
    with pytest.raises(EdetError, match=r"labels_images_val\.json is not a valid BDD100K label file: 'cra' in a"):
        objects("bdd100k:val-2018")


def test_bdd_as_its_maintainers_publish_it(real_data, data_root):
    folder = shutil.copytree(real_data / "original/bdd100k", data_root / "bdd100k", copy_function=shutil.copyfile)
    shutil.copyfile(folder / "labels/older_style.json", folder / "labels/bdd100k_labels_images_train.json")
    for spec, file in {"bdd100k:train": "det_20/det_train.json", "bdd100k:train-2018": "older_style.json"}.items():
        (split,) = read_checked(Catalog(), [spec])
        assert sum(len(record.boxes) for record in split.records) == (folder / "labels" / file).read_text().count(
            '"x1"'
        )
    assert objects("bdd100k:train")[0] == ("traffic light", [624.253824, 290.023202, 636.516861, 303.412543], False)


def test_nuimages_key_frames_and_people(data_root):
    names = ("vehicle.car", "human.pedestrian.child", "human.pedestrian.stroller", "vehicle.bus.rigid")
    frames = {"front": ("samples/CAM_FRONT", True), "left": ("samples/CAM_FRONT_LEFT", True), "x": ("sweeps/X", False)}
    tables = {
        "category": [{"token": name[::-1], "name": name} for name in names],
        "object_ann": [
            {"sample_data_token": "front", "category_token": n[::-1], "bbox": [1, 2, 30, 40]} for n in names
        ],
        "sample_data": [
            {"token": token, "filename": f"{folder}/{token}.jpg", "width": 64, "height": 48, "is_key_frame": key}
            for token, (folder, key) in frames.items()
        ],
    }
    for name, rows in tables.items():
        put(data_root / f"nuimages/v1.0-val/{name}.json", rows)
    put(data_root / "nuimages/samples/CAM_FRONT/front.jpg", noise(64, 48))
    assert Catalog().read("nuimages:val").image_ids == ("front", "left")
    assert objects("nuimages:val-front") == [
        (n, [1, 2, 30, 40], False) for n in ("car", "pedestrian", "unknown", "bus")
    ]
    assert [name for name, *_ in objects("nuimages:val-front@kitti")] == ["Car", "Pedestrian", "unknown", "unknown"]


def test_sim10k_is_clipped_and_split_by_its_list(data_root, caplog):
    folder, ids = data_root / "sim10k/VOC2012", [str(3384645 + number) for number in range(1002)]
    put(folder / "ImageSets/Main/trainval10k.txt", "\n".join(ids))
    labels = voc_xml([("car", (0, 0, 20, 30)), ("car", (9, 5, 8, 7)), ("motorbike", (5, 5, 64, 49))])
    for image_id in ids:
        put(folder / f"Annotations/{image_id}.xml", labels)
    split = Catalog().read("sim10k:last1k@cars")
    assert split.image_ids == tuple(ids[2:]) and split.classes == ("car",)
    assert split.records[0].boxes.tolist() == [[0, 0, 20, 30], [4, 4, 64, 48]]
    assert split.records[0].labels.tolist() == [0, -1] and "no area are left out of 1000 images" in caplog.text


def test_corruptions_are_seeded_by_the_image_alone(data_root):
    write_official_coco(data_root, "val2017", {number: [("person", [1, 2, 30, 40], 0)] for number in range(40)})
    clean, before = Catalog().read("coco:val2017").records[0], np.random.get_state()[1].copy()
    pictures = {load_image(clean.image).tobytes()}
    for kind in corruptions.KINDS:
        first, again = (Catalog().read(f"coco_c:val2017-{kind}-3").records[0] for _ in range(2))
        assert load_image(first.image) == load_image(again.image) and np.array_equal(first.boxes, clean.boxes)
        pictures.add(load_image(first.image).tobytes())
    assert len(pictures) == 16 and np.array_equal(np.random.get_state()[1], before)
    drawn = [record.image for record in Catalog().read("coco_c:val2017").records]
    assert len({image.kind for image in drawn}) > 10 and {image.severity for image in drawn} == {1, 2, 3, 4, 5}


def test_a_model_trains_on_one_set_and_is_scored_on_others(experiment, cityscapes, bdd, tmp_path, capsys):
    put(bdd / "det_20/det_val.json", BDD_FILES["det_20/det_val.json"])
    overrides = ["data.train=cityscapes:val", "data.test=[]", "train.steps=1", "train.evaluations=0"]
    run, spec = edet.train(experiment, overrides, tmp_path / "run"), "bdd100k:val@cityscapes"
    scores = edet.evaluate(run, [spec, "cityscapes:val", "cityscapes_c:val-fog-5"])
    assert scores[spec]["AP50/person"] is not None and "AP50/traffic sign" not in scores[spec]
    assert (run / "eval/bdd100k-val@cityscapes/detections.json").exists()
    put(tmp_path / "found.json", [{"image_id": "a", "category_id": 1, "bbox": [10, 20, 20.5, 700], "score": 0.9}])
    assert main(["eval", "--detections", str(tmp_path / "found.json"), "--data", "bdd100k:val@kitti", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bdd100k:val@kitti"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cityscapes", "leftImg8bit_trainvaltest.zip"),
        ("foggy_cityscapes:val", "leftImg8bit_trainvaltest_foggy.zip"),
        ("bdd100k:val@cars", "bdd100k holds images/100k/"),
        ("nuimages:val", "nuscenes.org"),
        ("sim10k:first8k", "sim10k holds VOC2012/"),
        ("coco_c:val2017", "edet data download coco:val2017"),
        ("bdd100k:val@car", "Did you mean 'cars'"),
        ("cityscapes:test", "There is no split"),
    ],
)
def test_what_cannot_be_downloaded_says_what_to_do(spec, message, capsys):
    assert main(["data", "download", spec]) == 1 and message in capsys.readouterr().err
