"""The graph builder that importers and the zoo share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln import limits
from netkiln.model.card import Card
from netkiln.model.graph import OPSET, Array, add_constant, count_weights, name_of, shape_of, unique_name
from netkiln.model.model import Model, Source
from netkiln.ops import infer_shapes
from netkiln.ops.shapes import ShapeError, check_tensor

# Arrays and floats become constants; floating-point ones are stored as float32.
Operand = ir.Value | Array | float | None


class GraphBuilder:
    """Appends named nodes and infers their shapes at once; a node that does not fit raises ShapeError.

    A node's first output takes the node's name, and a name in use gets a numbered suffix.
    """

    def __init__(self, name: str) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=name)
        self._names: set[str] = set()

    def input(self, name: str, shape: Sequence[int]) -> ir.Value:
        check_tensor(name, shape)
        value = ir.val(self._claim(name), ir.DataType.FLOAT, shape)
        self.graph.inputs.append(value)
        return value

    def reserve(self, place: str, shape: Sequence[int]) -> None:
        """Counts an array whose size a file decides against the limit on weights, before the importer makes it."""
        count_weights(self.graph, math.prod(shape), place)

    def constant(self, name: str, array: Array | float) -> ir.Value:
        data = np.asarray(array)
        return add_constant(self.graph, self._claim(name), data.astype(np.float32) if data.dtype == float else data)

    def node(
        self,
        op_type: str,
        *operands: Operand,
        name: str,
        outputs: int = 1,
        metadata: Mapping[str, str] | None = None,
        **attributes: Any,
    ) -> ir.Node:
        name = self._claim(name)
        limits.LAYERS.check(len(self.graph) + 1, f"layer {name}", error=limits.NetworkLimitError)
        inputs = [
            operand if operand is None or isinstance(operand, ir.Value) else self.constant(f"{name}.{index}", operand)
            for index, operand in enumerate(operands)
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = [ir.val(self._claim(f"{name}:{index}") if index else name) for index in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=values, name=name, metadata_props=dict(metadata or {}))
        self.graph.append(node)
        infer_shapes(node)
        if 0 in shape_of(node.outputs[0]):
            raise ShapeError(node, "its output would be empty")
        return node

    def op(self, op_type: str, *operands: Operand, name: str, **options: Any) -> ir.Value:
        """`node`, for the usual case of one output."""
        return self.node(op_type, *operands, name=name, **options).outputs[0]

    def finish(self, outputs: Sequence[ir.Value], card: Card | None = None, source: Source | None = None) -> Model:
        for value in outputs:
            computed_once = value.producer() is not None and not value.is_graph_output()
            self.graph.outputs.append(value if computed_once else self.op("Identity", value, name=name_of(value)))
        return Model(self.graph, card or Card(), source)

    def _claim(self, wanted: str) -> str:
        name = unique_name(wanted, self._names)
        self._names.add(name)
        return name
