"""Builds the graph that is left for inputs of known shapes: constants are folded, and dead branches dropped."""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import tensorflow as tf

from netkiln.errors import ModelError
from netkiln.formats.tensorflow.worker.nodes import (
    BATCH_NORMS,
    PASSING,
    VARIABLES,
    NodeDef,
    Nodes,
    Port,
    operands,
    port_of,
    reach,
    reference_to,
)
from netkiln.formats.tensorflow.worker.to_onnx import why_unsupported

_SHAPE_READERS: dict[str, Callable[[Any], Any]] = {"Shape": list, "ShapeN": list, "Size": np.prod, "Rank": len}
_SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
# The step of a narrower range may be flushed to zero, and TensorFlow's Dequantize then divides by it.
_LEAST_RANGE = np.finfo(np.float32).tiny * 2**32


class Gone(Enum):
    DEAD = "in a branch that is not taken"
    UNKNOWN = "after something unsupported"


class MisfitError(ModelError):
    """A node does not take the shapes that reach it."""


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor that does not depend on the input's pixels."""

    name: str
    proto: Any
    # Whether it depends on the input's width or height.
    sized: bool = False

    @property
    def array(self) -> Any:
        return tf.make_ndarray(self.proto)


@dataclass
class Specialized:
    """`values` holds a Known, a Gone or a tensor of `graph` for each output of each node."""

    nodes: Nodes
    read_variable: Callable[[NodeDef], Any]
    origin: str
    # Whether the graph was saved to go on training from, and not to give answers.
    is_checkpoint: bool
    graph: Any = field(default_factory=tf.Graph)
    values: dict[str, list[Any] | Gone] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    fixed_size: bool = False
    # The batch norms that were saved in training mode, and whether each had moving statistics.
    training_norms: dict[str, bool] = field(default_factory=dict)
    fed: dict[Port, Any] = field(default_factory=dict)

    def run(self, feeds: Mapping[Port, tuple[Any, Sequence[int]]], ends: Sequence[Port]) -> "Specialized":
        """`feeds` holds the type and shape of each input."""
        with self.graph.as_default():
            for port, (dtype, shape) in feeds.items():
                self.fed[port] = tf.compat.v1.placeholder(dtype, shape, reference_to(port).replace(":", "_"))
        for name in needed(self.nodes, list(feeds), ends):
            node = self.nodes[name]
            try:
                self.values[name] = self._evaluate(node)
            except (ValueError, tf.errors.OpError) as cause:
                reason = str(cause).partition(" for '{{")[0].partition("\n")[0]
                raise MisfitError(f"{self.origin}: layer {name} ({node.op}) does not fit its inputs", reason) from cause
        return self

    def value(self, port: Port) -> Any:
        if port in self.fed:
            return self.fed[port]
        outputs = self.values.get(port[0], Gone.UNKNOWN)
        if not isinstance(outputs, Gone) and port[1] >= len(outputs):
            raise ModelError(f"{self.origin}: {port[0]} has no output {port[1]}")
        return outputs if isinstance(outputs, Gone) else outputs[port[1]]

    def _evaluate(self, node: NodeDef) -> list[Any] | Gone:
        inputs = [self.value(port) for port in operands(node)]
        if node.op in _MERGES:
            live = [(value, index) for index, value in enumerate(inputs) if value is not Gone.DEAD]
            if len(live) == 1:
                return [live[0][0], _known(node.name, np.int32(live[0][1]))]
            return Gone.UNKNOWN if live else Gone.DEAD
        pivots = [self.value((name, 0)) for name in _pivots(self.nodes, node)]
        if any(value is Gone.DEAD for value in inputs + pivots):
            return Gone.DEAD
        if node.op in PASSING or node.op == "IdentityN":
            return inputs
        if node.op == "Const":
            return [Known(node.name, node.attr["value"].tensor)]
        if node.op in VARIABLES:
            return [_known(node.name, self.read_variable(node))]
        if node.op in _SWITCHES and isinstance(inputs[1], Known):
            return [Gone.DEAD, inputs[0]] if inputs[1].array.all() else [inputs[0], Gone.DEAD]
        constant = all(isinstance(value, Known) for value in inputs)
        if node.op not in _SHAPE_READERS and (reason := why_unsupported(node, inputs_are_constant=constant)):
            self.unsupported[node.name] = reason
            return Gone.UNKNOWN
        if any(value is Gone.UNKNOWN for value in inputs):
            return Gone.UNKNOWN
        if node.op in _SHAPE_READERS:
            return [self._shape(node, value) for value in inputs]
        return _fold(node, inputs) if constant else self._compute(node, inputs)

    def _shape(self, node: NodeDef, value: Any) -> Known:
        is_known = isinstance(value, Known)
        shape = tf.TensorShape(value.proto.tensor_shape) if is_known else value.shape
        dtype = tf.as_dtype(node.attr["out_type"].type if "out_type" in node.attr else tf.int32)
        result = np.array(_SHAPE_READERS[node.op](shape.as_list()), dtype.as_numpy_dtype)
        return _known(node.name, result, value.sized if is_known else node.op != "Rank" and shape.rank > 2)

    def _compute(self, node: NodeDef, inputs: list[Any]) -> list[Any] | Gone:
        if node.op == "Conv2DBackpropInput" and isinstance(inputs[0], Known) and isinstance(inputs[1], Known):
            inputs[0] = _known(inputs[0].name, _transposed_shape(node, inputs[0].array, inputs[1], inputs[2].shape))
        elif node.op in BATCH_NORMS and ("is_training" not in node.attr or node.attr["is_training"].b):
            node = self._settle_norm(node, inputs)
        self.fixed_size |= any(isinstance(value, Known) and value.sized for value in inputs)
        outputs = _create(self.graph, node, inputs)
        if not outputs[0].shape.is_fully_defined():
            self.unsupported[node.name] = "the shape of its output depends on the data"
            return Gone.UNKNOWN
        return outputs

    def _settle_norm(self, node: NodeDef, inputs: list[Any]) -> NodeDef:
        """A mean that is still all zeros was never updated, and then the network was used with batch statistics."""
        moving = self.is_checkpoint and all(isinstance(value, Known) and value.array.any() for value in inputs[3:])
        self.training_norms[node.name] = moving
        settled = tf.compat.v1.NodeDef()
        settled.CopyFrom(node)
        settled.attr["is_training"].b, settled.attr["exponential_avg_factor"].f = not moving, 1
        if not moving:
            inputs[3:] = [_known(f"{node.name}/none", np.zeros(0, np.float32))] * 2
        return settled


