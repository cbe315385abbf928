"""Caffe's binary files. Of a caffemodel, the layers' names and blobs count: the forks agree on little else."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from netkiln.data.paths import children
from netkiln.errors import ModelError, UnsupportedError, warn
from netkiln.files import read_bytes
from netkiln.formats.caffe.schema import Message, choice, new
from netkiln.keywords import Keyword
from netkiln.model.graph import Array

_TRAIN, _TEST, _LEARN = 0, 1, 0
PROTOTXT, CAFFEMODEL = ".prototxt", ".caffemodel"


@dataclass(frozen=True)
class SavedLayer:
    name: str
    # Empty in V1 files.
    type: str
    blobs: list[Array]
    # Whether it is a BN that was saved from the TRAIN phase in LEARN mode. None where the file records no phase.
    is_snapshot: bool | None


def read_caffemodel(path: Path) -> list[SavedLayer]:
    """The layers that have blobs, in the file's order."""
    content = read_bytes(path, ModelError)
    if content.startswith(b"\x89HDF"):
        raise UnsupportedError(f"{path} is an HDF5 snapshot", "Save it again with snapshot_format: BINARYPROTO.")
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the weights", "Fetch the file with `git lfs pull`.")
    net = new("Weights")
    try:
        net.ParseFromString(content)
        del content
        older = [layer.layer if layer.HasField("layer") else layer for layer in net.layers]
        layers = [_saved(layer, path) for layer in (*net.layer, *older) if layer.blobs]
    except DecodeError as cause:
        raise ModelError(f"{path} is cut short, damaged or not a caffemodel", "Copy or download it again.") from cause
    if not layers:
        raise ModelError(
            f"{path} holds no weights", "A .caffemodel has them; a .solverstate or an empty file has none."
        )
    return layers


def read_binaryproto(path: Path) -> Array:
    try:
        return _array(read_bytes(path, ModelError), str(path))
    except DecodeError as cause:
        raise ModelError(f"{path} is cut short, damaged or not a binaryproto") from cause


def encode_caffemodel(layers: Iterable[tuple[Message, Sequence[Array]]], remark: str = "Written by netkiln") -> bytes:
    """The bytes of a caffemodel with these layers and their blobs."""
    # The remark stands where the network's name would, which no reader takes from the weights.
    net = new("Weights", name=remark.encode())
    for layer, arrays in layers:
        saved = net.layer.add(name=layer.name.encode(), type=layer.type.encode())
        saved.bottom.extend(blob.encode() for blob in layer.bottom)
        saved.top.extend(blob.encode() for blob in layer.top)
        if layer.type == "BN":
            saved.phase = _TRAIN if choice(layer.bn_param, "bn_mode") == "LEARN" else _TEST
        for array in arrays:
            blob = new("PackedBlob", shape={"dim": array.shape}, data=[array.astype("<f4").tobytes()])
            saved.blobs.append(blob.SerializeToString())
    return bytes(net.SerializeToString())


def _saved(layer: Message, path: Path) -> SavedLayer:
    name, kind = (text.decode(errors="replace") for text in (layer.name, getattr(layer, "type", b"")))
    is_snapshot = None
    if kind == "BN" and layer.HasField("phase"):
        is_snapshot = layer.phase == _TRAIN and new("BNWeights").FromString(layer.bn).mode == _LEARN
    return SavedLayer(
        name, kind, [_array(blob, f"{path}: a blob of layer {name}") for blob in layer.blobs], is_snapshot
    )


def _array(content: bytes, place: str) -> Array:
    blob = new("PackedBlob")
    blob.ParseFromString(content)
    legacy = any(blob.HasField(name) for name in ("num", "channels", "height", "width"))
    shape = (blob.num, blob.channels, blob.height, blob.width) if legacy else tuple(blob.shape.dim)
    packed = b"".join(blob.data)
    if len(packed) == 4 * math.prod(shape):
        values = np.frombuffer(packed, "<f4")
    else:
        blob = new("Blob")
        blob.ParseFromString(content)
        values = np.array(blob.double_data or blob.data, np.float32)
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise ModelError(f"{place} has {values.size:,} values for its shape of {shape}", "The file is damaged.")
    return values.reshape(shape)


def weights_beside(prototxt: Path) -> Path | None:
    """The caffemodel of the same name, or else the only one that is not named after another prototxt."""
    files = [entry for entry in children(prototxt.parent) if entry.is_file()]
    found = [path for path in files if path.suffix.lower() == CAFFEMODEL]
    taken = {path.stem for path in files if path.suffix.lower() == PROTOTXT}
    found = [path for path in found if path.stem == prototxt.stem] or [path for path in found if path.stem not in taken]
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:3])
        warn(
            f"{prototxt} has {len(found)} caffemodels beside it, such as {names}; choose one with {Keyword('weights')}"
        )
    return found[0] if len(found) == 1 else None
