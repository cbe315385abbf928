"""Moves a Pad into the convolutions that read it.

Fires for constant zeros added to the spatial axes, which for integers are the zero point. Never for other fills or
modes, for cropping, or where the convolution works out its own padding from the input's size. Never for pooling, which
does not treat padding as zeros.
"""

import onnx_ir as ir

from netkiln.model.graph import absorb, attribute, constant_of, input_of, set_attributes
from netkiln.model.windows import window_of
from netkiln.ops.axes import padded, spatial
from netkiln.ops.shapes import is_padded_same


def fold_padding(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type.removeprefix("Integer") != "Conv" or is_padded_same(node):
            continue
        zero = attribute(node, "x_zero", 0)
        while (source := node.inputs[0]) and (pad := source.producer()) and (added := _spatial_zeros(pad, zero)):
            window = window_of(node)
            pads = [own + more for own, more in zip(window.pads_begin + window.pads_end, added, strict=True)]
            set_attributes(node, pads=pads, auto_pad=None)
            node.replace_input_with(0, pad.inputs[0])
            absorb(node, pad)


def _spatial_zeros(node: ir.Node, zero: int) -> list[int] | None:
    """What a Pad adds, in the order of a convolution's `pads`, if a convolution could add it instead."""
    if node.op_type != "Pad" or attribute(node, "mode", "constant") != "constant":
        return None
    if any(value is not None and value.const_value is None for value in node.inputs[1:]):
        return None
    pads, fill = padded(node), constant_of(input_of(node, 2))
    if any(axis < 2 or min(sides) < 0 for axis, sides in pads.items()) or (0 if fill is None else fill.item()) != zero:
        return None
    return [pads.get(axis, (0, 0))[side] for side in (0, 1) for axis in spatial(node)]
