"""Replaces operators that stand for others: an If, a function, an item of a sequence."""

from collections.abc import Sequence, Set
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.formats.onnx.opset_rules import NotConvertible
from netkiln.formats.onnx.parse import FILE_OPSET
from netkiln.model.graph import OPSET, Array, attribute, constant_of, input_of, name_of, shape_of
from netkiln.ops import infer_shapes, of_kind
from netkiln.passes.editor import Editor, discard
from netkiln.passes.size import FIXED_SIZE

_NAMED = of_kind("product", "recurrent")


def take_branch(editor: Editor, node: ir.Node) -> None:
    """Replaces an If on a constant by the branch that it takes."""
    condition = constant_of(node.inputs[0])
    if condition is None:
        raise NotConvertible("which branch it takes depends on the data")
    branch = node.attributes["then_branch" if condition.any() else "else_branch"].as_graph()
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    for name in list(branch.initializers):
        editor.graph.register_initializer(branch.initializers.pop(name))
    _replace(editor, node, nodes, results)


def expand(editor: Editor, node: ir.Node, schema: Any) -> None:
    """Replaces an operator that our opset lacks, or cannot infer shapes for, by its definition in other operators."""
    call = ir.serde.serialize_node(node)
    given = {item.name for item in call.attribute}
    defaults = (item.default_value for name, item in schema.attributes.items() if name not in given)
    call.attribute.extend(default for default in defaults if default.type)
    if schema.has_function:
        body = schema.function_body
    else:
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        encoded = schema.get_context_dependent_function(
            call.SerializeToString(), [t.SerializeToString() for t in types]
        )
        body = onnx.FunctionProto.FromString(encoded)
    if not body.node or any(item.HasField("g") for step in body.node for item in step.attribute):
        raise NotConvertible(f"it has no counterpart in opset {OPSET}")
    attributes = {item.name: ir.serde.deserialize_attribute(item) for item in call.attribute}
    values = dict(zip(body.input, node.inputs, strict=False))
    nodes = []
    for step in body.node:
        name = editor.fresh(f"{node.name}.{step.output[0]}")
        outputs = [ir.val(editor.fresh(f"{name}:{index}")) for index in range(len(step.output))]
        inner = ir.node(step.op_type, [values.get(source) for source in step.input], outputs=outputs, name=name)
        for item in step.attribute:
            found = attributes.get(item.ref_attr_name) if item.ref_attr_name else ir.serde.deserialize_attribute(item)
            if found is not None:
                inner.attributes[item.name] = ir.Attr(item.name, found.type, found.value)
        inner.meta[FILE_OPSET] = next(entry.version for entry in body.opset_import if not entry.domain)
        values.update(zip(step.output, outputs, strict=True))
        nodes.append(inner)
    _replace(editor, node, nodes, [values.get(name) for name in body.output])


def slice_instead_of_sequence(editor: Editor, node: ir.Node, unknown: Set[ir.Value]) -> None:
    """Turns a SequenceAt on a SplitToSequence, which is how PyTorch may export `chunk`, into a Slice."""
    split = node.inputs[0] and node.inputs[0].producer()
    position = constant_of(node.inputs[1])
    if not split or split.op_type != "SplitToSequence" or position is None or not unknown.isdisjoint(split.inputs):
        return
    lengths = constant_of(input_of(split, 1))
    if lengths is None:
        return
    source, axis = split.inputs[0], attribute(split, "axis", 0)
    shape = shape_of(source)
    starts = np.cumsum([0, *lengths[:-1]]) if lengths.ndim else np.arange(0, shape[axis], int(lengths))
    bounds = list(pairwise([*starts, shape[axis]]))[position.item()]
    node.op_type = "Slice"
    node.replace_input_with(0, source)
    for index, (role, value) in enumerate(zip(("starts", "ends", "axes"), (*bounds, axis), strict=True), start=1):
        editor.set_input(node, index, role, np.array([value], np.int64))
    if len(shape) != 4 or axis % 4 != 1:
        editor.graph.metadata_props[FIXED_SIZE] = "true"


class Body:
    """The nodes that stand for one. Each has its shapes at once, and arrays become constants."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.graph, self._editor, self._node = editor.graph, editor, node
        self._nodes: list[ir.Node] = []

    def node(self, op_type: str, *operands: ir.Value | Array | None, outputs: int = 1, **attributes: Any) -> ir.Node:
        editor = self._editor
        name = editor.fresh(f"{self._node.name}.{op_type.lower()}")
        inputs = [editor.constant(f"{name}.constant", x) if isinstance(x, np.ndarray) else x for x in operands]
        values = [ir.val(editor.fresh(f"{name}:{index}") if index else name) for index in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=values, name=name)
        infer_shapes(node)
        self._nodes.append(node)
        return node

    def op(self, op_type: str, *operands: ir.Value | Array | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, *operands, **attributes).outputs[0]

    def replace(self, results: Sequence[ir.Value]) -> None:
        """Puts the nodes where the walk comes next. The last product, or else the last node, takes the old name."""
        results = [value if value.producer() in self._nodes else self.op("Identity", value) for value in results]
        weighted = [node for node in self._nodes if node.op_type in _NAMED]
        (weighted or self._nodes)[-1].name = self._node.name
        for output, result in zip(self._node.outputs, results, strict=False):
            self._editor.take_over(output, result)
        self.graph.insert_after(self._node, self._nodes)
        discard(self.graph, self._node)


def _replace(editor: Editor, node: ir.Node, nodes: list[ir.Node], results: Sequence[ir.Value | None]) -> None:
    """Puts `nodes` where the walk comes next, with `results` in place of the node's outputs."""
    for output, result in zip(node.outputs, results, strict=False):
        if result is not None:
            nodes.append(copy := editor.node("Identity", [result], f"{name_of(node)}.output"))
            editor.take_over(output, copy.outputs[0])
    editor.graph.insert_after(node, nodes)
    discard(editor.graph, node)
