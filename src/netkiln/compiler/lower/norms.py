"""Layer norm and RMS norm in one step, where their rows allow that."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.lower import reductions
from netkiln.compiler.lower.context import Context, require_floats
from netkiln.compiler.lower.elementwise import with_activation
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import Loop
from netkiln.compiler.tensor import Tensor, temporary
from netkiln.model.graph import add_constant, attribute, constant_of, set_attributes, shape_of
from netkiln.ops.axes import reduced
from netkiln.passes.layer_norms import RMS_NORM
from netkiln.passes.patterns import Match, join, matches, scalar_of

# The kernel sums a row in one go. Longer ones are summed in parts, which keeps rounding errors small.
_LONGEST_ROW = 8192
# Rows in a unit of work: a multiple of every target's lanes.
_PIECE = 16
# In `Node.meta`: this layer norm takes the mean as zero. The Model's opset has no such operator.
_RMS = "rms"


def join_rms_norms(graph: ir.Graph) -> None:
    """Only over the last axes. A constant scale along them goes in too. The result is for lowering."""
    for node in reversed(list(graph)):
        if node.graph is graph:
            any(_join_rms_norm(graph, match) for match in matches([("Mul", RMS_NORM, "scale"), RMS_NORM], node))


def _join_rms_norm(graph: ir.Graph, match: Match) -> bool:
    source, scale, epsilon = match.values["x"], match.values.get("scale"), scalar_of(match.values["epsilon"])
    mean, shape = next(node for node in match.nodes if node.op_type == "ReduceMean"), shape_of(source)
    axis = len(shape) - len(reduced(mean))
    if list(reduced(mean)) != list(range(axis, len(shape))) or not attribute(mean, "keepdims", 1) or epsilon is None:
        return False
    if scale and (constant_of(scale) is None or shape_of(scale) != shape[axis:]):
        return False
    if shape_of(match.nodes[-1].outputs[0]) != shape or not 1 < math.prod(shape[axis:]) <= _LONGEST_ROW:
        return False
    scale = scale or add_constant(graph, f"{mean.name}.ones", np.ones(shape[axis:], np.float32))
    node = join(match.nodes, "LayerNormalization", source, scale)
    set_attributes(node, axis=axis, epsilon=epsilon)
    node.meta[_RMS] = True
    return True


def layer_norm(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    source = context.tensor(node.inputs[0])
    axis = attribute(node, "axis", -1) % source.rank
    shape, parameters = (*source.shape[:axis], math.prod(source.shape[axis:])), [*filter(None, node.inputs[1:])]
    order = (*(other for other in source.order if other < axis), *range(axis, source.rank))
    is_plain = all(math.prod(shape_of(p)) == math.prod(shape_of(p)[axis - source.rank :]) for p in parameters)
    if not is_plain or shape[-1] > _LONGEST_ROW or any(value.name for value in node.outputs[1:]):
        reductions.layer_norm_in_steps(context, node)
        return

    def as_rows(tensor: Tensor, *shape: int) -> Tensor | None:
        view = tensor.reshaped(shape)
        return view if view and view.is_adjacent(len(shape) - 1) else None

    def as_row(value: ir.Value) -> Tensor:
        whole = context.tensor(value).broadcast((1,) * axis + source.shape[axis:])
        return as_rows(whole, shape[-1]) or context.dense_copy(whole).reshape(shape[-1])

    rows = as_rows(source, *shape) or context.dense_copy(source, order).reshape(*shape)
    scale, *bias = map(as_row, parameters)
    value, function = with_activation(context, node)
    out = context.narrow_result(value, order)
    out = out if as_rows(out, *shape) else temporary(out.shape, out.dtype, order)
    results = out.reshape(*shape)
    run, *outer = calls.merged_loops(shape[:-1], [results.strides, rows.strides]) or [Loop(1, (0, 0))]
    layer = structs.Norm(
        out.dtype,
        rows.dtype,
        calls.around(run, outer, _PIECE),
        size=shape[-1],
        epsilon=attribute(node, "epsilon", 1e-5),
        centred=_RMS not in node.meta,
        scale_type=scale.dtype,
        bias_type=bias[0].dtype if bias else None,
        has_bias=bool(bias),
        function=function,
    )
    context.emit(Call(layer, (results, rows, scale, *bias), out.size / 2))
    context.bind(value, out)
