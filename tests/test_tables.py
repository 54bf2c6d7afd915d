"""`edet table`: every shipped row can be built and trained, and runs and scores are made once."""

import json
import shutil
import statistics
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from helpers import DETRS, TINY, batch_of, torchrun, write_coco

import edet
from edet.cli import main
from edet.config import Config, load_config, shipped_experiments
from edet.engine import table as filling
from edet.engine.learner import Learner
from edet.engine.table_plan import plan_table
from edet.errors import StoppedError
from edet.report.comparison import Comparison
from edet.report.table_files import load_table
from edet.settings import shipped

MANY = "model.rpn={proposals: 200, test_candidates: 200, smallest_anchor: 24}"  # so that some hit by chance
TINY_MODELS = {"faster_rcnn": TINY["model"], **{DETRS[k]["detector"]: DETRS[k] for k in ("detr", "deformable", "rt")}}


@cache
def plan(name, small):
    return plan_table(load_table(name), Path(), Path("runs"), 1, small, [])


def test_every_experiment_and_row_builds_and_every_method_takes_a_step():
    configs = list(map(load_config, shipped_experiments()))
    for name in shipped("tables"):
        for training, scorings in (plan(name, False) | plan(name, True)).items():
            configs += [training.config.overridden(tested) for tested in {scoring.overrides for scoring in scorings}]
    methods = {config.model.model_dump_json(include={"detector", "head", "box_head", "matcher"}) for config in configs}
    for method in map(json.loads, methods):
        model = {**TINY_MODELS[method["detector"]], **method}
        config = Config.model_validate({"model": model, "data": {"train": "shapes:train", "fit": "shapes:val"}})
        learner = Learner(config.model.build(("a", "b")), config.train, torch.device("cpu"), torch.float32)
        before, learner.steps_done = [p.clone() for p in learner.model.head.parameters()], 30_000
        batch = batch_of([[[5, 5, 30, 40], [30, 20, 60, 60]], []], [[0, 1], []])
        assert all(value.isfinite() for value in learner.step([batch]).values()), method
        assert not all(map(torch.equal, before, learner.model.head.parameters())), method
        with torch.no_grad():
            assert learner.model.eval().predict(batch)[0].scores.isfinite().all(), method
    heads = {json.loads(method)["head"]["name"] for method in methods}
    assert heads >= {"opendet", "proser", "ore", "dropout", "energy", "cal_detr", "bpc", "dirichlet", "beta"}


def test_rows_and_tables_share_runs_only_where_they_learn_the_same():
    assert [len(plan(name, False)) for name in ("eod_1", "eod_6", "edetr_4")] == [5, 1, 10]
    assert plan("eod_1", False).keys() == plan("eod_2", False).keys() >= plan("eod_6", False).keys()
    assert plan("edetr_7", False).keys() < plan("edetr_4", False).keys()
    trainings = {training for name in shipped("tables") for small in (False, True) for training in plan(name, small)}
    assert len({training.folder for training in trainings}) == len(trainings)


def test_unreadable_and_unrun_rows_are_marked():
    table = load_table("edetr_1")
    lines = Comparison(table, False, [{} for _ in table.rows]).markdown().splitlines()
    rows = {tuple(cells[:2]): cells[2:] for line in lines if (cells := [c.strip() for c in line.split("|")[1:-1]])}
    assert rows["EvCenterNet", "paper, not rerun"][0] == "96.1" and ("EvCenterNet", "ours") not in rows
    assert rows["D-DETR", "paper"][-2:] == ["44.8", "unavailable"] and set(rows["D-DETR", "ours"]) == {"-"}


