"""Adaptive pooling, which ONNX lacks, as plain pooling: one layer for each run of like windows, and a Concat.

Fires for the GatherND and sums that PyTorch's dynamo exporter writes for an uneven `AdaptiveAvgPool2d`, if a trial
shows that they compute just that. Never for other gathers. The last layer records what it stands for, so that its
windows can be laid out again at another size.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, computed_inputs, constant_of, dtype_of, integers, set_attributes, shape_of
from netkiln.ops import ADDITIONS, QUANTIZATION, infer_shapes, where
from netkiln.ops.evaluate import Evaluator
from netkiln.passes.editor import Editor, rewire

# Node metadata. JSON: the pooling operator, then the length of each spatial axis after it; null keeps a length.
ADAPTIVE = "netkiln.adaptive"
_PART = "netkiln.adaptive_part"

# No sum, product or copy branches on its input, so one random trial tells what they compute together.
_SUMMING = where(lambda record: record.values in ("moved", "averaged")) | ADDITIONS | {"Div"}


def restore_adaptive_pooling(editor: Editor, node: ir.Node) -> None:
    if node.op_type != "GatherND" or (places := constant_of(node.inputs[1])) is None or places.ndim != 5:
        return
    first = node.inputs[0].producer() if node.inputs[0] else None
    source = first.inputs[0] if first and first.op_type == "Transpose" else None
    if first is None or source is None or len(shape_of(source)) != 4 or dtype_of(source).kind != "f":
        return
    size = places.shape[0], places.shape[2]
    if last := _end_of_average(first, node, source, size):
        pool = editor.add(last, "AveragePool", [source], kernel_shape=[1, 1])
        pool.name, last.name = last.name, pool.name
        pool.metadata_props[ADAPTIVE] = json.dumps(["AveragePool", *size])
        fit_windows(editor, pool)
        infer_shapes(pool)
        editor.take_over(last.outputs[0], pool.outputs[0])


def _end_of_average(first: ir.Node, gather: ir.Node, source: ir.Value, size: tuple[int, int]) -> ir.Node | None:
    """The first node after the gather that gives the adaptive average of `source`."""
    expected = trial = np.random.default_rng(0).uniform(-1, 1, shape_of(source)).astype(dtype_of(source))
    for axis, count in enumerate(size, start=2):
        means = [expected.take(window, axis).mean(axis) for window in _windows(trial.shape[axis], count)]
        expected = np.stack(means, axis)
    evaluate, arrays = Evaluator(), {source: trial}
    waiting = [gather, first]
    while waiting:
        node = waiting.pop()
        if node.op_type not in _SUMMING or node.outputs[0] in arrays or not set(computed_inputs(node)) <= set(arrays):
            continue
        operands = [arrays[value] if value in arrays else constant_of(value) for value in node.inputs]
        found = arrays[node.outputs[0]] = evaluate(node, operands)[0]
        if found.shape == expected.shape and np.allclose(found, expected, 0, 16 * np.finfo(trial.dtype).eps):
            return node
        waiting += node.successors() if node is not first else ()
    return None


def forget_windows(node: ir.Node) -> None:
    """Leaves a placeholder that reads the pooling's own input, for `fit_windows` to fill in."""
    if ADAPTIVE not in node.metadata_props:
        return
    source = behind = node.inputs[0]
    while behind is not None and (layer := behind.producer()):
        if _PART in layer.metadata_props:
            source = layer.inputs[0]
        elif layer.op_type not in QUANTIZATION:
            break
        behind = layer.inputs[0]
    rewire(node, json.loads(node.metadata_props[ADAPTIVE])[0], [source], kernel_shape=[1] * len(_size(node)))


def fit_windows(editor: Editor, node: ir.Node) -> None:
    """Turns a placeholder into the last of the layers that pool its input, whose shape must be known."""
    if ADAPTIVE not in node.metadata_props:
        return
    value, op_type, lengths = node.inputs[0], node.op_type, shape_of(node.inputs[0])[2:]
    runs = [_runs(_windows(length, count or length)) for length, count in zip(lengths, _size(node), strict=True)]
    uneven = [axis for axis, found in enumerate(runs) if len(found) > 1]

    def part(op_type: str, *operands: ir.Value | Array | None, **attributes: object) -> ir.Value:
        layer = editor.add(node, op_type, operands, **attributes)
        layer.metadata_props[_PART] = "true"
        return layer.outputs[0]

    def window(chosen: dict[int, list[range]]) -> dict[str, list[int]]:
        each = [chosen.get(axis, [range(1)]) for axis in range(len(lengths))]
        strides = [run[1].start - run[0].start if run[1:] else 1 for run in each]
        return {"kernel_shape": [len(run[0]) for run in each], "strides": strides}

    even = window({axis: found[0] for axis, found in enumerate(runs) if axis not in uneven})
    if not uneven:
        set_attributes(node, **even)
    elif max(even["kernel_shape"]) > 1:
        value = part(op_type, value, **even)
    for axis in uneven:
        pieces = []
        for run in runs[axis]:
            piece = part("Slice", value, integers(run[0].start), integers(run[-1].stop), integers(axis + 2))
            pieces.append(part(op_type, piece, **window({axis: run})) if len(run[0]) > 1 else piece)
        if axis == uneven[-1]:
            rewire(node, "Concat", pieces, axis=axis + 2)
        else:
            value = part("Concat", *pieces, axis=axis + 2)


def _size(node: ir.Node) -> list[int | None]:
    return list(json.loads(node.metadata_props[ADAPTIVE])[1:])


def _windows(length: int, count: int) -> list[range]:
    return [range(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]


def _runs(windows: Sequence[range]) -> list[list[range]]:
    """Neighbours of one length, and one stride apart."""
    runs = [[windows[0]]]
    for window in windows[1:]:
        run = runs[-1]
        stride = window.start - run[-1].start
        if len(window) == len(run[0]) and stride and (len(run) == 1 or stride == run[1].start - run[0].start):
            run.append(window)
        else:
            runs.append([window])
    return runs
