"""Lets operators that only move or compare elements work on the integers themselves."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import attribute, constant_of, dtype_of, input_of, set_attributes, sole_consumer
from netkiln.model.integer import ROUNDING, SIGNED
from netkiln.model.resize import resize_taps
from netkiln.ops import SELECTING, operator_of, where
from netkiln.passes.editor import is_used
from netkiln.passes.integer.grids import Grid, real_constant, stored
from netkiln.passes.integer.rewriter import Rewriter

_MOVERS = where(lambda record: "mover" in record.int8)


def moved_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements the node hands on as they are; none for a node that computes."""
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type not in _MOVERS or dtype_of(inputs[0]).kind != "f":
        return []
    if node.op_type in ("Pad", "Resize") and any(constant_of(value) is None for value in inputs[1:]):
        return []
    if node.op_type == "Resize":
        nearest = attribute(node, "mode", "nearest") == "nearest"
        return inputs[:1] if nearest and not any(taps.outside.any() for taps in resize_taps(node).values()) else []
    return inputs if operator_of(node).scale == "all" and node.op_type != "Pad" else inputs[:1]


def fill_of(node: ir.Node) -> float:
    """What a Pad or MaxUnpool puts where there was no element."""
    fill = constant_of(input_of(node, 2)) if node.op_type == "Pad" else None
    return 0.0 if fill is None else float(fill.item())


def sink_dequantize(rewriter: Rewriter, node: ir.Node) -> None:
    """Turns DQ then mover into mover then DQ, where all that is moved lies on one grid."""
    sources = [stored(value) for value in moved_inputs(node)]
    first = sources[0] if sources else None
    if first is None or not first.grid.is_scalar or first.grid.scale <= 0 or constant_of(first.value) is not None:
        return
    grid = first.grid
    if not all(source and source.grid.same_as(grid) for source in sources) or fill_of(node):
        return
    if grid.dtype != np.uint8 and (grid.dtype != np.uint16 or node.op_type in SELECTING):
        return
    kept = _kept(moved_inputs(node)[0].producer())
    for index, source in enumerate(sources):
        node.replace_input_with(index, source.value if source else None)
    _set_fill(rewriter, node, grid)
    for output in node.outputs:
        if not output.name or dtype_of(output).kind != "f":
            continue
        parameters = [None, grid.scale.astype(np.float32), grid.zero.astype(grid.dtype)]
        dequantize = rewriter.insert(node, "DequantizeLinear", parameters, output)
        dequantize.metadata_props.update(kept)
        rewriter.graph.insert_after(node, dequantize)
        name = output.name
        rewriter.take_over(output, dequantize.outputs[0])
        dequantize.replace_input_with(0, output)
        output.name, output.type = rewriter.fresh(f"{name}.integer"), first.value.type
        rewriter.unnamed.add(output)


def hoist_quantize(rewriter: Rewriter, quantize: ir.Node, grid: Grid) -> list[ir.Node]:
    """Turns mover then Q into Q then mover, and returns the new QuantizeLinear nodes."""
    value = quantize.inputs[0]
    node = value.producer() if value is not None else None
    if value is None or node is None or sole_consumer(value) is not quantize or not moved_inputs(node):
        return []
    if grid.dtype != np.uint8 or not grid.is_scalar or grid.scale <= 0 or sum(map(is_used, node.outputs)) > 1:
        return []
    if node.op_type == "Split":
        return []
    hoisted = []
    for index, source in enumerate(moved_inputs(node)):
        if (array := real_constant(source)) is not None:
            rewriter.set_input(node, index, "integers", grid.integers(array))
            continue
        hoisted.append(
            rewriter.insert(node, "QuantizeLinear", [source, *quantize.inputs[1:]], source, ir.DataType.UINT8)
        )
        hoisted[-1].metadata_props.update(_kept(quantize))
        node.replace_input_with(index, hoisted[-1].outputs[0])
    _set_fill(rewriter, node, grid)
    value.type = quantize.outputs[0].type
    rewriter.take_over(quantize.outputs[0], value)
    rewriter.graph.remove(quantize, safe=True)
    return hoisted


def _kept(border: ir.Node | None) -> dict[str, str]:
    """The metadata that goes with a Q or DQ node when it moves."""
    return {key: text for key, text in border.metadata_props.items() if key in (ROUNDING, SIGNED)} if border else {}


def _set_fill(rewriter: Rewriter, node: ir.Node, grid: Grid) -> None:
    if node.op_type == "Pad":
        rewriter.set_input(node, 2, "fill", grid.integers(fill_of(node)))
    elif node.op_type == "MaxUnpool":
        set_attributes(node, zero=int(grid.zero))
