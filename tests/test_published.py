"""Published weights as a run and as a starting point, and E-DETR from labels to pictures on a tiny KITTI."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import kitti_line, noise, write_kitti, write_official_coco
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from peers import save_peer
from PIL import Image
from pycocotools.coco import COCO
from transformers.image_transforms import get_size_with_aspect_ratio

import edet
from edet.cli import main
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.engine import sources
from edet.engine.run import Run
from edet.engine.scoring import score_files
from edet.errors import EdetError
from edet.report.drawing import INTERVAL_COLOUR, MEAN_COLOUR

SMALL = ["input.train_short_sides=[32,64]", "input.test_short_side=64", "train.steps=2", "train.batch_size=2"]
LINES = [
    kitti_line("Car", (5, 5, 60.5, 55)),
    kitti_line("Van", (70, 5, 100, 40)),
    kitti_line("cyclist", (100, 10, 120, 58), occlusion=1),
    kitti_line("DontCare", (0, 0, 20, 9), -1, -1),
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    for kind in ("detr", "deformable", "deformable_two_stage", "rt_basic"):
        save_peer(kind, folder / kind)
    return folder


@pytest.fixture(autouse=True)
def kitti(data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_kitti(data_root, "train", {"000000": LINES, "000001": [], "000002": LINES[:1]})
    return write_kitti(data_root, "val", {"000003": LINES, "000004": LINES[1:]})


def edited(source, folder, change):
    shutil.copytree(source, folder)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def test_kitti_reads_png_and_jpeg_frames_and_trains_on_its_three_classes_only(kitti):
    (split,) = read_checked(Catalog(), ["kitti:train"])
    assert [(r.image.suffix, r.width, r.height) for r in split.records] == [
        (".png", 130, 60),
        (".jpg", 131, 60),
        (".png", 132, 60),
    ]
    first = split.records[0]
    assert first.boxes.tolist() == [[5, 5, 60.5, 55], [100, 10, 120, 58]] and first.labels.tolist() == [0, 2]
    (kitti / "training/label_2/000001.txt").write_text(kitti_line("Car", (5, 5, 600, 55)))
    with pytest.raises(EdetError, match=r"000001\.txt.*outside the 131×60 image"):
        read_checked(Catalog(), ["kitti:train"])
    (kitti / "training/image_2/000002.png").unlink()
    with pytest.raises(EdetError, match=r"1 of 3 images are missing.*edet data download kitti:train"):
        read_checked(Catalog(), ["kitti:train"])


@pytest.mark.parametrize(
    ("experiment", "kind"),
    [
        *(("detr_kitti", "detr"), ("edetr_kitti", "detr"), ("deformable_kitti", "deformable")),
        *(("edetr_deformable_kitti", "deformable_two_stage"), ("rt_kitti", "rt_basic"), ("edetr_rt_kitti", "rt_basic")),
    ],
)
def test_each_experiment_takes_its_architecture_from_the_weights_and_then_stands_alone(
    experiment, kind, published, tmp_path
):
    weights = shutil.copytree(published / kind, tmp_path / "weights")
    overrides = [*SMALL, f"model.weights={weights}"]
    run = edet.train(experiment, overrides)
    shutil.rmtree(weights)
    assert Run.open(run).config.model.width == 64 and Run.open(run).classes == ("Car", "Pedestrian", "Cyclist")
    assert edet.train(experiment, overrides) == run
    (found,) = edet.load(run).predict(noise(130, 60))
    assert (found.box_spread is not None) == experiment.startswith("edetr") and found.epistemic.gt(0).any()


def test_edetr_from_training_to_result_files_and_pictures(published, kitti, tmp_path, capsys):
    overrides = [*SMALL, f"model.weights={published / 'detr'}", "data.val=kitti:val", "data.train=kitti:train"]
    run = edet.train("edetr_kitti_small", [*overrides, "data.test=kitti:val"])
    saved = json.loads((run / "eval/kitti-val/metrics.json").read_text())
    assert {"Car/easy", "Cyclist/hard", "AP", "AP50", "D-ECE", "LaECE", "LRP", "box_coverage"} <= saved.keys()
    again = score_files(run / "eval/kitti-val/detections", ["kitti:val"])[0].metrics
    assert again == pytest.approx({**saved, "box_coverage": None}, abs=1e-4) and (run / "best.safetensors").exists()

    assert main(["eval", str(run), "--thresholds-from", "kitti:train"]) == 0
    assert "best threshold on kitti:train" in capsys.readouterr().out
    assert main(["eval", str(run), "--thresholds-from", "kitti:val"]) == 1
    assert "shares 2 images" in capsys.readouterr().err

    Image.new("RGB", (600, 200)).save("black.png")
    assert main(["predict", str(run), "black.png", "--out", "found", "--min-score", "0"]) == 0
    first = json.loads((tmp_path / "found/detections.json").read_text())[0]["detections"][0]
    assert (
        np.less(first["box_interval"]["low"], first["box"]).all()
        and np.less(first["box"], first["box_interval"]["high"]).all()
    )
    assert min(*first["box_aleatoric"], *first["box_epistemic"], first["aleatoric"], first["uncertainty"]) > 0
    pixels = np.array(Image.open("found/pictures/black.png.jpg")).reshape(-1, 3).astype(int)
    assert all(np.abs(pixels - colour).sum(1).min() < 60 for colour in (MEAN_COLOUR, INTERVAL_COLOUR))

    # The same pixels reach the model, so everything scales with the image: lengths once, and variances twice.
    small, large = edet.load(run).predict([Image.new("RGB", size, "grey") for size in ((208, 64), (416, 192))])
    factors = torch.tensor([2.0, 3, 2, 3])
    torch.testing.assert_close(
        large.box_interval(0.8), tuple(bound * factors for bound in small.box_interval(0.8)), atol=1e-3, rtol=1e-5
    )
    torch.testing.assert_close(large.box_aleatoric, small.box_aleatoric * factors**2)
    assert (small.box_interval(0.5)[1] < small.box_interval(0.99)[1]).all()

    # An earlier run is a starting point too, here for the original heads.
    assert edet.train("detr_kitti", [*SMALL, f"model.weights={run}", "data.test=[]"]).exists()


def test_a_frozen_encoders_run_resumes_to_the_same_weights(published, monkeypatch):
    overrides = [*SMALL, "train.steps=5", f"model.weights={published / 'detr'}", "runtime.checkpoint_every=2"]
    overrides += ["data={train: kitti:train, val: [], test: []}"]
    whole, save = edet.train("edetr_kitti_small", overrides, "whole"), Run.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "save_checkpoint", lambda *arguments: (save(*arguments), 1 / 0))
        edet.train("edetr_kitti_small", overrides, "broken")
    resumed = edet.train("edetr_kitti_small", overrides, "broken")
    torch.testing.assert_close(Run.open(resumed).load_weights(), Run.open(whole).load_weights(), atol=0, rtol=0)


def test_the_backbone_learns_at_a_tenth_of_the_rate(published):
    overrides = [*SMALL, "train.steps=1", f"model.weights={published / 'deformable'}", "data.test=[]"]
    after, before = (
        Run.open(edet.train("deformable_kitti", overrides)).load_weights(),
        edet.load(published / "deformable"),
    )
    # Adam's first step moves a weight by the learning rate.
    rates = {"backbone.trunk.layer4.0.conv1.weight": 2e-5, "decoder.0.attention.offsets.bias": 2e-5, "queries": 2e-4}
    moved = {
        key: (after[key] - before.model.state_dict()[key]).abs().max().item()
        for key in [*rates, "backbone.trunk.layer1.0.conv1.weight"]
    }
    assert moved == pytest.approx({**rates, "backbone.trunk.layer1.0.conv1.weight": 0}, rel=0.02)


def test_published_weights_score_on_coco_and_save_its_result_format(published, data_root, tmp_path):
    write_official_coco(data_root, "val2017", {7: [("person", [1, 1, 40, 40], 0)], 3: [("zebra", [5, 5, 9, 9], 0)]})
    folder = shutil.copytree(published / "deformable", tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"size": 64, "max_size": 80}')
    metrics = edet.evaluate(folder, "coco:val2017")["coco:val2017"]
    results = tmp_path / "runs/published/model/eval/coco-val2017/detections.json"
    assert metrics["AP50/zebra"] == 0 and metrics["AP50/couch"] is None and len(list(folder.iterdir())) == 3
    truth = COCO(data_root / "coco/annotations/instances_val2017.json")
    truth.dataset["info"] = {}
    assert {(found["image_id"], found["category_id"]) for found in truth.loadRes(str(results)).anns.values()} == {
        (7, 1),
        (3, 1),
    }
    assert score_files(results, ["coco:val2017"])[0].metrics["AP"] == pytest.approx(metrics["AP"])

    entry = {"image_id": 7, "category_id": 1, "bbox": [1, 1, 40, 40], "score": 0.9}
    for content, expected in (([], 0), ([entry, {**entry, "image_id": 99}], 50)):
        results.write_text(json.dumps(content))
        assert score_files(results, ["coco:val2017"])[0].metrics["AP"] == pytest.approx(expected)
    for content, message in (
        ({"annotations": []}, "a list of detections"),
        ([{**entry, "category_id": 0}], "category_id 0"),
        ([{**entry, "image_id": 8}], "outside coco:val2017"),
        ([{**entry, "bbox": [1, 1, 40]}], "x, y, width, height"),
        ([{"image_id": 7}], "'category_id' is missing"),
    ):
        results.write_text(json.dumps(content))
        with pytest.raises(EdetError, match=message):
            score_files(results, ["coco:val2017"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.decoder.layers.1.fc1.bias"), "decoder.1.expand.bias"),
        (lambda tensors: tensors.pop("class_labels_classifier.bias"), "layers.0.bias"),
        (lambda tensors: tensors.pop("model.backbone.conv_encoder.model.layer1.0.bn1.running_var"), "conv1.scale"),
        (lambda tensors: tensors.update({"mask_head.weight": torch.ones(2)}), "mask_head.weight"),
    ],
)
def test_loading_is_strict(change, message, published, tmp_path):
    folder = edited(published / "detr", tmp_path / "edited", change)
    with pytest.raises(EdetError, match=message):
        edet.load(folder)
    with pytest.raises(EdetError, match=message):
        edet.train("edetr_kitti", [*SMALL, f"model.weights={folder}"])


def test_older_files_that_repeat_shared_heads_load_the_same(published, tmp_path):
    def repeat(tensors):
        for key in [key for key in tensors if key.startswith(("class_embed.0", "bbox_embed.0"))]:
            tensors.update({key.replace("embed.0", f"embed.{layer}"): tensors[key].clone() for layer in (1, 2)})

    folder = edited(published / "deformable", tmp_path / "old", repeat)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(*(edet.load(path).model.state_dict() for path in (folder, published / "deformable")))
    torch.save({**tensors, "class_embed.2.bias": torch.ones(4)}, folder / "pytorch_model.bin")
    with pytest.raises(EdetError, match="differs from another copy"):
        edet.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "yolos"}, "model_type is 'yolos'"),
        ({"activation_function": "gelu"}, "activation_function is 'gelu'"),
        ({"backbone_config": None, "backbone": "hf-hub:someone/else"}, "plain name"),
    ],
)
def test_a_model_that_edet_would_compute_differently_is_refused(change, message, published, tmp_path):
    path = shutil.copytree(published / "detr", tmp_path / "other") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(EdetError, match=message):
        edet.load(path.parent)


def test_weights_that_cannot_be_had_or_do_not_fit_stop_the_training(published, tmp_path, monkeypatch):
    def offline(*_):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(sources, "hf_hub_download", offline)
    with pytest.raises(EdetError, match=r"PekingU/rtdetr_r50vd.*no connection"):
        edet.train("edetr_rt_kitti", SMALL)
    with pytest.raises(EdetError, match="is a detr, and this experiment trains a rt_detr"):
        edet.train("edetr_rt_kitti", [*SMALL, f"model.weights={published / 'detr'}"])
    with pytest.raises(EdetError, match="is a detr, and this experiment trains a rt_detr"):
        edet.train("edetr_kitti", [*SMALL, f"model.weights={published / 'detr'}", "model.detector=rt_detr"])
    with pytest.raises(EdetError, match=r"needs model\.attention_heads=4"):
        edet.train("edetr_kitti", [*SMALL, f"model.weights={published / 'detr'}", "model.attention_heads=8"])
    assert not (tmp_path / "runs").exists()
    with pytest.raises(EdetError, match="another architecture"):
        edet.train("edetr_kitti", [*SMALL, f"model.weights={published / 'detr'}", "model.queries=5"])
    with pytest.raises(EdetError, match="not a run folder"):  # a mistyped run, not a hub id
        edet.load("runs/edetr_kiti")


def test_a_cached_model_loads_offline_though_it_lacks_optional_files(published, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--someone--detr", "0" * 40
    snapshot = shutil.copytree(published / "detr", repository / "snapshots" / commit)
    torch.save(safetensors.torch.load_file(snapshot / "model.safetensors"), snapshot / "pytorch_model.bin")
    (snapshot / "model.safetensors").unlink()
    for path in ("refs/main", f".no_exist/{commit}/model.safetensors", f".no_exist/{commit}/preprocessor_config.json"):
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert edet.load("someone/detr").classes[3] == "car"


@pytest.mark.parametrize("size", [(427, 640), (640, 426), (375, 1242), (500, 500), (333, 500), (480, 640)])
def test_published_models_get_the_image_size_that_transformers_gives_them(size, published):
    settings = sources.open_source(published / "detr").config.input
    resized = settings.resized(*size, settings.test_short_side)
    assert resized == settings.canvas([resized]) == get_size_with_aspect_ratio(size, 800, 1333)


def test_the_published_detr_matches_transformers_on_a_photograph(real_data):
    from transformers import DetrForObjectDetection, DetrImageProcessor

    name = "facebook/detr-resnet-50"
    image = Image.open(min((real_data / "original/coco/val2017").iterdir())).convert("RGB").resize((426, 320))
    (found,) = edet.load(name, "cpu", overrides=["input.test_short_side=320", "runtime.precision=fp32"]).predict(image)
    processor = DetrImageProcessor(do_resize=False)
    with torch.no_grad():
        outputs = DetrForObjectDetection.from_pretrained(name)(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [(320, 426)])
    order, found = expected["scores"].argsort(descending=True), found[found.scores > 0.5]
    assert len(order) > 0 and found.labels.tolist() == expected["labels"][order].tolist()
    torch.testing.assert_close(found.scores, expected["scores"][order], atol=1e-4, rtol=0)
    inside = expected["boxes"][order].clamp(min=0).minimum(torch.tensor([426, 320] * 2))
    torch.testing.assert_close(found.boxes, inside, atol=426e-4, rtol=0)
