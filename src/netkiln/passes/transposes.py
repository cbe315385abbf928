"""Merges consecutive transposes, and cancels those that undo each other.

Also cancels across a connected region of element-wise layers, when every tensor enters it through the same transpose
(or is a constant) and leaves it through the inverse. Never if the graph gives out a value inside the region, or if a
transpose leads from the region back into it.
"""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import absorb, computed_inputs, constant_of, set_attributes, shape_of
from netkiln.ops import ELEMENTWISE
from netkiln.ops.axes import permutation
from netkiln.passes.editor import Editor

_BY_ELEMENT = ELEMENTWISE | {"Cast", "Identity"}


def cancel_transposes(graph: ir.Graph) -> None:
    editor = Editor(graph)
    seen: set[ir.Node] = set()
    for node in graph:
        if node.op_type != "Transpose":
            continue
        source = node.inputs[0]
        assert source is not None
        leader = source.producer()
        if leader is not None and leader.op_type == "Transpose":
            set_attributes(node, perm=[permutation(leader)[axis] for axis in permutation(node)] or None)
            node.replace_input_with(0, source := leader.inputs[0])
            absorb(node, leader)
        elif leader is not None and leader.op_type in _BY_ELEMENT and leader not in seen:
            region = _region(leader)
            seen.update(region)
            if _is_enclosed(region, permutation(node)):
                _move_region(editor, region, permutation(node))
                continue
        if source is not None and permutation(node) == tuple(sorted(permutation(node))):
            editor.bypass(node, source)


def _region(start: ir.Node) -> dict[ir.Node, None]:
    """The element-wise layers connected to `start`, as an ordered set."""
    region, waiting = {start: None}, [start]
    while waiting:
        node = waiting.pop()
        for neighbour in (*node.predecessors(), *node.successors()):
            if neighbour.op_type in _BY_ELEMENT and neighbour not in region:
                region[neighbour] = None
                waiting.append(neighbour)
    return region


def _is_enclosed(region: dict[ir.Node, None], order: tuple[int, ...]) -> bool:
    def inside_or_transposes(node: ir.Node | None, wanted: tuple[int, ...]) -> bool:
        return node is not None and (node in region or (node.op_type == "Transpose" and permutation(node) == wanted))

    inverse = tuple(np.argsort(order).tolist())
    for node in region:
        if node.outputs[0].is_graph_output() or len(shape_of(node.outputs[0])) != len(order):
            return False
        if not all(inside_or_transposes(value.producer(), inverse) for value in computed_inputs(node)):
            return False
        if not all(inside_or_transposes(reader, order) for reader in node.successors()):
            return False
        if any(
            after in region for reader in node.successors() if reader not in region for after in reader.successors()
        ):
            return False
    return True


def _move_region(editor: Editor, region: dict[ir.Node, None], order: tuple[int, ...]) -> None:
    exits = [reader for node in region for reader in node.successors() if reader not in region]
    for node in region:
        for index, value in enumerate(node.inputs):
            if (array := constant_of(value)) is not None:
                if array.size > 1:
                    aligned = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
                    editor.set_input(node, index, "transposed", aligned.transpose(order))
            elif value is not None and (entry := value.producer()) and entry not in region:
                node.replace_input_with(index, entry.inputs[0])
        output = node.outputs[0]
        output.shape = ir.Shape([shape_of(output)[axis] for axis in order])
        output.name = editor.fresh(f"{output.name}.transposed")
    for node in exits:
        source, output = node.inputs[0], node.outputs[0]
        assert source is not None
        name, was_output = output.name, output.is_graph_output()
        if editor.bypass(node, source) and not was_output and not source.is_graph_output():
            source.name = name
