"""Moves an activation from behind transposes and reshapes to the product before them, whose step then takes it in.

Never if a value on the way is read elsewhere, nor for a PRelu whose slopes belong to an axis that the views may move.
"""

import math

import onnx_ir as ir

from netkiln.model.graph import computed_inputs, name_of, shape_of
from netkiln.ops import PRODUCTS, of_kind
from netkiln.passes.economy.views import private_producer, rename, views_before
from netkiln.passes.editor import Editor

_FUNCTIONS = of_kind("function")


def activate_before_views(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in list(graph):
        if node.op_type not in _FUNCTIONS or computed_inputs(node) != [node.inputs[0]]:
            continue
        views, result = views_before(node), node.outputs[0]
        source = views[-1].inputs[0] if views else None
        product = private_producer(source)
        if source is None or product is None or product.op_type not in PRODUCTS or source.dtype != result.dtype:
            continue
        operands = [shape_of(value) for value in node.inputs[1:] if value]
        if any(math.prod(shape) > 1 or len(shape) > len(shape_of(source)) for shape in operands):
            continue
        for view in views:
            rename(editor, view.outputs[0])
        editor.take_over(result, views[0].outputs[0])
        result.shape, result.name = source.shape, editor.fresh(f"{name_of(node)}.before_views")
        node.replace_input_with(0, source)
        views[-1].replace_input_with(0, result)
        graph.remove(node)
        graph.insert_after(product, node)
