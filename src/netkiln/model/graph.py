"""Small helpers for reading and editing the ONNX graph inside a Model."""

import json
from bisect import bisect_left
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from netkiln import limits

Array = NDArray[Any]

OPSET = 21
IR_VERSION = 10

# Node metadata, for what ONNX has no place for. Passes carry it over.
ABSORBED = "netkiln.absorbed"  # JSON list: the names of layers that were folded into this one
MISSING = "netkiln.missing"  # "weights" or "statistics": the node's constants are placeholders
# "sampled": this Dropout stays live when sampling, as in Bayesian SegNet. "channels": it drops whole channels.
DROPOUT = "netkiln.dropout"
# "true": training leaves the weights and statistics alone, and the dropout off. "statistics": only those stay.
FROZEN = "netkiln.frozen"
MULTIPLIERS = "netkiln.multipliers"  # JSON {input index: [of the learning rate, of the weight decay]}
# A 0 or 1 for each output channel and input channel, row by row. Kernels under a 0 are zero, and stay so.
CONNECTIONS = "netkiln.connections"

# Graph metadata: channels have been removed, and no training has made up for them yet.
THINNED = "netkiln.thinned"
# Graph metadata: the JSON of an `AnchoredTraining`.
ANCHORED = "netkiln.anchored"

# In `Graph.meta`, while a network is read.
WEIGHT_COUNT = "weights"


def shape_of(value: ir.Value | None) -> tuple[int, ...]:
    """A value's shape; in a Model, every shape is known."""
    assert value is not None and value.shape is not None, f"{value} has no shape"
    return tuple(value.shape.numpy())


def lengths_of(value: ir.Value | None) -> tuple[int | None, ...]:
    """A shape in which a length is None if it depends on the data, as after an NMS."""
    assert value is not None and value.shape is not None, f"{value} has no shape"
    return tuple(length if isinstance(length, int) else None for length in value.shape)


def dtype_of(value: ir.Value | None) -> np.dtype[Any]:
    assert value is not None and value.dtype is not None, f"{value} has no type"
    return np.dtype(value.dtype.numpy())


def name_of(item: ir.Value | ir.Node | None) -> str:
    assert item is not None and item.name, f"{item} has no name"
    return item.name


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def constant_of(value: ir.Value | None) -> Array | None:
    """A constant's array, which copies of the Model share and so must not be changed; None for anything else."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute as a plain value: a number, a string, a tuple or an array."""
    found = node.attributes.get(name)
    if found is None:
        return default
    if found.type == ir.AttributeType.TENSOR:
        return found.value.numpy()
    return tuple(found.value) if isinstance(found.value, list | tuple) else found.value


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Sets attributes; None removes one."""
    for name, value in attributes.items():
        if value is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)


def set_constant(value: ir.Value | None, array: Array) -> None:
    """Gives a constant other values, in its own type, for all the nodes that read it."""
    assert value is not None
    value.const_value = ir.Tensor(np.asarray(array, dtype_of(value), order="C"), name=value.name)
    value.shape = ir.Shape(array.shape)


def computed_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.const_value is None]


def ancestors(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """The nodes that these values depend on."""
    found: set[ir.Node] = set()
    nodes = {node for value in values if value is not None and (node := value.producer())}
    while nodes:
        found |= nodes
        nodes = {earlier for node in nodes for earlier in node.predecessors()} - found
    return found


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, unless the graph also gives the value out."""
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def layer_names(node: ir.Node) -> list[str]:
    """The node's name, then those of the layers folded into it."""
    return [name_of(node), *json.loads(node.metadata_props.get(ABSORBED, "[]"))]


def absorb(node: ir.Node, other: ir.Node) -> None:
    """Records that `other` was folded into `node`."""
    node.metadata_props[ABSORBED] = json.dumps(layer_names(node)[1:] + layer_names(other))
    if MISSING in other.metadata_props:
        node.metadata_props.setdefault(MISSING, other.metadata_props[MISSING])


def set_multipliers(node: ir.Node, index: int, rate: float, decay: float) -> None:
    """Records how the learning rate and the weight decay are scaled for one of the node's inputs."""
    known = json.loads(node.metadata_props.get(MULTIPLIERS, "{}"))
    node.metadata_props[MULTIPLIERS] = json.dumps(known | {str(index): [rate, decay]})


def unique_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else the name after the run of wanted_1, wanted_2 and so on that are taken."""
    if wanted not in taken:
        return wanted
    # Trying each number in turn would take quadratic time where every layer has one name.
    end = 1
    while f"{wanted}_{end}" in taken:
        end *= 2
    return f"{wanted}_{bisect_left(range(end), True, end // 2 + 1, key=lambda n: f'{wanted}_{n}' not in taken)}"


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def count_weights(graph: ir.Graph, count: int, place: str) -> None:
    """Adds to the weights that a graph under construction holds. It is called before their memory is taken."""
    total = graph.meta[WEIGHT_COUNT] = graph.meta.get(WEIGHT_COUNT, 0) + count
    limits.WEIGHTS.check(total, place, f"It adds {count:,}.", error=limits.NetworkLimitError)


def add_constant(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    """Adds an initializer. `name` must not be that of a computed value; a clash with an initializer is resolved."""
    name = unique_name(name, graph.initializers)
    tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
    value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value
