"""A Model as LiteRT's operators, the way that its own converter leaves a network that was written channels last.

A tensor keeps whatever order its axes have in memory until an operator needs another, so no transpose is spare.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of, sole_consumer
from netkiln.model.windows import window_of
from netkiln.ops.axes import reduced
from netkiln.passes import simplify

_NHWC = 0, 2, 3, 1
_FUSED = {(0, np.inf): schema.ActivationFunctionType.RELU, (0, 6): schema.ActivationFunctionType.RELU6}


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    data: Array | None = None
    dtype: str = "float32"
    # For integers that stand for floats: one, or one for each position along `axis`.
    scales: Sequence[float] = ()
    zero: int = 0
    axis: int = 0


@dataclass
class Operator:
    name: str
    inputs: list[Tensor]
    output: Tensor
    # The name of its table in the schema, and the fields.
    options: str = ""
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Graph:
    """Images come in as NHWC. Outputs have the Model's shapes."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True)
class _Held:
    """A value, whose axes lie in the tensor in this order."""

    tensor: Tensor
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return _permuted(self.tensor.shape, np.argsort(self.order))


def _permuted(items: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(items[axis]) for axis in order)


def _constant(values: Any, dtype: str = "int32") -> Tensor:
    return Tensor(np.shape(values), np.array(values, dtype), dtype)


