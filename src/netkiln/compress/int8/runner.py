"""Runs a network one unit at a time, so that the tensors between units can be measured or replaced."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from netkiln.compress.int8.units import Tensors, Unit
from netkiln.model.graph import IR_VERSION, OPSET, Array, constant_of, dtype_of, name_of, shape_of
from netkiln.ops.evaluate import open_session

_LARGEST_COPIED = 1024


class Runner:
    """Runs a unit in float, through ONNX Runtime."""

    def __init__(self, unit: Unit, constants: Tensors | None = None, also: ir.Value | None = None) -> None:
        """`constants` stand in for the unit's own. It `also` gives a tensor from inside the unit."""
        self.unit, self.inputs = unit, unit.inputs
        self.outputs = list(dict.fromkeys([*unit.outputs, *filter(None, [also])]))
        own = ((value, constant_of(value)) for node in unit.nodes for value in node.inputs if value)
        weights = {value: array for value, array in own if array is not None} | dict(constants or {})
        # Large weights are fed like inputs, so that the session holds no copy. Shapes and axes must be constants.
        # So must a convolution's weights, for its own layout, which is 1.5 to 8 times as fast.
        convolves = unit.kind == "product" and unit.head.op_type == "Conv"
        large = [value for value, array in weights.items() if array.size > _LARGEST_COPIED and array.dtype == "f4"]
        fed = [] if convolves else large
        self._weights = {name_of(value): weights.pop(value) for value in fed}
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in unit.nodes],
            f"layer {unit.name}",
            [_declared(value) for value in (*self.inputs, *fed)],
            [_declared(value) for value in self.outputs],
            [onnx.numpy_helper.from_array(array, name_of(value)) for value, array in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        proto = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
        self._session = open_session(proto, optimize=convolves, lean=True)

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
