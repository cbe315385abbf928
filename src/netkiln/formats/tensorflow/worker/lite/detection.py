"""TFLite_Detection_PostProcess. The graph decodes the boxes against their anchors, and the Card does the rest."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from netkiln.errors import UnsupportedError
from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph, Operator
from netkiln.keywords import Keyword
from netkiln.model import Decoding
from netkiln.model.graph import Array
from netkiln.tasks.detect.probe import Tail, TailError, read_tail

POST_PROCESS = "TFLite_Detection_PostProcess"


def lift_post_process(graph: LiteGraph, origin: str) -> Decoding | None:
    """Where the graph's outputs are that operator's, makes them its boxes and scores, and returns what it did."""
    last = graph.operators[-1] if graph.operators else None
    if last is None or graph.kind(last) != POST_PROCESS or not set(graph.outputs) <= set(last.outputs):
        return None
    offsets, scores, stored = last.inputs
    try:
        if not graph.is_constant(stored):
            raise TailError("its anchors are computed")
        anchors, settings = graph.floats(stored).reshape(-1, 4), flexbuffers.Loads(bytes(last.customOptions))
        decoding = read_tail(_tail(graph, last, anchors, settings), ["center"]).decoding
    except TailError as reason:
        raise UnsupportedError(
            f"{origin} ends in a {POST_PROCESS} that netkiln cannot take over: {reason}",
            f"To keep the part before it, add: {Keyword('outputs', [graph.name(offsets), graph.name(scores)])}",
        ) from reason
    graph.operators.pop()
    graph.outputs = [_decoded(graph, offsets, anchors, settings), scores]
    return decoding.replace(axes="yx", units="fractions")


def _scales(settings: Mapping[str, Any]) -> Array:
    return np.array([settings[f"{field}_scale"] for field in "yxhw"], np.float32)


def _decoded(graph: LiteGraph, offsets: int, anchors: Array, settings: Mapping[str, Any]) -> int:
    """Appends the operators that give each box's centre and size, y first. Keypoints may follow the offsets."""
    shape, scales = np.array([1, len(anchors), 2], np.int32), _scales(settings)

    def step(kind: str, *operands: int | Array, options: str = "", name: str = "", **values: Any) -> int:
        name = name or f"decode/{kind.lower()}"
        inputs = [x if isinstance(x, int) else graph.add_constant(f"{name}/y", x) for x in operands]
        output = graph.add_tensor(name, inputs[0])
        # The interpreter works out each shape.
        graph.tensors[output].shape = graph.tensors[output].shapeSignature = None
        graph.operators.append(graph.operator(kind, inputs, output, options, **values))
        return output

    real = step("DEQUANTIZE", offsets) if graph.is_quantized(offsets) else offsets
    first, second = (step("SLICE", real, np.array([0, 0, start], np.int32), shape) for start in (0, 2))
    shifts = step("MUL", first, anchors[:, 2:] / scales[:2], options="MulOptions")
    centres = step("ADD", shifts, anchors[:, :2], options="AddOptions")
    growth = step("EXP", step("MUL", second, 1 / scales[2:], options="MulOptions"))
    sizes = step("MUL", growth, anchors[:, 2:], options="MulOptions")
    return step("CONCATENATION", centres, sizes, options="ConcatenationOptions", name="boxes", axis=2)


def _tail(graph: LiteGraph, last: Operator, anchors: Array, settings: Mapping[str, Any]) -> Tail:
    """The operator alone, in floats, beside our decoding of the same offsets."""
    part, alone = copy.deepcopy(graph), copy.copy(last)
    part.inputs = [part.add_tensor("made_up", index) for index in last.inputs[:2]]
    alone.inputs = [*part.inputs, part.add_constant("anchors", anchors)]
    part.operators = [alone]
    part.outputs = [*last.outputs, _decoded(part, part.inputs[0], anchors, settings)]
    interpreter = part.interpreter()
    shapes = [tuple(part.tensors[index].shape) for index in part.inputs]

    def run(boxes: Array, scores: Array) -> Sequence[Array]:
        # It has no use for a box without area, which is what the least overlap comes to.
        sizes, offsets = np.maximum(boxes[:, 2:], 1e-9), np.zeros(shapes[0], np.float32)
        shifts = (boxes[:, :2] - anchors[:, :2]) / anchors[:, 2:]
        offsets[0, :, :4] = np.hstack([shifts, np.log(sizes / anchors[:, 2:])]) * _scales(settings)
        interpreter.set_tensor(part.inputs[0], offsets)
        interpreter.set_tensor(part.inputs[1], scores.reshape(shapes[1]))
        interpreter.invoke()
        *rows, count, ours = map(interpreter.get_tensor, part.outputs)
        if not np.allclose(ours[0], boxes, atol=1e-4):
            raise TailError("its anchors do not decode")
        # Rows past the count may be left from an earlier run.
        return [row[:, : int(count.item())] for row in rows]

    return Tail(run, len(anchors), shapes[1][-1], size=(1, 1), extent=1)
