import json
import os
from pathlib import Path

import pytest
import torch
from helpers import TINY, write_coco, write_experiment, write_yolo
from hypothesis import settings

import edet

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads. Child processes inherit this, so their sums round as ours do.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def data_root(tmp_path, monkeypatch):
    """No test sees the user's data, or can download from anywhere but a server of its own."""
    monkeypatch.setenv("EDET_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("EDET_MIRROR", (tmp_path / "no-mirror").as_uri())
    torch.manual_seed(0)
    return tmp_path / "data"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("EDET_TEST_DATA"):
        pytest.skip("EDET_TEST_DATA is not set")
    return Path(os.environ["EDET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def experiment(tmp_path_factory):
    """Half its training images are empty, so that some steps leave one of two ranks with no objects."""
    folder = tmp_path_factory.mktemp("experiment")
    train = write_coco(folder / "train", 12, empty=range(0, 12, 2))
    categories = ((1, "red"), (23, "green"), (56, "blue"), (70, "novel"))
    test = write_coco(folder / "test", 21, categories=categories, seed=1)
    return write_experiment(folder, train=[train], val=[write_coco(folder / "val", 1, seed=2)], test=[test])


@pytest.fixture(scope="session")
def run(experiment, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    return edet.train(experiment, out=tmp_path_factory.mktemp("runs") / "tiny")


@pytest.fixture(scope="session")
def own_run(tmp_path_factory):
    """A run that has learnt something, from a YOLO folder with one class held out, and is calibrated."""
    folder = tmp_path_factory.mktemp("own")
    write_yolo(folder / "blocks", 300)
    (folder / "blocks/classes.txt").write_text("<b>red</b>\n$green_緑$\nblue\n", encoding="utf-8")
    overrides = [
        *(f"{key}={json.dumps(TINY[key])}" for key in ("model", "input")),
        "model={backbone: {frozen_norms: false, frozen_stride: 0}, head: {name: prototype, kl_threshold: 1000}}",
        "train={steps: 100, batch_size: 4, optimizer: adamw, learning_rate: 0.004}",
        *("data.unknown=blue", "runtime={device: cpu, precision: fp32}"),
    ]
    return edet.train(f"yolo:{folder / 'blocks'}", overrides, folder / "run")
