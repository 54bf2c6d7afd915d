"""KITTI AP, COCO AP and calibration, against official figures, pycocotools, netcal and plain loops."""

import contextlib
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import kitti_line, write_kitti
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edet.engine.scoring import score_files
from edet.errors import EdetError
from edet.metrics import coco
from edet.metrics.boxes import Objects, Results, area, iou, share_inside
from edet.metrics.calibration import calibration_metrics, detection_ece, lrp_thresholds
from edet.metrics.kitti import CLASSES, DIFFICULTIES, TYPES, KittiObjects, kitti_metrics
from edet.metrics.matching import Matcher
from edet.report.tables import summary_table

seeds = st.integers(0, 10_000)


def scene(seed, images=6, kinds=3, count=40):
    """Crowded, on a coarse grid and with few scores, so that ties and contests for an object are common."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 5, (count, 2)) * 5.0
    boxes = np.hstack([corners, corners + random.integers(4, 11, (count, 2)) * 5])
    where, labels = np.sort(random.integers(images, size=count)), random.integers(kinds, size=count)
    crowd, copied = random.random(count) < 0.15, np.sort(random.integers(count, size=3 * count))
    found_labels = np.where(random.random(3 * count) < 0.7, labels[copied], random.integers(kinds, size=3 * count))
    moved = boxes[copied] + random.integers(-2, 3, (3 * count, 4)) * 2.5
    results = Results(where[copied], found_labels, moved, random.integers(1, 21, 3 * count) / 20)
    return results, Objects(where, labels, boxes, crowd, crowd, area(boxes))


def objects_of(boxes, labels=None):
    count, boxes = len(boxes), np.array(boxes, dtype=float)
    none = np.zeros(count, dtype=bool)
    return Objects(np.zeros(count, dtype=int), np.array(labels or [0] * count), boxes, none, none, area(boxes))


def results_of(boxes, scores, labels=None, reach=None):
    zeros = np.zeros(len(scores), dtype=int)
    return Results(zeros, zeros + (labels or 0), np.reshape(boxes, (-1, 4)).astype(float), np.array(scores), reach)


def devkit_ap(results, objects, name, difficulty):
    """The devkit's procedure, one frame, object and threshold at a time."""
    least, valid, label = 0.7 if name == "Car" else 0.5, objects.valid(name, difficulty), TYPES.index(name)
    neighbour = TYPES.index({"Car": "Van", "Pedestrian": "Person_sitting"}.get(name, name))
    short = results.boxes[:, 3] - results.boxes[:, 1] < DIFFICULTIES[difficulty][0]
    normal = (results.labels == label) & ~short

    def table(measure):
        same_frame = results.images == objects.images[:, None]
        return same_frame * [measure(results.boxes, box[None]) for box in objects.boxes]

    overlap, covered = table(iou), table(share_inside)[objects.types == TYPES.index("DontCare")]

    def run(threshold, preference):
        free, hits = [d for d in range(len(short)) if results.scores[d] >= threshold and (normal[d] or short[d])], []
        for g in np.flatnonzero((objects.types == label) | (objects.types == neighbour)):
            if candidates := [d for d in free if overlap[g, d] > least]:
                free.remove(best := max(candidates, key=lambda d: preference(g, d)))
                hits += [results.scores[best]] * bool(valid[g] and normal[best])
        return hits, sum(normal[d] and not (covered[:, d] > least).any() for d in free)

    scores, total, recall, precision = sorted(run(0, lambda g, d: results.scores[d])[0])[::-1], valid.sum(), 0, []
    for i, score in enumerate(scores):
        if i == len(scores) - 1 or not (i + 2) / total - recall < recall - (i + 1) / total:
            hits, false = run(score, lambda g, d: overlap[g, d] if normal[d] else -1)
            precision.append(len(hits) / max(1, len(hits) + false))
            recall += 1 / 40
    return 100 * sum(max(precision[i:], default=0) for i in range(1, 41)) / 40


@given(seeds)
def test_kitti_ap_equals_the_devkits_loops(seed):
    results, plain = scene(seed, kinds=5)
    random = np.random.default_rng(seed)
    types = np.where(plain.crowd, TYPES.index("DontCare"), plain.labels)
    objects = KittiObjects(
        plain.images, types, random.choice([0, 0.15, 0.4], 40), random.integers(3, size=40), plain.boxes
    )
    metrics = kitti_metrics(results, objects)
    for name in CLASSES:
        for level in DIFFICULTIES:
            expected = devkit_ap(results, objects, name, level) if objects.valid(name, level).any() else None
            assert metrics[f"{name}/{level}"] == pytest.approx(expected)


