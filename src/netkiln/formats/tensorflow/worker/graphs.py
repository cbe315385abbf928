"""From a flat TensorFlow graph to ONNX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from netkiln.errors import UsageError
from netkiln.formats.tensorflow.exchange import UNNAMED, Conversion, Request
from netkiln.formats.tensorflow.worker.ends import find_outputs, find_port, first_layer_inputs
from netkiln.formats.tensorflow.worker.inference import set_to_inference
from netkiln.formats.tensorflow.worker.nodes import (
    LAYERS,
    NodeDef,
    Nodes,
    Port,
    operands,
    reach,
    readers_of,
    reference_to,
)
from netkiln.formats.tensorflow.worker.specialize import Gone, MisfitError, Specialized, needed
from netkiln.formats.tensorflow.worker.to_onnx import fixed_shape, refuse, sample, spatial_axes, to_onnx
from netkiln.keywords import Keyword
from netkiln.text import some

# An input's type and declared shape.
_Declared = tuple[Any, list[int | None]]


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs that a file names. A frozen graph names none."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]


def convert_graph(
    nodes: Nodes, read_variable: Callable[[NodeDef], Any], signature: Signature, request: Request
) -> Conversion:
    set_to_inference(nodes)
    origin, warnings = request.path, []

    def ports(names: tuple[str, ...], option: str) -> dict[str, Port]:
        named = signature.inputs | signature.outputs
        return {name.removesuffix(":0"): named.get(name) or find_port(nodes, name, option, origin) for name in names}

    starts, ends = ports(request.inputs, "inputs"), ports(request.outputs, "outputs") or signature.outputs
    if not ends:
        names, picked = find_outputs(nodes, [name for name, _ in starts.values()], origin)
        ends = {name: (name, 0) for name in names}
        warnings += [
            f"it is a training graph, and {names[0]} is taken as its output; {Keyword('outputs')} names another"
        ] * picked

    converter = _Converter(nodes, read_variable, request)
    built = converter.build(list(starts.values()), list(ends.values()))
    results = {name: built.value(port) for name, port in ends.items()}
    if any(value is Gone.UNKNOWN for value in results.values()):
        _refuse(built, list(ends.values()))
    for name, value in results.items():
        if not tf.is_tensor(value) or value.op.type == "Placeholder":
            why = "is computed only in training" if value is Gone.DEAD else "is an input or a constant, not a layer"
            raise UsageError(f"{origin}: {name} {why}", f"Name another with {Keyword('outputs')}.")

    used = reach([value.op.name for value in results.values()], lambda name: _sources(built.graph, name))
    names_of = {port: name for name, port in (signature.inputs | starts).items()}
    fed = {names_of.get(port, reference_to(port)): value for port, value in built.fed.items() if value.op.name in used}
    if starts and (differing := set(fed) ^ set(starts)):
        raise UsageError(
            f"{origin}: {Keyword('inputs')} and the inputs that the outputs need differ in {some(sorted(differing))}",
            "Name one tensor on every path from the inputs to the outputs.",
        )
    with built.graph.as_default():
        outputs = [tf.identity(value, UNNAMED) for value in results.values()]
    inputs = {name: sample(value.shape, value.dtype.as_numpy_dtype) for name, value in fed.items()}
    with tf.compat.v1.Session(graph=built.graph) as session:
        expected = session.run(outputs, {fed[name]: array for name, array in inputs.items()})
    onnx = to_onnx(
        built.graph, nodes, input_names=[x.name for x in fed.values()], output_names=[y.name for y in outputs]
    )
    warnings += _norm_warnings({name: moving for name, moving in built.training_norms.items() if name in used})
    return Conversion(onnx, inputs, dict(zip(ends, expected, strict=True)), built.fixed_size, warnings)


@dataclass(frozen=True)
class _Converter:
    nodes: Nodes
    read_variable: Callable[[NodeDef], Any]
    request: Request

    def build(self, starts: list[Port], ends: list[Port]) -> Specialized:
        """At the graph's own size where the Model can be resized later, which explains misfits better."""
        declared = {port: self._declared(port) for port in starts}
        for name in needed(self.nodes, starts, ends):
            if _is_input(self.nodes[name]):
                declared[name, 0] = self._declared((name, 0))
        free = any(shape[axis] is None for _, shape in declared.values() for axis in spatial_axes(shape))
        if not free and not (built := self._at(declared, ends, None)).fixed_size:
            return built
        return self._at(declared, ends, self.request.size) if free or self.request.size else built

    def _at(self, declared: dict[Port, _Declared], ends: list[Port], size: tuple[int, int] | None) -> Specialized:
        def with_channels(count: int) -> Specialized:
            feeds = {
                port: (dtype, fixed_shape(shape, size, reference_to(port), self.request.path, count))
                for port, (dtype, shape) in declared.items()
            }
            is_checkpoint = self.request.kind in ("meta", "graph") and self.request.weights is not None
            return Specialized(self.nodes, self.read_variable, self.request.path, is_checkpoint).run(feeds, ends)

        try:
            return with_channels(3)
        except MisfitError:
            if all(shape[-1:] != [None] for _, shape in declared.values()):
                raise
            return with_channels(1)

    def _declared(self, port: Port) -> _Declared:
        """An inner tensor's type and shape are those that the part before it gives, if that part can be read."""
        node = self.nodes[port[0]]
        if node.op in ("Placeholder", "PlaceholderWithDefault"):
            shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
            return tf.as_dtype(node.attr["dtype"].type), shape.as_list() if shape.rank else [None] * 4
        try:
            value = self.build([], [port]).value(port)
        except UsageError:
            value = None
        if tf.is_tensor(value):
            return value.dtype, value.shape.as_list()
        hints = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        shape = tf.TensorShape(hints[port[1]] if port[1] < len(hints) else None)
        return tf.float32, shape.as_list() if shape.rank else [None] * 4


def _is_input(node: NodeDef) -> bool:
    """Whether it is a placeholder for an array of numbers. Old graphs give an unknown shape as a scalar's."""
    if node.op != "Placeholder" or node.attr["dtype"].type in (tf.string, tf.resource):
        return False
    return bool(node.attr["shape"].shape.dim) or node.attr["dtype"].type in (tf.float32, tf.uint8)


def _sources(graph: Any, name: str) -> list[str]:
    return [tensor.op.name for tensor in graph.get_operation_by_name(name).inputs]


def _refuse(built: Specialized, ends: list[Port]) -> NoReturn:
    nodes = built.nodes
    lost = [name for name, value in built.values.items() if value is Gone.UNKNOWN]
    layers = [name for name in built.values if nodes[name].op in LAYERS]
    after_layers = reach(layers, readers_of(nodes).__getitem__)
    crossing = [*(port for name in lost for port in operands(nodes[name])), *ends]
    last = [reference_to(port) for port in crossing if port[0] in after_layers and tf.is_tensor(built.value(port))]
    first = first_layer_inputs(nodes, layers) if not last and set(layers) <= set(lost) else []
    found = [(name, nodes[name].op, reason) for name, reason in built.unsupported.items()]
    refuse(built.origin, found, {"inputs": first, "outputs": list(dict.fromkeys(last))})


def _norm_warnings(norms: dict[str, bool]) -> list[str]:
    fates = {True: "their moving statistics", False: "each image's own statistics, as in TensorFlow"}
    return [
        f"these batch norms were saved in training mode, and use {fate}: {some(names)}"
        for moving, fate in fates.items()
        if (names := [name for name in norms if norms[name] == moving])
    ]
