"""Puts a task's decoding into the graph, in standard operators, for runtimes that have no netkiln beside them."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import integers, name_of
from netkiln.ops.builder import GraphBuilder, Operand
from netkiln.tasks import limits_for, task_of

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class TailBuilder(GraphBuilder):
    """Continues a graph from the `raw` outputs of the Model of this `name`."""

    def __init__(self, graph: ir.Graph, raw: Sequence[ir.Value], name: str) -> None:
        self.graph, self.raw, self.name = graph, list(raw), name
        self._names = {*graph.initializers, *map(name_of, graph.inputs), *map(name_of, graph)}
        self._names |= {value.name or "" for node in graph for value in node.outputs}

    def __call__(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> ir.Value:
        return self.op(op_type, *operands, name=name or f"decode/{op_type}", **attributes)

    def declared(
        self, op_type: str, operands: list[ir.Value], shape: list[int | None], *dtypes: ir.DataType, **attributes: int
    ) -> ir.Value:
        """The last output of a node that meets data-dependent lengths, and so has its shape given, not inferred."""
        outputs = [ir.val(self._claim(f"decode/{op_type}"), dtype, ir.Shape(shape)) for dtype in dtypes]
        self.graph.append(ir.node(op_type, operands, attributes, outputs=outputs, name=outputs[0].name))
        return outputs[-1]

    def pick(self, value: ir.Value, picked: range, axis: int = 0) -> ir.Value:
        return self("Slice", value, *map(integers, (picked.start, picked.stop, axis, picked.step)))

    def floats(self, output: int) -> ir.Value:
        value = self.raw[output]
        return value if value.dtype == FLOAT else self("Cast", value, to=FLOAT)


def append_decoding(
    model: Model, *, score: float | None = None, iou: float | None = None, max_boxes: int | None = None
) -> Model:
    """A copy of the Model whose outputs are the task's answers. No pass may follow: some shapes depend on the data."""
    task, graph = task_of(model), model.copy().graph
    limits = limits_for(model, score, iou, max_boxes)
    outputs, changes = task.decode_in_graph(TailBuilder(graph, graph.outputs, model.name), limits)
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    # Without its source text: the graph is no longer what a Darknet or Caffe file can hold.
    return Model(graph, model.card.replace(**{"task": task.name, "scores": None} | changes), origin=model.origin)
