"""`edet export`: a predictor as one ONNX graph, from whole images of any size and number to final detections."""

import json
import logging
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edet.engine.export.operators import OPSET, TRANSLATIONS
from edet.engine.export.resizing import CORE_INPUTS, resizing_model
from edet.engine.predictor import Predictor, rescaled
from edet.evidential.special import student_t_bound
from edet.files import atomic, require_suffix
from edet.labels import UNKNOWN
from edet.structures import Batch, BoxSpread, Detections, Totals, edge_level

log = logging.getLogger(__name__)

_QUANTILE_DEGREE = 10


def export(predictor: Predictor, out: Path, level: float) -> None:
    """`level` is that of the box intervals. docs/export.md gives the inputs and outputs."""
    require_suffix(out, ".onnx")
    settings, core = predictor.config.input, _Core(predictor, level).eval()
    size = settings.resized(480, 640, settings.test_short_side)
    # Sides of one cell would be taken for constants, at any stride.
    canvas = settings.canvas([size] if settings.aspect_ratio else [(max(size[0], 256), max(size[1], 320))])
    example = torch.zeros(3, 3, *canvas, dtype=torch.uint8), torch.tensor(size), torch.tensor(size)
    with torch.no_grad():
        names = list(core(*example))
        free = torch.export.Dim.DYNAMIC
        free_axes = dict.fromkeys((0,) if settings.aspect_ratio else (0, 2, 3), free)
        log.info("Tracing the model, which can take a few minutes.")
        traced = torch.export.export(core, example, dynamic_shapes=(free_axes, None, None))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        traced,
        input_names=CORE_INPUTS,
        output_names=names,
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert program is not None
    body = program.model_proto
    for node in body.graph.node:  # stack traces, with this machine's paths in them
        del node.metadata_props[:]
    model = onnx.compose.merge_models(
        resizing_model(settings, body), body, [(f"in/{name}", name) for name in CORE_INPUTS], producer_name="edet"
    )
    for output in model.graph.output:
        for axis, name in zip(output.type.tensor_type.shape.dim, ("batch", "detections"), strict=False):
            axis.dim_param = name
    facts = {
        "classes": json.dumps(predictor.classes),
        "calibrated": json.dumps(predictor.stored is not None),
        "level": str(level),
    }
    onnx.helper.set_model_props(model, facts)
    with atomic(out) as scratch:
        onnx.save(model, scratch, format="protobuf")
    log.info("Wrote %s, with the outputs %s.", out, ", ".join(names))


class _Core(nn.Module):
    def __init__(self, predictor: Predictor, level: float) -> None:
        super().__init__()
        self.model, self.level = predictor.model, level
        self.calibration = None if predictor.stored is None else predictor.stored.calibration
        # ONNX has no Student-t quantile, but its logarithm is nearly a line in 1 / degrees of freedom, which is < ½.
        inverse = np.linspace(1e-6, 0.5, 200)
        quantiles = student_t_bound(torch.tensor(1 / inverse), edge_level(level)).log().numpy()
        self.quantile_polynomial = np.polyfit(inverse, quantiles, _QUANTILE_DEGREE).tolist()

    def forward(self, canvas: Tensor, resized: Tensor, original: Tensor) -> dict[str, Tensor]:
        """canvas uint8 [B, 3, H, W]; the images' height and width [2] on it, and as they came."""
        sizes = resized.expand(canvas.shape[0], 2)
        nothing = sizes[:, :0]
        batch = Batch(
            canvas,
            sizes,
            nothing[..., None].expand(-1, -1, 4).float(),
            nothing,
            nothing.bool(),
            nothing,
            Totals(0, 0, 0),
            True,
            (),
        )
        found, reported = self.model.detect(batch)
        found = rescaled(found, resized, original)
        if self.calibration is not None:
            found, reported = self.calibration.apply(found, reported)
        order = reported.int().argsort(dim=1, descending=True, stable=True)
        count, found, reported = reported.sum(1), found.take(order), reported.gather(1, order)
        return {"count": count} | {
            name: torch.where(
                reported.view(*reported.shape, *[1] * (values.ndim - 2)), values, UNKNOWN if name == "labels" else 0
            )
            for name, values in self._columns(found).items()
        }

    def _columns(self, found: Detections) -> dict[str, Tensor]:
        names = ["boxes", "scores", "labels", "uncertainty", "aleatoric", "epistemic"]
        names += ["box_aleatoric", "box_epistemic"] * (found.box_spread is not None)
        columns = {name: getattr(found, name) for name in names}
        if found.box_conformal is not None:
            reach = found.edge_reach(self.level)
        elif found.box_spread is not None:
            reach = self._student_t_reach(found.box_spread)
        else:
            return columns
        return columns | {"box_low": found.boxes - reach, "box_high": found.boxes + reach}

    def _student_t_reach(self, spread: BoxSpread) -> Tensor:
        log_quantile = torch.zeros_like(spread.scale)
        for coefficient in self.quantile_polynomial:
            log_quantile = log_quantile / spread.degrees_of_freedom + coefficient
        return spread.edge_scale(log_quantile.exp())
