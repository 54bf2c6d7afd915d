import json

import numpy as np
import pytest
import torch
from helpers import noise, voc_xml, write_coco, write_official_coco, write_voc
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edet.data import voc
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.images import load_image, upright_size
from edet.data.stream import TrainingStream
from edet.data.transforms import InputConfig, make_sample, object_slots
from edet.data.voc_results import read_results, write_results
from edet.errors import EdetError, MissingDataError
from edet.metrics.boxes import Results

DOG = ("dog", (1, 1, 20, 30))


def read(spec):
    return Catalog().read(spec)


def checked(spec):
    return read_checked(Catalog(), [spec])[0]


def test_voc_reads_fractions_and_skips_parts(data_root):
    part = "<part><name>head</name><bndbox><xmin>9</xmin><ymin>9</ymin><xmax>12</xmax><ymax>12</ymax></bndbox></part>"
    objects = [(" Person ", (2.5465, 3, 40, 48), part), (*DOG, "<difficult>1</difficult>")]
    write_voc(data_root, "test", {"000001": objects, "000002": []})
    split = read("voc2007:test")
    first, empty = split.records
    np.testing.assert_allclose(first.boxes, [[1.5465, 2, 40, 48], [0, 0, 20, 30]])
    assert [split.classes[label] for label in first.labels] == ["person", "dog"]
    assert first.difficult.tolist() == [False, True] and empty.boxes.shape == (0, 4) and split.eleven_point


def test_id_lists_may_have_a_bom_crlf_and_blank_lines(data_root):
    folder = write_voc(data_root, "test", {"000001": [DOG], "000002": []})
    (folder / "ImageSets/Main/test.txt").write_bytes(b"\xef\xbb\xbf000001 \r\n\r\n000002")
    assert [record.id for record in read("voc2007:test").records] == ["000001", "000002"]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("<annotation>", "not a valid VOC"),
        (voc_xml([("dgo", DOG[1])]), "Did you mean 'dog'"),
        (voc_xml([("dog", (1, 1, "x", 9))]), "'x'"),
        (voc_xml([("dog", (30, 30, 10, 10))]), "no area"),
        (voc_xml([("dog", (1, 1, "nan", 9))]), "not finite"),
        (voc_xml([DOG], size=(48, 64)), "is 64×48"),
    ],
)
def test_bad_voc_labels_are_named(data_root, xml, message):
    (write_voc(data_root, "test", {"000001": []}) / "Annotations/000001.xml").write_text(xml)
    with pytest.raises(EdetError, match=message) as caught:
        checked("voc2007:test")
    assert "000001.xml" in str(caught.value)


@given(st.lists(st.integers(0, 999), min_size=1, max_size=5, unique=True))
def test_coco_classes_are_its_categories_whatever_their_ids(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("coco")
    split = read(write_coco(folder, 2, categories=[(number, f"class {number}") for number in ids]))
    annotations = json.loads((folder / "labels.json").read_text())["annotations"]
    assert len(split.classes) == len(ids)
    names = [split.classes[label] for record in split.records for label in record.labels]
    assert names == [f"class {item['category_id']}" for item in annotations]
    x, y, w, h = annotations[0]["bbox"]
    assert split.records[0].boxes[0].tolist() == [x, y, x + w, y + h]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [5, 5, 10, 0]}, "no area"),
        ({"bbox": [40, 30, 58, 70]}, "outside the 60×80 image"),
        ({"bbox": [1, 2, 3]}, "not a valid COCO"),
        ({"category_id": 99}, "category_id 99"),
        ({"image_id": 99}, "image_id 99"),
    ],
)
def test_bad_coco_labels_are_named(tmp_path, change, message):
    spec, path = write_coco(tmp_path, 2), tmp_path / "labels.json"
    content = json.loads(path.read_text())
    content["annotations"][0] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(EdetError, match=message) as caught:
        checked(spec)
    assert str(path) in str(caught.value)


def test_boxes_given_as_fractions_are_refused(tmp_path):
    spec, path = write_coco(tmp_path, 2), tmp_path / "labels.json"
    content = json.loads(path.read_text())
    for item in content["annotations"]:
        item["bbox"] = [value / 80 for value in item["bbox"]]
    path.write_text(json.dumps(content))
    with pytest.raises(EdetError, match="fractions of the image"):
        checked(spec)


