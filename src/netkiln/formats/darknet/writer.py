"""A Model that came from Darknet, back as .cfg, .weights and .names."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netkiln.errors import UnsupportedError, UsageError
from netkiln.formats.darknet.card import preprocessing_of
from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.dialects import DEFAULT, EPSILONS, dialect_of, variance_for_file
from netkiln.formats.darknet.heads import head_keys
from netkiln.formats.darknet.layer import WIDTH_KEYS, Layer, layer_name
from netkiln.formats.darknet.network import DarknetNetwork, build_network
from netkiln.formats.darknet.reader import already_reported, is_darknet, sections_of, with_keys
from netkiln.formats.darknet.weights import FLOAT, HEADER, SEEN, VERSION
from netkiln.jobs import blank_stamp, write_outputs
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, layer_names, name_of, shape_of
from netkiln.text import counted

_NORMALIZING_KEYS = ("batch_normalize", "cbn")
# OpenCV has other defaults for these, or none, so they are spelt out.
_EXPLICIT_KEYS = ("filters", "size", "stride", "activation")


def write(model: Model, path: Path, *, fold: bool = False, force: bool = False) -> list[Path]:
    """Writes the cfg, the weights and any labels under `path`'s stem. `fold` absorbs batch norm into the weights."""
    nodes = {name_of(node): node for node in model.graph}
    network = _network_of(model, nodes, path)
    seen = model.graph.metadata_props.get(SEEN, "")
    weights = [HEADER.pack(*VERSION, int(seen) % 2**64 if seen.isdecimal() else 0)]
    size = dict(zip(("width", "height"), model.size, strict=True)) if model.size else {}
    texts = [_section_text(network.net, size | _preprocessing_keys(model, network, path), ())]
    written: dict[Layer, dict[str, Array]] = {}
    for layer in network.layers:
        arrays = written[layer] = _arrays_of(layer, nodes, fold, path)
        dropped = ["dontload", "dontloadscales", *(() if "variance" in arrays else _NORMALIZING_KEYS)]
        if not (layer.shares and _equal(arrays, written[layer.shares])):
            dropped.append("share_index")
            weights += [array.astype(FLOAT, copy=False).tobytes() for array in arrays.values()]
        texts.append(_section_text(layer.section, {}, dropped))

    cfg = path if path.suffix.lower() == ".cfg" else path.with_suffix(".cfg")
    contents = {cfg: "\n".join(texts).encode(errors="surrogateescape"), path.with_suffix(".weights"): b"".join(weights)}
    if model.card.labels:
        contents[path.with_suffix(".names")] = "".join(f"{label}\n" for label in model.card.labels).encode()
    contents[cfg] = f"# {blank_stamp(len(contents))}\n".encode() + contents[cfg]
    write_outputs(contents, model.job, force=force)
    return list(contents)


def _preprocessing_keys(model: Model, network: DarknetNetwork, path: Path) -> dict[str, int]:
    """The keys of [net] that give the Model's preprocessing. Darknet fixes all of it but a detector's letterbox."""
    wanted, fixed = model.card.preprocessing, preprocessing_of(network)
    if wanted is None or fixed is None:
        return {}
    may_choose = {wanted.resize, fixed.resize} <= {"stretch", "letterbox"}
    differences = {
        "channels": wanted.channels != fixed.channels,
        "mean": set(wanted.mean) != set(fixed.mean),
        "std": set(wanted.std) != set(fixed.std),
        "resize": wanted.resize != fixed.resize and not may_choose,
        "crop_fraction": wanted.resize == "crop" and wanted.crop_fraction != fixed.crop_fraction,
        "pad_value": wanted.resize == "letterbox" and wanted.pad_value != fixed.pad_value,
        "pad_anchor": wanted.resize == "letterbox" and wanted.pad_anchor != fixed.pad_anchor,
    }
    if names := [name for name, differs in differences.items() if differs]:
        raise UnsupportedError(
            f"{path} is not written: a cfg cannot hold this model's preprocessing, so it would give other answers",
            *(f"Its {name} is {getattr(wanted, name)}, and Darknet's is {getattr(fixed, name)}." for name in names),
            "Write a .onnx file, which keeps it.",
        )
    return {} if wanted.resize == fixed.resize else {"letter_box": int(wanted.resize == "letterbox")}


