"""Loosens the additions and concatenations that tie together tensors too far apart in size for one scale.

In a U-Net whose values grow with depth, the first skip shares a scale with the last upsampling. It would underflow,
and the whole encoder with it. So the skip reaches the join through a multiplication, which lets it keep its own scale.
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.compress.fp16.ranges import Range
from netkiln.compress.fp16.record import extend_record
from netkiln.compress.fp16.rules import rule_of, tied_by
from netkiln.model.graph import attribute, constant_of, name_of, shape_of
from netkiln.passes.editor import Editor

# The most that a group's peak may be over its faintest tensor. FP16's normal values span 2**30, less the headroom.
_WIDEST = 2.0**20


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
