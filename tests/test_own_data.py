"""Users' own folders, as their tools write them."""

import json
import shutil

import numpy as np
import pytest
from helpers import kitti_line, noise, voc_xml, write_coco, write_yolo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edet.config import load_config
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.engine.run import Run
from edet.errors import EdetError


def read(spec):
    return read_checked(Catalog(), [spec])[0]


def contents(split):
    return {
        record.file.stem: ([split.classes[label] for label in record.labels], record.boxes.round(3).tolist())
        for record in split.records
    }


def ids(spec):
    return {record.id for record in Catalog().read(spec).records}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path, "JPEG")
    else:
        path.write_bytes(content.encode())


def test_all_four_formats_give_the_same_objects(tmp_path):
    expected = contents(read(write_coco(tmp_path / "coco", 4)))
    write_yolo(tmp_path / "yolo", 4)
    write(tmp_path / "yolo/classes.txt", "red\ngreen\nblue\n")
    for layout in ("voc/JPEGImages", "voc/SegmentationClass", "kitti/training/image_2", "kitti/testing/image_2"):
        shutil.copytree(tmp_path / "yolo/images", tmp_path / layout)
    for stem, (names, boxes) in expected.items():
        objects = list(zip(names, boxes, strict=True))
        write(
            tmp_path / f"voc/Annotations/{stem}.xml",
            voc_xml([(n, np.add(b, (1, 1, 0, 0))) for n, b in objects], (0, 0)),
        )
        lines = [kitti_line(*item) for item in [*objects, ("DontCare", (1, 1, 5, 5))]]
        write(tmp_path / f"kitti/training/label_2/{stem}.txt", "\n".join(lines))
        write(tmp_path / f"kitti/training/calib/{stem}.txt", "P0: 1 2 3")
    for name in ("coco", "yolo", "voc", "kitti"):
        split = read(f"{name}:{tmp_path / name}")
        assert contents(split) == expected and not {"testing", "SegmentationClass"} & set(split.records[0].file.parts)


def test_yolo_files_as_people_save_them(tmp_path, caplog):
    root = tmp_path / "my set #2"
    for name in ("my photo.JPG", "写真.v2.jpeg", "empty.jpg", "bare.jpg", "._my photo.JPG"):
        write(root / "Images" / name, noise(100, 50))
    turned = Image.Exif()
    turned[0x0112] = 6
    noise(100, 50).save(root / "Images/turned.jpg", exif=turned)
    write(root / "unsorted/new.jpg", noise(9, 9))
    write(root / "data.yaml", "\ufeffnames:\r\n  0: no\r\n  1: 1.10\r\n")
    for name, text in {
        "my photo.TXT": "\ufeff0\t0.5 0.5  2e-1 .4 \r\n\r\n",
        "写真.v2.txt": "1.0 0.1 0.2 0.5 0.2 0.3 0.8",
        "turned.txt": "0 0.5 0.5 1 1",
        "empty.txt": "",
        "lost.txt": "0 0.5 0.5 1 1",
    }.items():
        write(root / "labels" / name, text)
    assert contents(read(f"yolo:{root}")) == {
        "my photo": (["no"], [[40, 15, 60, 35]]),
        "写真.v2": (["1.10"], [[10, 10, 50, 40]]),
        "turned": (["no"], [[0, 0, 50, 100]]),
        **dict.fromkeys(("empty", "bare"), ([], [])),
    }
    assert all(name in caplog.text for name in ("bare.jpg", "lost.txt", "unsorted"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 50 20 10 10", "fractions of the image"),
        ("0 nan .5 .1 .1", "fractions of the image"),
        ("2 .5 .5 .1 .1", "from 0 to 1, not 2"),
        ("0 .5 .5 .1 .1 .93", "6 columns"),
        ("cat .5 .5 .1 .1", "line 1"),
        ("0 0,5 0,5 0,1 0,1", "line 1"),
        ("0 .5 .5 0 .1", "no area"),
        ("0 .6 .6 .9 .9\n0 .8 .8 .95 .95", "lies outside"),
    ],
)
def test_a_bad_yolo_line_names_its_file(tmp_path, line, message):
    write(tmp_path / "a.jpg", noise(100, 50))
    write(tmp_path / "a.txt", line)
    write(tmp_path / "obj.names", "cat\ndog")
    with pytest.raises(EdetError, match=rf"a\.txt.*{message}"):
        read(f"yolo:{tmp_path}")


@given(
    st.lists(st.tuples(*[st.integers(0, 20)] * 2, *[st.integers(3, 20)] * 2), max_size=5),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
)
def test_yolo_boxes_come_back_in_pixels(tmp_path_factory, boxes, end):
    root = tmp_path_factory.mktemp("yolo")
    write(root / "a.jpg", noise(64, 40))
    write(
        root / "a.txt",
        "".join(f"0 {(x + w / 2) / 64} {(y + h / 2) / 40} {w / 64} {h / 40}{end}" for x, y, w, h in boxes),
    )
    assert contents(read(f"yolo:{root}"))["a"][1] == [[x, y, x + w, y + h] for x, y, w, h in boxes]


@pytest.mark.parametrize(
    "settings",
    [
        "path: /another/machine\ntrain: images/train\nval: images/valid\ntest:",
        "train: ../images/train\nval: ../images/valid\ntest: ../images/test",
        "train: C:\\Users\\me\\set\\images\\train\nval: [valid.txt]",
        "",
    ],
)
def test_the_files_own_parts_are_kept_and_val_is_halved_for_a_test_part(tmp_path, settings):
    write_yolo(tmp_path, 3, "train")
    write_yolo(tmp_path, 12, "valid")
    write(tmp_path / "valid.txt", "".join(f"./images/valid/{number}.png\n" for number in range(12)))
    write(tmp_path / "data.yaml", f"names: [red, green, blue]\n{settings}")
    train, val, test = (ids(f"yolo:{tmp_path}#{part}") for part in ("train", "val", "test"))
    assert train == {f"images/train/{number}" for number in range(3)}
    assert val.isdisjoint(test) and val | test == {f"images/valid/{number}" for number in range(12)}


