"""The `reference` engine: ONNX Runtime on the graph as it is.

On a CPU, ONNX Runtime computes a run of FP16 layers in FP32, which hides overflow. So an FP16 graph runs one layer at
a time, and each tensor is rounded as it is stored.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Literal

import numpy as np
import onnx_ir as ir
import onnxruntime

from netkiln.engines.base import Engine
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, name_of, shape_of
from netkiln.model.windows import convolve, convolve_transposed, window_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS
from netkiln.ops.evaluate import Evaluator, open_session
from netkiln.ops.exact import may_trap
from netkiln.ops.weights import to_rows
from netkiln.passes.editor import is_used, values_of

Accumulation = Literal["fp32", "fp16"]
_CONVOLUTIONS = {"Conv": convolve, "ConvTranspose": convolve_transposed}


class ReferenceEngine(Engine):
    def __init__(
        self, model: Model, threads: int = 1, *, accumulate: Accumulation = "fp32", rounded: Set[str] | None = None
    ) -> None:
        """`accumulate` is the type in which FP16 convolutions and matrix products keep their sums.

        If `rounded` is given, the FP16 tensors that it does not name stay in FP32, as inside a step of the C.
        """
        super().__init__(model)
        self._threads, self._accumulate, self._rounded = threads, accumulate, rounded
        has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in values_of(model.graph))
        self._by_layer = has_halves or may_trap(model.graph)
        self._evaluate = Evaluator(threads)
        # Made on first use, because a session holds its own copy of the weights, and tracing needs none.
        self._session: onnxruntime.InferenceSession | None = None
        self._constants: dict[ir.Value, Array] = {}

    def _run(self, inputs: list[Array]) -> list[Array]:
        if self._by_layer:
            return self._traced_outputs(inputs)
        self._session = self._session or open_session(self.model, self._threads)
        try:
            return list(self._session.run(None, dict(zip(self.model.input_shapes, inputs, strict=True))))
        except Exception as cause:  # ONNX Runtime's exceptions share no other base class.
            raise UnsupportedError(f"ONNX Runtime cannot run {self.model.name} on this input", str(cause)) from cause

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
        if self._rounded is not None and value.name not in self._rounded and dtype_of(value) == np.float16:
            return np.asarray(array, np.float32)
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
                return [_sum_in_halves(self._evaluate, node, arrays)]
        if node.op_type == "Sigmoid" and arrays[0] is not None:
            # ONNX Runtime's is off by up to 1e-7, which is much of a detector's scores where it sees nothing.
            with np.errstate(over="ignore"):
                return [1 / (1 + np.exp(-arrays[0]))]
        return self._evaluate(node, arrays)


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _sum_in_halves(evaluate: Evaluator, node: ir.Node, arrays: Sequence[Array | None]) -> Array:
    """The node's output, from float32 operands. The bias starts the sum.

    Devices with FP16 accumulators differ in the order of their sums. Here it is rounded after each input channel.
    """
    x, weights, *bias = (array for array in arrays if array is not None)
    total = np.zeros((), np.float16)
    for part, part_weights in _by_input_channel(node, x, weights):
        (term,) = evaluate(node, [part, part_weights, *bias])
        total = np.add(total, term, out=term).astype(np.float16)
        bias = [np.zeros_like(array) for array in bias]
    return total


def _by_input_channel(node: ir.Node, x: Array, weights: Array) -> Iterator[tuple[Array, Array]]:
    if node.op_type not in CONVOLUTIONS:
        x_axis = 0 if attribute(node, "transA") else -1
        weights_axis = -1 if attribute(node, "transB") or weights.ndim == 1 else -2
        for channel in range(x.shape[x_axis]):
            yield x.take([channel], x_axis), weights.take([channel], weights_axis)
        return
    per_group = x.shape[1] // attribute(node, "group", 1)
    for channel in range(per_group):
        in_each_group = slice(channel, None, per_group)
        yield x[:, in_each_group], weights[:, [channel]] if node.op_type == "Conv" else weights[in_each_group]


class Float64Engine(ReferenceEngine):
    """The graph in float64, which tells rounding from a fault. ONNX Runtime has no convolutions for it.

    The few other layers that lack it, such as Resize, run in float32. That is one rounding, where a sum has hundreds.
    """

    def _run(self, inputs: list[Array]) -> list[Array]:
        return self._traced_outputs(inputs)

    def _stored(self, array: Array, value: ir.Value) -> Array:
        return _as(np.float64, np.asarray(array))

    def _compute(self, node: ir.Node, arrays: list[Array | None]) -> list[Array]:
        wide = [None if array is None else _as(np.float64, array) for array in arrays]
        if node.op_type in _CONVOLUTIONS:
            x, weights, *bias = (array for array in wide if array is not None)
            size, rows = shape_of(node.outputs[0])[2:], to_rows(node, weights)
            sums = _CONVOLUTIONS[node.op_type](x, rows, attribute(node, "group", 1), window_of(node), size)
            return [sums + bias[0].reshape(-1, *[1] * len(size)) if bias else sums]
        try:
            return super()._compute(node, wide)
        except UnsupportedError:
            return super()._compute(node, [None if array is None else _as(np.float32, array) for array in arrays])


def _as(dtype: type[np.floating], array: Array) -> Array:
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array