def needed(nodes: Nodes, starts: Sequence[Port], ends: Sequence[Port]) -> list[str]:
    """The nodes between the starts and the ends, each after those that it reads."""

    def before(name: str) -> list[str]:
        # The edge that closes a loop is left out.
        read = [source for source, index in operands(nodes[name]) if (source, index) not in starts]
        return [] if nodes[name].op == "NextIteration" else read + _pivots(nodes, nodes[name])

    found = reach([name for name, index in ends if (name, index) not in starts], before)
    return list(graphlib.TopologicalSorter({name: before(name) for name in nodes if name in found}).static_order())


def _pivots(nodes: Nodes, node: NodeDef) -> list[str]:
    """The control inputs that tie a constant to a branch. All the others only order checks and updates."""
    controls = [nodes[port_of(reference)[0]] for reference in node.input if reference.startswith("^")]
    return [pivot.name for pivot in controls if pivot.op == "Identity" and nodes[operands(pivot)[0][0]].op in _SWITCHES]


def _known(name: str, array: Any, sized: bool = False) -> Known:
    return Known(name, tf.make_tensor_proto(array), sized)


def _create(graph: Any, node: NodeDef, inputs: Sequence[Any]) -> list[Any]:
    def tensor(value: Any) -> Any:
        if not isinstance(value, Known):
            return value
        # Each reader gets a constant of its own, because tf2onnx rearranges them in place.
        attribute = tf.compat.v1.AttrValue
        attributes = {"value": attribute(tensor=value.proto), "dtype": attribute(type=value.proto.dtype)}
        return graph.create_op("Const", [], name=value.name, attrs=attributes).outputs[0]

    # An underscore marks a hint, and old ones contradict today's shape inference. Looking one up leaves it empty.
    attributes = {
        key: value for key, value in node.attr.items() if not key.startswith("_") and value.WhichOneof("value")
    }
    return list(graph.create_op(node.op, list(map(tensor, inputs)), name=node.name, attrs=attributes).outputs)


def _fold(node: NodeDef, inputs: Sequence[Known]) -> list[Known]:
    graph = tf.Graph()
    outputs = _create(graph, node, inputs)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        arrays = session.run(outputs)
    if node.op == "Dequantize" and np.abs(inputs[2].array - inputs[1].array).max() < _LEAST_RANGE:
        arrays = [np.where(np.isfinite(arrays[0]), arrays[0], inputs[1].array.min())]
    sized = any(value.sized for value in inputs)
    if sized and node.op == "StridedSlice" and [value.array.tolist() for value in inputs[1:3]] == [[0], [1]]:
        sized = inputs[0].array.shape != (4,)  # The first of four extents is the batch.
    return [_known(node.name, array, sized) for array in arrays]


def _transposed_shape(node: NodeDef, declared: Any, kernel: Known, source: Any) -> Any:
    """A transposed convolution's output shape, for the batch and size that reach it."""
    shape, padding = declared.copy(), node.attr["padding"].s
    shape[0] = source[0]
    axes = (2, 3) if node.attr["data_format"].s == b"NCHW" else (1, 2)
    dilations = node.attr["dilations"].list.i if "dilations" in node.attr else [1] * 4
    for axis, taps in zip(axes, kernel.proto.tensor_shape.dim, strict=False):
        stride = node.attr["strides"].list.i[axis]
        span = 1 if padding == b"SAME" else (taps.size - 1) * dilations[axis] + 1
        if padding != b"EXPLICIT" and (shape[axis] - span) // stride + 1 != source[axis]:
            shape[axis] = (source[axis] - 1) * stride + max(span, stride)
    return shape
