"""The size of each tensor, and which tensors must share a scale.

A join may tie together tensors too far apart in size for one scale. In a U-Net whose values grow with depth, the first
skip shares a scale with the last upsampling. It would underflow, and the whole encoder with it. So the skip reaches
the join through a multiplication, which lets it keep its own scale.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import onnx_ir as ir

from netkiln.compress.fp16.record import extend_record
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import DataError, ModelError
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, name_of, shape_of
from netkiln.ops import OPERATORS, PRODUCTS
from netkiln.passes.editor import Editor
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

# The most that a group's peak may be over its faintest tensor. FP16's normal values span 2**30, less the headroom.
_WIDEST = 2.0**20


@dataclass(frozen=True)
class Range:
    peak: float
    rms: float
    # For the input of a convolution: each channel's mean, and its mean square.
    moments: Array | None = field(default=None, compare=False)


def peak_of(array: Array) -> float:
    """The largest finite magnitude. Infinity is a fair mask or bound, and is the same in FP16."""
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def measure_ranges(model: Model, samples: Sequence[Sample], progress: Progress) -> dict[str, Range]:
    """For each float input and computed tensor, by name."""
    if not samples:
        raise DataError(f"there are no samples to measure the ranges of {model.name} on")
    engine = ReferenceEngine(model)
    peaks: dict[str, float] = defaultdict(float)
    powers: dict[str, float] = defaultdict(float)
    convolved = {name_of(node.inputs[0]) for node in model.graph if node.op_type == "Conv"}
    moments: dict[str, Array] = {}
    for index, sample in enumerate(samples):
        for name, array in chain(zip(model.input_shapes, sample.inputs, strict=True), engine.trace(*sample.inputs)):
            if array.dtype.kind != "f" or not array.size:
                continue
            peak = float(np.abs(array).max())
            if math.isnan(peak):
                message = f"tensor {name} of {model.name} holds NaN on {sample.name}, even in FP32"
                raise ModelError(message, "`netkiln check` finds the layer at fault.")
            if math.isinf(peak):
                array, peak = np.nan_to_num(array, posinf=0, neginf=0), peak_of(array)
            peaks[name] = max(peaks[name], peak)
            squares = np.square(array, dtype=np.float64)
            powers[name] += float(squares.mean()) / len(samples)
            if name in convolved:
                own = [part.mean((0, *range(2, array.ndim)), np.float64) for part in (array, squares)]
                moments[name] = np.array(own) / len(samples) + moments.get(name, 0)
        progress("Measuring ranges", index + 1, len(samples))
    found = {name: Range(peaks[name], math.sqrt(powers[name]), moments.get(name)) for name in peaks}
    return defaultdict(lambda: Range(0, 0), found)


@dataclass(frozen=True)
class ScaleRule:
    """Inputs by position. A float input that is in none of these must be in its true scale."""

    # These have the output's scale. If there is neither one of them nor a source, the output is in its true scale.
    shared: tuple[int, ...] = ()
    # This one may have any scale, because the constant `weights` make up the difference, or it makes none.
    source: int | None = None
    weights: int | None = None


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def rule_of(node: ir.Node, ranges: Mapping[str, Range]) -> ScaleRule:
    floats = [index for index, value in enumerate(node.inputs) if is_float(value)]
    if not floats or node.op_type not in OPERATORS:
        return ScaleRule()
    scale = OPERATORS[node.op_type].scale
    if scale == "ignored":
        return ScaleRule(source=0)
    if scale in ("first", "all") and not attribute(node, "extrapolation_value"):
        # A constant among them, such as ReLU6's bound, is scaled too.
        return ScaleRule(shared=tuple(index for index in floats if scale == "all" or index == 0))
    if scale != "product" or (node.op_type == "BatchNormalization" and not _is_scale_and_shift(node)):
        return ScaleRule()
    bias = tuple(floats[2:3])
    for source, weights in ((0, 1), (1, 0)):
        if constant_of(node.inputs[weights]) is not None and constant_of(node.inputs[source]) is None:
            return ScaleRule(bias, source, weights)
    # Of two computed factors the one further from 1 carries the scale. The other is a gate, as in SiLU.
    distances = [abs(math.log(ranges[name_of(value)].peak or 1)) for value in node.inputs[:2]]
    return ScaleRule(shared=(distances.index(max(distances)), *bias))


def tied_by(node: ir.Node, rule: ScaleRule) -> list[ir.Value]:
    """The computed tensors that the layer makes share one scale."""
    tied = [*(node.inputs[index] for index in rule.shared), *node.outputs] if rule.shared else []
    return [value for value in tied if value and is_float(value) and value.const_value is None]


def terms_of(node: ir.Node, weights: int) -> float:
    """About how many products each output value sums."""
    if node.op_type == "MatMul":
        return shape_of(node.inputs[0])[-1]
    return math.prod(shape_of(node.inputs[weights])) / shape_of(node.outputs[0])[1] if node.op_type in PRODUCTS else 1


def _is_scale_and_shift(norm: ir.Node) -> bool:
    mean = constant_of(norm.inputs[3])
    return mean is not None and not mean.any() and not attribute(norm, "training_mode")


def loosen_joins(graph: ir.Graph, ranges: dict[str, Range]) -> None:
    """Edits the graph in place, without changing a bit of its outputs, and keeps `ranges` true."""
    editor = Editor(graph)
    groups: dict[ir.Value, set[ir.Value]] = {}
    for node in list(graph):
        shared = rule_of(node, ranges).shared
        parts = {index: value for index in shared if (value := node.inputs[index]) and value.const_value is None}
        if len(parts) > 1:
            members = {index: groups.get(value, {value}) for index, value in parts.items()}
            peak = max(ranges[name_of(value)].peak for group in members.values() for value in group)
            weighted = _feeds_only_convolutions(node)
            for index, group in members.items():
                # What only the join reads is negligible there, unless weights make up for it afterwards.
                needed = [value for value in group if weighted or _is_read_elsewhere(value, ranges)]
                if any(0 < ranges[name_of(value)].rms * _WIDEST < peak for value in needed):
                    _loosen(editor, node, index, ranges, balance=weighted)
        joined = {member for value in tied_by(node, rule_of(node, ranges)) for member in groups.get(value, {value})}
        groups.update(dict.fromkeys(joined, joined))


def _is_read_elsewhere(value: ir.Value, ranges: dict[str, Range]) -> bool:
    return value.is_graph_output() or any(index not in rule_of(node, ranges).shared for node, index in value.uses())


def _feeds_only_convolutions(node: ir.Node) -> bool:
    """Whether it stacks channels for layers that can take a scale for each."""
    output = node.outputs[0]
    if node.op_type != "Concat" or attribute(node, "axis") % len(shape_of(output)) != 1 or output.is_graph_output():
        return False
    return all(
        reader.op_type == "Conv" and attribute(reader, "group", 1) == 1 and constant_of(reader.inputs[1]) is not None
        for reader in output.consumers()
    )


def _loosen(editor: Editor, join: ir.Node, index: int, ranges: dict[str, Range], *, balance: bool) -> None:
    """With `balance`, the part is also brought up to the size of the whole, and its weights down."""
    part, whole = join.inputs[index], join.outputs[0]
    size, whole_size = ranges[name_of(part)], ranges[name_of(whole)]
    exponent = math.floor(math.log2(whole_size.peak / size.peak)) if balance and size.peak else 0
    exponent = min(max(exponent, 0), 100)
    name, factor = f"{name_of(part)}.joined", 2.0**exponent
    node = editor.node("Mul", [part, editor.constant(f"{name}.by", np.array(factor, np.float32))], name)
    node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, ir.Shape(shape_of(part))
    editor.graph.insert_before(join, node)
    join.replace_input_with(index, node.outputs[0])
    ranges[name_of(node)] = Range(size.peak * factor, size.rms * factor)
    copies = [name_of(node)]
    if exponent:
        start = sum(shape_of(value)[1] for value in join.inputs[:index])
        for reader in whole.consumers():
            weights = np.array(constant_of(reader.inputs[1]))
            weights[:, start : start + shape_of(part)[1]] /= factor
            editor.set_input(reader, 1, "balanced_weight", weights)
        # It no longer holds what its name says.
        whole.name = editor.fresh(f"{whole.name}.balanced")
        ranges[whole.name] = whole_size
        copies.append(whole.name)
    extend_record(editor.graph, {}, copies)
