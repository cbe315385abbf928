"""From a file to a protobuf message that holds all its tensors."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from netkiln import limits
from netkiln.data.paths import is_file
from netkiln.errors import ModelError
from netkiln.files import read_bytes
from netkiln.formats.identify import starts_like_onnx
from netkiln.text import whole_number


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
