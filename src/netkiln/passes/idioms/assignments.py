"""Turns assignment to a slice, which exporters write as a scatter, into slices and a Concat.

Fires for a ScatterND or ScatterElements whose constant indices are a grid: every combination of some rising positions
on each axis. Never for computed or other indices, nor for a scatter that adds or compares.
"""

import json
import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, integers, shape_of, sole_consumer
from netkiln.ops import RESHAPES, SCATTERS
from netkiln.ops.shapes import ShapeError
from netkiln.passes.constants import fold_constant
from netkiln.passes.editor import Editor

# Beyond this, as for every second row of an image, one Gather interleaves old and new.
_MOST_PIECES = 8
# Node metadata. JSON: an axis of the first input, and the length for which the positions on it were worked out.
ASSIGNED = "netkiln.assigned"


def restore_assignment(editor: Editor, node: ir.Node) -> None:
    if node.op_type not in SCATTERS or attribute(node, "reduction", "none") != "none":
        return
    (data, _, updates), result = node.inputs, node.outputs[0]
    grid = _grid(node)
    if grid is None or data is None or updates is None:
        return
    build = _Builder(editor, node)
    updates = build.reshaped(updates, tuple(map(len, grid)))
    # The dynamo exporter brings the axis to the front and back again. Undone here, those Transposes cancel.
    before, after = data.producer(), sole_consumer(result)
    order = attribute(before, "perm") if before and after and before.op_type == after.op_type == "Transpose" else None
    if order and before and before.inputs[0]:
        back = np.argsort(order).tolist()
        data, updates, grid = before.inputs[0], build("Transpose", updates, perm=back), [grid[axis] for axis in back]
    partial = [(axis, places) for axis, places in enumerate(grid) if len(places) < shape_of(data)[axis]]
    assigned = build.assigned(data, updates, partial)
    if order:
        assigned = build("Transpose", assigned, perm=order)
    if not partial or assigned.const_value is not None:
        assigned = editor.add(node, "Identity", [assigned]).outputs[0]
    editor.take_over(result, assigned)


def require_same_length(node: ir.Node) -> None:
    """Constants do not tell where "the last two" or "the first half" of another length would be."""
    if ASSIGNED in node.metadata_props:
        axis, length = json.loads(node.metadata_props[ASSIGNED])
        if shape_of(node.inputs[0])[axis] != length:
            raise ShapeError(node, f"it assigns to fixed positions on an axis of {length}")


def _grid(node: ir.Node) -> list[Array] | None:
    """The positions that are written on each axis."""
    indices, shape = constant_of(node.inputs[1]), shape_of(node.inputs[0])
    if indices is None or not indices.size:
        return None
    if node.op_type == "ScatterND":
        columns = list(indices.reshape(-1, indices.shape[-1]).T)
    else:
        columns = [along.ravel() for along in np.indices(indices.shape)]
        columns[attribute(node, "axis", 0)] = indices.ravel()
    columns = [np.where(column < 0, column + length, column) for column, length in zip(columns, shape, strict=False)]
    grid = [np.unique(column) for column in columns]
    if any(places[0] < 0 or places[-1] >= length for places, length in zip(grid, shape, strict=False)):
        return None
    if (
        math.prod(map(len, grid)) != len(columns[0])
        or (np.diff(np.ravel_multi_index(columns, shape[: len(grid)])) <= 0).any()
    ):
        return None
    return grid + [np.arange(length) for length in shape[len(grid) :]]


class _Builder:
    def __init__(self, editor: Editor, before: ir.Node) -> None:
        self._editor, self._before = editor, before

    def __call__(self, op_type: str, *operands: ir.Value | Array, **attributes: object) -> ir.Value:
        node = self._editor.add(self._before, op_type, operands, **attributes)
        name = node.outputs[0].name or ""
        return self._editor.graph.initializers[name] if fold_constant(self._editor, node) else node.outputs[0]

    def reshaped(self, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        """Looks through the Reshape and Expand that change nothing, which the tracing exporter writes."""
        while (node := value.producer()) and node.op_type in RESHAPES | {"Expand"} and (source := node.inputs[0]):
            if math.prod(shape_of(source)) != math.prod(shape):
                break
            value = source
        return value if shape_of(value) == shape else self("Reshape", value, integers(*shape))

    def assigned(self, data: ir.Value, updates: ir.Value, grid: list[tuple[int, Array]]) -> ir.Value:
        if not grid:
            return updates
        (axis, places), *others = grid
        readers = set(data.consumers())
        if others:
            updates = self.assigned(self._taken(data, axis, places), updates, others)
        # Where each position's value lies, in the old values followed by the new.
        length = shape_of(data)[axis]
        sources = np.arange(length)
        sources[places] = length + np.arange(len(places))
        is_new = sources >= length
        edges = [0, *np.flatnonzero(is_new[1:] != is_new[:-1]) + 1, length]
        if len(edges) - 1 > _MOST_PIECES:
            result = self._taken(self("Concat", data, updates, axis=axis), axis, sources)
        else:
            runs = [(updates if is_new[start] else data, sources[start:end] % length) for start, end in pairwise(edges)]
            result = self("Concat", *(self._taken(value, axis, taken) for value, taken in runs), axis=axis)
        for reader in set(data.consumers()) - readers:
            reader.metadata_props[ASSIGNED] = json.dumps([axis, length])
        return result

    def _taken(self, value: ir.Value, axis: int, places: Array) -> ir.Value:
        length, steps = shape_of(value)[axis], set(np.diff(places).tolist()) or {1}
        if len(steps) > 1 or min(steps) < 1:
            return self("Gather", value, places.astype(np.int64), axis=axis)
        if len(places) == length:
            return value
        return self("Slice", value, integers(places[0]), integers(places[-1] + 1), integers(axis), integers(*steps))
