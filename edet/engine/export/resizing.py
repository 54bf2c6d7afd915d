"""`InputConfig`'s resizing and padding as an ONNX graph. Tracing cannot give it, as its output's shape is computed."""

import onnx

from edet.data.transforms import InputConfig

CORE_INPUTS = ["canvas", "resized", "original"]

_FLOAT64, _INT64 = onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64


def resizing_model(config: InputConfig, like: onnx.ModelProto) -> onnx.ModelProto:
    """From `images` to the `CORE_INPUTS`, each under in/. It takes its versions from the model that it will join."""
    graph = onnx.parser.parse_graph(f"""
        resizing (uint8[batch, height, width, 3] images)
            => (uint8[batch, 3, ?, ?] canvas, int64[2] resized, int64[2] original)
        <int64 bucket = {{{config.bucket}}}, int64[2] axes = {{2, 3}}, int64[2] before = {{0, 0}}> {{
            original = Shape <start = 1, end = 3> (images)
            {_resized_size(config)}
            planes = Transpose <perm = [0, 3, 1, 2]> (images)
            leading = Shape <end = 2> (planes)
            shape = Concat <axis = 0> (leading, resized)
            pixels = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (planes, , , shape)
            negated = Neg (resized)
            after = Mod (negated, bucket)
            pads = Concat <axis = 0> (before, after)
            canvas = Pad (pixels, pads, , axes)
        }}""")
    graph = onnx.compose.add_prefix_graph(graph, "in/", rename_inputs=False)
    return onnx.helper.make_model(graph, ir_version=like.ir_version, opset_imports=like.opset_import)


def _resized_size(config: InputConfig) -> str:
    if config.aspect_ratio:
        return f"resized = Constant <value_ints = {list(config.resized(1, 1, config.test_short_side))}> ()"
    return f"""
        short_side = Constant <value = double {{{config.test_short_side}}}> ()
        long_side = Constant <value = double {{{config.max_long_side}}}> ()
        half = Constant <value = double {{0.5}}> ()
        long_nudge = Constant <value = double {{{config.long_side_nudge:f}}}> ()
        one = Constant <value_int = 1> ()
        sides = Cast <to = {_FLOAT64}> (original)
        shorter = ReduceMin (sides)
        longer = ReduceMax (sides)
        by_shorter = Div (short_side, shorter)
        by_longer = Div (long_side, longer)
        scale = Min (by_shorter, by_longer)
        exact = Mul (sides, scale)
        is_longer = Greater (sides, shorter)
        nudges = Where (is_longer, long_nudge, half)
        nudged = Add (exact, nudges)
        whole = Cast <to = {_INT64}> (nudged)
        resized = Max (whole, one)
    """
