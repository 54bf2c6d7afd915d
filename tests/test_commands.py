"""Predicting and scoring, through the interfaces that users call."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, noise, write_voc
from PIL import Image

import edet
from edet.cli import eval_osod, main
from edet.config import load_config
from edet.errors import EdetError
from edet.report.drawing import KNOWN_COLOUR, UNKNOWN_COLOUR, draw_detections


def fields(found):
    return found.boxes, found.scores, found.labels, found.uncertainty


def test_an_image_gives_the_same_detections_in_any_form_and_company(run, tmp_path):
    predictor, image = edet.load(shutil.copytree(run, tmp_path / "moved")), noise(90, 60)
    image.save(tmp_path / "image.png")
    (alone,) = predictor.predict(image)
    forms = [str(tmp_path / "image.png"), np.array(image), torch.from_numpy(np.array(image)).permute(2, 0, 1)]
    *same, _, _ = predictor.predict([*forms, noise(40, 100, 1), noise(85, 60, 2)])
    assert len(alone) > 0 and torch.equal(alone.scores, alone.scores.sort(descending=True).values)
    for found in same:
        torch.testing.assert_close(fields(found), fields(alone), atol=1e-3, rtol=1e-4)
    assert alone[alone.scores.argmax()].names == alone[np.int64(0)].names == next(iter(alone)).names == alone.names[:1]
    assert predictor.predict([]) == [] and len(predictor.predict(image, min_score=1)[0]) == 0


def test_boxes_are_in_the_images_own_pixels(run):
    small, large = edet.load(run).predict([Image.new("RGB", (side * 3, side * 2), "red") for side in (32, 320)])
    assert len(small) > 0
    torch.testing.assert_close(large.boxes, small.boxes * 10, atol=1e-2, rtol=0)


def test_predict_keeps_equal_names_apart_and_survives_a_corrupt_image(run, tmp_path, caplog):
    for folder in ("a", "b"):
        (tmp_path / "in" / folder).mkdir(parents=True)
        noise(50, 40).save(tmp_path / "in" / folder / "photo.JPG")
    (tmp_path / "in/a/broken.jpg").write_text("not an image")
    (tmp_path / "in/a/phone.HEIC").touch()
    shutil.copytree(tmp_path / "in/b", tmp_path / "in/.thumbnails")
    (tmp_path / "in/b").rename(tmp_path / "elsewhere")
    (tmp_path / "in/b").symlink_to(tmp_path / "elsewhere")
    out = tmp_path / "in/out"
    for _ in range(2):  # the second time, its own pictures lie among the inputs
        assert main(["predict", str(run), str(tmp_path / "in"), "--out", str(out), "--min-score", "0.1"]) == 1
    entries = json.loads((out / "detections.json").read_text())
    assert [entry["image"] for entry in entries] == [str(tmp_path / "in" / name / "photo.JPG") for name in "ab"]
    expected = edet.load(run).predict([entry["image"] for entry in entries], min_score=0.1)[0]
    assert [item["name"] for item in entries[0]["detections"]] == expected.names != []
    assert "phone.HEIC, are passed over" in caplog.text
    assert "broken.jpg" in caplog.text and len(list((out / "pictures").rglob("*.jpg"))) == 2


def test_pictures_tell_known_from_unknown():
    boxes, values = torch.tensor([[20.0, 60, 200, 200], [300, 300, 480, 480]]), torch.tensor([0.9, 0.8])
    found = edet.Detections(boxes, values, torch.tensor([0, -1]), values, values, values, ("cat",))
    picture = draw_detections(Image.new("RGB", (512, 512)), found)
    assert picture.getpixel((20, 100)) == KNOWN_COLOUR and picture.getpixel((300, 302)) == UNKNOWN_COLOUR
    assert draw_detections(Image.new("RGB", (512, 512)), found, min_score=0.95).getbbox() is None


def test_saved_result_files_score_as_the_run_did(run, experiment, capsys):
    (spec,) = load_config(experiment).data.test
    assert main(["eval", str(run), "--json"]) == 0
    direct = json.loads(capsys.readouterr().out)
    (saved,) = (run / "eval").glob("*/detections")
    assert main(["eval", "--detections", str(saved), "--data", spec, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == direct == edet.evaluate(run, spec)
    assert direct[spec]["recall_U"] > 0 and isinstance(direct[spec]["AOSE"], int)


def test_test_time_overrides_apply_and_leave_the_saved_figures(run, experiment):
    (spec,), (saved,) = load_config(experiment).data.test, (run / "eval").glob("*/metrics.json")
    closed = edet.evaluate(run, overrides=["model.head.foreground_threshold=1", "model.head.background_threshold=1"])
    assert closed[spec]["recall_U"] == 0 < json.loads(saved.read_text())["recall_U"]
    assert main(["eval", str(run), "--data", spec, "input.test_short_side=48"]) == 0
    for override, message in (("train.steps=9", "only in training"), ("runtime.device=cuda:99", "no cuda:99")):
        with pytest.raises(EdetError, match=message):
            edet.load(run, torch.device("cpu"), overrides=override)


def test_the_script_defaults_to_the_papers_run_and_tables(run, data_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert eval_osod([]) == 1 and "make train EXP=eod_voc" in capsys.readouterr().err
    folder = shutil.copytree(run, tmp_path / "runs/eod_voc")
    config = load_config(folder / "config.yaml").overridden(
        [f"data.test=[{', '.join(load_config('eod_voc').data.test)}]"]
    )
    (folder / "config.yaml").write_text(config.to_yaml())
    (folder / "run.json").write_text(json.dumps({"format": 1, "classes": ["dog", "cat", "cow"]}))
    write_voc(data_root, "test", {"000001": [("dog", (1, 1, 20, 30))]})
    assert eval_osod([]) == 0
    output = capsys.readouterr().out
    rows = [
        line.split()[2:] for line in output.splitlines() if line.startswith(("EOD (published)", "eod_voc (measured)"))
    ]
    assert rows[0][:5] == ["79.96", "11.57", "8989", "58.97", "16.55"] and rows[2][-1] == "16.76"
    assert float(rows[1][0]) >= 0 and set(rows[1][1:]) == {"-"}
    assert "Score floor: 0.05" in output and "no objects there: cat, cow" in output


def test_scoring_result_files_needs_no_images(data_root, tmp_path):
    shutil.rmtree(write_voc(data_root, "test", {"000001": [("dog", (5, 5, 20, 30))]}) / "JPEGImages")
    (tmp_path / "comp4_det_test_Dog.txt").write_bytes(b"\xef\xbb\xbf000001 0.01 5 5 20 30\r\n\r\n")
    command = [
        sys.executable,
        ROOT / "scripts/eval_osod.py",
        "--detections",
        tmp_path,
        "--data",
        "voc2007:test",
        "--json",
    ]
    assert json.loads(subprocess.check_output(command))["voc2007:test"]["mAP_K"] == 100


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", b'{"format": 99}', "Upgrade edet"),
        ("run.json", b"{", "damaged"),
        ("run.json", b'{"format": 1, "classes": ["only"]}', "do not fit"),
        ("weights.safetensors", b"cut short", "damaged"),
    ],
)
def test_damaged_runs_are_explained(run, tmp_path, name, content, message):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / name).write_bytes(content)
    with pytest.raises(EdetError, match=message):
        edet.load(copy)


def test_list_and_show(capsys):
    assert main(["list"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= {"demo", "eod_voc", "frcnn_voc", "eod_voc_small", "frcnn_voc_small"}
    assert main(["show", "eod_voc", "train.steps=7"]) == 0 and "steps: 7\n" in capsys.readouterr().out


def test_help_does_not_import_torch():
    code = "import sys, edet.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