@pytest.fixture
def table(experiment, tmp_path, monkeypatch):
    """Writes mine.yaml, whose first two rows differ only at test time."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(experiment, "tiny.yaml")
    data = write_coco(tmp_path / "test", 16, categories=((1, "red"), (70, "novel")))

    def write(*rows, metrics=("recall_U", "AOSE"), columns=()):
        recipe = {"experiment": "tiny.yaml", "test": ["model.head.foreground_threshold=1"]}
        content = {
            "title": "Mine",
            "columns": [{"title": "Blocks", "data": data, "metrics": list(metrics)}, *columns],
            "rows": [{"name": "a_b | 5% & <b>", **recipe}, {**recipe, "name": "Strict", "test": [MANY]}, *rows],
        }
        Path("mine.yaml").write_text(yaml.safe_dump(content))
        return ["table", "mine.yaml", "train.steps=2", "train.evaluations=0"]

    write.data = data
    return write


def forbid(*_arguments, **_options):
    raise StoppedError("stopped")


def test_a_table_trains_and_scores_once_and_gives_mean_and_spread(table, monkeypatch, capsys):
    command = [*table({"name": "Theirs", "published": [1.5, None]}), "--seeds", "2"]
    assert (
        main([*command, "--dry"]) == 0 and capsys.readouterr().out.count("to train") == 2 and not Path("runs").exists()
    )
    assert main(command) == 0
    printed, runs = capsys.readouterr().out, sorted(Path("runs").glob("tiny*"))
    found = [edet.evaluate(run, table.data, overrides=[MANY])[table.data] for run in runs]
    errors = [metrics["recall_U"] for metrics in found]
    assert len(set(errors)) == 2 and f"{statistics.mean(errors):.2f} ± {statistics.stdev(errors):.2f} |" in printed
    assert r"| a_b \| 5% \& \<b\> | ours, 2 seeds" in printed and r"a\_b $|$ 5\% \& $<$b$>$ & ours, 2 seeds" in printed
    assert r"Theirs & paper, not rerun & 1.50 & unavailable \\" in Path("runs/tables/mine.tex").read_text()

    monkeypatch.setattr(filling, "train_and_test", forbid)
    monkeypatch.setattr(filling, "score_model", forbid)
    assert main([*command, "--json"]) == 0
    assert [seed["AOSE"] for seed in json.loads(capsys.readouterr().out)["Strict"]["Blocks"].values()] == [0, 0]
    assert main([*command, "--seeds", "3", "--finished"]) == 0 and capsys.readouterr().out == printed
    assert main([*command, "--seeds", "3"]) == 1 and capsys.readouterr().out == ""  # a stop ends the whole command
    write_coco(Path("test"), 16, seed=5)  # other labels under the same name
    assert main(command) == 1 and "stopped" in capsys.readouterr().err


def test_missing_data_and_a_failed_run_leave_the_rest_whole(table, capsys):
    absent = {"title": "Fog", "data": "foggy_cityscapes:val", "metrics": ["AP"]}
    command = table({"name": "Broken", "experiment": "tiny.yaml", "train": ["data.unknown=pink"]}, columns=[absent])
    assert main([*command, "--json"]) == 1
    figures, saved = json.loads(capsys.readouterr().out), Path("runs/tables/mine.md").read_text()
    assert list(figures["Strict"]) == ["Blocks"] and figures["Broken"] == {}
    assert "Missing: foggy_cityscapes:val" in saved and "failed: data.unknown names 'pink'" in saved


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        ({"published": [1]}, [], "has 1 published figures, not 2"),
        ({"experiment": "eod_vok"}, [], "Did you mean 'eod_voc'"),
        ({"experiment": "tiny.yaml", "test": ["train.steps=9"]}, [], "acts only in training"),
        ({"experiment": {"kitti": "detr_kitti"}}, [], "every column's trained_on"),
        ({}, ["seed=3"], "--seeds"),
        ({}, ["--small"], "no small form"),
    ],
)
def test_mistakes_show_before_any_training(table, capsys, row, more, message):
    assert main([*table({"name": "x", **row}), *more]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_two_ranks_fill_a_table_and_print_it_once(table):
    result = torchrun(2, "-m", "edet", *table(), "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["Strict"]["Blocks"]["0"]["AOSE"] == 0 and len(list(Path("runs").iterdir())) == 2
