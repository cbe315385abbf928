"""Turns a graph that has transposes around each convolution into one that is channels-first throughout.

Each Transpose sinks below the layers that can work in any layout, until it meets its inverse, an output, or a layer
that needs it. Inner tensors keep their names and change their layout, so this is a step of loading and not a pass.
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.formats.tensorflow.layout_rules import Order, Sinker, inverse, order_of
from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of, sole_consumer
from netkiln.ops.evaluate import evaluate
from netkiln.passes.constants import fold_constant
from netkiln.passes.editor import Editor, remove_dead, rewire
from netkiln.passes.identities import remove_identities

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather")


def make_channels_first(graph: ir.Graph) -> None:
    _rearrange_weights(graph)
    remove_identities(graph)
    sinker = Sinker(graph)
    for node in list(graph):
        sinker.sink(node)
    remove_dead(graph)
    for node in list(graph):
        if (order := order_of(node.outputs[0])) and not _fold_into_dense(sinker, node, order):
            _reshape_instead(sinker, node, order)
    for node in list(graph):
        if node.op_type == "Reshape" and not _repeat_as_resize(sinker, node):
            _tidy_reshape(sinker, node)
    _rearrange_weights(graph)
    remove_identities(graph)
    remove_dead(graph)


def _fold_into_dense(sinker: Sinker, transpose: ir.Node, order: Order) -> bool:
    """A dense layer after Flatten can take its inputs in the stored order, if its weights are put in that order."""
    flatten = sole_consumer(transpose.outputs[0])
    shape = shape_of(transpose.outputs[0])
    if flatten is None or flatten.op_type not in _RESHAPES or order[0] != 0:
        return False
    if shape_of(flatten.outputs[0]) != (shape[0], math.prod(shape[1:])):
        return False
    value = flatten.outputs[0]
    while (dense := sole_consumer(value)) and dense.op_type in ("QuantizeLinear", "DequantizeLinear"):
        value = dense.outputs[0]
    if dense is None or dense.op_type not in ("MatMul", "Gemm") or attribute(dense, "transA"):
        return False
    weights = dense.inputs[1]
    if weights is None or flatten.op_type not in ("Reshape", "Flatten") or len(shape_of(weights)) != 2:
        return False
    stored = source.inputs[0] if (source := weights.producer()) and source.op_type == "DequantizeLinear" else weights
    if constant_of(stored) is None:
        return False
    rows = np.arange(math.prod(shape[1:])).reshape(1, *shape[1:]).transpose(inverse(order)).ravel()
    dense.replace_input_with(1, sinker.before(dense, "Gather", [weights, rows], axis=attribute(dense, "transB", 0)))
    flatten.replace_input_with(0, transpose.inputs[0])
    return True


def _reshape_instead(sinker: Sinker, transpose: ir.Node, order: Order) -> None:
    """Where it moves only axes of extent 1. A whole image keeps its Transpose, which holds at any size."""
    source, output = transpose.inputs[0], transpose.outputs[0]
    assert source is not None
    moved = [axis for axis in order if shape_of(source)[axis] != 1]
    beside = [node.op_type for node in (source.producer(), sole_consumer(output)) if node]
    if moved == sorted(moved) and (len(moved) <= 1 or "Reshape" in beside):
        rewire(transpose, "Reshape", [source])
        sinker.set_input(transpose, 1, "shape", np.array(shape_of(output), np.int64))


def _repeat_as_resize(sinker: Sinker, merge: ir.Node) -> bool:
    """Keras upsamples along each axis by adding an axis after it, tiling that, and merging the two."""
    tile = merge.inputs[0].producer() if merge.inputs[0] is not None else None
    split = tile.inputs[0].producer() if tile and tile.op_type == "Tile" and tile.inputs[0] is not None else None
    if tile is None or split is None or split.op_type not in _RESHAPES:
        return False
    before, after = shape_of(split.inputs[0]), shape_of(merge.outputs[0])
    for axis in (2, 3) if len(before) == 4 else ():
        count = after[axis] // before[axis] if len(after) == 4 else 0
        shapes = [(*before[: axis + 1], extent, *before[axis + 1 :]) for extent in (1, count)]
        scales = np.where(np.arange(4) == axis, count, 1)
        if [shape_of(split.outputs[0]), shape_of(tile.outputs[0])] == shapes and after == tuple(scales * before):
            nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            rewire(merge, "Resize", [split.inputs[0]], **nearest)
            sinker.set_input(merge, 2, "scales", scales.astype(np.float32))
            return True
    return False


def _tidy_reshape(sinker: Sinker, node: ir.Node) -> None:
    """Skips the reshapes before it, and copies the batch from its input so that the Model trains in batches."""
    target = constant_of(node.inputs[1])
    if target is None or attribute(node, "allowzero") or 0 in target[1:]:
        return
    while 0 not in target and (source := node.inputs[0]) and (leader := source.producer()):
        if leader.op_type not in _RESHAPES:
            break
        node.replace_input_with(0, leader.inputs[0])
    shapes = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    if all(len(shape) > 1 and shape[0] == 1 for shape in shapes):
        sinker.set_input(node, 1, "shape", np.array([0, *target[1:]], np.int64))


def _rearrange_weights(graph: ir.Graph) -> None:
    """Once, at loading. Quantized weights stay integers behind their DequantizeLinear."""
    editor = Editor(graph)
    # With float activations, integer weights were only a way to make the file smaller.
    is_float = all(node.op_type != "QuantizeLinear" for node in graph)
    for node in graph:
        arrays = [constant_of(value) for value in node.inputs]
        if node.op_type == "DequantizeLinear" and is_float and arrays[0] is not None:
            editor.take_over(node.outputs[0], editor.constant(f"{node.name}.value", evaluate(node, arrays)[0]))
        elif node.op_type != "QuantizeLinear" and not fold_constant(editor, node) and node.op_type in _REARRANGING:
            _move_before_dequantize(editor, node)
    remove_dead(graph)


def _move_before_dequantize(editor: Editor, node: ir.Node) -> None:
    dequantize = node.inputs[0].producer() if node.inputs[0] is not None else None
    if dequantize is None or dequantize.op_type != "DequantizeLinear":
        return
    integers, scale = map(constant_of, dequantize.inputs[:2])
    if integers is None or scale is None or any(constant_of(value) is None for value in node.inputs[1:]):
        return
    axis = None
    if scale.size > 1:
        # Each element is tagged with the index of its scale, to see which axis those end up along.
        tags: Array = np.indices(integers.shape, sparse=True)[int(attribute(dequantize, "axis", 1))]
        tags = _rearranged(node, np.broadcast_to(tags.astype(np.int32), integers.shape))
        places: tuple[Array, ...] = np.indices(tags.shape, sparse=True)
        fitting = (at for at, along in enumerate(places) if (along == tags).all())
        if (axis := next(fitting, None)) is None:
            return
    moved = editor.constant(f"{dequantize.name}.integers", _rearranged(node, integers))
    rewire(node, "DequantizeLinear", [moved, dequantize.inputs[1], input_of(dequantize, 2)], axis=axis)


def _rearranged(node: ir.Node, array: Array) -> Array:
    if node.op_type == "Transpose":
        return array.transpose(attribute(node, "perm"))
    if node.op_type == "Gather":
        return np.take(array, np.asarray(constant_of(node.inputs[1])), attribute(node, "axis", 0))
    return array.reshape(shape_of(node.outputs[0]))
