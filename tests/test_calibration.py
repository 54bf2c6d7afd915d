"""The fit on simulated detections, whose truth is known, and then through the commands."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import DETRS, EVIDENTIAL, batch_of, noise, write_coco
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import edet
from edet.calibration import score_maps
from edet.calibration.fitted import Calibration, CalibrationConfig
from edet.calibration.fitting import fit
from edet.cli import main
from edet.config import Config
from edet.engine.run import Run
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError
from edet.metrics.boxes import Objects
from edet.metrics.calibration import calibration_metrics, known_flagged
from edet.structures import BoxSpread, ConformalBox, Detections, as_results

PLACES = 100.0 * np.arange(20)[:, None] * (1, 0, 1, 0) + (20, 20, 80, 80)


def simulated(images, seed):
    """A detection with score s is right with probability s². Its edges are off by its spread, which it understates."""
    random, detections, rows = np.random.default_rng(seed), [], []
    for image in range(images):
        scores, scale = np.sort(random.random(20))[::-1].copy(), np.exp(random.uniform(-2, 0.5, (20, 1)))
        boxes, right = PLACES + scale * random.normal(size=(20, 4)), random.random(20) < scores**2
        stated = torch.tensor(scale / 3).float().expand(20, 4)
        u = torch.tensor(random.random(20)).float()
        columns = torch.tensor(boxes).float(), torch.tensor(scores).float(), torch.zeros(20, dtype=torch.long), u, u, u
        detections.append(Detections(*columns, ("a",), BoxSpread(stated, stated, stated, torch.full((20, 4), 5.0))))
        rows += [(image, *box) for box in PLACES[right]]
    table, none = np.array(rows), np.zeros(len(rows), dtype=bool)
    return detections, Objects(table[:, 0].astype(int), none.astype(int), table[:, 1:], none, none, np.ones(len(rows)))


def fitted(detections, objects, **settings):
    return fit(detections, objects, np.array([True]), CalibrationConfig(**settings))


@pytest.mark.parametrize("scores", ["isotonic", "platt"])
def test_on_new_images_each_part_keeps_its_promise(scores):
    held_out, (detections, objects) = simulated(300, 0), simulated(300, 1)

    def metrics(calibration):
        results = as_results(list(map(calibration, detections)))
        return calibration_metrics(results[results.labels >= 0], objects), known_flagged(results, objects)

    raw, _ = metrics(Calibration())
    by_spread, flagged = metrics(fitted(*held_out, scores=scores, flag_rate=0.1))
    by_size, unflagged = metrics(fitted(*held_out, scores=scores, intervals="size"))
    assert raw["D-ECE"] > 15 and by_spread["D-ECE"] < 4 and raw["box_coverage"] < 60
    assert by_spread["box_coverage"] == pytest.approx(90, abs=2.5) == by_size["box_coverage"]
    assert by_spread["box_width"] < 0.9 * by_size["box_width"]
    assert flagged == pytest.approx(10, abs=2) and unflagged == 0


def test_unknown_objects_move_no_threshold_and_a_known_class_on_one_is_false():
    detections, objects = simulated(30, 0)
    first = objects.boxes[:, 0] == 20
    marked = replace(objects, labels=np.where(first, -1, 0))
    gone = [found[1:] if first[objects.images == image].any() else found for image, found in enumerate(detections)]
    thresholds = [
        fitted(*data, flag_rate=0.1).uncertainty_threshold for data in ((detections, marked), (gone, objects[~first]))
    ]
    assert thresholds[0] == thresholds[1] and fitted(detections, marked) == fitted(detections, objects[~first])


def test_the_rate_holds_for_a_model_that_finds_few_objects_and_calls_many_unknown():
    def weak(seed):
        detections, objects = simulated(300, seed)
        rows = torch.arange(20) % 6
        return [replace(found, labels=-(rows == 1).long())[rows < 2] for found in detections], objects

    calibration, (detections, objects) = fitted(*weak(0), flag_rate=0.1), weak(1)
    assert known_flagged(as_results(list(map(calibration, detections))), objects) == pytest.approx(10, abs=3)


def test_the_models_own_unknowns_are_cut_to_the_rate():
    detections, objects = simulated(100, 0)
    # Copies below the row of objects, where there is nothing.
    strays = [replace(found, boxes=found.boxes + 200, labels=found.labels - 1) for found in detections]
    both = [edet.structures.joined(pair) for pair in zip(detections, strays, strict=True)]
    both = [found[found.scores.argsort(descending=True)] for found in both]
    calibration = fitted(both, objects, flag_rate=0.1)
    assert sum(int((calibration(found).boxes[:, 1] > 150).sum()) for found in both) == len(objects.labels) // 10


def test_too_little_data_is_refused():
    with pytest.raises(EdetError, match=r"Too little data.*it takes 30"):
        fitted(*simulated(2, 0))
    with pytest.raises(EdetError, match="it takes 999"):
        fitted(*simulated(20, 0), flag_rate=0.001)


def test_score_maps_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    scores = random.random(20_000)
    right, grid = random.random(20_000) < scores**2, np.linspace(0.05, 0.95, 50)
    line = LogisticRegression(alpha=1e-9).fit(np.log(scores / (1 - scores))[:, None], right)
    peers = {
        score_maps.isotonic: IsotonicRegression().fit(scores, right).predict(grid),
        score_maps.platt: line.predict_proba(np.log(grid / (1 - grid))[:, None])[:, 1],
    }
    for ours, expected in peers.items():
        assert np.abs(np.interp(grid, *np.transpose(ours(scores, right))) - expected).mean() < 0.008


@given(
    st.lists(st.tuples(st.floats(0, 1, width=32), st.booleans()), min_size=1), st.sampled_from(["isotonic", "platt"])
)
def test_any_score_map_is_valid_and_keeps_the_order(pairs, method):
    points = getattr(score_maps, method)(*map(np.array, zip(*pairs, strict=True)))
    (found,), _ = simulated(1, 0)
    mapped = Calibration(score_map=points)(found).scores
    np.testing.assert_allclose(mapped, np.interp(found.scores, *np.transpose(points)), atol=1e-6)
    assert mapped.diff().lt(0).all()


def test_a_conformal_interval_takes_the_rank_that_guarantees_its_level():
    box = ConformalBox(torch.ones(1, 4), tuple(range(1, 20)))
    assert [box.edge_reach(level)[0, 0] for level in (0.01, 0.9, 0.91, 0.95)] == [1, 18, 19, 19]
    with pytest.raises(EdetError, match=r"no level above 0\.95"):
        box.edge_reach(0.96)


@torch.no_grad()
def test_a_detr_flags_its_uncertain_detections():
    def predict(threshold):
        model = {**DETRS["detr"], **EVIDENTIAL, "postprocess": {"unknown_threshold": threshold}}
        torch.manual_seed(0)
        config = Config.model_validate({"model": model, "data": {"train": "shapes:train"}})
        return config.model.build(("a", "b")).eval().predict(batch_of([[]], [[]]))[0]

    plain, flagged = predict(1), predict(0)
    assert not plain.unknown.any() and flagged.unknown.all() and flagged.scores[0] == plain.scores[0]


def test_undoing_the_weight_changes_a_detrs_scores_alone_and_outdates_a_fit():
    def build(undo):
        model = {**DETRS["deformable_two_stage"], **EVIDENTIAL, "head": {"name": "beta", "undo_weight": undo}}
        torch.manual_seed(0)
        config = Config.model_validate({"model": model, "data": {"train": "shapes:train"}})
        return config, config.model.build(("a", "b")).eval()

    (config, plain), (changed, undone), batch = build(False), build(True), batch_of([[[5, 5, 40, 40]]], [[1]])
    assert plain.loss(batch, 0.5) == undone.loss(batch, 0.5)
    p = plain.predict(batch)[0].scores
    torch.testing.assert_close(undone.predict(batch)[0].scores, p**3 / (p**3 + (1 - p) / 0.75), atol=0, rtol=1e-4)
    stored = StoredCalibration.of(Calibration(), config, "held out", set()).model_dump()
    del stored["settings"]["model.head.undo_weight"]  # as in 0.3.0
    stored = StoredCalibration.model_validate(stored)
    assert (stored.changed_settings(config), stored.changed_settings(changed)) == ([], ["model.head.undo_weight"])


def test_a_fit_from_before_the_keys_that_rank_unknowns_is_outdated_by_them():
    config = Config.model_validate({"model": {"head": {"name": "prototype"}}, "data": {"train": "shapes:train"}})
    changes = {"model.head.novelty_power": 0.5, "model.postprocess.weigh_neighbours": True}
    stored = StoredCalibration.of(Calibration(), config, "held out", set()).model_dump()
    stored["settings"] = {key: value for key, value in stored["settings"].items() if key not in changes}
    stored = StoredCalibration.model_validate(stored)
    changed = config.overridden([f"{key}={value}" for key, value in changes.items()])
    assert not stored.changed_settings(config) and set(stored.changed_settings(changed)) == set(changes)


def test_an_unknown_hides_only_worse_detections_of_its_own_object():
    boxes = torch.tensor([[0.0, 0, 10, 10]] * 3 + [[20, 0, 30, 10]])
    scores, u = torch.tensor([0.9, 0.8, 0.7, 0.6]), torch.tensor([0.1, 0.6, 0.1, 0.1])
    found = Detections(boxes, scores, torch.tensor([0, 1, 2, 0]), u, u, u, ("a", "b", "c"))
    assert Calibration(flag_rate=0.05, uncertainty_threshold=0.5)(found).names == ["a", "unknown", "a"]


def test_the_fit_is_stored_used_and_can_be_left_out(own_run, tmp_path, capsys):
    run = shutil.copytree(own_run, tmp_path / "run")
    (test,), image = Run.open(run).config.data.test, next((own_run.parent / "blocks").rglob("1.png"))
    raw = edet.evaluate(run, raw=True)[test]
    assert main(["calibrate", str(run), "--flag-rate", "0.3", "--scores", "platt"]) == 0
    assert not (run / "eval-calibrated").exists() and (run / "eval").exists()
    assert main(["eval", str(run), "--json"]) == 0
    calibrated = json.loads(capsys.readouterr().out)[test]
    assert 10 < calibrated["known_flagged"] < 50 and calibrated["box_coverage"] > 70 and "known_flagged" not in raw
    assert edet.evaluate(run, raw=True)[test] == raw
    assert main(["predict", str(run), str(image), "--out", str(tmp_path / "out")]) == 0
    (entry,) = json.loads((tmp_path / "out/detections.json").read_text())
    assert entry["detections"] == edet.load(run).predict(image)[0].as_dicts()
    assert entry["detections"] != edet.load(run, raw=True).predict(image)[0].as_dicts()


def test_overlap_is_found_by_content_wherever_the_images_lie(own_run, tmp_path):
    run, moved = (
        shutil.copytree(own_run, tmp_path / "run"),
        shutil.copytree(own_run.parent / "blocks", tmp_path / "moved"),
    )
    with pytest.raises(EdetError, match=r"shares \d+ images.*--raw"):
        edet.evaluate(run, f"yolo:{moved}")
    for part in ("train", "test"):
        with pytest.raises(EdetError, match=f"the run's data.{part}"):
            edet.calibrate(run, f"yolo:{moved}#{part}")
    assert edet.calibrate(run, f"yolo:{moved}") == Run.open(own_run).load_calibration().calibration


def test_a_fit_is_not_used_with_other_settings_and_survives_a_failed_one(own_run, tmp_path):
    run = shutil.copytree(own_run, tmp_path / "run")
    before = (run / "calibration.json").read_bytes()
    with pytest.raises(EdetError, match=r"another input\.test_short_side"):
        edet.load(run, overrides=["input.test_short_side=48"])
    few = write_coco(tmp_path / "few", 2, categories=[(1, "<b>red</b>")], seed=5)
    for arguments, message in (({"data": few}, "Too little data"), ({"flag_rate": 5}, "0.05 for 5%")):
        with pytest.raises(EdetError, match=message):
            edet.calibrate(run, **arguments)
    assert (run / "calibration.json").read_bytes() == before
    (run / "calibration.json").write_bytes(before[:50])
    with pytest.raises(EdetError, match="is damaged"):
        edet.load(run)
    assert edet.load(run, raw=True).predict(noise(60, 60))[0].box_conformal is None


def test_training_again_refits_only_for_other_calibration_settings(own_run, tmp_path):
    run = shutil.copytree(own_run, tmp_path / "run")
    edet.calibrate(run, flag_rate=0.2)
    for overrides, rate in (([], 0.2), (["calibration.flag_rate=0"], 0)):
        edet.train(own_run / "config.yaml", overrides, run)
        assert Run.open(run).load_calibration().calibration.flag_rate == rate