def test_kitti_reproduces_the_reference_figures_as_a_command_without_torch(real_data, tmp_path, monkeypatch):
    for archive in (real_data / "reference/kitti").glob("*.tar.gz"):
        subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    monkeypatch.setenv("EDET_DATA", str(tmp_path))
    program = "import sys; from edet.cli import main; main(); assert 'torch' not in sys.modules"
    for name, expected in json.loads((real_data / "reference/kitti/expected.json").read_text()).items():
        command = [
            sys.executable,
            "-c",
            program,
            "eval",
            "--detections",
            tmp_path / name,
            "--data",
            "kitti:val",
            "--json",
        ]
        metrics = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["kitti:val"]
        figures = expected["R40"] | {f"R11/{key}": value for key, value in expected["R11"].items()}
        assert {key: metrics[key] for key in figures} == pytest.approx(figures, abs=0.001)


def test_few_kitti_objects_score_below_100_with_a_line_that_says_why(data_root, tmp_path):
    frames = {f"{n:06d}": [kitti_line("Car", (5, 5, 60, 55))] for n in range(11)}
    write_kitti(data_root, "val", frames, images=False)
    (tmp_path / "found/data").mkdir(parents=True)
    for frame, (line,) in frames.items():
        (tmp_path / f"found/data/{frame}.txt").write_text(f"\ufeff{line.lower()}  0.9 \r\n\r\n")
    (scores,) = score_files(tmp_path / "found", ["kitti:val"])
    assert (scores.metrics["Car/easy"], scores.metrics["AP"], scores.metrics["Cyclist/easy"]) == (25, 100, None)
    assert "below 100 even if all are found" in (text := summary_table([scores])) and "Pedestrian, Cyclist" in text

    for path in (tmp_path / "found/data").iterdir():
        path.write_text("")
    metrics = score_files(tmp_path / "found", ["kitti:val"])[0].metrics
    assert [metrics[key] for key in ("moderate", "AP", "D-ECE", "LaECE", "LRP")] == [0, 0, None, None, 100]
    for bad, message in {
        kitti_line("Car", (5, 5, 60, 55)): "line 1: a KITTI result .* has 16 columns, not 15",
        kitti_line("Cars", (5, 5, 60, 55)) + " 1": "Did you mean 'Car'",
        kitti_line("Car", (50, 5, 10, 55)) + " 1": "left, top, right, bottom",
        kitti_line("Car", (5, 5, 60, 55)) + " nan": "finite",
    }.items():
        (tmp_path / "found/data/000003.txt").write_text(bad)
        with pytest.raises(EdetError, match=f"000003.txt.*{message}"):
            score_files(tmp_path / "found", ["kitti:val"])
    with pytest.raises(EdetError, match="no result file for any frame"):
        score_files(tmp_path, ["kitti:val"])


def pycocotools_matches(results, objects):
    """At IoU 0.5: each detection's object or −1, and whether it counts."""
    truth = coco._annotations(objects, area=objects.areas, iscrowd=objects.crowd)
    found = coco._annotations(results, area=area(results.boxes), score=results.scores)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(*(coco._data_set(list(range(6)), 3, part) for part in (truth, found)), "bbox")
        evaluator.params.areaRng, evaluator.params.iouThrs = [[0, 1e10]], [0.5]
        evaluator.evaluate()
    matched, counted = np.full(len(results.scores), -1), np.ones(len(results.scores), dtype=bool)
    for image in filter(None, evaluator.evalImgs):
        rows = np.array(image["dtIds"], dtype=int) - 1
        matched[rows], counted[rows] = image["dtMatches"][0] - 1, ~image["dtIgnore"][0].astype(bool)
    return matched, counted


@given(seeds)
def test_matching_and_quick_ap_equal_pycocotools(seed):
    results, objects = scene(seed)
    ours, (matched, counted) = Matcher(results, objects).match(0.5), pycocotools_matches(results, objects)
    assert ours.objects.tolist() == matched.tolist() and ours.counted.tolist() == counted.tolist()
    quick, official = (f(results, objects, tuple("abcd")) for f in (coco.quick_coco_metrics, coco.coco_metrics))
    assert quick == pytest.approx({key: official[key] for key in quick}) and quick["AP50/d"] is None


