"""Hands a prepared graph to tf2onnx, whose optimisers stay off: they fold batch norm and lose names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tf2onnx import handler, tfonnx

from netkiln.errors import FreeSizeError, UnsupportedError
from netkiln.formats.tensorflow.exchange import UNNAMED, is_channels_last
from netkiln.formats.tensorflow.worker import handlers
from netkiln.formats.tensorflow.worker.nodes import NodeDef
from netkiln.keywords import Keyword
from netkiln.text import some

_OPSET = 17
# What tf2onnx adds to the name of a quantized layer, and of a product that it joins with its bias.
_ENDINGS = re.compile(r"(_prequant|_Gemm__\d+)+$")
_REWRITTEN = {"_FusedConv2D", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4"}
_ONLY_FOLDED = {"Dequantize", "ListDiff", "BroadcastArgs", "ConcatOffset", "FakeQuantWithMinMaxVarsPerChannel"}
_CONTROL_FLOW = {"Switch", "RefSwitch", "Enter", "Exit", "LoopCond", "NextIteration", "While", "StatelessWhile", "Case"}

handlers.register(_OPSET)


@cache
def convertible() -> set[str]:
    return {*handler.tf_op.create_mapping(_OPSET, None), *_REWRITTEN}


def why_unsupported(node: NodeDef, *, inputs_are_constant: bool) -> str | None:
    """None only for pure arithmetic, so that what is run can touch no file."""
    if node.op == "Placeholder":
        return "it is an input that netkiln has no value for"
    if node.op in _CONTROL_FLOW:
        return "it is part of a loop, or of a branch that depends on the data"
    definition = op_def_registry.get(node.op)
    if definition is None or node.op not in convertible() | (_ONLY_FOLDED if inputs_are_constant else set()):
        return "tf2onnx does not convert it"
    types = [argument.type for argument in (*definition.input_arg, *definition.output_arg)]
    types += [value.type for value in node.attr.values()]
    opaque = {dtype.as_datatype_enum for dtype in (tf.string, tf.resource, tf.variant)}
    if definition.is_stateful or opaque.intersection(types) or any(item.type == "func" for item in definition.attr):
        return "it is random, keeps state, or works on something other than numbers"
    return None


def refuse(origin: str, layers: Iterable[tuple[str, str, str]], cuts: Mapping[str, Sequence[str]]) -> NoReturn:
    """`layers` holds each one's name, operator and reason, and `cuts` the names to give as inputs and outputs."""
    groups = defaultdict(list)
    for name, operator, reason in layers:
        groups[operator, reason].append(name)
    lines = [f"{operator} ({some(names)}): {reason}" for (operator, reason), names in groups.items()]
    if options := " ".join(str(Keyword(option, list(names))) for option, names in cuts.items() if names):
        lines.append(f"To leave them out, add: {options}")
    count = sum(map(len, groups.values()))
    raise UnsupportedError(f"{origin} has {count} layer{'s' * (count > 1)} that netkiln does not support", *lines)


def fixed_shape(
    declared: Sequence[int | None], size: tuple[int, int] | None, name: str, origin: str, channels: int = 3
) -> list[int]:
    """An input's shape at `size`, with a free batch set to 1."""
    shape = list(declared)
    axes = spatial_axes(shape)
    if axes and size:
        shape[axes[0]], shape[axes[1]] = size[::-1]
    if any(shape[axis] is None for axis in axes):
        raise FreeSizeError(
            f"{origin} leaves the size of input {name} free", f"Say which to use, as in {Keyword('size', (640, 480))}."
        )
    if shape[1:].count(None) > bool(axes):
        raise UnsupportedError(f"{origin}: input {name} has a free axis that is not a batch, height or width")
    return [extent or (channels if axis else 1) for axis, extent in enumerate(shape)]


def spatial_axes(shape: Sequence[int | None]) -> tuple[int, ...]:
    if is_channels_last(list(shape)):
        return len(shape) - 3, len(shape) - 2
    return (2, 3) if len(shape) == 4 else ()


def sample(shape: Sequence[int], dtype: Any) -> Any:
    """A seeded input to compare the conversion with its source on."""
    whole = np.dtype(dtype).kind in "iu" and len(shape) > 2
    return np.random.default_rng(0).uniform(0, 256 if whole else 1, shape).astype(dtype)


def to_onnx(graph: Any, names: Collection[str], **arguments: Any) -> bytes:
    """`names` are those that the source has."""
    converted = tfonnx.process_tf_graph(graph, opset=_OPSET, **arguments)
    for node in converted.get_nodes():
        pads = node.get_attr_value("pads")
        if node.type == "ConvTranspose" and pads and min(pads) < 0:
            # tf2onnx spreads a surplus over both sides as negative padding. TensorFlow puts it at the end.
            totals = np.reshape(pads, (2, -1)).sum(axis=0)
            node.set_attr("pads", np.where(np.tile(totals, 2) < 0, 0, pads).tolist())
            node.set_attr("output_padding", np.maximum(-totals, 0).tolist())
        elif node.type in ("Conv", "MaxPool", "AveragePool") and node.get_attr_value("padding") == b"SAME":
            strided, dilated = (max(node.get_attr_value(key) or [1]) > 1 for key in ("strides", "dilations"))
            if strided and not dilated:  # The padding then depends on the size, which may yet change.
                node.attr.pop("pads", None)
                node.set_attr("auto_pad", "SAME_UPPER")
    model = converted.make_model("")
    for node in model.graph.node:
        name = node.name if node.name in names else _ENDINGS.sub("", node.name)
        node.name = name if name in names else f"{UNNAMED}{name}"
    return bytes(model.SerializeToString())