class _Builder:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.held: dict[ir.Value, _Held] = {}

    def add(self, name: str, inputs: list[Tensor], shape: Sequence[int], options: str = "", **fields: Any) -> Tensor:
        self.operators.append(Operator(name, inputs, Tensor(tuple(shape)), options, fields))
        return self.operators[-1].output

    def result(self, value: ir.Value, order: Sequence[int], name: str, inputs: list[Tensor], *options, **fields):
        tensor = self.add(name, inputs, _permuted(shape_of(value), order), *options, **fields)
        self.held[value] = _Held(tensor, tuple(order))

    def reshaped(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor if tensor.shape == shape else self.add("RESHAPE", [tensor, _constant(shape)], shape)

    def arranged(self, value: ir.Value, order: Sequence[int]) -> Tensor:
        if (array := constant_of(value)) is not None:
            return _constant(array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order), "float32")
        held = self.held[value]
        shape, moves = _permuted(held.shape, order), [held.order.index(axis) for axis in order]
        long = [axis for axis in moves if held.tensor.shape[axis] > 1]
        if long == sorted(long):
            return self.reshaped(held.tensor, shape)
        return self.add("TRANSPOSE", [held.tensor, _constant(moves)], shape)

    def order(self, node: ir.Node) -> tuple[int, ...]:
        return next(self.held[value].order for value in node.inputs if value in self.held)

    def activation(self, node: ir.Node) -> tuple[ir.Value, dict[str, int]]:
        """The value that the operator gives, with the activation after it where LiteRT fuses that."""
        after = sole_consumer(node.outputs[0])
        if after and after.op_type in ("Relu", "Clip") and _bounds(after) in _FUSED:
            return after.outputs[0], {"fusedActivationFunction": _FUSED[_bounds(after)]}
        return node.outputs[0], {}

    def window(self, node: ir.Node) -> tuple[Tensor, dict[str, int]]:
        """Padding that is not TensorFlow's SAME is an operator, which XNNPACK joins to a convolution."""
        source, window = self.arranged(node.inputs[0], _NHWC), window_of(node)
        pads = list(zip(window.pads_begin, window.pads_end, strict=True))
        axes = list(zip(source.shape[1:3], window.kernel, window.strides, window.dilations, strict=True))
        totals = [max(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in axes]
        is_same = pads == [(total // 2, total - total // 2) for total in totals]
        if not is_same and np.any(pads):
            pads = [(0, 0), *pads, (0, 0)]
            source = self.add("PAD", [source, _constant(pads)], np.add(source.shape, np.sum(pads, axis=1)).tolist())
        padding = schema.Padding.SAME if is_same else schema.Padding.VALID
        return source, {"padding": padding, "strideH": window.strides[0], "strideW": window.strides[1]}


def _bounds(node: ir.Node) -> tuple[float, float]:
    if node.op_type == "Relu":
        return 0, np.inf
    low, high = (constant_of(input_of(node, index)) for index in (1, 2))
    return -np.inf if low is None else float(low), np.inf if high is None else float(high)


def _weights(node: ir.Node, weights: Array, channels: int) -> list[Tensor]:
    bias = constant_of(input_of(node, 2))
    return [_constant(weights, "float32"), _constant(np.zeros(channels) if bias is None else bias, "float32")]


def _conv(net: _Builder, node: ir.Node) -> None:
    weights, (source, fields), (value, fused) = constant_of(node.inputs[1]), net.window(node), net.activation(node)
    fields |= fused | dict(zip(("dilationHFactor", "dilationWFactor"), window_of(node).dilations, strict=True))
    if attribute(node, "group", 1) == source.shape[3] > 1:
        inputs = [source, *_weights(node, weights.transpose(1, 2, 3, 0), len(weights))]
        fields["depthMultiplier"] = len(weights) // source.shape[3]
        net.result(value, _NHWC, "DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", **fields)
    else:
        inputs = [source, *_weights(node, weights.transpose(_NHWC), len(weights))]
        net.result(value, _NHWC, "CONV_2D", inputs, "Conv2D", **fields)


def _gemm(net: _Builder, node: ir.Node) -> None:
    weights, (value, fused) = constant_of(node.inputs[1]), net.activation(node)
    weights = weights if attribute(node, "transB", 0) else weights.T
    inputs = [net.arranged(node.inputs[0], (0, 1)), *_weights(node, weights, len(weights))]
    net.result(value, (0, 1), "FULLY_CONNECTED", inputs, "FullyConnected", **fused)


def _matmul(net: _Builder, node: ir.Node) -> None:
    order = range(len(shape_of(node.outputs[0])))
    net.result(node.outputs[0], order, "BATCH_MATMUL", [net.arranged(v, order) for v in node.inputs], "BatchMatMul")


def _max_pool(net: _Builder, node: ir.Node) -> None:
    """A PAD fills with zeros, which is right after a ReLU. Outputs are compared before anything is measured."""
    (source, fields), (height, width) = net.window(node), window_of(node).kernel
    net.result(
        node.outputs[0], _NHWC, "MAX_POOL_2D", [source], "Pool2D", filterHeight=height, filterWidth=width, **fields
    )


def _mean(net: _Builder, node: ir.Node) -> None:
    held, value = net.held[node.inputs[0]], node.outputs[0]
    axes = reduced(node) if node.op_type == "ReduceMean" else range(2, len(held.order))
    shape = [1 if axis in axes else size for axis, size in zip(held.order, held.tensor.shape, strict=True)]
    inputs = [held.tensor, _constant([held.order.index(axis) for axis in axes])]
    net.held[value] = replace(held, tensor=net.add("MEAN", inputs, shape, "Reducer", keepDims=True))
    _reshape(net, node, value)


def _binary(name: str, net: _Builder, node: ir.Node) -> None:
    order, (value, fused) = net.order(node), net.activation(node)
    net.result(value, order, name, [net.arranged(v, order) for v in node.inputs], name.title(), **fused)


def _unary(name: str, net: _Builder, node: ir.Node) -> None:
    net.result(node.outputs[0], net.order(node), name, [net.held[node.inputs[0]].tensor])


def _softmax(net: _Builder, node: ir.Node) -> None:
    axis = attribute(node, "axis", -1) % len(net.order(node))
    order = (*(other for other in net.order(node) if other != axis), axis)
    net.result(node.outputs[0], order, "SOFTMAX", [net.arranged(node.inputs[0], order)], "Softmax", beta=1.0)


def _concat(net: _Builder, node: ir.Node) -> None:
    order = net.order(node)
    inputs, axis = [net.arranged(value, order) for value in node.inputs], attribute(node, "axis") % len(order)
    net.result(node.outputs[0], order, "CONCATENATION", inputs, "Concatenation", axis=order.index(axis))


def _cut(net: _Builder, source: ir.Value, value: ir.Value, starts: Sequence[int]) -> None:
    held = net.held[source]
    box = [_constant(_permuted(numbers, held.order)) for numbers in (starts, shape_of(value))]
    net.result(value, held.order, "SLICE", [held.tensor, *box])


def _split(net: _Builder, node: ir.Node) -> None:
    starts, axis = np.zeros(len(net.order(node)), int), attribute(node, "axis", 0)
    for value in node.outputs:
        _cut(net, node.inputs[0], value, starts)
        starts[axis] += shape_of(value)[axis]


def _slice(net: _Builder, node: ir.Node) -> None:
    shape, first, axes = shape_of(node.inputs[0]), constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    starts = np.zeros(len(shape), int)
    starts[range(len(first)) if axes is None else axes] = first
    _cut(net, node.inputs[0], node.outputs[0], starts % shape)


def _resize(net: _Builder, node: ir.Node) -> None:
    inputs, value = [net.arranged(node.inputs[0], _NHWC), _constant(shape_of(node.outputs[0])[2:])], node.outputs[0]
    if attribute(node, "mode", "nearest") == "nearest":
        net.result(value, _NHWC, "RESIZE_NEAREST_NEIGHBOR", inputs, "ResizeNearestNeighbor")
    else:
        net.result(value, _NHWC, "RESIZE_BILINEAR", inputs, "ResizeBilinear", halfPixelCenters=True)


def _reshape(net: _Builder, node: ir.Node, source: ir.Value | None = None) -> None:
    source, value = source or node.inputs[0], node.outputs[0]
    held, shape = net.held[source], shape_of(value)
    # numpy knows when a reshape moves no data, and the strides then give the new order.
    memory = np.empty(held.tensor.shape, np.uint8)
    view = memory.transpose(np.argsort(held.order)).reshape(shape)
    tensor = held.tensor if np.may_share_memory(memory, view) else net.arranged(source, range(len(held.order)))
    order = tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -view.strides[axis])))
    net.held[value] = _Held(net.reshaped(tensor, _permuted(shape, order)), order)