def _network_of(model: Model, nodes: dict[str, ir.Node], path: Path) -> DarknetNetwork:
    """The network of the Model's cfg, once it is sure that the Model's graph is still that network."""
    if not is_darknet(model):
        raise UnsupportedError(f"{path}: only a model that came from Darknet can be written as one", "Write ONNX.")
    if model.missing:
        raise UsageError(f"{path}: {model.name} has no weights to write for {counted(len(model.missing), 'layer')}")
    if (decoding := model.card.decoding) and not decoding.heads:
        raise UnsupportedError(f"{path}: a cfg cannot hold the layout {decoding.layout}", "Write ONNX.")
    with already_reported():
        sections = sections_of(with_keys(model, {**_widths(model, nodes), **head_keys(model, sections_of(model))}))
        for section in sections:
            name = layer_name(section)
            if name in nodes and f"{name}_bn" in layer_names(nodes[name]):
                section.entries[:] = [entry for entry in section.entries if entry.key not in _NORMALIZING_KEYS]
        network = build_network(sections, model.name, model.size, EPSILONS[DEFAULT])
    if changed := _structure(network.builder.graph) ^ _structure(model.graph):
        raise _changed(path, min(changed)[0])
    return network


def _widths(model: Model, nodes: dict[str, ir.Node]) -> dict[int, dict[str, int]]:
    """Each layer's number of outputs in the graph, where training may have fitted the last one to other classes."""
    return {
        section.index: {WIDTH_KEYS[section.kind]: shape_of(nodes[layer_name(section)].outputs[0])[1]}
        for section in sections_of(model)
        if section.kind in WIDTH_KEYS and layer_name(section) in nodes
    }


def _structure(graph: ir.Graph) -> set[tuple[str, str]]:
    return {(name_of(node), node.op_type) for node in graph if node.op_type not in ("Dropout", "Identity")}


def _changed(path: Path, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: the model differs from its cfg at {name}, so it cannot be written as Darknet",
        "It has been cut, quantized or rewritten. Convert the original, or write ONNX.",
    )


def _arrays_of(layer: Layer, nodes: dict[str, ir.Node], fold: bool, path: Path) -> dict[str, Array]:
    """The layer's current parameters by role, in the order of the weights file."""
    found: dict[ir.Value, Array] = {}
    epsilon = None
    for template in layer.nodes:
        for index, value in enumerate(template.inputs):
            if value is not None and value in layer.parameters.values():
                node = nodes[name_of(template)]
                array = constant_of(node.inputs[index]) if index < len(node.inputs) else None
                if array is None or array.shape != shape_of(value):
                    raise _changed(path, name_of(node))
                found[value] = array
                epsilon = attribute(node, "epsilon", 1e-5) if node.op_type == "BatchNormalization" else epsilon
    arrays = {role: found[value] for role, value in layer.parameters.items()}
    if epsilon is None:
        return arrays
    if fold and "weights" in arrays:
        return _folded(arrays, epsilon)
    dialect = dialect_of(epsilon)
    if dialect is None:
        raise _changed(path, layer.name)
    return {**arrays, "variance": variance_for_file(arrays["variance"], dialect)}


def _folded(arrays: dict[str, Array], epsilon: float) -> dict[str, Array]:
    gain = arrays["scale"] / np.sqrt(arrays["variance"].astype(np.float64) + epsilon)
    weights = arrays["weights"] * gain.reshape(-1, *[1] * (arrays["weights"].ndim - 1))
    return {"bias": (arrays["bias"] - arrays["mean"] * gain).astype(FLOAT), "weights": weights.astype(FLOAT)}


def _equal(first: dict[str, Array], second: dict[str, Array]) -> bool:
    return all(np.array_equal(array, second[role]) for role, array in first.items())


def _section_text(section: Section, changes: dict[str, int], dropped: Iterable[str]) -> str:
    """The section in the plainest form, which Darknet and OpenCV read alike."""
    values: dict[str, object] = {}
    for entry in section.entries:
        # Only after numbers does Darknet pass over a comment.
        values.setdefault(entry.key, re.sub(r"^([-+.\d][^#;]*?),*([#;].*)?$", r"\1", entry.value))
    values |= {key: section.used[key] for key in _EXPLICIT_KEYS if key in section.used} | changes
    if "anchors" in values:
        mask = section.integers("mask") if "mask" in section and section.kind != "region" else [0]
        count = values["num"] = max(section.integer("num", 1), max(mask) + 1)
        values["anchors"] = ",".join(str(values["anchors"]).split(",")[: 2 * count])
    return f"[{section.kind}]\n" + "".join(f"{key}={value}\n" for key, value in values.items() if key not in dropped)
