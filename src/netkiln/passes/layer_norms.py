"""Makes a layer norm that is spelled out one node. Over an axis that is not the last, two transposes go around it.

The scale and bias go into it if they are constants that vary only along its axes. Never if a value inside it is read
elsewhere, or if it works over several axes that are not the last ones.
"""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, dtype_of, set_attributes, shape_of
from netkiln.ops import infer_shapes
from netkiln.ops.axes import reduced
from netkiln.passes.editor import Editor
from netkiln.passes.patterns import Match, join, matches, scalar_of

_PARAMETERS: tuple[str, ...] = ("scale", "bias")
_MEAN = ("ReduceMean", "x", ...)
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCE = ("Add", ("ReduceMean", [("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED)], ...), "epsilon")
_ROOT = [("Sqrt", _VARIANCE), ("Pow", _VARIANCE, 0.5)]
_INVERSE = [("Reciprocal", _ROOT), ("Div", 1, _ROOT), ("Pow", _VARIANCE, -0.5)]
_PLAIN = [("Div", _CENTRED, _ROOT), ("Mul", _CENTRED, _INVERSE)]
_FACTOR = [("Mul", _INVERSE, "scale"), _INVERSE]
_SCALED = [("Mul", _PLAIN, "scale"), ("Div", ("Mul", _CENTRED, "scale"), _ROOT)]
# TensorFlow moves the mean into the bias.
_FOLDED = [("Add", ("Mul", "x", factor), ("Sub", "bias", ("Mul", _MEAN, factor))) for factor in _FACTOR]
_PATTERN = [("Add", _SCALED, "bias"), *_FOLDED, _SCALED, _PLAIN]

# The Model's opset has no node for this one, so the quantizer and the compiler each look for it.
_MEAN_SQUARE = ("Add", ("ReduceMean", [("Pow", "x", 2), ("Mul", "x", "x")], ...), "epsilon")
_RMS = ("Sqrt", _MEAN_SQUARE)
RMS_NORM = [("Div", "x", _RMS), ("Mul", "x", [("Reciprocal", _RMS), ("Div", 1, _RMS), ("Pow", _MEAN_SQUARE, -0.5)])]


def join_layer_norms(graph: ir.Graph) -> None:
    editor = Editor(graph)
    # From the end, so that the longest form is met first.
    for node in reversed(list(graph)):
        if node.graph is graph:
            any(_join(editor, match) for match in matches(_PATTERN, node))


def _join(editor: Editor, match: Match) -> bool:
    source, last, epsilon = match.values["x"], match.nodes[-1], scalar_of(match.values["epsilon"])
    shape, means = shape_of(source), [node for node in match.nodes if node.op_type == "ReduceMean"]
    axes = list(reduced(means[0]))
    if any(not attribute(node, "keepdims", 1) or list(reduced(node)) != axes for node in means):
        return False
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    is_last = order == sorted(order)
    if epsilon is None or shape != shape_of(last.outputs[0]) or not axes or (len(axes) > 1 and not is_last):
        return False
    parameters = {"scale": np.ones([shape[axis] for axis in axes], dtype_of(source))}
    for role in [name for name in _PARAMETERS if name in match.values]:
        if (array := _along(match.values[role], shape, axes)) is None:
            return False
        parameters[role] = array

    join(match.nodes, "LayerNormalization", source)
    set_attributes(last, axis=-len(axes), epsilon=epsilon)
    for index, (role, array) in enumerate(parameters.items(), start=1):
        editor.set_input(last, index, role, array)
    if not is_last:
        _transpose_around(editor, last, order)
    return True


def _along(value: ir.Value, shape: tuple[int, ...], axes: list[int]) -> Array | None:
    array = constant_of(value)
    if array is None:
        return None
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    if any(size > 1 for axis, size in enumerate(aligned) if axis not in axes):
        return None
    return np.broadcast_to(array.reshape([aligned[axis] for axis in axes]), [shape[axis] for axis in axes])


def _transpose_around(editor: Editor, node: ir.Node, order: list[int]) -> None:
    before = editor.node("Transpose", node.inputs[:1], f"{node.name}.to_last", perm=order)
    after = editor.node("Transpose", [None], f"{node.name}.back", perm=np.argsort(order).tolist())
    editor.graph.insert_before(node, before)
    editor.graph.insert_after(node, after)
    editor.take_over(node.outputs[0], after.outputs[0])
    node.replace_input_with(0, before.outputs[0])
    after.replace_input_with(0, node.outputs[0])
    for member in (before, node, after):
        infer_shapes(member)
