import json
import os
import shutil
import signal
import subprocess
import sys
import time
from copy import deepcopy

import pytest
import torch
from helpers import batch_of, logged, torchrun, write_coco
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import edet
from edet.config import load_config
from edet.data.catalog import Catalog
from edet.data.stream import TrainingStream
from edet.engine.learner import Learner, learning_rate
from edet.engine.run import Run
from edet.errors import EdetError
from edet.models.rcnn.faster_rcnn import FasterRcnn

TERMS = ("rpn_objectness", "rpn_box", "box", "hybrid", "kl", "contrastive", "total")


def assert_same_training(first, second, tolerance):
    """Weights, average, optimiser, scaler, memory bank, best score, and every logged loss."""
    states = [Run.open(folder).load_checkpoint() for folder in (first, second)]
    torch.testing.assert_close(*states, atol=tolerance, rtol=0)
    for term in TERMS:
        assert logged(second, f"loss/{term}") == pytest.approx(logged(first, f"loss/{term}"), abs=tolerance, rel=0)


def interrupt_after(monkeypatch, steps, action):
    step = Learner.step

    def interrupted(self, batches):
        if self.steps_done == steps:
            action()
        return step(self, batches)

    monkeypatch.setattr(Learner, "step", interrupted)


def test_two_ranks_equal_one_with_an_empty_rank(experiment, run, tmp_path):
    config = load_config(experiment)
    records = Catalog().read(config.data.train[0]).records
    shares = [TrainingStream(records, config.input, config.seed, 4, 4, rank, 2) for rank in range(2)]
    assert any(sum(bool(share[step][0].mask.any()) for share in shares) == 1 for step in range(config.train.steps))
    assert all(max(logged(run, f"loss/{term}").values()) > 0 for term in TERMS)

    done = torchrun(2, "-m", "edet", "train", experiment, "--out", tmp_path / "two", "runtime.images_per_pass=1")
    assert done.returncode == 0, done.stderr
    assert_same_training(run, tmp_path / "two", 1e-4)
    assert done.stdout.count("mAP_K") == 1


@pytest.mark.slow
def test_two_ranks_start_from_the_same_loaded_weights_and_frozen_norms(experiment, run, tmp_path):
    earlier = Run.open(shutil.copytree(run, tmp_path / "earlier"))
    weights = earlier.load_weights()
    earlier.save_weights({key: value + 0.3 * key.endswith((".scale", ".shift")) for key, value in weights.items()})
    overrides = [f"model.weights={earlier.folder}", "train.steps=2", "train.batch_size=3", "data.test=[]"]
    done = torchrun(2, "-m", "edet", "train", experiment, *overrides, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert_same_training(edet.train(experiment, overrides, tmp_path / "one"), tmp_path / "two", 1e-4)


@pytest.mark.slow
def test_three_ranks_score_as_one_even_with_fewer_images_than_ranks(experiment, run, tmp_path):
    data = load_config(experiment).data
    copy = shutil.copytree(run, tmp_path / "run")
    done = torchrun(3, "-m", "edet", "eval", copy, "--json", "--data", *data.test, *data.val)
    assert done.returncode == 0, done.stderr
    alone = edet.evaluate(copy, [*data.test, *data.val])
    assert alone[data.test[0]]["recall_U"] > 0
    for split, metrics in json.loads(done.stdout).items():
        assert metrics == pytest.approx(alone[split])


def test_accumulating_uneven_passes_equals_one_pass(experiment, tmp_path, caplog):
    caplog.set_level("INFO", "edet")
    runs = [
        edet.train(experiment, ["train.batch_size=3", f"runtime.images_per_pass={n}"], tmp_path / str(n))
        for n in (3, 2)
    ]
    assert_same_training(*runs, 1e-4)
    assert "12 images (6 with no known objects)" in caplog.text


@pytest.mark.parametrize(
    ("number", "overrides"),
    [
        (signal.SIGTERM, ["runtime.precision=fp16"]),
        (
            signal.SIGINT,
            [
                "model.backbone.frozen_norms=false",
                "model.backbone.options={drop_path_rate: 0.5}",
                "train.optimizer=adamw",
            ],
        ),
    ],
)
def test_a_signal_saves_and_the_resumed_run_is_exact(experiment, tmp_path, number, overrides):
    overrides = [*overrides, "data.test=[]", "train.steps=4"]
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 2, lambda: signal.raise_signal(number))
        with pytest.raises(EdetError, match="saved at step 3"):
            edet.train(experiment, overrides, tmp_path / "broken")
    assert_same_training(*(edet.train(experiment, overrides, tmp_path / name) for name in ("whole", "broken")), 0)


def test_sigterm_to_the_whole_job_saves_with_loader_workers_on(experiment, tmp_path):
    command = [sys.executable, "-m", "edet", "train", experiment, "--out", tmp_path, "train.steps=2000"]
    command += ["runtime.workers=2", "runtime.checkpoint_every=3"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        while job.poll() is None and not (tmp_path / "checkpoint.pt").exists():
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGTERM)
        output = job.communicate(timeout=60)[1]
    assert f"saved at step {Run.open(tmp_path).load_checkpoint()['steps_done']} of 2000" in output
    assert "Traceback" not in output


def test_loader_workers_change_nothing(experiment, run, tmp_path):
    assert_same_training(run, edet.train(experiment, ["runtime.workers=2", "data.test=[]"], tmp_path / "run"), 0)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers are spawned, and a script needs a main guard")
def test_a_plain_script_trains_once_with_loader_workers_on(experiment, tmp_path):
    call = f"edet.train({str(experiment)!r}, ['runtime.workers=1', 'data.test=[]'], 'run')"
    (tmp_path / "script.py").write_text(f"import edet\nprint('started')\nprint({call})\n")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["started", "run"], done.stderr


