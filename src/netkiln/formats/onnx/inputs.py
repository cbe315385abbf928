"""Gives a file's inputs static shapes, and makes image inputs float32 NCHW."""

import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from netkiln.errors import FreeSizeError, UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model.graph import attribute, constant_of, dtype_of, name_of, shape_of
from netkiln.ops import infer_shapes
from netkiln.passes.editor import Editor
from netkiln.passes.size import Size

_IMAGE_CHANNELS = (1, 3, 4)
_PIXEL_TYPES = {ir.DataType[name] for name in ("UINT8", "INT8", "UINT16", "INT16", "INT32", "FLOAT16", "DOUBLE")}
_READS_CHANNELS_FIRST = re.compile(r".*Conv.*|.*Pool|(Batch|Instance|Group)Normalization|LRN|SpaceToDepth|DepthToSpace")


def extents(value: ir.Value) -> list[int | None]:
    """An input's declared shape, with None where it is free."""
    return [extent if isinstance(extent, int) and extent >= 0 else None for extent in value.shape or ()]


def is_channels_last(value: ir.Value) -> bool:
    """Whether an input is clearly an NHWC image: shaped like one, and rearranged before any convolution reads it."""
    shape = extents(value)
    if len(shape) != 4 or shape[3] not in _IMAGE_CHANNELS or not _is_picture(shape[1:3]):
        return False
    rearranged = False
    seen, waiting = set(), list(value.consumers())
    while waiting:
        node = waiting.pop()
        if _READS_CHANNELS_FIRST.fullmatch(str(node.op_type)):
            return False
        if node.op_type in ("Transpose", "Reshape"):
            rearranged = True
        elif node.op_type != "Shape" and node not in seen:
            seen.add(node)
            waiting += node.successors()
    return rearranged


def _is_picture(sides: list[int | None]) -> bool:
    return all(side is None or side > max(_IMAGE_CHANNELS) for side in sides)


def _spatial_axes(value: ir.Value) -> slice:
    return slice(1, 3) if is_channels_last(value) else slice(2, 4)


def declared_size(graph: ir.Graph) -> Size | None:
    """(width, height) of the first input with four axes, if the file fixes both."""
    for value in graph.inputs:
        if len(shape := extents(value)) == 4:
            height, width = shape[_spatial_axes(value)]
            return (width, height) if width and height else None
    return None


def size_in_metadata(metadata: Mapping[str, str]) -> Size | None:
    """Ultralytics records the size that a network was exported for as `imgsz`: height, then width."""
    sides = [int(side) for side in re.findall(r"[1-9]\d{0,17}", metadata.get("imgsz", ""))]
    return (sides[-1], sides[0]) if len(sides) in (1, 2) else None


def fix_inputs(graph: ir.Graph, size: Size | None, origin: str) -> None:
    """Sets a free batch to 1, and `size` on each image whose size is free or the same as the first one's."""
    images = [value for value in graph.inputs if len(extents(value)) == 4]
    if size and not images:
        raise UsageError(f"{origin} has no image input, so {Keyword('size')} does not apply")
    first = extents(images[0])[_spatial_axes(images[0])] if images else None
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise UnsupportedError(
                f"{origin}: input {value.name} is not a tensor with a declared type and number of axes",
                "Export the model again with an example input.",
            )
        shape = extents(value)
        if shape and shape[0] is None:
            shape[0] = 1
        if value in images:
            axes = _spatial_axes(value)
            if size and (shape[axes] == first or None in shape[axes]):
                shape[axes] = size[::-1]
            if None in shape[axes]:
                raise FreeSizeError(
                    f"{origin} leaves the size of input {value.name} free ({value.shape})",
                    f"Say which size to use, as in {Keyword('size', (640, 480))}.",
                )
            shape[1] = _channels_read(value) if shape[1] is None else shape[1]
        if None in shape:
            raise UnsupportedError(
                f"{origin}: input {value.name} has a free axis that is not a batch, height or width ({value.shape})",
                "Export the model with that axis fixed.",
            )
        value.shape = ir.Shape(shape)


def _channels_read(value: ir.Value) -> int | None:
    """The channels that the first convolution expects, looking through the arithmetic that normalises pixels."""
    for node in value.consumers():
        if node.op_type == "Conv" and (weight := constant_of(node.inputs[1])) is not None:
            return int(weight.shape[1] * attribute(node, "group", 1))
        if node.op_type in ("Add", "Sub", "Mul", "Div", "Cast", "Identity"):
            return _channels_read(node.outputs[0])
    return None


def wrap_images(graph: ir.Graph, channels_last: set[str]) -> None:
    """Puts a float32 NCHW input, of the same name, before each image input that is something else."""
    editor = Editor(graph)
    for index, inner in enumerate(list(graph.inputs)):
        name, shape = name_of(inner), shape_of(inner)
        if name in channels_last:
            shape = (shape[0], shape[3], shape[1], shape[2])
        is_image = len(shape) == 4 and shape[1] in _IMAGE_CHANNELS and _is_picture(list(shape[2:]))
        recast = is_image and inner.dtype in _PIXEL_TYPES
        if not recast and name not in channels_last:
            continue
        outer = ir.val(editor.fresh(name), ir.DataType.FLOAT if recast else inner.dtype, shape)
        steps: list[tuple[str, list[ir.Value], dict[str, object]]] = []
        if recast and dtype_of(inner).kind in "iu":
            # Casting a float that is out of range is undefined.
            bounds = [editor.constant(f"{name}.limit", np.array(limit)) for limit in pixel_range(dtype_of(inner))]
            steps.append(("Clip", bounds, {}))
        if recast:
            steps.append(("Cast", [], {"to": inner.dtype}))
        if name in channels_last:
            steps.append(("Transpose", [], {"perm": [0, 2, 3, 1]}))
        last, first_layer = outer, graph[0]
        for op_type, operands, attributes in steps:
            node = editor.node(op_type, [last, *operands], f"{name}.{op_type.lower()}", **attributes)
            graph.insert_before(first_layer, node)
            infer_shapes(node)
            last = node.outputs[0]
        inner.replace_all_uses_with(last)
        graph.inputs[index] = outer
        outer.name = name


def pixel_range(dtype: np.dtype[np.integer]) -> tuple[np.float32, np.float32]:
    """The least and greatest values of an integer type, as far as float32 holds every one between them."""
    limits, exact = np.iinfo(dtype), 2**24
    return np.float32(max(limits.min, -exact)), np.float32(min(limits.max, exact))
