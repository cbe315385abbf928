"""The .weights file: a header, then bare float32 in layer order."""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.files import read_bytes
from netkiln.formats.darknet.card import box_count, classes_of
from netkiln.formats.darknet.dialects import DEFAULT, variance_for_graph
from netkiln.formats.darknet.layer import WIDTH_KEYS, Layer
from netkiln.formats.darknet.network import DarknetNetwork
from netkiln.formats.darknet.sections import STATISTICS
from netkiln.keywords import Keyword
from netkiln.model.graph import MISSING, Array, set_constant, shape_of

# Graph metadata: how many images the weights were trained on. Darknet resumes its schedule from it.
SEEN = "netkiln.darknet.seen"

FLOAT = np.dtype("<f4")
HEADER = struct.Struct("<3iQ")
_OLD_HEADER = struct.Struct("<3iI")
_LARGEST_VERSION = 1000
# The one that is written.
VERSION = (0, 2, 5)

# A prime, so that no two filters of a large layer are alike although its placeholder repeats.
_PLACEHOLDER_PERIOD = 262_147


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    size: int
    header_size: int
    seen: int
    # The earliest files have no version, and store connected layers as [input][output].
    unversioned: bool
    values: Array


def read_weights(path: Path) -> WeightsFile:
    raw = read_bytes(path, ModelError)
    if len(raw) <= HEADER.size:
        raise ModelError(f"{path} has only {len(raw)} bytes, and no weights", "Download or copy it again.")
    if all(byte in b"\t\r\n" or 32 <= byte < 127 for byte in raw[: HEADER.size]):
        raise ModelError(
            f"{path} is text, not Darknet weights",
            "A download may have saved a web page or a Git LFS pointer in its place.",
        )
    major, minor = struct.unpack_from("<2I", raw)
    # In files without a version, the learning rate and the momentum stand here as floats.
    header = HEADER if major * 10 + minor >= 2 and max(major, minor) < 2**24 else _OLD_HEADER
    values = np.frombuffer(raw, FLOAT, (len(raw) - header.size) // FLOAT.itemsize, header.size)
    unversioned = max(major, minor) > _LARGEST_VERSION
    return WeightsFile(path, len(raw), header.size, header.unpack_from(raw)[3], unversioned, values)


def fill(network: DarknetNetwork, file: WeightsFile | None, dialect: str, seed: int) -> None:
    """Gives each parameter its values from the file, or else a placeholder, and marks the nodes that hold those."""
    stored = dict(_stored_arrays(_layers_in(file, network), file, dialect)) if file else {}
    for layer in network.layers:
        lacking = {value for value in layer.parameters.values() if value not in stored}
        for node in layer.nodes:
            if lacking.intersection(node.inputs):
                node.metadata_props[MISSING] = "weights"
        for role, value in {} if layer.shares else layer.parameters.items():
            array = stored[value] if value in stored else _placeholder(role, value, [seed, layer.section.index])
            set_constant(value, array)


def first_layers(network: DarknetNetwork, file: WeightsFile, count: int) -> bytes:
    """A weights file of so many layers, which has seen no images. The file may be of another number of classes."""
    layers = network.layers[:count]
    if other_class_count(network, file) is None:
        held = len(_layers_in(file, network))
        problem = f"holds only the first {held} layers"
    else:
        held = min(scorer.section.index for _, scorer in _scorers(network))
        problem = f"is of another number of classes, so only its first {held} layers fit the cfg"
    if len(layers) > held:
        raise ModelError(f"{file.path} {problem}, and {count} are asked for")
    arrays = (array.astype(FLOAT).tobytes() for _, array in _stored_arrays(layers, file, DEFAULT))
    return b"".join([HEADER.pack(*VERSION, 0), *arrays])


def other_class_count(network: DarknetNetwork, file: WeightsFile) -> int | None:
    """The number of classes with which the whole network would fit the file, where it does not fit as it is."""
    ends, cost = _ends(file, network), 0
    for end, scorer in _scorers(network):
        rows = shape_of(scorer.parameters["bias"])[0]
        cost += _stored_bytes(scorer) // rows * (box_count(end.section) if network.heads else 1)
    if file.size in ends or not cost:
        return None
    more, rest = divmod(file.size - int(ends[-1]), cost)
    classes = _class_count(network) + more
    return classes if classes > 0 and not rest else None


def keys_for(network: DarknetNetwork, classes: int) -> dict[int, dict[str, object]]:
    """The keys that give the network so many classes, by layer number."""
    keys: dict[int, dict[str, object]] = {}
    for end, scorer in _scorers(network):
        rows = classes
        if network.heads:
            keys[end.section.index] = {"classes": classes}
            more = (classes - classes_of(end.section)) * box_count(end.section)
            rows = shape_of(scorer.parameters["bias"])[0] + more
        keys[scorer.section.index] = {WIDTH_KEYS[scorer.section.kind]: rows}
    return keys


def _scorers(network: DarknetNetwork) -> Iterator[tuple[Layer, Layer]]:
    """Each head, or else the last layer, with the layer that scores its classes."""
    for end in network.heads or network.layers[-1:]:
        if scorer := next((layer for layer in (end, *end.earlier[::-1]) if layer.section.kind in WIDTH_KEYS), None):
            yield end, scorer


def _stored_arrays(layers: Sequence[Layer], file: WeightsFile, dialect: str) -> Iterator[tuple[ir.Value, Array]]:
    start = 0
    for layer in layers:
        for role, value in _stored_parameters(layer).items():
            shape = shape_of(value)
            array = file.values[start : start + math.prod(shape)]
            start += array.size
            if role == "weights" and layer.section.kind == "connected" and file.unversioned:
                array = array.reshape(shape[::-1]).T
            if role == "variance":
                _check_variances(array, layer, file)
                array = variance_for_graph(array, dialect)
            yield value, np.ascontiguousarray(array.reshape(shape), np.float32)


def _stored_parameters(layer: Layer) -> dict[str, ir.Value]:
    left_out = STATISTICS if layer.section.flag("dontloadscales") and layer.section.kind != "batchnorm" else ()
    if layer.section.flag("dontload") or layer.shares:
        return {}
    return {role: value for role, value in layer.parameters.items() if role not in left_out}


def _stored_bytes(layer: Layer) -> int:
    return sum(math.prod(shape_of(value)) for value in _stored_parameters(layer).values()) * FLOAT.itemsize


def _ends(file: WeightsFile, network: DarknetNetwork) -> Array:
    """Where in the file each layer ends."""
    return np.cumsum([file.header_size, *map(_stored_bytes, network.layers)])[1:]


def _layers_in(file: WeightsFile, network: DarknetNetwork) -> tuple[Layer, ...]:
    """All the layers, or the first ones if the file ends between two, as those of `darknet partial` do."""
    ends = _ends(file, network)
    needed, count = int(ends[-1]), int(np.searchsorted(ends, file.size, side="right"))
    if file.size in ends:
        return network.layers[:count]
    if count < len(ends):
        problem = f"ends inside {network.layers[count].section}"
    else:
        last = next((layer for layer in reversed(network.layers) if layer.parameters), network.layers[-1])
        problem = f"goes on for {file.size - needed:,} bytes after {last.section}"
    raise ModelError(
        f"{file.path} {problem}",
        f"The cfg needs {needed:,} bytes and the file has {file.size:,}. {_reason(file, network, needed)}",
        "Use the cfg that these weights were trained with.",
    )


def _reason(file: WeightsFile, network: DarknetNetwork, needed: int) -> str:
    """The likeliest cause of a wrong length."""
    surplus = file.size - needed
    if classes := other_class_count(network, file):
        return f"That fits classes={classes}, not classes={_class_count(network)}."
    stored = map(_stored_parameters, network.layers)
    statistics = sum(shape_of(values["mean"])[0] for values in stored if "mean" in values and "weights" in values)
    if surplus == -len(STATISTICS) * statistics * FLOAT.itemsize:
        return "That fits this network with its batch norm folded."
    size = shape_of(network.layers[0].network_input)[:1:-1]
    own_size = network.net.used.get("width"), network.net.used.get("height")
    if size and size != own_size and any(layer.section.kind == "connected" for layer in network.layers):
        return f"A [connected] layer may tie these weights to the cfg's own size; leave out {Keyword('size')}."
    if file.unversioned:
        return "Its header has no Darknet version, so it may be a file of another kind."
    if surplus > 0:
        return "They may be the weights of a larger network."
    return "The file may be cut short, or be that of another network."


def _class_count(network: DarknetNetwork) -> int:
    *_, (end, scorer) = _scorers(network)
    return classes_of(end.section) if network.heads else shape_of(scorer.parameters["bias"])[0]


def _check_variances(variances: Array, layer: Layer, file: WeightsFile) -> None:
    # Training never makes one negative, while about half of any other kind of parameter is.
    negative = int(np.count_nonzero(variances < 0))
    if negative > max(1, variances.size // 4):
        raise ModelError(
            f"{file.path} does not belong to {layer.section}: {negative} of {variances.size} variances are negative",
            "Use the cfg that these weights were trained with.",
        )


def _placeholder(role: str, value: ir.Value, seed: list[int]) -> Array:
    """Darknet's own start for training, with unit variances so that it can be run."""
    shape = shape_of(value)
    if role != "weights":
        return np.full(shape, 0 if role in ("bias", "mean") else 1, np.float32)
    limit = math.sqrt(2 / math.prod(shape[1:]))
    period = np.random.default_rng(seed).uniform(-limit, limit, min(math.prod(shape), _PLACEHOLDER_PERIOD))
    return np.resize(period.astype(np.float32), shape)
