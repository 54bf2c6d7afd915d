import json
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edet.cli import eval_osod
from edet.metrics.boxes import Objects, Results
from edet.metrics.open_set import open_set_metrics

CLASSES = ("cat", "dog")


def score(detections, objects, eleven_point=False):
    """detections: (image, label, box, score); objects: (image, label, box, ignored)."""

    def columns(rows, last_type):
        images, labels, boxes, last = ([row[i] for row in rows] for i in range(4))
        return (
            np.array(images, int),
            np.array(labels, int),
            np.array(boxes, float).reshape(-1, 4),
            np.array(last, last_type),
        )

    truth = columns(objects, bool)
    labelled = Objects(*truth, crowd=np.zeros_like(truth[3]), areas=np.zeros(len(objects)))
    return open_set_metrics(Results(*columns(detections, float)), labelled, CLASSES, eleven_point)


def iou(a, b):
    overlap = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)


def by_the_book(detections, objects, label, eleven_point):
    """One class, one detection at a time: AP, recall, open-set errors, and WI's two counts."""
    total = sum(o[1] == label and not o[3] for o in objects)
    taken, curve, tp, fp, errors = set(), [], 0, 0, 0
    for image, _, box, _ in sorted((d for d in detections if d[1] == label), key=lambda d: -d[3]):
        overlaps = [(iou(box, o[2]), -i) for i, o in enumerate(objects) if o[:2] == (image, label)]
        best, index = max(overlaps, default=(0, 0))
        if best <= 0.5 or (index in taken and not objects[-index][3]):
            fp += 1
        elif not objects[-index][3]:
            tp += 1
            taken.add(index)
        errors += any(o[:2] == (image, -1) and iou(box, o[2]) > 0.5 for o in objects)
        curve.append((tp / max(total, 1), tp / max(tp + fp, 1), errors, tp + fp))
    levels = np.arange(0, 1.1, 0.1) if eleven_point else [(i + 1) / total for i in range(total)]
    precisions = [max((p for r, p, *_ in curve if r >= level), default=0) for level in levels]
    at_80 = min(curve, key=lambda point: abs(point[0] - 0.8), default=(0, 0, 0, 0))
    return (
        (100 * np.mean(precisions), 100 * tp / total, errors, *at_80[2:]) if total else (None, None, errors, *at_80[2:])
    )


boxes = st.builds(lambda x, w, h: (x, 0, x + w, h), st.integers(0, 3), st.integers(2, 5), st.integers(3, 4))
places = (st.integers(0, 1), st.integers(-1, 1), boxes)


@given(
    st.lists(st.tuples(*places, st.sampled_from([0.1, 0.3, 0.5, 0.7, 0.9])), max_size=30),
    st.lists(st.tuples(*places, st.sampled_from([False, False, True])), max_size=14),
    st.booleans(),
)
def test_matches_the_protocol_applied_one_detection_at_a_time(detections, objects, eleven_point):
    metrics = score(detections, objects, eleven_point)
    cat, dog, unknown = (by_the_book(detections, objects, label, eleven_point) for label in (0, 1, -1))
    for name, expected in (("cat", cat), ("dog", dog)):
        assert [metrics[f"{key}/{name}"] for key in ("AP", "recall", "AOSE")] == pytest.approx(expected[:3])
    assert [metrics["AP_U"], metrics["recall_U"]] == pytest.approx(unknown[:2])
    assert metrics["AOSE"] == cat[2] + dog[2]
    assert metrics["WI"] == (pytest.approx(100 * (cat[3] + dog[3]) / (cat[4] + dog[4])) if cat[4] + dog[4] else None)


def test_no_detections_score_zero_and_leave_wi_undefined():
    metrics = score([], [(0, 0, (0, 0, 9, 9), False), (0, -1, (0, 0, 9, 9), False)])
    assert [metrics[key] for key in ("mAP_K", "AP_U", "AOSE", "WI")] == [0, 0, 0, None]


def test_a_class_with_no_objects_is_left_out_of_the_mean():
    metrics = score([(0, 0, (0, 0, 9, 9), 0.9), (0, 1, (0, 0, 9, 9), 0.8)], [(0, 0, (0, 0, 9, 9), False)])
    assert [metrics[key] for key in ("mAP_K", "recall_K", "AP/dog", "AP_U")] == [100, 100, None, None]


def test_an_overlap_of_exactly_one_half_is_a_miss():
    assert score([(0, 0, (0, 0, 10, 5), 0.9)], [(0, 0, (0, 0, 10, 10), False)])["mAP_K"] == 0


# OpenDet's results have tied scores, which its evaluator sorts in no fixed order.
@pytest.mark.parametrize(("name", "tolerance"), [("simulated", 0.005), ("opendet", 0.05)])
def test_reproduces_opendets_evaluator(name, tolerance, real_data, tmp_path, monkeypatch, capsys):
    reference = real_data / "reference/open_set"
    with tarfile.open(reference / f"{name}.tar.gz") as archive:
        (tmp_path / name).mkdir()
        for item in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / name / item.name.rpartition("/")[2]).write_bytes(archive.extractfile(item).read())
    monkeypatch.setenv("EDET_DATA", str(real_data / "small"))
    assert eval_osod(["--detections", str(tmp_path / name), "--data", "voc_coco:small_test", "--json"]) == 0
    measured = json.loads(capsys.readouterr().out)["voc_coco:small_test"]
    expected = json.loads((reference / "expected.json").read_text())[name]["voc_coco:small_test"]
    assert {key: measured[key] for key in expected} == pytest.approx(expected, abs=tolerance)
