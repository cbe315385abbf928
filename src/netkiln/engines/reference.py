"""The `reference` engine: ONNX Runtime on the graph as it is.

On a CPU, ONNX Runtime computes a run of FP16 layers in FP32, which hides overflow. So an FP16 graph runs one layer at
a time, and each tensor is rounded as it is stored.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import onnx_ir as ir
import onnxruntime

from netkiln.engines.base import Engine
from netkiln.engines.half_sums import sum_in_halves
from netkiln.model import Model
from netkiln.model.graph import Array, constant_of, dtype_of, name_of
from netkiln.ops import PRODUCTS
from netkiln.ops.evaluate import Evaluator, open_session
from netkiln.passes.editor import is_used, values_of

Accumulation = Literal["fp32", "fp16"]


class ReferenceEngine(Engine):
    def __init__(self, model: Model, threads: int = 1, *, accumulate: Accumulation = "fp32") -> None:
        """`accumulate` is the type in which FP16 convolutions and matrix products keep their sums."""
        super().__init__(model)
        self._threads, self._accumulate = threads, accumulate
        self._has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in values_of(model.graph))
        self._evaluate = Evaluator(threads)
        # Made on first use, because a session holds its own copy of the weights, and tracing needs none.
        self._session: onnxruntime.InferenceSession | None = None
        self._constants: dict[ir.Value, Array] = {}

    def _run(self, inputs: list[Array]) -> list[Array]:
        if self._has_halves:
            return self._traced_outputs(inputs)
        self._session = self._session or open_session(self.model.to_proto(), self._threads)
        return list(self._session.run(None, dict(zip(self.model.input_shapes, inputs, strict=True))))

    def _traced_outputs(self, inputs: list[Array]) -> list[Array]:
        found, wanted = dict(zip(self.model.input_shapes, inputs, strict=True)), self.model.output_shapes
        found |= {name: array for name, array in self._trace(inputs, {}) if name in wanted}
        return [found[name] for name in wanted]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        graph = self.model.graph
        live = dict(zip(graph.inputs, inputs, strict=True))
        readers = Counter(value for node in graph for value in node.inputs)
        for node in graph:
            results = self._compute(node, [self._operand(value, live) for value in node.inputs])
            readers.subtract(node.inputs)
            for value, array in zip(node.outputs, results, strict=True):
                if is_used(value):
                    name, stored = name_of(value), self._stored(array, value)
                    yield name, stored
                    live[value] = self._stored(replace[name], value) if name in replace else stored
            live = {value: array for value, array in live.items() if readers[value]}

    def _stored(self, array: Array, value: ir.Value) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(array, dtype_of(value))

    def _operand(self, value: ir.Value | None, live: Mapping[ir.Value, Array]) -> Array | None:
        if value is None:
            return None
        if value in live:
            return _widened(live[value])
        if value not in self._constants:
            constant = constant_of(value)
            assert constant is not None, f"{value.name} is read before it is computed"
            self._constants[value] = _widened(constant)
        return self._constants[value]

    def _compute(self, node: ir.Node, arrays: list[Array | None]) -> list[Array]:
        gives_halves = node.outputs[0].dtype == ir.DataType.FLOAT16
        if gives_halves and self._accumulate == "fp16" and node.op_type in PRODUCTS:
            with np.errstate(over="ignore", invalid="ignore"):
                return [sum_in_halves(self._evaluate, node, arrays)]
        if node.op_type == "Sigmoid" and arrays[0] is not None:
            # ONNX Runtime's is off by up to 1e-7, which is much of a detector's scores where it sees nothing.
            with np.errstate(over="ignore"):
                return [1 / (1 + np.exp(-arrays[0]))]
        return self._evaluate(node, arrays)


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array
