"""Turns the scatter that stands for PyTorch's `MaxUnpool2d` into a MaxUnpool.

Fires where values are scattered into zeros of the size of a MaxPool's input, at that MaxPool's indices. Never for
other indices or sizes, nor for a scatter that adds.
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import attribute, constant_of, input_of, integers, set_attributes, shape_of, sole_consumer
from netkiln.model.windows import window_of
from netkiln.ops import RESHAPES, SCATTERS, infer_shapes
from netkiln.passes.editor import Editor

# Node metadata: at any size, this MaxUnpool gives the shape that went into the pooling.
UNDOES_POOLING = "netkiln.undoes_pooling"


def restore_unpooling(editor: Editor, node: ir.Node) -> None:
    if node.op_type not in SCATTERS or attribute(node, "reduction", "none") != "none":
        return
    zeros, indices = constant_of(node.inputs[0]), _before_reshapes(node.inputs[1])
    if zeros is None or zeros.any() or not zeros.ndim:
        return
    by_rows = attribute(node, "axis", 0) % zeros.ndim == zeros.ndim - 1
    if not by_rows or shape_of(node.inputs[1])[: zeros.ndim - 1] != zeros.shape[:-1]:
        return
    pool = _pooling_behind(indices, zeros.shape[-1])
    if pool is None or zeros.size != math.prod(shape := shape_of(pool.inputs[0])):
        return
    values = _before_reshapes(node.inputs[2], shape_of(indices))
    if shape_of(values) != shape_of(indices):
        values = editor.add(node, "Reshape", [values, integers(*shape_of(indices))]).outputs[0]
    unpool = editor.add(node, "MaxUnpool", [values, pool.outputs[1]], kernel_shape=[1] * len(shape[2:]))
    unpool.metadata_props[UNDOES_POOLING] = "true"
    fit_unpooling(unpool)
    infer_shapes(unpool)
    reader = sole_consumer(node.outputs[0])
    if reader and reader.op_type in RESHAPES and shape_of(reader.outputs[0]) == shape:
        unpool.name, reader.name = reader.name, unpool.name
        editor.take_over(reader.outputs[0], unpool.outputs[0])
    else:
        flat = editor.add(node, "Reshape", [unpool.outputs[0], integers(*zeros.shape)])
        editor.take_over(node.outputs[0], flat.outputs[0])


def fit_unpooling(node: ir.Node) -> None:
    """Sizes the output by the kernel and pads, since runtimes disagree on what `output_shape` does to indices."""
    pool = node.inputs[1] and node.inputs[1].producer() if UNDOES_POOLING in node.metadata_props else None
    if not pool:
        return
    window, counts = window_of(pool), shape_of(pool.outputs[0])[2:]
    axes = zip(shape_of(pool.inputs[0])[2:], counts, window.strides, strict=True)
    rests = [length - (count - 1) * stride for length, count, stride in axes]
    kernel = [max(rest, 1 - rest, own) for rest, own in zip(rests, window.kernel, strict=True)]
    pads = [0] * len(kernel) + [length - rest for length, rest in zip(kernel, rests, strict=True)]
    set_attributes(node, kernel_shape=kernel, strides=window.strides, pads=pads)


def _before_reshapes(value: ir.Value | None, wanted: tuple[int, ...] | None = None) -> ir.Value | None:
    while shape_of(value) != wanted and (node := _made_by(value, *RESHAPES)):
        value = node.inputs[0]
    return value


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node and node.op_type in op_types else None


def _pooling_behind(indices: ir.Value | None, row: int) -> ir.Node | None:
    """The MaxPool whose indices these are, counted within rows of this length.

    ONNX counts through the whole tensor. Exporters subtract each plane's first index, which they find by pooling with
    a kernel of 1, to count as PyTorch does. The scatter then adds where the plane starts in its row.
    """
    shape, offsets = shape_of(indices), np.zeros((), np.int64)
    if (add := _made_by(indices, "Add")) and (added := constant_of(add.inputs[1])) is not None:
        indices, offsets = add.inputs[0], added
    local = _made_by(indices, "Sub")
    pool = local and _made_by(local.inputs[0], "MaxPool")
    corner = local and _made_by(local.inputs[1], "Slice")
    counter = corner and _made_by(corner.inputs[0], "MaxPool")
    if not (pool and corner and counter) or shape != shape_of(pool.outputs[0]) or attribute(pool, "storage_order"):
        return None
    planes, plane = (*shape[:2], *[1] * len(shape[2:])), math.prod(shape_of(pool.inputs[0])[2:])
    starts, steps = constant_of(corner.inputs[1]), constant_of(input_of(corner, 4))
    is_first_index = (
        shape_of(counter.inputs[0]) == shape_of(pool.inputs[0])
        and set(window_of(counter).kernel) == {1}
        and shape_of(corner.outputs[0]) == planes
        and starts is not None
        and not starts.any()
        and (steps is None or (steps > 0).all())
    )
    expected = np.arange(math.prod(planes)).reshape(planes) * plane % row
    return pool if is_first_index and row % plane == 0 and (offsets == expected).all() else None
