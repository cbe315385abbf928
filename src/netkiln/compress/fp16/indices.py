"""Finds the layers that hold indices as floats. FP16 has every whole number only up to 2,048."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from netkiln.compress.fp16.groups import is_float
from netkiln.ops import PRODUCTS, of_kind

_CASTS = of_kind("cast")


def layers_on_indices(graph: ir.Graph) -> dict[ir.Node, str]:
    """All that is computed from an index or becomes one, as far as the nearest weights, with the reason."""
    casts = [node for node in graph if node.op_type in _CASTS]
    after = _reached(
        (node for node in casts if _is_index(node.inputs[0]) and is_float(node.outputs[0])),
        lambda node: (reader for value in filter(is_float, node.outputs) for reader in value.consumers()),
    )
    before = _reached(
        (node for node in casts if is_float(node.inputs[0]) and _is_index(node.outputs[0])),
        lambda node: (value.producer() for value in node.inputs if value and is_float(value)),
    )
    return {node: "it holds indices, which FP16 would round" for node in graph if node in after or node in before}


def _is_index(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)


def _reached(starts: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node | None]]) -> set[ir.Node]:
    found = set(pending := list(starts))
    for node in pending:
        new = {other for other in neighbours(node) if other and other.op_type not in PRODUCTS} - found
        found |= new
        pending += new
    return found
