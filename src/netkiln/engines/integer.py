"""The `reference` engine for INT8: integer arithmetic in numpy, which every target must equal bit for bit."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from netkiln.engines.base import Engine
from netkiln.engines.integer_operators import OPERATORS
from netkiln.model import Model
from netkiln.model.graph import Array, constant_of, dtype_of, name_of
from netkiln.ops import QUANTIZATION
from netkiln.ops.evaluate import evaluate
from netkiln.passes.integer import to_integer
from netkiln.passes.integer.grids import grid_of


class IntegerEngine(Engine):
    """Runs a QDQ Model. `trace` yields the tensors of `integer`, its integer form."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.integer = to_integer(model)
        self._last_readers = {value: node for node in self.integer.graph for value in node.inputs}

    def _run(self, inputs: list[Array]) -> list[Array]:
        wanted = list(self.integer.output_shapes)
        found = dict(zip(self.integer.input_shapes, inputs, strict=True))
        found.update(item for item in self._trace(inputs, {}) if item[0] in wanted)
        return [found[name] for name in wanted]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        live = dict(zip(self.integer.graph.inputs, inputs, strict=True))
        for node in self.integer.graph:
            given = [value for value in node.inputs if value is not None]
            arrays = [live[value] if value in live else np.asarray(constant_of(value)) for value in given]
            for value, array in zip(node.outputs, run_node(node, arrays), strict=True):
                if value.name:
                    yield value.name, array
                    live[value] = np.asarray(replace.get(name_of(value), array), dtype_of(value))
            for value in given:
                if self._last_readers[value] is node:
                    live.pop(value, None)


def run_node(node: ir.Node, arrays: list[Array]) -> list[Array]:
    """One node of the integer form, given an array for each input that it has."""
    is_border = node.op_type in QUANTIZATION
    if node.op_type in OPERATORS and not (is_border and grid_of(node) is None):
        return [OPERATORS[node.op_type](node, *arrays)]
    if is_border or node.op_type == "Cast" or not arrays or arrays[0].dtype not in (np.uint8, np.uint16):
        return evaluate(node, arrays)
    # ONNX Runtime lacks some operators for these types. Moving and comparing the same numbers as floats is exact.
    results = evaluate(
        node, [array.astype(np.float32) if array.dtype == arrays[0].dtype else array for array in arrays]
    )
    return [
        array.astype(dtype_of(value)) if value.name else array
        for value, array in zip(node.outputs, results, strict=True)
    ]
