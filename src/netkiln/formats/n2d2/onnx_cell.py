"""The ONNX cell: an ONNX file's layers, placed in the network and named after their output tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.data.ini import Section
from netkiln.formats import ReadOptions
from netkiln.formats.n2d2.cell import WEIGHTED, Cell, Mark, with_config
from netkiln.formats.n2d2.quantizers import rounded_activation
from netkiln.formats.onnx import from_proto
from netkiln.formats.onnx.parse import parse
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, attribute, constant_of, input_of, name_of, shape_of, sole_consumer
from netkiln.ops.builder import Operand
from netkiln.passes.size import FIXED_SIZE

_TYPES = {
    "Conv": "Conv",
    "ConvTranspose": "Deconv",
    "Gemm": "Fc",
    "BatchNormalization": "BatchNorm",
    "Softmax": "Softmax",
    "Dropout": "Dropout",
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), "Pool"),
    **dict.fromkeys(("Add", "Sum", "Mul", "Max"), "ElemWise"),
}
_LINEAR = ("Conv", "Gemm", "MatMul")
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh")


@dataclass(frozen=True)
class Spliced:
    # The tensors that were asked for and that the file has.
    values: dict[str, ir.Value]
    # Where the graph ends.
    ends: list[ir.Value]
    # By the names of the nodes that have weights.
    settings: dict[str, Section]
    # Every tensor that could have been asked for.
    names: list[str]


def splice(cell: Cell, wanted: Sequence[str]) -> Spliced:
    settings, x = cell.settings, cell.joined(image=True)
    x = _turned(cell, x)
    if (path := settings.find("File")) is None or not path.is_file():
        advice = "Put it beside the INI file."
        raise settings.error(f"needs the ONNX file {settings.text('File')}, which is not found", advice, key="File")
    proto = parse(path)
    kept = _not_ignored(cell, proto.graph)
    made = {name: node for node in kept for name in node.output}
    tensors = {name: _end_of_cell(name, made, kept, proto.graph) for name in wanted if name in made}
    ends = list(tensors.values()) or (_loose_ends(kept, proto.graph) if "Ignore" in settings else [])
    options = ReadOptions(size=(shape_of(x)[3], shape_of(x)[2]), outputs=tuple(dict.fromkeys(ends)))
    model = from_proto(proto, options, str(path), path.stem)
    shapes = list(model.input_shapes.values())
    cell.require(shapes == [shape_of(x)], f"gets {shape_of(x)}, and {path} takes {', '.join(map(str, shapes))}")
    if FIXED_SIZE in model.graph.metadata_props:
        cell.builder.graph.metadata_props[FIXED_SIZE] = settings.name
    values, layers = _copied(cell, model, x)
    results = [_turned(cell, values[value]) for value in model.graph.outputs]
    by_tensor = dict(zip(options.outputs, results, strict=False))
    return Spliced({name: by_tensor[end] for name, end in tensors.items()}, results, layers, list(made))


def _turned(cell: Cell, x: ir.Value) -> ir.Value:
    """Transpose=1 swaps width and height throughout the graph, which comes to swapping them before and after it."""
    is_image = len(shape_of(x)) == 4
    return cell.step("turn", "Transpose", x, perm=[0, 1, 3, 2]) if cell.settings.flag("Transpose") and is_image else x


def _turned_sides(node: ir.Node, weights: Operand) -> tuple[int, ...]:
    """The height and width of its kernel, or for an Fc of the map before it."""
    x = node.inputs[0]
    while x is not None and len(shape_of(x)) == 2 and (before := x.producer()) and before.op_type not in _LINEAR:
        x = before.inputs[0]
    return tuple(np.shape(cast(Array, weights))[2:] or shape_of(x)[2:])


def _not_ignored(cell: Cell, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Ignoring a layer drops all that follows it."""
    dropped = set(cell.settings.text("Ignore", "").split())
    kept = []
    for node in graph.node:
        if dropped.isdisjoint([node.name, *node.input, *node.output]):
            kept.append(node)
        else:
            dropped.update(node.output)
    return kept