def test_voc_coco_mixes_the_official_layouts(data_root):
    write_voc(data_root, "test", {"000009": [DOG]})
    write_official_coco(data_root, "train2017", {9: [("couch", [1.7, 2.2, 10.5, 20], 0), ("zebra", [0, 0, 9, 9], 1)]})
    write_official_coco(data_root, "val2017", {12: [("person", [0, 0, 5, 5], 0)]})
    (data_root / "voc_coco").mkdir()
    (data_root / "voc_coco/voc_coco_20_40_test.txt").write_text("000009\n000000000009\n000000000012\n")
    split = checked("voc_coco:20")
    assert [record.image.parent.name for record in split.records] == ["JPEGImages", "train2017", "val2017"]
    mixed = split.records[1]
    assert mixed.labels.tolist() == [voc.CLASSES.index("sofa"), -1]
    assert (mixed.boxes[0] + (1, 1, 0, 0)).tolist() == [2, 3, 13, 23]
    assert not mixed.crowd.any() and not split.eleven_point


def test_missing_data_says_where_it_looked_and_what_to_run(data_root):
    with pytest.raises(
        MissingDataError, match=r"VOC2012/ImageSets/Main/trainval.txt.*edet data download voc2012:trainval"
    ):
        read("voc2012:trainval")
    (write_voc(data_root, "test", {"000001": [DOG]}) / "JPEGImages/000001.jpg").unlink()
    with pytest.raises(MissingDataError, match=r"1 of 1 images.*000001.jpg"):
        checked("voc2007:test")


def test_a_truncated_image_is_found_by_the_check(data_root):
    image = write_voc(data_root, "test", {"000001": [DOG]}) / "JPEGImages/000001.jpg"
    image.write_bytes(image.read_bytes()[:-500])
    with pytest.raises(EdetError, match=r"000001\.jpg.*truncated"):
        checked("voc2007:test")


def test_published_records_are_read(real_data, monkeypatch):
    monkeypatch.setenv("EDET_DATA", str(real_data / "original"))
    voc_split, coco_split = checked("voc2007:trainval"), checked("coco:val2017")
    xml = "".join(path.read_text() for path in (real_data / "original/VOCdevkit/VOC2007/Annotations").iterdir())
    assert sum(len(record.boxes) for record in voc_split.records) == xml.count("<object>")
    assert (len(coco_split.records), len(coco_split.classes)) == (40, 80)
    assert any(record.crowd.any() for record in coco_split.records)


