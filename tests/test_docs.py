"""The documentation's examples run, and what it says of the code is true."""

import ast
import json
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from helpers import DETRS, ROOT, logged, noise

import edet
from edet.cli import _parser, main
from edet.config import load_config
from edet.settings import shipped

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, whole_files=False):
    """A whole file begins with a comment that names it."""
    found = [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]
    return [block for block in found if block.startswith("# ") == whole_files]


@pytest.fixture(scope="module")
def edetr_run(experiment, tmp_path_factory):
    path, model = (
        tmp_path_factory.mktemp("edetr") / "tiny.yaml",
        {"head": {"name": "beta"}, "box_head": {"name": "nig"}},
    )
    path.write_text(yaml.safe_dump({**yaml.safe_load(experiment.read_text()), "model": DETRS["detr"] | model}))
    return edet.train(path, ["train.steps=1", "data.test=[]"], path.with_name("run"))


@pytest.mark.parametrize(
    "code", [code for code in blocks("python") if "onnx" not in code], ids=lambda code: code.splitlines()[0]
)
def test_python_examples_run(code, run, edetr_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/eod_voc")
    shutil.copytree(edetr_run, "runs/edetr_kitti")
    noise(80, 60).save("street.jpg")
    exec(code, {})


def test_shell_examples_name_real_commands_options_and_experiments():
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [line for line in lines if line.startswith("edet ") and not re.search(r" \[|\.\.\.", line)]
    assert len(commands) > 15
    for words in (shlex.split(command, comments=True)[1:] for command in commands):
        args, overrides = _parser().parse_known_args(words)
        assert all("=" in word for word in overrides), words
        if words[0] in ("show", "train"):
            load_config(args.experiment, args.overrides + overrides)
    named = {name for line in lines for name in re.findall(r"^make \w+ (?:EXP|T)=(\w+)", line)}
    assert named and named <= shipped("experiments").keys() | shipped("tables").keys()


def test_the_example_experiment_loads(tmp_path):
    (text,) = blocks("yaml")
    (tmp_path / "mine.yaml").write_text(text)
    assert load_config(tmp_path / "mine.yaml").train.steps == 5000


def test_a_head_a_data_set_and_a_table_are_one_file_each(data_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for text in blocks("python", whole_files=True) + blocks("yaml", whole_files=True):
        path = Path(text.split()[1])
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if path.suffix == ".py":
            package = import_module(".".join(path.parent.parts))
            monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / path.parent)])
    (data_root / "birds").mkdir(parents=True)
    for split in ("train", "test"):
        noise(80, 60).save(data_root / f"birds/{split}.jpg")
        (data_root / f"birds/{split}.csv").write_text(f"{split}.jpg,crow,1,2,30,40\n{split}.jpg,gull,40,2,70,40\n")
    tiny = ["model.backbone={name: test_resnet, pretrained: false}", "train={steps: 1, batch_size: 1}"]
    assert main(["table", "birds.yaml", *tiny, "model.fpn_width=16", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [list(row["Birds"]["0"]) for row in figures.values()] == [["mAP_K", "AP_U", "AOSE"]] * 2
    (run,) = Path("runs").glob("frcnn*")
    assert logged(run, "loss/shrinkage")[1] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_imports_point_down_the_table():
    rows = re.findall(r"^\| (`edet\..*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    depth = {name: number for number, row in enumerate(rows) for name in re.findall(r"`edet\.(\w+)`", row)}
    for path in (ROOT / "edet").rglob("*.py"):
        place = path.relative_to(ROOT / "edet").parts[0].removesuffix(".py")
        if place.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("edet"):
                imported = f"{node.module}.{node.names[0].name}".split(".")[1]
                assert depth[imported] >= depth[place], f"{path} imports {imported}"
