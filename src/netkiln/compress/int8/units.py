"""Groups layers into units, each of which becomes one integer operator, or stays in float.

Tensors are quantized between units and never inside one.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.compress.int8.prepare import bias_slot, has_weights
from netkiln.model.graph import (
    IR_VERSION,
    OPSET,
    Array,
    attribute,
    constant_of,
    dtype_of,
    layer_names,
    name_of,
    shape_of,
    sole_consumer,
)
from netkiln.ops import ARITHMETIC, TABULATED
from netkiln.ops.evaluate import open_session
from netkiln.ops.weights import channel_axis
from netkiln.passes.editor import is_used
from netkiln.passes.integer.arithmetic import has_integer_form
from netkiln.passes.integer.epilogue import clip_bounds, slope_of
from netkiln.passes.integer.grids import along
from netkiln.passes.integer.movers import fill_of, moved_inputs
from netkiln.passes.integer.tables import fits_table, softmax_fits

Kind = Literal["product", "arithmetic", "table", "softmax", "mover", "float"]

# Spread over more positions than this, probabilities fall below one step of 8 bits and their mass is lost.
_LONGEST_INNER_SOFTMAX = 64
Tensors = dict[ir.Value, Array]

_LARGEST_COPIED = 1024


@dataclass(eq=False)
class Unit:
    kind: Kind
    nodes: list[ir.Node]

    @property
    def head(self) -> ir.Node:
        return self.nodes[0]

    @property
    def name(self) -> str:
        return name_of(self.head)

    @property
    def layers(self) -> list[str]:
        return [name for node in self.nodes for name in layer_names(node)]

    @property
    def inputs(self) -> list[ir.Value]:
        """The computed tensors that it reads from outside."""
        read = (value for node in self.nodes for value in computed_inputs(node))
        return list(dict.fromkeys(value for value in read if value.producer() not in self.nodes))

    @property
    def outputs(self) -> list[ir.Value]:
        return [
            value
            for node in self.nodes
            for value in node.outputs
            if value.is_graph_output() or any(reader not in self.nodes for reader in value.consumers())
        ]


def computed_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and constant_of(value) is None]


def is_real(value: ir.Value) -> bool:
    return dtype_of(value) == np.float32 and 0 not in shape_of(value)


def find_units(graph: ir.Graph, keep_float: Collection[str] = ()) -> list[Unit]:
    """The graph's units, in an order in which they can run. `keep_float` names layers."""
    units: list[Unit] = []
    taken: set[ir.Node] = set()
    for node in graph:
        if node not in taken:
            units.append(_unit_from(node, taken))
            taken.update(units[-1].nodes)
    for unit in units:
        if any(name in keep_float for name in unit.layers):
            unit.kind = "float"
    _spread_float(units)
    return units


def _unit_from(node: ir.Node, taken: set[ir.Node]) -> Unit:
    operands = computed_inputs(node)
    if has_weights(node):
        return Unit("product", _with_clips(_with_slope(node)))
    if not operands or not is_real(operands[0]):
        return Unit("float", [node])
    if _is_function_of(node, {operands[0]}):
        return Unit("table", _function_from(node, taken))
    if moved := moved_inputs(node):
        plain = moved == operands[: len(moved)] and (moved == operands or node.op_type == "MaxUnpool")
        return Unit("mover" if plain and not fill_of(node) and all(map(is_real, moved)) else "float", [node])
    if has_integer_form(node) and (node.op_type not in ARITHMETIC or len(operands) == 2):
        return Unit("arithmetic", _with_clips([node]))
    return Unit("softmax" if node.op_type == "Softmax" and softmax_fits(node) else "float", [node])


def _with_slope(node: ir.Node) -> list[ir.Node]:
    slot = bias_slot(node)
    nodes = [node] if slot is None or slot[0] is node else [node, slot[0]]
    value = nodes[-1].outputs[0]
    follower = sole_consumer(value)
    slope = slope_of(follower)
    if follower is None or slope is None or along(slope, shape_of(value), channel_axis(node)) is None:
        return nodes
    return [*nodes, follower]


def _with_clips(nodes: list[ir.Node]) -> list[ir.Node]:
    while (follower := sole_consumer(nodes[-1].outputs[0])) and clip_bounds(follower):
        nodes = [*nodes, follower]
    return nodes


def _is_function_of(node: ir.Node, values: set[ir.Value]) -> bool:
    """Whether each element of the output depends on that element of `values` and on its channel alone."""
    operands, shape = computed_inputs(node), shape_of(node.outputs[0])
    if node.op_type not in TABULATED or attribute(node, "training_mode") or not set(operands) <= values:
        return False
    if node.op_type == "BatchNormalization":
        return operands == [node.inputs[0]]
    constants = [array for array in map(constant_of, node.inputs) if array is not None]
    return shape == shape_of(operands[0]) and all(fits_table(array, shape) for array in constants)


