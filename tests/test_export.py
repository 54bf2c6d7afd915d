"""onnxruntime against PyTorch, on images of other sizes and numbers than were traced."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import DETRS, EVIDENTIAL, ROOT, TINY, noise
from hypothesis import given
from hypothesis import strategies as st

from edet.calibration.fitted import Calibration
from edet.cli import main
from edet.config import Config
from edet.data.transforms import InputConfig, collate, make_sample
from edet.engine.export import export
from edet.engine.export.resizing import resizing_model
from edet.engine.predictor import Predictor
from edet.engine.stored_calibration import StoredCalibration

PLUS = {
    "head": {"name": "prototype", "least_likeness": -1, "novelty_power": 0.5},
    "box_head": {"name": "nig"},
    "discriminant": {"ramp": [-0.5, 0.5]},
    "postprocess": {"objectness_power": 0.25, "weigh_neighbours": True},
}
CASES = {
    "rcnn": ({**TINY["model"], **PLUS}, {}, True),
    "detr": (
        {**DETRS["detr"], **EVIDENTIAL, "head": {"name": "beta", "undo_weight": True}},
        {"bucket": 1, "round_down": True},
        False,
    ),
    "deformable": ({**DETRS["deformable_two_stage"], "decoder_layers": 1}, {"bucket": 1}, True),
    "rt": ({**DETRS["rt"], **EVIDENTIAL, "decoder_layers": 1}, {"aspect_ratio": 1.5}, True),
}


def untrained_predictor(model, resizing, calibrated):
    config = Config.model_validate(
        {**TINY, "model": model, "input": TINY["input"] | resizing, "data": {"train": "shapes:train"}}
    )
    detector = config.model.build(("a", "b", "c")).eval().requires_grad_(False)
    for parameter in detector.parameters():  # layers that start at zero would hide their mistakes
        parameter += 0.05 * torch.randn_like(parameter)
    if (discriminant := getattr(detector, "discriminant", None)) is not None:
        discriminant.fit([(torch.randn(90, len(discriminant.centre)) / 10, torch.arange(90) % 3)])
    predictor = Predictor(detector, config, torch.device("cpu"))
    if not calibrated:
        return predictor
    (found,) = predictor.predict(noise(90, 60))
    fit = Calibration(
        flag_rate=0.1,
        uncertainty_threshold=found.uncertainty.quantile(0.7).item() * 0.999,
        score_map=((0, 0), (0.1, 0.4), (1, 0.9)),
        intervals="spread",
        box_errors=tuple(range(20)),
    )
    # With its thresholds kept, so that one export covers them and the calibration.
    return Predictor(detector, config, predictor.device, StoredCalibration.of(fit, config, "held out", set()))


def assert_agree(session, predictor, images, level):
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"images": np.stack(images)}), strict=True))
    for row, (found, count) in enumerate(zip(predictor.predict(images), outputs.pop("count"), strict=True)):
        expected = {name: getattr(found, name, None) for name in outputs}
        expected["box_low"], expected["box_high"] = found.box_interval(level)
        actual = {name: torch.from_numpy(values[row, :count]) for name, values in outputs.items()}
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=2e-3)
        assert count > 0 and not outputs["scores"][row, count:].any()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_onnxruntime_gives_pytorchs_detections(name, tmp_path, monkeypatch, capsys):
    predictor = untrained_predictor(*CASES[name])
    export(predictor, tmp_path / "model.onnx", level=0.8)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "c"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    # Sizes that resize with no rounding: one grey level would reorder an untrained model's near ties.
    stretched = predictor.config.input.aspect_ratio
    for count, size in ((1, (96, 64)), (2, (48, 32))) if stretched else ((1, (90, 64)), (5, (34, 96)), (2, (32, 32))):
        assert_agree(session, predictor, [np.array(noise(*size, seed)) for seed in range(count)], 0.8)

    monkeypatch.chdir(tmp_path)  # and the page's example runs
    noise(96, 64).save("street.jpg")
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[0], {})
    assert capsys.readouterr().out.split()[0] == predictor.predict("street.jpg")[0].names[0]


@given(st.integers(1, 300), st.integers(1, 300), st.booleans(), st.sampled_from([None, 3.25]))
def test_the_graph_resizes_as_pillow_does_within_one_grey_level(width, height, round_down, aspect_ratio):
    config = InputConfig(**TINY["input"], round_down=round_down, aspect_ratio=aspect_ratio)
    versions = onnx.helper.make_model_gen_version(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)])
    session = onnxruntime.InferenceSession(resizing_model(config, versions).SerializeToString())
    image, size = noise(width, height), config.resized(height, width, config.test_short_side)
    canvas, resized, _ = session.run(None, {"images": np.array(image)[None]})
    expected = collate([make_sample(image, size)], config.canvas([size])).images
    assert tuple(resized) == size
    torch.testing.assert_close(torch.from_numpy(canvas).int(), expected.int(), atol=1, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--out", "weights.safetensors"], "ends in .onnx"), (["--level", "90"], "such as 0.9")]
)
def test_bad_arguments_are_refused(run, arguments, message, capsys):
    assert main(["export", str(run), *arguments]) == 1 and message in capsys.readouterr().err
