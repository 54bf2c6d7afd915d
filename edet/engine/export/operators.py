"""ONNX forms of the operators that PyTorch's exporter has none for."""

from typing import Any

import torch
from onnx import TensorProto, helper
from onnxscript import opset18

import edet.ops.boxes  # noqa: F401 (it registers the NMS operator)

OPSET = 18
op: Any = opset18  # its own annotations refuse one operator's result as another's input

_DIGAMMA_SHIFT = 6


def _nms_survivors(boxes: Any, scores: Any, candidate: Any, groups: Any, iou_threshold: float) -> Any:
    """Groups are moved apart, so that one call serves them all."""
    spacing = op.Add(op.ReduceMax(boxes, _ints(1, 2)), _float(1))
    apart = op.Add(boxes, op.Mul(op.Unsqueeze(op.Cast(groups, to=TensorProto.FLOAT), _ints(1)), spacing))
    ranked = op.Unsqueeze(op.Where(candidate, scores, _float(-2e30)), _ints(1))
    kept = op.NonMaxSuppression(apart, ranked, op.Shape(groups), _float(iou_threshold), _float(-1e30))
    places = op.Gather(kept, _ints(0, 2), axis=1)  # of image, class and box
    one, zero = (helper.make_tensor("value", TensorProto.INT32, [1], [value]) for value in (1, 0))
    marks = op.ConstantOfShape(op.Shape(kept, end=1), value=one)
    return op.Cast(op.ScatterND(op.ConstantOfShape(op.Shape(scores), value=zero), places, marks), to=TensorProto.BOOL)


def _digamma(x: Any) -> Any:
    """For x ≥ 1: ψ(x) = ψ(x + 1) − 1 / x, up to where the asymptotic series holds in float32."""
    r = op.Reciprocal(op.Add(x, _float(_DIGAMMA_SHIFT)))
    tail = [
        op.Mul(op.Pow(r, _float(power)), _float(factor)) for power, factor in ((1, 1 / 2), (2, 1 / 12), (4, -1 / 120))
    ]
    steps = [op.Reciprocal(op.Add(x, _float(step))) for step in range(_DIGAMMA_SHIFT)]
    return op.Neg(op.Sum(op.Log(r), *tail, *steps))


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _float(value: float) -> Any:
    return op.Constant(value_float=float(value))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.edet.nms_survivors.default: _nms_survivors,
    torch.ops.aten.digamma.default: _digamma,
    # TopK, which is what the exporter makes of a plain sort, is stable by its specification.
    torch.ops.aten.sort.stable: lambda x, stable=True, dim=-1, descending=False: op.TopK(
        x, op.Gather(op.Shape(x), _ints(dim)), axis=dim, largest=descending
    ),
}