def _function_from(first: ir.Node, taken: set[ir.Node]) -> list[ir.Node]:
    nodes, values = [first], {*computed_inputs(first), first.outputs[0]}
    for node in nodes:
        for reader in node.outputs[0].consumers():
            if reader not in nodes and reader not in taken and _is_function_of(reader, values):
                nodes.append(reader)
                values.add(reader.outputs[0])
    return nodes


def _spread_float(units: Sequence[Unit]) -> None:
    """Leaves in float what nothing is gained by quantizing: the layers that follow float ones, up to the next weights.

    After the last weights, one float input is enough. That is where boxes are decoded, which 8 bits cannot hold.
    """
    makers = {value: unit for unit in units for value in unit.outputs}
    has_products = any(has_weights(unit.head) for unit in units)
    wanted: set[ir.Value] = set()
    inner = inner_values(units)
    for unit in reversed(units):
        if unit.kind == "softmax" and unit.outputs[0] in inner and _is_long(unit.head):
            unit.kind = "float"
        feeds_integers = not has_products or not wanted.isdisjoint(unit.outputs)
        if unit.kind == "product" or (unit.kind != "float" and feeds_integers):
            wanted.update(filter(is_real, unit.inputs))  # Pooling indices need no quantizing.
    for unit in units:
        kinds = [makers[value].kind if value in makers else "input" for value in unit.inputs if is_real(value)]
        is_wanted = not has_products or not wanted.isdisjoint(unit.outputs)
        stays = set(kinds) == {"float"} if is_wanted else bool({"float", "input"} & set(kinds))
        if stays and unit.kind != "product":
            unit.kind = "float"


def _is_long(softmax: ir.Node) -> bool:
    return shape_of(softmax.inputs[0])[int(attribute(softmax, "axis", -1))] > _LONGEST_INNER_SOFTMAX


def inner_values(units: Sequence[Unit]) -> set[ir.Value]:
    """The tensors that still have a layer with weights ahead of them."""
    inner: set[ir.Value] = set()
    for unit in reversed(units):
        if has_weights(unit.head) or not inner.isdisjoint(unit.outputs):
            inner.update(unit.inputs)
    return inner


def quantized_values(units: Sequence[Unit]) -> list[ir.Value]:
    """The tensors that are stored as integers, or at least read as such."""
    touched = (value for unit in units if unit.kind != "float" for value in (*unit.inputs, *unit.outputs))
    return list(dict.fromkeys(value for value in touched if is_real(value) and is_used(value)))


class Runner:
    def __init__(self, unit: Unit, constants: Mapping[ir.Value, Array] | None = None) -> None:
        """`constants` stand in for the unit's own."""
        self.unit, self.inputs, self.outputs = unit, unit.inputs, unit.outputs
        own = ((value, constant_of(value)) for node in unit.nodes for value in node.inputs if value)
        weights = {value: array for value, array in own if array is not None} | dict(constants or {})
        # Large weights are fed like inputs, so that the session holds no copy. Shapes and axes must be constants.
        fed = [value for value, array in weights.items() if array.size > _LARGEST_COPIED and array.dtype == "f4"]
        self._weights = {name_of(value): weights.pop(value) for value in fed}
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in unit.nodes],
            f"layer {unit.name}",
            [_declared(value) for value in (*self.inputs, *fed)],
            [_declared(value) for value in self.outputs],
            [onnx.numpy_helper.from_array(array, name_of(value)) for value, array in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        self._session = open_session(onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets))

    def __call__(self, tensors: Mapping[ir.Value, Array]) -> Tensors:
        feeds = {name_of(value): tensors[value] for value in self.inputs}
        return dict(zip(self.outputs, self._session.run(None, feeds | self._weights), strict=True))


def _declared(value: ir.Value) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype_of(value))
    return onnx.helper.make_tensor_value_info(name_of(value), element, [None] * len(shape_of(value)))


def trace(runners: Sequence[Runner], given: Mapping[ir.Value, Array]) -> Iterator[tuple[ir.Value, Array]]:
    """Yields what is given, then each unit's outputs. Holds only what is still to be read."""
    yield from given.items()
    live, readers = dict(given), Counter(value for runner in runners for value in runner.inputs)
    for runner in runners:
        results = runner(live)
        yield from results.items()
        readers.subtract(runner.inputs)
        live = {value: array for value, array in (live | results).items() if readers[value]}