def _computed(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on the image."""
    names = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not names.isdisjoint(node.input) and node.op_type != "Shape":
            names.update(node.output)
    return names


def _loose_ends(kept: list[onnx.NodeProto], graph: onnx.GraphProto) -> list[str]:
    unread = _computed(graph) - {name for node in kept if node.op_type != "Shape" for name in node.input}
    return [node.output[0] for node in kept if node.output[0] in unread]


def _end_of_cell(name: str, made: dict[str, onnx.NodeProto], kept: list[onnx.NodeProto], graph: onnx.GraphProto) -> str:
    """In N2D2, a layer's name stands for its output after the bias and the activation that follow it."""
    computed, linear = _computed(graph), made[name].op_type in _LINEAR
    for op_types in (("Add",) if linear else (), _ACTIVATIONS):
        readers = [node for node in kept if name in node.input]
        if len(readers) == 1 and readers[0].op_type in op_types and len(computed & set(readers[0].input)) == 1:
            name = readers[0].output[0]
    return name


def _copied(cell: Cell, model: Model, x: ir.Value) -> tuple[dict[ir.Value, ir.Value], dict[str, Section]]:
    values, layers = {model.graph.inputs[0]: x}, {}
    for node in model.graph:
        if node.outputs[0] in values:
            continue
        op_type, operands, attributes, results = _as_cell(node)
        name, kind = name_of(node.outputs[0]), _TYPES.get(op_type)
        weighted = kind in WEIGHTED
        if weighted and (any(isinstance(operand, ir.Value) for operand in operands[1:]) or "transA" in attributes):
            kind, weighted = None, False
        is_turned = weighted and kind != "BatchNorm" and cell.settings.flag("Transpose")
        mark = kind and Mark(kind, turned=_turned_sides(node, operands[1]) if is_turned else ())
        metadata = dict(node.metadata_props) | (mark.metadata if mark else {})
        own = _settings_of(cell.settings, (name, name_of(node), f"{kind}_def"))
        if weighted:
            if kind == "BatchNorm":
                attributes["momentum"] = 1 - own.number("MovingAverageMomentum", 0.1, least=0, most=1)
            if not cell.settings.flag("ONNX_init", True):
                metadata[MISSING] = "weights"
        inputs = [values[operand] if isinstance(operand, ir.Value) else operand for operand in operands]
        copy = cell.builder.node(op_type, *inputs, name=name, outputs=len(results), metadata=metadata, **attributes)
        values.update(zip(results, copy.outputs, strict=True))
        # The activation that may follow changes nothing, since QAct clips at 0 too.
        values[results[0]] = rounded_activation(own, name, cell.builder, copy.outputs[0], cell.folder)
        if weighted:
            layers[name_of(copy)] = own
    cell.settings.flag("ONNX_init", True)
    return values, layers


def _as_cell(node: ir.Node) -> tuple[str, list[Operand], dict[str, object], list[ir.Value]]:
    """A node's operator, operands, attributes and results. As in N2D2, a linear layer takes in the bias after it."""
    op_type, results = node.op_type, list(node.outputs)
    operands: list[Operand] = [value if (array := constant_of(value)) is None else array for value in node.inputs]
    attributes: dict[str, object] = dict(node.attributes)
    weights, shape = constant_of(input_of(node, 1)), shape_of(results[0])
    if op_type not in _LINEAR or weights is None or (op_type != "Conv" and (weights.ndim, len(shape)) != (2, 2)):
        return op_type, operands, attributes, results
    if op_type != "Conv" and not attribute(node, "transA"):
        operands[1] = (weights if attribute(node, "transB") else weights.T) * np.float32(attribute(node, "alpha", 1))
        if (bias := constant_of(input_of(node, 2))) is not None:
            operands[2] = np.broadcast_to(bias * np.float32(attribute(node, "beta", 1)), shape)[0]
        op_type, attributes = "Gemm", {"transB": 1}
    reader = sole_consumer(results[0])
    bias = constant_of(input_of(reader, 1)) if reader and reader.op_type == "Add" and len(operands) == 2 else None
    per_channel = (1, shape[1], *[1] * (len(shape) - 2))
    if reader and bias is not None and (1,) * (len(shape) - bias.ndim) + bias.shape == per_channel:
        operands, results = [*operands, bias.ravel()], list(reader.outputs)
    return op_type, operands, attributes, results


def _settings_of(parent: Section, names: Sequence[str]) -> Section:
    """The section [onnx:LAYER], else [onnx:TYPE_def], else none of its own."""
    sections = (parent.ini.sections.get(f"{parent.name}:{name}") for name in names)
    return with_config(next(filter(None, sections), None) or Section(parent.ini, parent.name, parent.place))
