"""From a file to a sorted graph that holds all its tensors, with no functions and with unique names."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from netkiln import limits
from netkiln.data.paths import is_file
from netkiln.errors import ModelError, UnsupportedError
from netkiln.files import read_bytes
from netkiln.formats.identify import starts_like_onnx
from netkiln.model.graph import OPSET, Array, unique_name
from netkiln.passes.editor import remove_dead, values_of
from netkiln.text import whole_number

# In `Node.meta`, until the node has been converted: the opset that it was written for.
FILE_OPSET = "opset"

# onnx-ir logs the faults that our errors name. With no handler at all, Python would print both.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_Named = TypeVar("_Named", ir.Value, ir.Node)


def parse(path: Path) -> onnx.ModelProto:
    content = read_bytes(path, ModelError)
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    # The opsets follow the graph in the file, so one that ends between two fields lacks them.
    if not proto.HasField("graph") or not (proto.opset_import or proto.ir_version in (1, 2)):
        if starts_like_onnx(path):
            raise ModelError(
                f"{path} is a truncated or damaged ONNX file",
                f"It has {len(content):,} bytes. Compare that with the original, and copy or download it again.",
            )
        kind = "it holds text" if content[:1024].isascii() and b"\0" not in content[:1024] else "its content is unknown"
        raise ModelError(f"{path} is not an ONNX file: {kind}", f"It starts with {content[:40]!r}.")
    total = len(content)
    for tensor in external_tensors(proto):
        total = _load_external(tensor, path, total)
    return proto


def external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    tensors = [*proto.graph.initializer, *_tensors_in(nodes)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            for graph in (attribute.g, *attribute.graphs):
                yield from graph.initializer
                yield from _tensors_in(graph.node)


def _load_external(tensor: onnx.TensorProto, model: Path, total: int) -> int:
    """Takes the bytes read so far, and returns them with this tensor's. Tensors may all name the same bytes."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = fields.get("location", ""), fields.get("offset", "0"), fields.get("length")
    if not location or "\0" in location or None in map(whole_number, (offset, length or "0")):
        raise ModelError(f"{model}: tensor {tensor.name} does not say where its external data is")
    path = model.parent / location.replace("\\", "/")
    # Download caches link a model and its data into one store, so the folder that the model links to counts too.
    if not any(path.resolve().is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise ModelError(
            f"{model}: tensor {tensor.name} is stored in {location}, which is outside the model's folder",
            "netkiln reads external data only from that folder. Export the model again with its data beside it.",
        )
    if not is_file(path):
        raise ModelError(f"{model} keeps its weights in {path}, which is missing", "Copy that file along with it.")
    size, start = path.stat().st_size, int(offset)
    end = max(size, start) if not length else start + int(length)
    if end > size:
        raise ModelError(
            f"{path} is truncated: it has {size:,} bytes, and tensor {tensor.name} of {model} ends at {end:,}"
        )
    limits.WEIGHT_FILE.check(total + end - start, f"{model}, with its external data,")
    try:
        with path.open("rb") as file:
            file.seek(start)
            tensor.raw_data = file.read(end - start)
    except OSError as cause:
        raise ModelError(f"{path} cannot be read: {cause.strerror}") from cause
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return total + end - start


def tidy_graph(proto: onnx.ModelProto, origin: str) -> ir.Graph:
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=1)
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"{origin} uses opset {opset}, and the installed onnx package knows {onnx.defs.onnx_opset_version()}",
            f"Upgrade onnx, or export the model with opset {OPSET}.",
        )
    _check_layer_count(proto, origin)
    try:
        model = ir.serde.deserialize_model(proto)
        if model.functions:
            InlinePass()(model)
        graph = model.graph
        graph.sort()
    except Exception as cause:  # Whatever a damaged message makes the library raise.
        reason: BaseException = cause
        while reason.__cause__:
            reason = reason.__cause__
        raise ModelError(f"{origin} is not a valid ONNX graph: {str(reason)[:300]}") from cause

    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)
    if not graph.outputs:
        raise ModelError(f"{origin} has no outputs")
    remove_dead(graph)
    for node in graph.all_nodes():
        node.meta[FILE_OPSET], node.version = opset, None
        node.domain = "" if node.domain == "ai.onnx" else node.domain
        while len(node.outputs) > 1 and not node.outputs[-1].name:
            node.resize_outputs(len(node.outputs) - 1)
    _name_everything(graph)
    for part in (graph, *graph.subgraphs()):
        for value in part.initializers.values():
            decode(value, origin)
    _require_defined(graph, origin)
    _compute_outputs(graph)
    return graph


def decode(value: ir.Value, origin: str) -> None:
    """Decodes a constant once, so that damage shows now and later reads are free."""
    tensor = value.const_value
    assert tensor is not None
    try:
        value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=value.name)
    except (ValueError, TypeError, AssertionError) as cause:
        raise ModelError(f"{origin}: tensor {value.name} is damaged: {cause}") from cause
    value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.numpy().shape)


def stored_array(value: ir.Value | None) -> Array | None:
    """A constant's array, be it an initializer or a Constant node."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _check_layer_count(proto: onnx.ModelProto, origin: str) -> None:
    """Counts layers as inlining will make them: a few functions that each call the next twice make millions."""
    functions = {(function.domain, function.name, function.overload): function.node for function in proto.functions}
    bodies, count = [proto.graph.node], 0
    while bodies:
        nodes = bodies.pop()
        count += len(nodes)
        limits.LAYERS.check(count, origin)
        for node in nodes:
            bodies += [item.g.node for item in node.attribute if item.HasField("g")]
            if body := functions.get((node.domain, node.op_type, node.overload)):
                bodies.append(body)


def _name_everything(graph: ir.Graph) -> None:
    """An unnamed node takes its output's name. Where names clash, inputs and outputs, then the first, keep theirs."""
    values = [*graph.inputs, *graph.outputs]
    for part in (graph, *graph.subgraphs()):
        values += [*part.initializers.values(), *(value for node in part for value in node.outputs)]
    _make_unique((value, value.name, "value") for value in dict.fromkeys(values))
    _make_unique((node, node.name, node.outputs[0].name or "") for node in graph.all_nodes() if node.outputs)


def _make_unique(items: Iterable[tuple[_Named, str | None, str]]) -> None:
    """Takes (item, its name, a name for it if it has none)."""
    taken: set[str] = set()
    waiting: list[tuple[_Named, str]] = []
    for item, name, fallback in items:
        if name and isinstance(name, str) and name not in taken:
            taken.add(name)
        else:
            waiting.append((item, name if name and isinstance(name, str) else fallback))
    for item, wanted in waiting:
        item.name = name = unique_name(wanted, taken)
        taken.add(name)


def _require_defined(graph: ir.Graph, origin: str) -> None:
    for value in (*graph.outputs, *(value for node in graph for value in node.inputs if value is not None)):
        if value.producer() is None and value.const_value is None and not value.is_graph_input():
            raise ModelError(f"{origin} uses a tensor {value.name} that is no input, weight or output of a layer")


def _compute_outputs(graph: ir.Graph) -> None:
    """Gives an Identity to each output that is an input, a constant or a repeat."""
    names = {node.name or "" for node in graph} | {value.name or "" for value in values_of(graph)}
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            names.add(name := unique_name(f"{value.name}.output", names))
            graph.append(copy := ir.node("Identity", [value], outputs=[ir.val(name)], name=name))
            graph.outputs[index] = copy.outputs[0]
