"""From a graph to a list of work: one short function per operator, in one table."""

from collections.abc import Callable

import onnx_ir as ir

from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower import (
    borders,
    convolutions,
    elementwise,
    indexing,
    integers,
    movement,
    norms,
    pooling,
    recurrent,
    reductions,
    sampling,
)
from netkiln.compiler.lower.attention import attention, integer_attention
from netkiln.compiler.lower.attention_pattern import ATTENTION
from netkiln.compiler.lower.context import Context, require_storable
from netkiln.compiler.lower.elementwise import FUNCTIONS
from netkiln.compiler.tensor import temporary
from netkiln.model.card import Preprocessing
from netkiln.model.graph import dtype_of, shape_of
from netkiln.ops import CONVOLUTIONS, RESHAPES, SOFTMAXES, of_kind
from netkiln.passes.cut import refuse_unsupported

Lowering = Callable[[Context, ir.Node], None]

# These only move elements, so they take tensors that have none.
_MOVERS = of_kind("reshape", "transpose", "mover", "cast")
OPERATORS: dict[str, Lowering] = {
    **dict.fromkeys(RESHAPES, movement.reshape),
    **dict.fromkeys(("Cast", "CastLike"), movement.cast),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), movement.rearrange_blocks),
    "Concat": movement.concat,
    "Dropout": movement.dropout,
    "Expand": movement.expand,
    "Pad": movement.pad,
    "Slice": movement.slice_,
    "Split": movement.split,
    "Tile": movement.tile,
    "Transpose": movement.transpose,
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), indexing.gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), indexing.scatter),
    "CumSum": indexing.cumulative_sum,
    "TopK": indexing.top_k,
    **dict.fromkeys(FUNCTIONS, elementwise.function),
    **dict.fromkeys(elementwise.OPERATIONS, elementwise.operation),
    **dict.fromkeys(reductions.REDUCTIONS, reductions.reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), reductions.argmax),
    **dict.fromkeys(CONVOLUTIONS, convolutions.conv),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), norms.group_norm),
    **dict.fromkeys(SOFTMAXES, norms.softmax),
    "AveragePool": pooling.average_pool,
    "BatchNormalization": norms.batch_norm,
    "Gemm": convolutions.gemm,
    "LayerNormalization": norms.layer_norm,
    "LpNormalization": norms.lp_norm,
    "LRN": norms.lrn,
    "MatMul": convolutions.matmul,
    "MaxPool": pooling.max_pool,
    "MaxUnpool": pooling.max_unpool,
    "Resize": movement.resize,
    "AffineGrid": sampling.affine_grid,
    "GridSample": sampling.grid_sample,
    **dict.fromkeys(of_kind("recurrent"), recurrent.recurrent),
    "LpPool": pooling.lp_pool,
    # The integer form of model/integer.py.
    **dict.fromkeys(("IntegerAdd", "IntegerMul"), integers.arithmetic),
    **dict.fromkeys(("IntegerConv", "IntegerConvTranspose"), integers.conv),
    "DequantizeLinear": borders.dequantize,
    "IntegerAttention": integer_attention,
    "IntegerAveragePool": integers.average_pool,
    "IntegerLookup": integers.lookup,
    "IntegerMatMul": integers.matmul,
    "IntegerReduceSum": integers.reduce_sum,
    "IntegerResize": integers.resize,
    "IntegerSoftmax": integers.softmax,
    "QuantizeLinear": borders.quantize,
}


def lower_graph(graph: ir.Graph, preprocessing: Preprocessing | None, *, fuse: bool) -> Context:
    """Lists the graph's work. Every layer that cannot be compiled is named in one error."""
    context = Context(graph, preprocessing, fuse=fuse)
    refused: dict[ir.Node, str] = {}
    for node in graph:
        if node in context.fused:
            continue
        context.begin(node)
        try:
            _lower_node(context, node)
        except CannotLower as reason:
            refused[node] = str(reason)
            # Stand-ins let the layers after it be judged too.
            for member in (node, *context.fused):
                for value in (value for value in member.outputs if value.name and not context.is_ready(value)):
                    context.stand_in(value, temporary(shape_of(value), dtype_of(value)))
    if refused:
        refuse_unsupported(graph, refused, graph.name or "the model")
    for value in graph.outputs:
        if value.producer() is None:
            context.bind(value, context.tensor(value))
    return context


def _lower_node(context: Context, node: ir.Node) -> None:
    # No Model holds an Attention node: it is made for lowering.
    lowering = attention if ATTENTION in node.meta else OPERATORS.get(node.op_type)
    if lowering is None:
        raise CannotLower("the compiler has no kernel for it")
    computed = [value for value in (*node.inputs, *node.outputs) if value and value.name and not value.const_value]
    for value in computed:
        require_storable(value)
        if 0 in shape_of(value) and node.op_type not in _MOVERS:
            raise CannotLower("tensors with no elements are not supported")
    lowering(context, node)