@pytest.mark.parametrize("form", ["RGBA", "CMYK", "L", "LA", "P", "16-bit", "array", "floats", "tensor"])
def test_every_form_of_an_image_gives_the_same_pixels(form, tmp_path):
    grey = noise(9, 6).convert("L")
    expected = np.array(grey.convert("RGB"))
    source = {
        "array": expected,
        "floats": expected / 255,
        "tensor": torch.from_numpy(expected).permute(2, 0, 1),
    }.get(form)
    if source is None:
        source = tmp_path / ("image.TIFF" if form == "CMYK" else "image.PNG")
        (Image.fromarray(np.array(grey).astype(np.uint16) * 257) if form == "16-bit" else grey.convert(form)).save(
            source
        )
    assert np.array_equal(load_image(source), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("orientation", "stored_turn"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_applied(orientation, stored_turn, suffix, tmp_path):
    upright, exif, path = Image.new("L", (32, 16)), Image.Exif(), tmp_path / f"turned.{suffix}"
    upright.paste(255, (0, 0, 8, 8))
    exif[0x0112] = orientation
    upright.rotate(stored_turn, expand=True).save(path, exif=exif)
    assert upright_size(path) == (32, 16)
    assert np.array_equal(np.array(load_image(path))[..., 0] > 127, np.array(upright) > 127)


@pytest.mark.parametrize("source", [np.full((8, 8, 3), 200.0), np.zeros((3, 8, 8), np.uint8), torch.zeros(8, 8, 3), 7])
def test_ambiguous_images_are_refused(source):
    with pytest.raises(EdetError):
        load_image(source)


@given(st.integers(30, 120), st.integers(30, 120), st.booleans())
def test_boxes_follow_their_pixels(height, width, flip):
    image = Image.new("RGB", (60, 40))
    image.paste((255, 255, 255), (6, 10, 26, 36))
    sample = make_sample(image, (height, width), np.array([[6.0, 10, 26, 36], [60, 0, 61, 9]]), np.array([1, 2]), flip)
    assert sample.labels.tolist() == [1]  # the second box is clipped to nothing
    lit = Image.fromarray((sample.pixels[..., 0] > 127).numpy()).getbbox()
    assert sample.boxes[0].tolist() == pytest.approx(lit, abs=1)


@given(st.integers(0, 5000))
def test_no_box_is_dropped_for_want_of_slots(count):
    assert count <= object_slots(count) <= max(4, 2 * count)


def test_the_global_batch_is_the_same_on_any_number_of_ranks(tmp_path):
    records = read(write_coco(tmp_path, 11, empty=[3])).records
    config = InputConfig(train_short_sides=(32, 48, 64), max_long_side=96, bucket=32)
    whole = TrainingStream(records, config, 5, 4, 4)
    for step in (4, 0):
        parts = [batch for rank in range(3) for batch in TrainingStream(records, config, 5, 4, 1, rank, 3)[step]]
        (batch,) = whole[step]
        for name in ("images", "sizes", "boxes", "labels", "mask", "seeds"):
            assert torch.equal(getattr(batch, name), torch.cat([getattr(part, name) for part in parts]))
        assert {part.totals for part in parts} == {(4, int(batch.mask.sum()), 2)}
        assert sum((part.views for part in parts), ()) == batch.views
    epochs = [
        [record.id for step in range(start, start + 3) for record in whole.global_batch(step)] for start in (0, 3)
    ]
    assert epochs[0] != epochs[1] and len(set(epochs[0])) == len(set(epochs[1])) == 11


def test_views_have_equal_names_exactly_where_they_have_equal_pixels(tmp_path):
    config = InputConfig(train_short_sides=(32, 64), max_long_side=96, bucket=32)
    stream, pixels = TrainingStream(read(write_coco(tmp_path, 4)).records, config, 0, 2, 2), {}
    for batch in (stream[step][0] for step in range(40)):
        for view, image in zip(batch.views, batch.images, strict=True):
            assert torch.equal(pixels.setdefault(view, image), image)
    assert len({(image.shape, image.numpy().tobytes()) for image in pixels.values()}) == len(pixels) < 80


def test_result_files_round_trip_with_odd_class_names(tmp_path):
    split = read(write_coco(tmp_path / "set", 2, categories=[(1, "../a b"), (2, "猫")]))
    results = Results(
        np.array([0, 1, 1]), np.array([0, 1, -1]), np.array([[0.5, 1, 7, 8]] * 3), np.array([0.3, 0.2, 0.1])
    )
    write_results(tmp_path / "out", results, split)
    assert (tmp_path / "out/unknown.txt").read_text() == "1 0.1 1.5 2 7 8\n"
    again = read_results(tmp_path / "out", split)
    order = np.argsort(-again.scores)
    np.testing.assert_equal(vars(again[order]), vars(results))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dog.txt", "000001 0.5 1 1 9\n", "dog.txt, line 1"),
        ("dog.txt", "\n000001 nan 1 1 9 9\n", "dog.txt, line 2"),
        ("dog.txt", "000001 0.5 30 30 9 9\n", "x1 y1 x2 y2"),
        ("dog.txt", "1 0.5 1 1 9 9\n", "ids look like '1'"),
        ("dgo.txt", "000001 0.5 1 1 9 9\n", "Did you mean 'dog'"),
    ],
)
def test_bad_result_files_are_named(data_root, tmp_path, name, text, message):
    write_voc(data_root, "test", {"000001": [DOG]})
    (tmp_path / name).write_text(text)
    with pytest.raises(EdetError, match=message):
        read_results(tmp_path, read("voc2007:test"))


def test_unseen_shapes_appear_only_outside_training():
    train, test = (np.concatenate([r.labels for r in read(f"shapes:{name}").records]) for name in ("train", "test"))
    assert train.min() == 0 and test.min() == -1
