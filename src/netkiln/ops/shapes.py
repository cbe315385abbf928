"""Shape inference for one node at a time, so that a failure names its layer.

onnx infers first. A rule then mends what it gets wrong or lets pass: a Model has the shapes that ONNX Runtime gives.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from netkiln import limits
from netkiln.model.graph import IR_VERSION, OPSET, attribute, constant_of, input_of, shape_of
from netkiln.model.windows import window_of
from netkiln.ops.recurrent import DIRECTIONS, GATES
from netkiln.text import counted

# Inference reads the values of shapes, axes and scales; copying weights to it would only cost time.
_LARGEST_CONSTANT_READ = 1024
_TOO_SMALL = "they are too small"


class ShapeError(Exception):
    """A node's inputs do not fit it. Callers add the file and the place."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        shapes = [value.shape for value in node.inputs if value is not None and value.shape]
        listed = ", ".join("x".join(map(str, shape)) for shape in shapes)
        super().__init__(f"layer {node.name} ({node.op_type}) cannot take inputs of {listed}: {reason}")
        self.node = node


class DynamicShapeError(ShapeError):
    """A node is valid, but its output has no shape that is known before it runs."""


def check_tensor(name: str | None, shape: Sequence[int]) -> None:
    if math.prod(shape) > limits.TENSOR_VALUES.most:
        raise limits.NetworkLimitError(
            f"{name} of {'x'.join(map(str, shape))} passes {limits.TENSOR_VALUES}",
            "Check the input's size and the layer's settings.",
        )


def infer_with_onnx(node: ir.Node) -> None:
    types, data = {}, {}
    for value in node.inputs:
        if value is None or not value.name:
            continue
        assert value.dtype is not None
        check_tensor(value.name, shape_of(value))
        types[value.name] = onnx.helper.make_tensor_type_proto(value.dtype.value, shape_of(value))
        if value.const_value is not None and math.prod(shape_of(value)) <= _LARGEST_CONSTANT_READ:
            data[value.name] = ir.serde.serialize_tensor(value.const_value)
    try:
        answers = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, OPSET),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as cause:
        fault = str(cause).rpartition("Error] ")[2].strip()
        raise ShapeError(node, "their sizes differ" if fault.startswith("Can't merge") else fault) from cause
    for output in node.outputs:
        if not output.name:
            continue
        found = answers.get(output.name, onnx.TypeProto())
        shape = ir.serde.deserialize_type_proto_for_shape(found)
        if node.op_type == "MaxUnpool" and (given := constant_of(input_of(node, 2))) is not None:
            shape = ir.Shape(given.tolist())  # Inference does not read `output_shape`.
        if shape is None or not shape.is_static():
            raise DynamicShapeError(node, "the shape of its output depends on the data")
        _require(node, min(shape.numpy(), default=0) >= 0, _TOO_SMALL)
        output.type = ir.serde.deserialize_type_proto_for_type(found)
        output.shape = ir.Shape(shape.numpy())
        check_tensor(output.name, shape_of(output))


def inferred(node: ir.Node) -> None:
    """The rule where onnx is right."""


def pool(node: ir.Node) -> None:
    shape = shape_of(node.outputs[0])
    if attribute(node, "ceil_mode"):
        # A last window that would start in the padding is left out.
        window = window_of(node)
        axes = zip(shape[2:], shape_of(node.inputs[0])[2:], window.pads_begin, window.strides, strict=True)
        shape = (*shape[:2], *(count - ((count - 1) * stride >= size + pad) for count, size, pad, stride in axes))
    _settle(node, shape)


def lp_pool(node: ir.Node) -> None:
    _require(node, attribute(node, "p", 2) >= 1, "its power must be at least 1")
    pool(node)


def resize(node: ir.Node) -> None:
    shape, given = list(shape_of(node.outputs[0])), shape_of(node.inputs[0])
    if (scales := constant_of(input_of(node, 2))) is not None and scales.size:
        # The product is rounded to float32 before it is cut: 50 times 1.3 is 65, not 64.
        for axis, scale in zip(attribute(node, "axes") or range(len(shape)), scales, strict=True):
            shape[axis] = int(np.float32(given[axis]) * scale)
    _settle(node, shape)


def is_padded_same(node: ir.Node) -> bool:
    return bool(attribute(node, "auto_pad", "NOTSET").startswith("SAME"))


def convolution(node: ir.Node) -> None:
    image, weight, *bias = (shape_of(value) for value in node.inputs if value is not None)
    shape, groups, transposed = shape_of(node.outputs[0]), attribute(node, "group", 1), node.op_type != "Conv"
    if transposed and is_padded_same(node) and not attribute(node, "output_shape"):
        # Output padding never makes it larger than size times stride.
        sides = zip(shape[2:], image[2:], attribute(node, "strides") or (1,) * len(image[2:]), strict=True)
        shape = (*shape[:2], *(min(count, size * stride) for count, size, stride in sides))
    _settle(node, shape)
    channels = weight[0] if transposed else weight[1] * groups
    _require(node, image[1] == channels, f"its weights are for {counted(channels, 'input channel')}")
    _require(node, groups > 0 and not weight[0] % groups, f"{weight[0]} channels do not divide into {groups} groups")
    _require(node, bias in ([], [shape[1:2]]), f"its bias needs one value for each of {shape[1]} channels")
    window = window_of(node)
    _require(node, window.kernel == weight[2:], "its weights are not of its kernel's shape")
    axes = zip(image[2:], window.pads_begin, window.pads_end, window.kernel, window.dilations, strict=True)
    _require(node, transposed or all(n + begin + end > (k - 1) * d for n, begin, end, k, d in axes), _TOO_SMALL)