def _transpose(net: _Builder, node: ir.Node) -> None:
    held = net.held[node.inputs[0]]
    net.held[node.outputs[0]] = replace(held, order=_permuted(np.argsort(attribute(node, "perm")), held.order))


_OPERATORS: dict[str, Callable[[_Builder, ir.Node], None]] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Softmax": _softmax,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Resize": _resize,
    "Transpose": _transpose,
    "Relu": partial(_unary, "RELU"),
    "Sigmoid": partial(_unary, "LOGISTIC"),
    "HardSwish": partial(_unary, "HARD_SWISH"),
    **{name: partial(_binary, name.upper()) for name in ("Add", "Sub", "Mul", "Div")},
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _mean),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
}


def graph_of(model: Model) -> Graph:
    graph, net = simplify(model).graph, _Builder()
    for value in graph.inputs:
        net.held[value] = _Held(Tensor(_permuted(shape_of(value), _NHWC)), _NHWC)
    for node in (node for node in graph if node.outputs[0] not in net.held):
        if node.op_type not in _OPERATORS:
            raise NotImplementedError(f"the benchmark does not convert {node.op_type} for LiteRT")
        _OPERATORS[node.op_type](net, node)
    outputs = [net.arranged(value, range(len(shape_of(value)))) for value in graph.outputs]
    return Graph([net.held[value].tensor for value in graph.inputs], outputs, net.operators)
