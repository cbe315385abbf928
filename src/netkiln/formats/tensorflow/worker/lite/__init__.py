"""TFLite files. One run in TFLite's interpreter gives every shape, every constant, and the outputs to expect."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tf2onnx import handler

from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.formats.tensorflow.exchange import Conversion, Request
from netkiln.formats.tensorflow.worker.ends import require_known
from netkiln.formats.tensorflow.worker.lite.detection import POST_PROCESS, lift_post_process
from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph
from netkiln.formats.tensorflow.worker.lite.metadata import card_of
from netkiln.formats.tensorflow.worker.lite.rewrites import (
    CLIPS,
    float_borders,
    fuse_dilations,
    replace_custom,
    spell_out,
)
from netkiln.formats.tensorflow.worker.to_onnx import convertible, fixed_shape, refuse, sample, spatial_axes, to_onnx
from netkiln.keywords import Keyword
from netkiln.text import some

_FOLDED = {"DENSIFY", "BROADCAST_ARGS"}
_NMS = (POST_PROCESS, "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_REFUSED = {
    **dict.fromkeys(("IF", "WHILE", "WHERE", "UNIQUE", *_NMS), "what it does depends on the data"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "it is random"),
}


def convert(request: Request, folder: Path) -> Conversion:
    content = Path(request.path).read_bytes()
    try:
        graph = LiteGraph(content)
    except (struct.error, ValueError, TypeError, IndexError) as cause:
        raise ModelError(f"{request.path} is cut short or damaged", f"It has {len(content):,} bytes.") from cause
    card = card_of(graph, content, same_inputs=not request.inputs, same_outputs=not request.outputs)
    replace_custom(graph)
    _cut(graph, request)
    if decoding := lift_post_process(graph, request.path):
        card = card.replace(decoding=decoding).credited("graph")
    _refuse_unsupported(graph, request.path)
    names = [[graph.name(index) for index in side] for side in (graph.inputs, graph.outputs)]
    float_borders(graph)

    sized = _reads_size(graph)
    interpreter, inputs = _run(graph, request, resize=sized)
    outputs = [interpreter.get_tensor(index) for index in graph.outputs]
    _fix_shapes_and_constants(graph, interpreter)
    fuse_dilations(graph)
    spell_out(graph)
    (path := folder / "model.tflite").write_bytes(graph.to_bytes())
    fed, given = (dict(zip(*pair, strict=True)) for pair in zip(names, (inputs, outputs), strict=True))
    rounds = any(graph.is_quantized(index) for operator in graph.operators for index in operator.inputs if index >= 0)
    return Conversion(
        to_onnx(None, graph.names, tflite_path=str(path)), fed, given, sized, card=card.to_json(), rounds=rounds
    )


def _cut(graph: LiteGraph, request: Request) -> None:
    def find(name: str, option: str) -> int:
        if name not in graph.full_names:
            computed = [key for key, index in graph.names.items() if not graph.is_constant(index)]
            require_known(name, computed, option, request.path)
        return graph.names[name] if name in graph.names else graph.full_names[name]

    graph.inputs = [find(name, "inputs") for name in request.inputs] or graph.inputs
    graph.outputs = [find(name, "outputs") for name in request.outputs] or graph.outputs
    needed = graph.prune()
    if uncut := [graph.name(index) for index in needed if index not in graph.inputs]:
        raise UsageError(
            f"the outputs of {request.path} also depend on {some(uncut)}, which {Keyword('inputs')} leaves out"
        )
    graph.inputs = [index for index in graph.inputs if index in needed]
    if both := [graph.name(index) for index in graph.outputs if index in graph.inputs]:
        raise UsageError(f"{both[0]} is an input of {request.path}, not a layer")


def _refuse_unsupported(graph: LiteGraph, origin: str) -> None:
    """Comes before the interpreter sees the graph, because a Flex operator can be any of TensorFlow's."""
    handled = (*handler.tfl_op.create_tfl_to_tf_mapping(), *convertible())
    known = {kind.removeprefix("TFL_") for kind in handled if kind.startswith("TFL_")} | {*CLIPS, *_FOLDED}
    lost: set[int] = set()
    found, crossing = [], list(graph.outputs)
    for operator in graph.operators:
        kind, output = graph.kind(operator), operator.outputs[0]
        if graph.tensors[output].type == schema.TensorType.INT16 and graph.is_quantized(output):
            raise UnsupportedError(f"{origin} has 16-bit activations", "Give its float, FP16, int8 or uint8 version.")
        if kind in _REFUSED or kind not in known:
            found.append((graph.name(output), kind, _REFUSED.get(kind, "tf2onnx does not convert it")))
        elif lost.isdisjoint(operator.inputs):
            continue
        lost.update(operator.outputs)
        crossing += operator.inputs
    if found:
        varying = _varying(graph).difference(lost, graph.inputs)
        refuse(origin, found, {"outputs": [graph.name(i) for i in dict.fromkeys(crossing) if i in varying]})


def _varying(graph: LiteGraph) -> set[int]:
    """The tensors that depend on the input's values."""
    varying = set(graph.inputs)
    for operator in graph.operators:
        if graph.kind(operator) not in ("SHAPE", "RANK") and not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
    return varying


def _reads_size(graph: LiteGraph) -> bool:
    """Whether any shape is read for more than its batch."""
    shapes = {operator.outputs[0] for operator in graph.operators if graph.kind(operator) == "SHAPE"}
    for operator in graph.operators:
        if not shapes.isdisjoint(operator.inputs):
            bounds = [graph.model.buffers[graph.tensors[index].buffer].data for index in operator.inputs[1:3]]
            first_only = [data is not None and bytes(data) for data in bounds] == [b"\0\0\0\0", b"\1\0\0\0"]
            if graph.kind(operator) != "STRIDED_SLICE" or not first_only:
                return True
    return False


def _run(graph: LiteGraph, request: Request, *, resize: bool) -> tuple[Any, list[Any]]:
    """Runs at the file's own size, unless that is free, or the Model could not be resized afterwards."""
    for index in graph.inputs:
        tensor = graph.tensors[index]
        declared = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        # A free extent is stored as 1, unless the file was made for an example.
        shape = [
            None if free < 0 and extent == 1 else int(extent)
            for free, extent in zip(declared, tensor.shape, strict=True)
        ]
        size = request.size if resize or any(shape[axis] is None for axis in spatial_axes(shape)) else None
        tensor.shape, tensor.shapeSignature = fixed_shape(shape, size, graph.name(index), request.path), None
    interpreter = graph.interpreter()
    inputs = [sample(details["shape"], details["dtype"]) for details in interpreter.get_input_details()]
    for index, array in zip(graph.inputs, inputs, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return interpreter, inputs


def _fix_shapes_and_constants(graph: LiteGraph, interpreter: Any) -> None:
    """Shape arithmetic, and weights that are stored sparse or in FP16, become plain constants."""
    varying = _varying(graph)
    for operator in graph.operators:
        for index in operator.outputs:
            array = np.asarray(interpreter.get_tensor(index))
            graph.tensors[index].shape, graph.tensors[index].shapeSignature = list(array.shape), None
            if index not in varying:
                graph.set_constant(index, array)
    graph.prune()
