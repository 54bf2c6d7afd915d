"""What happens to a training run in the wild, and files past the stated limits."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml
from helpers import logged, torchrun, write_coco
from PIL import Image

import edet
from edet.cli import main
from edet.data.stream import TrainingStream
from edet.engine.loop import Loop
from edet.engine.run import Run

# Each attempt is a fork, which spares it the imports. A third of them die between a checkpoint's bytes and its name.
KILLER = """
import os, random, signal, sys, threading, time, torch.utils.tensorboard, edet.engine.training
from edet.engine.learner import Learner
random.seed(0)
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
for attempt in range(20):
    delay = random.uniform(0, 0.1)
    if not os.fork():
        step, sync = Learner.step, os.fsync
        def doomed(self, batches):
            if self.steps_done >= attempt // 2:
                if attempt % 3:
                    threading.Timer(delay, die).start()
                else:
                    os.fsync = lambda file: (os.truncate(file, 1000), die())
            time.sleep(0.1 * (self.steps_done > attempt // 2))
            return step(self, batches)
        Learner.step = doomed
        edet.train(sys.argv[1], sys.argv[3:], sys.argv[2])
        os._exit(0)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
"""


@pytest.mark.slow
def test_twenty_kills_change_nothing(experiment, tmp_path):
    overrides = ["train.steps=14", "runtime.checkpoint_every=1", "train.evaluations=0", "data.test=[]"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLER, experiment, tmp_path / "run", *overrides], capture_output=True
    )
    assert killed.returncode == 0, killed.stderr[-2000:]
    assert 8 <= Run.open(tmp_path / "run").load_checkpoint()["steps_done"] < 14
    resumed, unbroken = (edet.train(experiment, overrides, tmp_path / name) for name in ("run", "unbroken"))
    torch.testing.assert_close(*(Run.open(run).load_checkpoint() for run in (resumed, unbroken)), atol=0, rtol=0)
    assert (resumed / "weights.safetensors").read_bytes() == (unbroken / "weights.safetensors").read_bytes()
    assert not list(resumed.glob(".*partial"))


@pytest.mark.slow
def test_two_nodes_train_together_exit_together_and_resume_as_one(experiment, tmp_path):
    overrides = ["train.steps=12", "train.evaluations=0", "data.test=[]"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    train = ["-m", "edet", "train", experiment, *overrides, "--out", tmp_path / "run"]
    nodes = [subprocess.Popen([*launch, f"--master-port={port}", f"--node-rank={n}", *train]) for n in range(2)]
    try:
        while not (tmp_path / "run/checkpoint.pt").exists():
            assert nodes[0].poll() is None
            time.sleep(0.005)
        (rank,) = psutil.Process(nodes[1].pid).children()
        rank.send_signal(signal.SIGKILL)
        assert all(node.wait(60) != 0 for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert not Run.open(tmp_path / "run").finished
    runs = [Run.open(edet.train(experiment, overrides, tmp_path / name)) for name in ("run", "alone")]
    torch.testing.assert_close(*(run.load_weights() for run in runs), atol=1e-3, rtol=0)


# One rank alone is signalled in a step, then in a validation; and then it alone diverges.
ONE_RANK_IN_TROUBLE = """
import signal, sys, torch, edet, edet.engine.training
from edet.engine.devices import process_group
from edet.engine.loop import Loop
from edet.models.rcnn.faster_rcnn import FasterRcnn
loss = FasterRcnn.loss
def troubled(self, batch, progress):
    step = round(progress * 40) if torch.distributed.get_rank() else None
    if step == 1:
        signal.raise_signal(signal.SIGTERM)
    terms = loss(self, batch, progress)
    return {**terms, "box": terms["box"] * (torch.nan if step == 3 else 1)}
FasterRcnn.loss = troubled
validate, first = Loop._validate, iter([True])
def signalled(self):
    if next(first, False) and not torch.distributed.get_rank():
        signal.raise_signal(signal.SIGTERM)
    validate(self)
Loop._validate = signalled
with process_group(torch.device("cpu")):
    for _ in range(3):
        try:
            edet.train(sys.argv[1], ["train.steps=40", *sys.argv[3:]], sys.argv[2])
        except edet.EdetError as error:
            print(error, flush=True)
"""


def test_all_ranks_stop_at_once_for_one_ranks_signal_or_nan(experiment, tmp_path):
    (tmp_path / "job.py").write_text(ONE_RANK_IN_TROUBLE)
    overrides = ["runtime.log_every=5", "train.evaluations=13", "data.test=[]"]
    done = torchrun(2, tmp_path / "job.py", experiment, tmp_path / "run", *overrides)
    for message in ("saved at step 2 of 40", "saved at step 3 of 40", "'box' is nan at step 4"):
        assert done.stdout.count(message) == 2, done.stderr
    assert Run.open(tmp_path / "run").load_checkpoint()["steps_done"] == 3


def test_loader_workers_do_not_outlive_an_error(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingStream, "batches", lambda *_: 1 / 0)
    before = multiprocessing.active_children()
    with pytest.raises(ZeroDivisionError) as kept:  # its traceback holds the loader
        edet.train(experiment, ["runtime.workers=1"], tmp_path)
    assert kept.traceback and multiprocessing.active_children() == before


@pytest.mark.parametrize("step", [3, 6], ids=["midway", "last"])
def test_a_signal_cuts_a_validation_short_and_resuming_makes_it_up(experiment, run, tmp_path, step):
    validate = Loop._validate

    def signalled(self):
        if self.learner.steps_done == step:
            signal.raise_signal(signal.SIGTERM)
            validate(self)
            pytest.fail("the validation went on")
        validate(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(edet.EdetError, match=f"saved at step {step} of 6"):
        patch.setattr(Loop, "_validate", signalled)
        edet.train(experiment, ["data.test=[]"], tmp_path)
    resumed, whole = Run.open(edet.train(experiment, ["data.test=[]"], tmp_path)), Run.open(run)
    torch.testing.assert_close(resumed.load_checkpoint(), whole.load_checkpoint(), atol=0, rtol=0)
    tag = f"{whole.config.data.val[0]}/mAP_K"
    assert logged(tmp_path, tag) == logged(run, tag) and len(logged(run, tag)) == 2


def test_checkpoints_that_are_older_cut_or_something_else(experiment, run, tmp_path):
    copy = Run.open(shutil.copytree(run, tmp_path / "run"))
    state, file = copy.load_checkpoint(), copy.folder / "checkpoint.pt"
    copy.weights_path().unlink()
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(edet.EdetError, match=r"checkpoint\.pt is damaged"):
        edet.train(experiment, out=copy.folder)
    copy.save_checkpoint(state["model"])
    with pytest.raises(edet.EdetError, match="does not fit its configuration"):
        edet.train(experiment, out=copy.folder)
    del state["validation_due"]  # as up to 0.3
    copy.save_checkpoint(state)
    edet.train(experiment, ["data.test=[]"], copy.folder)
    assert copy.weights_path().read_bytes() == (run / "weights.safetensors").read_bytes()


def test_a_run_is_not_calibrated_while_it_trains(run, tmp_path):
    copy = Run.open(shutil.copytree(run, tmp_path / "run"))
    with copy.claimed(), pytest.raises(edet.EdetError, match="Another command is training"):
        edet.calibrate(copy.folder, best=True)


def test_a_disk_with_no_room_names_the_file_and_keeps_the_last_checkpoint(experiment, tmp_path, monkeypatch, capsys):
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), Run.save_checkpoint

    def save_with_no_room(self, state):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]) if state["steps_done"] > 2 else limits)
        try:
            save(self, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(Run, "save_checkpoint", save_with_no_room)
    assert main(["train", str(experiment), "--out", str(tmp_path / "run")]) == 1
    assert f"is unchanged: '{tmp_path / 'run/checkpoint.pt'}'" in capsys.readouterr().err
    assert Run.open(tmp_path / "run").load_checkpoint()["steps_done"] == 2 and not list(tmp_path.glob("run/.*partial"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_strangers_files_run_no_code(experiment, run, tmp_path, capsys):
    copy, sprung = shutil.copytree(run, tmp_path / "run"), tmp_path / "sprung"
    (copy / "weights.safetensors").unlink()
    torch.save(Trap(sprung), copy / "checkpoint.pt")
    (tmp_path / "trap.yaml").write_text(yaml.dump({"description": Trap(sprung)}))
    assert main(["train", str(experiment), "--out", str(copy)]) == main(["show", str(tmp_path / "trap.yaml")]) == 1
    errors = capsys.readouterr().err
    assert "is no checkpoint" in errors and "not valid YAML" in errors and not sprung.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 5}\ntrain: {batch_size: 2}", "line 2: 'train' is given twice"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "200,000 values"),
        ("a: &a [*a]", "not valid YAML"),
        ("seed: 2027-13-45", "not valid YAML"),
        ("#" * 2_000_000, "above 1 MB"),
    ],
    ids=["repeated", "aliases", "endless", "date", "large"],
)
def test_bad_yaml_is_refused(text, message, tmp_path, capsys):
    (tmp_path / "bad.yaml").write_text(text)
    assert main(["show", str(tmp_path / "bad.yaml")]) == 1 and message in capsys.readouterr().err


def test_data_past_the_limits_is_refused_by_name(tmp_path, capsys):
    spec, labels = write_coco(tmp_path, 1), tmp_path / "labels.json"
    content = json.loads(labels.read_text())

    def refusal():
        assert main(["data", "check", spec]) == 1
        return capsys.readouterr().err

    labels.write_text(json.dumps({**content, "annotations": content["annotations"] * 5000}))
    assert "(image 0.png): 10,000 boxes" in refusal()
    labels.write_text(json.dumps(content))
    Image.new("1", (14_000, 14_000)).save(tmp_path / "0.png")
    assert "0.png: Image size (196000000 pixels) exceeds limit" in refusal()
    labels.write_text("[" * 100_000)
    assert "labels.json is not a valid COCO label file" in refusal()
    os.truncate(labels, 9 * 10**9)  # a hole, which takes no room
    assert "above 8,000 MB" in refusal()
