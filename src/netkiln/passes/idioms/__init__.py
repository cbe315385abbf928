"""What exporters spell out for want of an operator, rewritten on loading as what it means. One idiom per file."""

import onnx_ir as ir

from netkiln.passes.editor import Editor, remove_dead
from netkiln.passes.idioms.adaptive_pooling import ADAPTIVE, fit_windows, forget_windows, restore_adaptive_pooling
from netkiln.passes.idioms.assignments import ASSIGNED, require_same_length, restore_assignment
from netkiln.passes.idioms.unpooling import UNDOES_POOLING, fit_unpooling, restore_unpooling

__all__ = ["follows_size", "forget_size", "refit", "restore_idioms"]

_REWRITES = (restore_unpooling, restore_adaptive_pooling, restore_assignment)


def restore_idioms(graph: ir.Graph) -> None:
    """Every shape must be known, and every constant folded."""
    editor = Editor(graph)
    for node in list(graph):
        for rewrite in _REWRITES:
            rewrite(editor, node)
    remove_dead(graph)


def follows_size(node: ir.Node) -> bool:
    """Whether the node's settings depend on the size of its input."""
    return not {ADAPTIVE, ASSIGNED, UNDOES_POOLING}.isdisjoint(node.metadata_props)


def forget_size(graph: ir.Graph) -> None:
    """Comes before shapes are inferred afresh. Each node then needs `refit`, once its inputs have their shapes."""
    if nodes := list(filter(follows_size, graph)):
        for node in nodes:
            forget_windows(node)
        remove_dead(graph)


def refit(editor: Editor, node: ir.Node) -> None:
    fit_windows(editor, node)
    fit_unpooling(node)
    require_same_length(node)
