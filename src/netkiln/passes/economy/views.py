"""Follows an axis through transposes and reshapes, and changes its length there."""

import math

import onnx_ir as ir

from netkiln.model.graph import integers, shape_of, sole_consumer
from netkiln.ops import RESHAPES, VIEWS
from netkiln.ops.axes import permutation
from netkiln.passes.editor import Editor, rewire


def private_producer(value: ir.Value | None) -> ir.Node | None:
    """The node that makes a value which is read only once."""
    return value.producer() if value and sole_consumer(value) and len(value.uses()) == 1 else None


def views_before(node: ir.Node) -> list[ir.Node]:
    """The views that lead to the node's first input and nowhere else, the nearest first."""
    views: list[ir.Node] = []
    while (earlier := private_producer(node.inputs[0])) and earlier.op_type in VIEWS:
        views.append(node := earlier)
    return views


def source_axis(view: ir.Node, axis: int) -> int | None:
    """The axis of the input that this one of the output is. None if a reshape splits it or joins it to another."""
    if view.op_type not in RESHAPES:
        return permutation(view)[axis]
    before, after = shape_of(view.inputs[0]), shape_of(view.outputs[0])
    same = (index for index, size in enumerate(before) if size == after[axis])
    return next((index for index in same if math.prod(before[:index]) == math.prod(after[:axis])), None)


def rename(editor: Editor, value: ir.Value) -> None:
    """A value that keeps its name keeps its meaning."""
    value.name = editor.fresh(f"{value.name}.changed")


def set_length(editor: Editor, node: ir.Node, axis: int, length: int) -> None:
    """Gives the node's output another length along an axis, as its inputs now ask."""
    output, shape = node.outputs[0], list(shape_of(node.outputs[0]))
    shape[axis] = length
    output.shape = ir.Shape(shape)
    rename(editor, output)
    if node.op_type in RESHAPES:
        rewire(node, "Reshape", [node.inputs[0], editor.constant(f"{node.name}.shape", integers(*shape))])
