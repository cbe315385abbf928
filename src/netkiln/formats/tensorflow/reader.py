"""From the converter's ONNX to a Model."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from netkiln.errors import ModelError, UnknownNameError, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.formats.evidence.ultralytics import card_from_metadata, tensorflow_metadata
from netkiln.formats.labels import with_labels_beside
from netkiln.formats.onnx import from_proto
from netkiln.formats.tensorflow.conversion import convert
from netkiln.formats.tensorflow.exchange import UNNAMED, Conversion, is_channels_last
from netkiln.formats.tensorflow.layout import make_channels_first
from netkiln.formats.tensorflow.locate import request_for
from netkiln.formats.tensorflow.names import move_names_off_transposes, restore_names
from netkiln.keywords import Keyword, spelled
from netkiln.model import Card, Model
from netkiln.model.graph import Array, dtype_of, name_of, shape_of
from netkiln.model.integer import ROUNDING, Rounding
from netkiln.ops.evaluate import open_session
from netkiln.passes.cut import card_of_part, cut
from netkiln.passes.editor import remove_dead
from netkiln.passes.integer.rewriter import Rewriter, shift_to_unsigned
from netkiln.passes.size import FIXED_SIZE, set_size

# Of the largest output. ONNX Runtime rounds integers otherwise than TFLite, which builds up over the layers.
_TOLERANCE, _INTEGER_TOLERANCE = 1e-2, 0.25
# Scores near zero have an absolute error, not a relative one.
_SMALLEST_SCALE = 1e-4
# An ArgMax near a tie may fall either way.
_SHARE_OF_TIES = 0.01
# On noise, rounded scores and the last of the best k tie often. Of a few choices, all may then differ.
_SHARE_OF_CHOICES, _FEW_CHOICES = 0.25, 10


def read(path: Path, options: ReadOptions) -> Model:
    try:
        return _read(path, options)
    except UnknownNameError:
        # The source does not know the names that loading makes, so those are cut at afterwards.
        if not any(re.search(r"\.[a-z_]+(_\d+)?$", name) for name in (*options.inputs, *options.outputs)):
            raise
    return cut(_read(path, dataclasses.replace(options, inputs=(), outputs=())), options.inputs, options.outputs)


def _read(path: Path, options: ReadOptions) -> Model:
    request = request_for(path, options)
    conversion, origin = convert(request), str(path)
    for line in conversion.warnings:
        warn(f"{origin}: {spelled(line)}")
    folder = Path(request.path).absolute().parent
    name = folder.name if Path(request.path).name == "saved_model.pb" else path.stem.removesuffix(".ckpt")
    model = from_proto(_with_nchw_inputs(conversion), ReadOptions(), origin, name)
    graph = model.graph
    move_names_off_transposes(graph)
    make_channels_first(graph)
    # ONNX Runtime's optimiser rejects a Reshape or Transpose that reads signed activations and is not requantized.
    shift_to_unsigned(Rewriter(graph, "fixed"))
    remove_dead(graph)
    if request.kind == "tflite":
        _set_rounding(graph, options.dialect or "tflite")
    elif options.dialect:
        warn(f"{Keyword('dialect', options.dialect)} does not apply to {path}, and is ignored")
    restore_names(graph, list(conversion.inputs), list(conversion.outputs))
    # tf2onnx's own shape arithmetic only copies the batch and the channels.
    graph.metadata_props.pop(FIXED_SIZE, None)
    if conversion.fixed_size:
        graph.metadata_props[FIXED_SIZE] = "true"
    _compare_with_source(model, conversion, origin)
    metadata, lifted = tensorflow_metadata(Path(request.path)), model.card.decoding
    card = card_from_metadata(metadata, model.output_shapes.values(), in_pixels=False, lifted=lifted)
    card = card and card_of_part(card, same_inputs=not options.inputs, same_task=not options.outputs)
    model = with_labels_beside(model.with_card(card or Card.from_json(conversion.card, origin)), Path(request.path))
    return set_size(model, options.size, origin) if options.size else model


def _set_rounding(graph: ir.Graph, dialect: str) -> None:
    if dialect not in get_args(Rounding):
        choices = " or ".join(str(Keyword("dialect", name)) for name in get_args(Rounding))
        raise UsageError(f"TFLite has no dialect called {dialect}", f"Use {choices}.")
    for node in graph:
        if node.op_type == "QuantizeLinear":
            node.metadata_props[ROUNDING] = dialect


def _nchw(array: Array) -> Array:
    return np.moveaxis(array.reshape(-1, *array.shape[-3:]), 3, 1) if is_channels_last(array.shape) else array


def _with_nchw_inputs(conversion: Conversion) -> onnx.ModelProto:
    proto = onnx.ModelProto.FromString(conversion.onnx)
    graph = proto.graph
    for index, (declared, array) in enumerate(zip(graph.input, conversion.inputs.values(), strict=True)):
        if not is_channels_last(array.shape):
            continue
        outer, inner = f"{UNNAMED}input_{index}", declared.name
        declared.CopyFrom(helper.make_tensor_value_info(outer, declared.type.tensor_type.elem_type, _nchw(array).shape))
        batched = inner if array.ndim == 4 else f"{outer}_batched"
        graph.node.append(helper.make_node("Transpose", [outer], [batched], f"{outer}_nhwc", perm=[0, 2, 3, 1]))
        if array.ndim == 3:
            graph.initializer.append(helper.make_tensor(f"{outer}_axes", onnx.TensorProto.INT64, [1], [0]))
            graph.node.append(helper.make_node("Squeeze", [batched, f"{outer}_axes"], [inner], f"{outer}_hwc"))
    return proto


def _compare_with_source(model: Model, conversion: Conversion, origin: str) -> None:
    """`check` compares the C with the Model, so only here could a fault of the conversion show."""
    feeds = {
        name_of(value): np.ascontiguousarray(_nchw(array)[: shape_of(value)[0]], dtype_of(value))
        for value, array in zip(model.graph.inputs, conversion.inputs.values(), strict=True)
    }
    try:
        outputs = open_session(model.to_proto()).run(None, feeds)
    except Exception as cause:  # ONNX Runtime's exceptions share no other base class.
        raise _misconverted(origin, f"ONNX Runtime cannot run it: {str(cause)[:200]}") from cause
    is_integer = any(node.op_type == "QuantizeLinear" for node in model.graph)
    rounds = is_integer or conversion.rounds
    ranked, chosen = _after(model, "TopK"), _after(model, "TopK", "ArgMax", "ArgMin")
    for value, (name, expected), actual in zip(model.graph.outputs, conversion.outputs.items(), outputs, strict=True):
        expected = (expected[: len(actual)] if actual.ndim and expected.ndim else expected).astype(np.float64)
        if actual.shape != expected.shape:
            raise _misconverted(origin, f"output {name} has shape {actual.shape}, and TensorFlow's {expected.shape}")
        if value in ranked:
            # Rows whose scores tie come in either order.
            actual, expected = np.sort(actual, axis=None), np.sort(expected, axis=None)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=_SMALLEST_SCALE)
        limit = (_INTEGER_TOLERANCE if rounds else _TOLERANCE) * largest if actual.dtype.kind == "f" else 0
        wrong = np.mean(~np.isclose(actual, expected, rtol=0, atol=limit, equal_nan=True))
        allowed = _SHARE_OF_TIES if is_integer or actual.dtype.kind != "f" else 0
        if value in ranked or (rounds and value in chosen):
            allowed = _SHARE_OF_CHOICES + _FEW_CHOICES * rounds / actual.size
        if wrong > allowed:
            problem = f"on a random input, {wrong:.1%} of output {name} differs from TensorFlow's own answer"
            raise _misconverted(origin, problem)


def _after(model: Model, *operators: str) -> set[ir.Value]:
    """The tensors that depend on a node of one of these kinds."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if node.op_type in operators or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _misconverted(origin: str, problem: str) -> ModelError:
    return ModelError(
        f"{origin} did not convert correctly: {problem}",
        f"End the network at an earlier layer with {Keyword('outputs')}, to find the one at fault and leave it out.",
    )
