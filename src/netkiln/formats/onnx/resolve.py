"""One walk over a file's graph that converts each node to our opset, infers its shapes, and folds shape arithmetic.

The three depend on each other: a Reshape has a shape only once the Shape, Gather and Concat before it are folded.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.formats.onnx.composites import decompose, is_composite
from netkiln.formats.onnx.inline import expand, slice_instead_of_sequence, take_branch
from netkiln.formats.onnx.opset_rules import NotConvertible
from netkiln.formats.onnx.opsets import convert, schema_of
from netkiln.formats.onnx.parse import decode, stored_array
from netkiln.model.bfloat16 import is_bfloat_cast
from netkiln.model.graph import OPSET, WEIGHT_COUNT, Array, attribute, constant_of, count_weights, name_of, shape_of
from netkiln.ops import infer_shapes
from netkiln.ops.shapes import DynamicShapeError, ShapeError
from netkiln.passes.constants import fold_constant
from netkiln.passes.editor import Editor, is_used, make_identity, remove_dead
from netkiln.passes.idioms import forget_size, refit, restore_idioms
from netkiln.passes.integer.rewriter import Rewriter, shift_to_unsigned
from netkiln.passes.size import FIXED_SIZE
from netkiln.text import counted

# Attributes and inputs come from the file, and may be of any wrong kind.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, ir.serde.SerdeError)


def resolve(graph: ir.Graph, origin: str) -> dict[ir.Node, str]:
    """Works in place, and returns the nodes that cannot be part of a Model, each with the reason.

    Values that depend on those nodes, or on an input with no shape, are left as the file declared them.
    """
    forget_size(graph)
    editor = Editor(graph)
    graph.meta[WEIGHT_COUNT] = 0
    for value in graph.initializers.values():
        count_weights(graph, _size(value), f"tensor {value.name}")
    reasons: dict[ir.Node, str] = {}
    unknown = {value for value in graph.inputs if value.shape is None or not value.shape.is_static()}

    for node in graph:
        try:
            if node.op_type == "SequenceAt":
                slice_instead_of_sequence(editor, node, unknown)
            if is_composite(node):
                if unknown.isdisjoint(node.inputs):
                    decompose(editor, node)
                else:
                    unknown.update(node.outputs)
                continue
            schema = schema_of(node)
            if unknown.isdisjoint(node.inputs):
                _resolve_node(editor, node, schema, origin)
                continue
        except NotConvertible as cause:
            reasons[node] = str(cause)
        except _MALFORMED as cause:
            raise ModelError(f"{origin}: layer {node.name} ({node.op_type}) is malformed", str(cause)[:200]) from cause
        unknown.update(node.outputs)
    remove_dead(graph)
    if not unknown:
        restore_idioms(graph)
        # From opset 21 on, ONNX Runtime's optimiser refuses int8 activations beside a Reshape or the like.
        shift_to_unsigned(Rewriter(graph, "fixed"), constants=False)
        remove_dead(graph)
    return {node: reason for node, reason in reasons.items() if node.graph is graph}


def _resolve_node(editor: Editor, node: ir.Node, schema: onnx.defs.OpSchema, origin: str) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise ShapeError(node, f"{node.op_type} does not take {counted(len(node.inputs), 'input')}")
    if node.op_type == "Constant":
        _lift_constant(editor, node, origin)
    elif node.op_type == "If":
        take_branch(editor, node)
    elif not onnx.defs.has(node.op_type, OPSET) or node.op_type == "MeanVarianceNormalization":
        expand(editor, node, schema)
    else:
        refit(editor, node)
        before = set(node.predecessors())
        convert(editor, node, schema)
        # The walk will reach the nodes that conversion put after this one, but not those that it put before.
        for added in [leader for leader in node.predecessors() if leader not in before]:
            _infer_and_fold(editor, added)
        try:
            _infer_and_fold(editor, node)
        except ShapeError as cause:
            if schema.since_version > OPSET and "unsupported type" in str(cause):
                raise NotConvertible(f"opset {OPSET} does not have it for these types") from cause
            raise


def _infer_and_fold(editor: Editor, node: ir.Node) -> None:
    try:
        infer_shapes(node)
    except DynamicShapeError:
        declared = [output.shape for output in node.outputs]
        for output in node.outputs:
            output.shape = None
        if _fold(editor, node):
            return
        for output, shape in zip(node.outputs, declared, strict=True):
            output.shape = shape
        raise NotConvertible("the shape of its output depends on the data") from None
    if _reads_image_size(node):
        editor.graph.metadata_props[FIXED_SIZE] = "true"
    if not _sets_precision(node):
        _fold(editor, node)


def _fold(editor: Editor, node: ir.Node) -> bool:
    """`fold_constant`, within the limit on weights. Constants that nothing reads any more are let go at once."""
    graph, inputs = editor.graph, {value for value in node.inputs if value is not None}
    place = f"layer {node.name}"
    made = sum(map(_size, node.outputs)) if all(value.const_value is not None for value in inputs) else 0
    count_weights(graph, made, place)
    folded = fold_constant(editor, node)
    spent = [value for value in inputs if value.is_initializer() and not is_used(value)]
    for value in spent:
        del graph.initializers[name_of(value)]
    count_weights(graph, -sum(map(_size, spent)) - (0 if folded else made), place)
    return folded


def _size(value: ir.Value) -> int:
    return 0 if value.shape is None else math.prod(shape_of(value))


def _sets_precision(node: ir.Node) -> bool:
    """Whether the node is how a reduced-precision file stores weights, which loading leaves as it is."""
    if node.op_type == "Cast" and node.inputs[0] is not None and len(shape_of(node.inputs[0])) > 1:
        return ir.DataType.FLOAT16 in (node.inputs[0].dtype, node.outputs[0].dtype) or is_bfloat_cast(node)
    return node.op_type == "QuantizeLinear"


def _reads_image_size(node: ir.Node) -> bool:
    """Whether folding the node may bake the input's size in. Reading the batch or the channels does not."""
    if node.op_type not in ("Shape", "Size") or constant_of(node.inputs[0]) is not None:
        return False
    rank = len(shape_of(node.inputs[0]))
    axes = np.arange(rank)[attribute(node, "start", 0) : attribute(node, "end")]
    picks = [_gathered(reader) for reader in node.successors()]
    if node.op_type == "Shape" and all(pick is not None and np.all(np.abs(pick) < len(axes)) for pick in picks):
        axes = np.array([axes[index] for pick in picks if pick is not None for index in pick.ravel()])
    return bool(np.any(axes >= (2 if rank == 4 else 1)))


def _gathered(node: ir.Node) -> Array | None:
    """The indices that a Gather takes, if they are a constant or come from a Constant node still to be lifted."""
    return stored_array(node.inputs[1]) if node.op_type == "Gather" and len(node.inputs) == 2 else None


def _lift_constant(editor: Editor, node: ir.Node, origin: str) -> None:
    output = node.outputs[0]
    if len(node.attributes) != 1:
        raise ModelError(f"{origin}: layer {node.name} (Constant) must have exactly one value")
    constant = ir.Value(name=editor.fresh(f"{output.name}.value"), const_value=ir.convenience.get_const_tensor(output))
    decode(constant, origin)
    editor.graph.register_initializer(constant)
    count_weights(editor.graph, _size(constant), f"layer {node.name}")
    make_identity(node, constant)
    _infer_and_fold(editor, node)
