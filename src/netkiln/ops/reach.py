"""How far a network's answer at one place depends on the image around it, and so how it may be cut into tiles."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import onnx_ir as ir

from netkiln.model.graph import attribute, constant_of, input_of, shape_of
from netkiln.model.resize import resize_taps
from netkiln.model.windows import window_of
from netkiln.ops import CONVOLUTIONS, OPERATORS
from netkiln.ops.axes import permutation

_SLIDING = {"Conv", "MaxPool", "AveragePool", "LpPool"}
# With other modes, a Resize's taps depend on the size of its input.
_UNIFORM_RESIZING = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")


@dataclass(frozen=True)
class Reach:
    """Of a tensor. Moving the image by `stride` pixels moves it alike, except within `margin` cells of its edges."""

    # Its cells for each pixel of the image.
    scale: Fraction = Fraction(1)
    margin: int = 0
    stride: int = 1
    # Those of its rows and columns.
    axes: tuple[int, ...] = (2, 3)

    def resampled(self, factor: Fraction, margin: Fraction | int) -> "Reach":
        scale = self.scale * factor
        return replace(self, scale=scale, margin=math.ceil(margin), stride=math.lcm(self.stride, scale.denominator))


def reach_of(graph: ir.Graph) -> Reach | None:
    """Of the first output. None where it may depend on the whole image, or on where in the image a pixel lies."""
    known: dict[ir.Value | None, Reach | None] = {graph.inputs[0]: Reach()}
    for node in graph:
        if given := [known[value] for value in node.inputs if value in known]:
            sources = [reach for reach in given if reach]
            is_plain = len(sources) == len(given) and len({(reach.scale, reach.axes) for reach in sources}) == 1
            found = None
            if is_plain and node.op_type in OPERATORS:
                margin, stride = max(r.margin for r in sources), math.lcm(*(r.stride for r in sources))
                source = next(value for value in node.inputs if value in known)
                others = [value for value in node.inputs if value is not None and value not in known]
                found = _through(node, replace(sources[0], margin=margin, stride=stride), shape_of(source), others)
            known |= dict.fromkeys(node.outputs, found)
    return known.get(graph.outputs[0])


def coarsest_stride(graph: ir.Graph) -> int:
    """By how much the smallest map that a convolution makes is narrower than the image."""
    maps = (shape_of(node.outputs[0]) for node in graph if node.op_type in CONVOLUTIONS)
    narrowest = min((shape[3] for shape in maps if len(shape) == 4 and min(shape[2:]) > 1), default=math.inf)
    return 1 << round(math.log2(max(shape_of(graph.inputs[0])[3] / narrowest, 1)))


def _through(node: ir.Node, reach: Reach, before: tuple[int, ...], constants: list[ir.Value]) -> Reach | None:
    record, after = OPERATORS[node.op_type], shape_of(node.outputs[0])
    if len(after) != len(before):
        return None
    if record.kind == "transpose":
        return replace(reach, axes=tuple(map(permutation(node).index, reach.axes)))
    growth = [after[axis] - before[axis] for axis in reach.axes]
    if not set(record.axes(node)) & set(reach.axes):
        # A constant that differs from place to place, such as a position embedding, holds at one size alone.
        is_laid_over = record.channels == "broadcast" or node.op_type == "Concat"
        shapes = [(1,) * len(after) + shape_of(value) for value in constants if is_laid_over]
        is_uniform = all(shape[axis - len(after)] == 1 for shape in shapes for axis in reach.axes)
        return reach if is_uniform and not any(growth) else None
    if node.op_type == "Pad" and attribute(node, "mode", "constant") != "wrap":
        return replace(reach, margin=reach.margin + max(*growth, 0))
    if node.op_type == "Slice":
        steps = constant_of(input_of(node, 4))
        return reach if steps is None or (steps == 1).all() else None
    if reach.axes != (2, 3):
        return None
    if node.op_type in _SLIDING or node.op_type == "ConvTranspose":
        return _through_window(node, reach, before[2:], after[2:])
    factor, other = (Fraction(after[axis], before[axis]) for axis in reach.axes)
    if factor != other or min(factor.numerator, factor.denominator) > 1:
        return None
    if node.op_type in ("DepthToSpace", "SpaceToDepth"):
        return reach.resampled(factor, reach.margin * factor)
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if node.op_type == "Resize" and mode in _UNIFORM_RESIZING:
        taps = max(taps.indices.shape[1] for taps in resize_taps(node).values())
        return reach.resampled(factor, (reach.margin + math.ceil(taps / 2)) * factor)
    return None


def _through_window(node: ir.Node, reach: Reach, before: tuple[int, ...], after: tuple[int, ...]) -> Reach | None:
    window = window_of(node)
    stride, other = window.strides
    if stride != other:
        return None
    spans = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(window.kernel, window.dilations, strict=True)]
    slides = node.op_type in _SLIDING
    # The padding at the far end is taken from the shapes, which also know of rounding up and of `output_padding`.
    sides = zip(spans, window.pads_begin, *((after, before) if slides else (before, after)), strict=True)
    pads = [(span, begin, (coarse - 1) * stride + span - begin - fine) for span, begin, coarse, fine in sides]
    if slides:
        return reach.resampled(Fraction(1, stride), Fraction(reach.margin + max(max(p[1:]) for p in pads), stride))
    unfinished = max(span - stride - min(begin, end) for span, begin, end in pads)
    return reach.resampled(Fraction(stride), reach.margin * stride + max(unfinished, 0))
