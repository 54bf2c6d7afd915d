"""`edet table`: every shipped row can be built and trained, and runs and scores are made once."""

import json
import shutil
import signal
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
from edet.engine.loop import Loop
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
        assert not all(map(torch.equal, before, learner.model.head.parameters(), strict=True)), method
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


def saved(suffix):
    (path,) = Path("runs/tables").glob(f"mine-steps-*.{suffix}")
    return path.read_text()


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
    assert r"Theirs & paper, not rerun & 1.50 & unavailable \\" in saved("tex")

    monkeypatch.setattr(filling, "train_and_test", forbid)
    monkeypatch.setattr(filling, "score_model", forbid)
    assert main([*command, "--json"]) == 0
    assert [seed["recall_U"] for seed in json.loads(capsys.readouterr().out)["Strict"]["Blocks"].values()] == errors
    assert "Ours were run with train.steps=2" in printed
    assert main([*command, "--seeds", "3", "--finished"]) == 0 and capsys.readouterr().out == printed
    assert main([*command, "--seeds", "3"]) == 1 and capsys.readouterr().out == ""  # a stop ends the whole command
    weights = runs[0] / "weights.safetensors"
    own = weights.read_bytes()
    shutil.copy(runs[1] / weights.name, weights)
    assert main(command) == 1 and "stopped" in capsys.readouterr().err
    weights.write_bytes(own)
    write_coco(Path("test"), 16, seed=5)  # other labels under the same name
    assert main(command) == 1 and "stopped" in capsys.readouterr().err


def test_missing_data_and_a_failed_run_leave_the_rest_whole(table, capsys):
    absent = {"title": "Fog", "data": "foggy_cityscapes:val", "metrics": ["AP"]}
    broken = [
        {"name": "Untrainable", "experiment": "tiny.yaml", "train": ["data.unknown=pink"]},
        {"name": "Untestable", "experiment": "tiny.yaml", "test": ["model.head.name=proser"]},
        {"name": "Homeless", "experiment": "tiny.yaml", "train": ["train.momentum=0"]},
    ]
    command = table(*broken, columns=[absent], metrics=("AOSE", "WJ"))
    taken = list(plan_table(load_table("mine.yaml"), Path(), Path("runs"), 1, False, command[2:]))[-1].folder
    (taken / "notes").mkdir(parents=True)
    assert main([*command, "--json"]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert figures["Strict"] == {"Blocks": {"0": {"AOSE": 0, "WJ": None}}}
    assert [figures[row["name"]] for row in broken] == [{}] * 3
    for cause in ("Missing: foggy_cityscapes:val", "names 'pink'", "do not fit", "holds other files", "metric 'WJ'"):
        assert cause in saved("md")


def test_a_stop_in_a_runs_last_step_ends_the_table(table, monkeypatch):
    monkeypatch.setattr(Loop, "_validate", lambda _: signal.raise_signal(signal.SIGTERM))
    assert main([*table(), "train.evaluations=1", "--seeds", "2"]) == 1
    (run,) = Path("runs").iterdir()
    assert (run / "checkpoint.pt").exists()


def test_another_pass_size_is_another_run_only_where_a_recipe_has_its_own():
    usual = {training.folder for training in plan("eod_1", False)}
    roomy = plan_table(load_table("eod_1"), Path(), Path("runs"), 1, False, ["runtime.images_per_pass=8"])
    assert [training.experiment for training in roomy if training.folder not in usual] == ["opendet_voc"]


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


@pytest.mark.slow
def test_two_ranks_fill_a_table_that_only_the_first_has_the_folders_of(table):
    Path("node.py").write_text(
        "import os, sys; from edet.cli import main\n"
        "sys.exit(main([*sys.argv[1:], '--runs', 'runs' + os.environ['RANK']]))"
    )
    result = torchrun(2, "node.py", *table(), "--json")
    assert result.returncode == 0 and not Path("runs1").exists(), result.stderr
    alone = edet.evaluate(next(Path("runs0").glob("tiny*")), table.data, overrides=[MANY])[table.data]
    assert json.loads(result.stdout)["Strict"]["Blocks"]["0"]["recall_U"] == alone["recall_U"] > 0