def test_nan_names_the_term_step_and_images_and_spares_the_checkpoint(experiment, tmp_path, monkeypatch):
    loss = FasterRcnn.loss

    def poisoned(self, batch, progress):
        if progress == 3 / 8:
            self.box_deltas.weight.data.fill_(torch.nan)
        return loss(self, batch, progress)

    monkeypatch.setattr(FasterRcnn, "loss", poisoned)
    overrides = ["train.steps=8", "train.evaluations=0", "runtime.log_every=50", "runtime.checkpoint_every=3"]
    with pytest.raises(EdetError, match=r"'box' is nan at step 4, on the images \d+, \d+, \d+, \d+\."):
        edet.train(experiment, overrides, tmp_path / "run")
    state = Run.open(tmp_path / "run").load_checkpoint()
    assert state["steps_done"] == 3 and all(value.isfinite().all() for value in state["model"].values())


def test_a_finished_run_is_not_trained_again_even_without_its_checkpoint(experiment, run, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "checkpoint.pt").unlink()
    interrupt_after(monkeypatch, 0, pytest.fail)
    edet.train(experiment, out=copy)
    assert (copy / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()


def test_nothing_is_overwritten(experiment, run, tmp_path):
    with pytest.raises(EdetError, match="seed: 0 there, 1 here"):
        edet.train(experiment, ["seed=1"], run)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(EdetError, match="not empty"):
        edet.train(experiment, out=tmp_path)
    with Run.open(run).claimed(), pytest.raises(EdetError, match="Another command"):
        edet.train(experiment, out=run)


def test_missing_training_data_stops_before_a_run_is_made(experiment, tmp_path):
    with pytest.raises(EdetError, match="edet data download voc2007:train"):
        edet.train(experiment, ["data.train=[voc2007:train]"], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_missing_test_set_costs_no_run(experiment, tmp_path, caplog):
    folder = edet.train(
        experiment, ["data.test=[voc_coco:20]", "data.val=[voc2007:val]", "train.steps=1"], tmp_path / "run"
    )
    assert "edet data download voc_coco:20" in caplog.text
    assert edet.load(folder).classes == ("red", "green", "blue")


def test_classes_can_be_held_out_as_unknown(experiment, tmp_path):
    spec = load_config(experiment).data.train[0]
    folder = edet.train(experiment, ["data.unknown=[Green]", "train.steps=1", "data.test=[]"], tmp_path / "run")
    assert edet.load(folder).classes == ("red", "blue")
    assert edet.evaluate(folder, spec)[spec]["AP_U"] is not None


def test_fine_tuning_keeps_the_body_and_changes_the_head_only_for_new_classes(experiment, run, tmp_path):
    other = write_coco(tmp_path / "set", 4, categories=[(0, "x"), (1, "y"), (2, "z")])
    barely = [
        f"model.weights={run}",
        "train.steps=1",
        "train.learning_rate=1e-9",
        "data.test=[]",
        "data.val=[]",
    ]
    before = Run.open(run).load_weights()
    for name, overrides, head_kept in (
        ("same", ["model.head.contrastive=null"], True),
        ("other", [f"data.train=[{other}]"], False),
    ):
        after = Run.open(edet.train(experiment, [*barely, *overrides], tmp_path / name)).load_weights()
        close = {key: torch.allclose(before[key], after[key], atol=1e-3) for key in after}
        assert all(same for key, same in close.items() if not key.startswith("head."))
        assert close["head.classifier.layer.weight"] == head_kept


def test_the_saved_weights_are_the_moving_average(run):
    state, weights = Run.open(run).load_checkpoint(), Run.open(run).load_weights()
    key = "box_deltas.weight"
    assert torch.equal(weights[key], state["average"][key]) and not torch.equal(weights[key], state["model"][key])


def test_the_average_is_scored_as_it_is_now_though_its_update_bumps_no_version(experiment, monkeypatch):
    lerp, config, batch = torch._foreach_lerp_, load_config(experiment), batch_of([[[5, 5, 40, 40]]], [[0]])
    monkeypatch.setattr(torch, "_foreach_lerp_", lambda ours, *more: lerp([p.data for p in ours], *more))  # as on CUDA
    learner = Learner(config.model.build(("a",)), config.train, torch.device("cpu"), torch.float32)
    layer = learner.result.fpn.output[0]
    x = torch.randn(1, layer.in_channels, 8, 8)
    for _ in range(2):
        learner.model.fpn.output[0].weight.data += 1
        learner.step([batch])
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(layer(x), deepcopy(layer)(x))


def test_tensorboard_has_validation_scores_and_pictures(run, experiment):
    assert list(logged(run, f"{load_config(experiment).data.val[0]}/mAP_K")) == [3, 6]
    assert EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]


def test_the_papers_learning_rate_schedule():
    config = load_config("eod_voc").train
    rates = [learning_rate(config, step / 35_000) for step in (0, 50, 100, 22_968, 22_969, 31_719)]
    assert rates == pytest.approx([2e-5, 0.01001, 0.02, 0.02, 0.002, 0.0002])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_trains_and_agrees_with_the_cpu(experiment, run, tmp_path):
    folder = edet.train(experiment, ["runtime.device=cuda", "runtime.precision=auto"], tmp_path / "run")
    assert logged(folder, "loss/rpn_objectness")[1] == pytest.approx(logged(run, "loss/rpn_objectness")[1], rel=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_cuda_ranks_over_nccl_equal_the_cpu(experiment, run, tmp_path, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    done = torchrun(2, "-m", "edet", "train", experiment, "--out", tmp_path / "two", "runtime.device=cuda")
    assert done.returncode == 0, done.stderr
    assert_same_training(run, tmp_path / "two", 5e-3)