def gemm(node: ir.Node) -> None:
    inputs = shape_of(node.inputs[0])[1 - attribute(node, "transA", 0)]
    fits = inputs == shape_of(node.inputs[1])[attribute(node, "transB", 0)]
    _require(node, fits, "its weights are for another number of inputs")
    if input_of(node, 2) is not None:
        last_broadcasts(node)


def last_broadcasts(node: ir.Node) -> None:
    last, shape = shape_of(node.inputs[-1]), shape_of(node.outputs[0])
    fits = len(last) <= len(shape) and all(n in (1, full) for n, full in zip(last[::-1], shape[::-1], strict=False))
    _require(node, fits, "its last input does not broadcast to its output")


def per_channel(node: ir.Node) -> None:
    if channels := shape_of(node.outputs[0])[1:2]:
        fits = all(shape_of(value) == channels for value in node.inputs[1:] if value is not None)
        _require(node, fits, f"it needs one value for each of {channels[0]} channels")


def reshape(node: ir.Node) -> None:
    count, shape = math.prod(shape_of(node.inputs[0])), shape_of(node.outputs[0])
    _require(node, count == math.prod(shape), f"{count:,} values do not fill the shape {'x'.join(map(str, shape))}")


def gather(node: ir.Node) -> None:
    _require_inside(node, [shape_of(node.inputs[0])[attribute(node, "axis", 0)]])


def by_element(node: ir.Node) -> None:
    """GatherElements and ScatterElements."""
    (data, indices, *updates), axis = map(shape_of, node.inputs), attribute(node, "axis", 0)
    _require(node, len(data) == len(indices) and -len(data) <= axis < len(data), "their ranks do not fit")
    fits = all(n <= size for at, (n, size) in enumerate(zip(indices, data, strict=True)) if at != axis % len(data))
    _require(node, fits, "its indices are larger than its data")
    _require(node, updates in ([], [indices]), "it needs one update for each index")
    gather(node)


def by_tuple(node: ir.Node) -> None:
    """GatherND and ScatterND."""
    (data, indices, *updates), first = map(shape_of, node.inputs), attribute(node, "batch_dims", 0)
    _require(node, 0 <= first < len(indices) and first + indices[-1] <= len(data), "its indices name too many axes")
    _require(node, data[:first] == indices[:first], "their batches differ")
    _require(node, updates in ([], [indices[:-1] + data[indices[-1] :]]), "it needs one update for each index")
    _require_inside(node, data[first : first + indices[-1]])


def _require_inside(node: ir.Node, sizes: Sequence[int]) -> None:
    indices, ends = constant_of(node.inputs[1]), np.array(sizes)
    fits = indices is None or not np.any((indices < -ends) | (indices >= ends))
    _require(node, fits, f"an index lies outside an axis of {' or '.join(map(str, sizes))}")
    known = attribute(node, "reduction", "none") in ("none", "add", "mul", "max", "min")
    _require(node, known, "its reduction is not one of ONNX's")


def top_k(node: ir.Node) -> None:
    axis = attribute(node, "axis", -1)
    _require(node, shape_of(node.outputs[0])[axis] <= shape_of(node.inputs[0])[axis], "k is longer than the axis")


def running(node: ir.Node) -> None:
    axis, rank = constant_of(node.inputs[1]), len(shape_of(node.inputs[0]))
    _require(node, axis is None or (axis.size == 1 and -rank <= axis.item() < rank), "it has no such axis")


def grid_sample(node: ir.Node) -> None:
    _require_choice(node, "mode", "linear", "nearest", "cubic")
    _require_choice(node, "padding_mode", "zeros", "border", "reflection")


def affine_grid(node: ir.Node) -> None:
    batch, *_, rank = shape_of(node.outputs[0])
    needs = f"it needs {counted(batch, 'matrix', 'matrices')} of {rank}x{rank + 1}"
    _require(node, shape_of(node.inputs[0]) == (batch, rank, rank + 1), needs)


def recurrent(node: ir.Node) -> None:
    _require_choice(node, "direction", *DIRECTIONS)
    (_, ways, batch, hidden), features = shape_of(node.outputs[0]), shape_of(node.inputs[0])[2]
    rows, state = GATES[node.op_type] * hidden, (ways, batch, hidden)
    shapes = (ways, rows, features), (ways, rows, hidden), (ways, 2 * rows), (batch,), state, state, (ways, 3 * hidden)
    for value, shape in zip(node.inputs[1:], shapes, strict=False):
        if value is not None:
            _require(node, shape_of(value) == shape, f"{value.name} must be of {'x'.join(map(str, shape))}")


def _require_choice(node: ir.Node, name: str, *choices: str) -> None:
    _require(node, attribute(node, name, choices[0]) in choices, f"its {name} must be one of {', '.join(choices)}")


def _settle(node: ir.Node, shape: Sequence[int]) -> None:
    _require(node, 0 not in shape or 0 in shape_of(node.inputs[0]), _TOO_SMALL)
    for output in node.outputs:
        if output.name:
            output.shape = ir.Shape(shape)


def _require(node: ir.Node, fits: bool, reason: str) -> None:
    if not fits:
        raise ShapeError(node, reason)