def test_quick_ap_keeps_100_detections_of_a_class_an_image():
    results, objects = scene(0, images=1, kinds=1, count=70)
    assert coco.quick_coco_metrics(results, objects, ("a",))["AP"] == pytest.approx(
        coco.coco_metrics(results, objects, ("a",))["AP"]
    )


@given(seeds)
def test_dece_equals_netcals_on_pycocotools_matches(seed):
    from netcal.metrics import ECE

    results, objects = scene(seed)  # its scores fall on the bins' edges, and reach 1
    confident = results[results.scores >= 0.3]
    matched, counted = pycocotools_matches(confident, objects)
    expected = ECE(bins=10, detection=True).measure(confident.scores[counted], (matched[counted] >= 0).astype(int))
    assert calibration_metrics(results, objects)["D-ECE"] == pytest.approx(100 * expected, abs=1e-9)


def test_laece_laace_and_lrp_worked_by_hand():
    objects = objects_of([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [0, 20, 10, 30]], [0, 0, 0, 1])
    boxes = [[0, 0, 10, 8], [20, 0, 30, 2], [0, 0, 10, 10], [70, 0, 80, 9], [40, 0, 50, 10], [0, 20, 10, 26]]
    # IoUs 0.8 and 0.2, a duplicate, a miss, one under the threshold; and 0.6 in the other class.
    results = results_of(boxes, [0.9, 0.79, 0.78, 0.5, 0.1, 0.4], [0, 0, 0, 0, 0, 1])
    metrics = calibration_metrics(results, objects)
    assert metrics["LaECE"] == pytest.approx(100 * ((0.1 + (0.79 + 0.78 - 0.2) + 0.5) / 4 + 0.2) / 2)
    assert metrics["LRP"] == pytest.approx(100 * ((0.2 + 0.8 + 2 + 1) / 5 + 0.4) / 2)
    assert lrp_thresholds(results, objects) == {0: 0.1, 1: 0.4}
    strict = calibration_metrics(results, objects, {0: 0.79, 1: 0.5})
    assert strict["LRP"] == pytest.approx(100 * (2 / 3 + 1) / 2) and strict["LaACE"] == pytest.approx(34.5)
    # Errors of opposite sign cancel within a bin, but not in LaACE.
    pair = calibration_metrics(results_of(boxes[:2], [0.5, 0.5]), objects)
    assert (pair["LaECE"], pair["LaACE"]) == pytest.approx((0, 30))


@given(seeds)
def test_no_threshold_has_a_lower_lrp_than_the_chosen_one(seed):
    results, objects = scene(seed, kinds=1)
    best = calibration_metrics(results, objects, lrp_thresholds(results, objects))["LRP"]
    assert best == pytest.approx(min(calibration_metrics(results, objects, {0: t / 20})["LRP"] for t in range(1, 21)))


def test_coverage_counts_matched_objects_with_all_four_edges_inside():
    objects = objects_of([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]])
    boxes = [[1, 1, 10, 10], [20, 0, 30, 12], [40, 0, 50, 10], [70, 0, 80, 9]]
    results = results_of(boxes, [0.9, 0.8, 0.1, 0.9], reach=np.ones((4, 4)))
    assert calibration_metrics(results, objects)["box_coverage"] == 50
    assert calibration_metrics(results_of(boxes, [0.9] * 4), objects)["box_coverage"] is None


def test_calibration_of_nothing_or_of_scores_that_are_no_probabilities_is_undefined():
    assert detection_ece(np.zeros(0), np.zeros(0)) is None
    metrics = calibration_metrics(results_of([[0, 0, 9, 9]], [57.0]), objects_of([[0, 0, 9, 9]]))
    assert (metrics["D-ECE"], metrics["LaECE"], metrics["LRP"]) == (None, None, 0)


def test_coco_results_score_as_in_pycocotools(real_data):
    labels, found = (real_data / f"reference/coco/instances_val2014_{n}.json" for n in ("100", "fakebbox100_results"))
    metrics = score_files(found, [f"coco:{labels}"])[0].metrics
    assert (metrics["AP"], metrics["AP50"]) == pytest.approx((50.36, 69.70), abs=0.005)
    truth = COCO(labels)
    truth.dataset.setdefault("info", {})
    evaluator = COCOeval(truth, truth.loadRes(str(found)), "bbox")
    for stage in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        stage()
    keys = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
    assert [metrics[key] for key in keys] == pytest.approx(100 * evaluator.stats[:6], abs=1e-6)