def test_held_out_images_stay_held_out_when_more_are_added(tmp_path):
    before, after = (
        [ids(f"{spec}#{part}") for part in ("train", "val", "test")]
        for spec in (write_coco(tmp_path / "before", 100), write_coco(tmp_path / "after", 200))
    )
    assert all(old < new for old, new in zip(before, after, strict=True))
    assert len(set().union(*after)) == sum(map(len, after)) == 200 and 120 < len(after[0]) < 160


def test_a_coco_folder_with_a_file_for_each_part(tmp_path):
    for part, categories in {"train": [(1, "cars"), (2, "bus")], "valid": [(7, "Bus")], "test": [(1, "cars")]}.items():
        write_coco(tmp_path / part, 2, categories=categories)
    content = json.loads((tmp_path / "train/labels.json").read_text())
    content["categories"].append({"id": 0, "name": "cars", "supercategory": "none"})
    write(tmp_path / "train/labels.json", json.dumps(content))
    val = read(f"coco:{tmp_path}#val")
    assert val.classes == ("cars", "bus") and val.image_ids == ("valid/0", "valid/1")
    assert contents(val)["0"][0] == ["bus", "bus"]


def test_voc_lists_give_the_parts_and_an_image_in_two_is_only_trained_on(tmp_path):
    for stem in "abc":
        write(tmp_path / f"JPEGImages/{stem}.jpg", noise(64, 48))
        write(tmp_path / f"Annotations/{stem}.xml", voc_xml([("Cat" if stem == "a" else " cat", (1, 1, 20, 20))]))
    for part, text in {"train": "a\r\n", "val": "a\nb", "test": "c"}.items():
        write(tmp_path / f"ImageSets/Main/{part}.txt", text)
    assert [ids(f"voc:{tmp_path}#{part}") for part in ("train", "val", "test")] == [{f"JPEGImages/{s}"} for s in "abc"]
    assert read(f"voc:{tmp_path}").classes == ("Cat",)


@pytest.mark.parametrize("name", ["coco", "kitti", "voc", "yolo"])
def test_a_wrong_path_or_part_is_named(name, tmp_path):
    for spec, message in (("nowhere", "there is no .*nowhere"), ("", str(tmp_path)), ("#vall", "Did you mean 'val'")):
        with pytest.raises(EdetError, match=message):
            read(f"{name}:{tmp_path}/{spec}")


def test_one_command_trains_holds_out_and_calibrates(own_run):
    run = Run.open(own_run)
    (saved,) = own_run.glob("eval-calibrated/*/metrics.json")
    assert run.classes == ("<b>red</b>", "$green_緑$") and run.load_calibration().fitted_on.endswith("blocks#val")
    assert json.loads(saved.read_text())["mAP_K"] > 50


def test_a_relative_path_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("yolo:mine").data.train == (f"yolo:{tmp_path / 'mine'}#train",)


@pytest.mark.parametrize("layout", ["darknet", "cvat yolo", "nested voc", "one coco file"])
def test_no_image_that_the_files_hold_out_is_trained_on(layout, tmp_path):
    stems = {part: [f"{part[0]}{number}" for number in range(12)] for part in ("train", "Validation")}
    content = {"images": [], "categories": [{"id": 1, "name": "cat"}]}
    for part, stem in [(key, each) for key in stems for each in stems[key]]:
        name = f"{part}/{stem}.jpg" if layout == "one coco file" else f"set/obj/cam/{stem}.jpg"
        write(tmp_path / name, noise(64, 48))
        write((tmp_path / name).with_suffix(".txt"), "0 .5 .5 .2 .2")
        write((tmp_path / name).with_suffix(".xml"), voc_xml([("cat", (1, 1, 9, 9))]))
        content["images"].append({"id": stem, "file_name": name, "width": 64, "height": 48})
    for part in stems:
        write(tmp_path / f"{part}.txt", "".join(f"data/set/obj/cam/{stem}.jpg\n" for stem in stems[part]))
        write(tmp_path / f"set/ImageSets/Main/{part}.txt", "".join(f"cam/{stem}\n" for stem in stems[part]))
    write(tmp_path / "labels.json", json.dumps(content))
    write(tmp_path / "runs/first/run.json", "{}")
    if layout == "cvat yolo":
        write(tmp_path / "data.yaml", "names: {0: cat}\npath: .\ntrain: train.txt\nValidation: Validation.txt")
    spec = f"{({'nested voc': 'voc', 'one coco file': 'coco'}).get(layout, 'yolo')}:{tmp_path}"
    train, val, test = (set(contents(read(f"{spec}#{part}"))) for part in ("train", "val", "test"))
    assert train == set(stems["train"]) and val | test == set(stems["Validation"])


def test_a_yolo_files_path_comes_before_a_folder_beside_it(tmp_path):
    write_yolo(tmp_path, 1, "train")
    write_yolo(tmp_path / "v2", 2, "train")
    write(tmp_path / "v2.yaml", "names: [a, b, c]\npath: v2\ntrain: images/train")
    assert ids(f"yolo:{tmp_path / 'v2.yaml'}") == {"v2/images/train/0", "v2/images/train/1"}
