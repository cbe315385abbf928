"""Finds two products around a softmax, and makes them one node, for lowering alone.

Between the products there may be, in any order, factors, biases, one mask by Where, a soft cap, casts between floats,
reshapes of the leading axes and swaps of the last two. After the softmax there may be a guard for rows that are
wholly masked. Factors on the queries and keys go in too. Never if a value between the products is read elsewhere.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.compiler.structs import Guard
from netkiln.model.graph import absorb, attribute, constant_of, dtype_of, shape_of, sole_consumer
from netkiln.ops import RESHAPES, VIEWS
from netkiln.ops.axes import permutation, reduced
from netkiln.passes.editor import Editor
from netkiln.passes.patterns import join, scalar_of

ATTENTION = "Attention"


@dataclass(frozen=True)
class Term:
    """A bias or a mask, which broadcasts to scores of `shape`. With `swapped`, those have a row for each key."""

    value: ir.Value
    shape: tuple[int, ...]
    swapped: bool


@dataclass
class Form:
    """What an Attention node computes, as `meta[ATTENTION]`. Its first inputs are the queries, keys and values.

    Those and the output are the products' own operands and result, so each product may be the transpose of the usual.
    """

    swapped_scores: bool
    swapped_output: bool = False
    scale: float = 1.0
    # The factor after a tanh of the scaled products, if there is one.
    cap: float | None = None
    biases: list[tuple[Term, float]] = field(default_factory=list)
    # Where the mask equals `masks_if`, scores become `fill`: before the biases, or after them.
    mask: Term | None = None
    masks_if: bool = True
    fill: float = 0.0
    mask_first: bool = False
    guard: Guard = "no_guard"

    @property
    def terms(self) -> list[Term]:
        return [*(term for term, _ in self.biases), *filter(None, [self.mask])]


def join_attention(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        rank = len(shape_of(softmax.inputs[0]))
        axis = attribute(softmax, "axis", -1) % rank
        if rank >= 2 and axis >= rank - 2:
            any(_join(editor, [*path, softmax], axis == rank - 2) for path in _paths(softmax.inputs[0]))


def _paths(value: ir.Value | None, longest: int = 16) -> Iterator[list[ir.Node]]:
    """The runs of nodes from a product to this value, in which each is the only reader of the one before."""
    node = value.producer() if value else None
    if value is None or node is None or not sole_consumer(value) or len(value.uses()) > 1 or not longest:
        return
    if node.op_type == "MatMul":
        yield [node]
    elif _keeps_matrices(node) or _swaps(node):
        yield from ([*path, node] for path in _paths(node.inputs[0], longest - 1))
    elif node.op_type in ("Add", "Sub", "Mul", "Div", "Where", "Tanh"):
        for source in node.inputs:
            if shape_of(source) == shape_of(value) and dtype_of(source).kind == "f":
                yield from ([*path, node] for path in _paths(source, longest - 1))


def _keeps_matrices(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return all("float" in dtype_of(value).name for value in (node.inputs[0], node.outputs[0]))
    return node.op_type in RESHAPES and shape_of(node.inputs[0])[-2:] == shape_of(node.outputs[0])[-2:]


def _swaps(node: ir.Node) -> bool:
    if node.op_type != "Transpose":
        return False
    rank = len(shape_of(node.inputs[0]))
    return permutation(node) == (*range(rank - 2), rank - 1, rank - 2)


def _join(editor: Editor, nodes: list[ir.Node], swapped: bool) -> bool:
    """`nodes` lead from a product to a softmax, whose input has a row for each key if `swapped`."""
    form = Form(swapped_scores=swapped != bool(sum(map(_swaps, nodes)) % 2))
    query, key = nodes[0].inputs[:: -1 if form.swapped_scores else 1]
    if not _read_scores(form, nodes[:-1]) or not (later := _read_weights(form, nodes[-1].outputs[0], swapped)):
        return False
    values = later[-1].inputs[not form.swapped_output]
    operands = query, key, values, later[-1].outputs[0]
    if any(len(shape_of(value)) < 2 or 0 in shape_of(value) or dtype_of(value).kind != "f" for value in operands):
        return False
    # A classifier's last layer has packed weights, and too few rows for the kernel's lanes.
    is_layer = constant_of(key) is not None and len(shape_of(key)) == 2
    # Values with more heads than the scores would have those computed again for each.
    if is_layer or shape_of(later[-1].inputs[form.swapped_output])[:-2] != shape_of(operands[-1])[:-2]:
        return False
    node = join((*nodes, *later), ATTENTION, query, key, values, *(term.value for term in form.terms))
    node.meta[ATTENTION] = form
    for index in (0, 1):
        form.scale *= _take_factors(editor, node, index)
    return True


def _factor(node: ir.Node, source: ir.Value | None) -> float | None:
    """What the node multiplies `source` by, if that is all that it does."""
    if node.op_type not in ("Mul", "Div") or shape_of(source) != shape_of(node.outputs[0]):
        return None
    number = scalar_of(node.inputs[node.inputs[0] is source or node.op_type == "Div"])
    if not number or not math.isfinite(number) or constant_of(source) is not None:
        return None
    return number if node.op_type == "Mul" else 1 / number


def _read_scores(form: Form, nodes: Sequence[ir.Node]) -> bool:
    """Fills in what happens between the first product and the softmax. False if the kernel cannot do that."""
    swapped = form.swapped_scores
    for node, source in zip(nodes[1:], (node.outputs[0] for node in nodes), strict=False):
        position = node.inputs.index(source)
        others = [Term(value, shape_of(source), swapped) for value in node.inputs if value and value is not source]
        if factor := _factor(node, source):
            form.scale, form.cap = (form.scale, form.cap * factor) if form.cap else (form.scale * factor, None)
            form.biases, form.fill = [(term, old * factor) for term, old in form.biases], form.fill * factor
        elif node.op_type == "Add" or (node.op_type == "Sub" and position == 0):
            if (array := constant_of(others[0].value)) is None or array.any():
                if form.mask and not form.mask_first:
                    return False
                form.biases.append((others[0], 1.0 if node.op_type == "Add" else -1.0))
        elif node.op_type == "Where" and not form.mask and (fill := scalar_of(others[1].value)) is not None:
            form.mask, form.masks_if, form.fill, form.mask_first = others[0], position == 2, fill, not form.biases
        elif node.op_type == "Tanh" and not form.cap and not form.terms:
            form.cap = 1.0
        elif _swaps(node):
            swapped = not swapped
        elif not _keeps_matrices(node):
            return False
    return True


def _read_weights(form: Form, weights: ir.Value, swapped: bool) -> list[ir.Node]:
    """The nodes after the softmax, up to the second product; none if the kernel cannot do what they do."""
    nodes: list[ir.Node] = []
    while not weights.is_graph_output():
        tests = [reader for reader in weights.consumers() if reader.op_type == "IsNaN"]
        uses = [use for use in weights.uses() if use.node not in tests]
        if len(uses) != 1 or len(tests) > 1:
            break
        ((node, position),) = uses
        nodes += [*tests, node]
        if node.op_type == "Where" and position == 2 and scalar_of(node.inputs[1]) == 0:
            if shape_of(node.outputs[0]) != shape_of(weights):
                break
            if tests and node.inputs[0] is tests[0].outputs[0] and sole_consumer(tests[0].outputs[0]):
                form.guard = "nan_guard"
            elif tests or swapped or not _read_row_guard(form, node):
                break
        elif tests:
            break
        elif node.op_type == "MatMul" and position == swapped:
            form.swapped_output = swapped
            return nodes
        elif _swaps(node):
            swapped = not swapped
        elif not _keeps_matrices(node):
            break
        weights = node.outputs[0]
    return []


def _read_row_guard(form: Form, where: ir.Node) -> bool:
    """Whether the condition marks the rows whose bias is minus infinity throughout, as ONNX's Attention has it."""
    condition, marked = where.inputs[0], constant_of(where.inputs[0])
    if marked is not None and not marked.any():
        return True
    if form.mask or form.guard != "no_guard" or len(form.biases) != 1:
        return False
    ((term, factor),) = form.biases
    if factor < 0 or term.swapped or term.shape != shape_of(where.outputs[0]) or not shape_of(term.value):
        return False
    form.guard = "empty_guard"
    if marked is not None:
        bias = constant_of(term.value)
        return bias is not None and bool((marked == np.isneginf(bias).all(axis=-1, keepdims=True)).all())
    equal = condition and condition.producer()
    if not equal or equal.op_type != "Equal" or scalar_of(equal.inputs[1]) != -math.inf:
        return False
    largest = equal.inputs[0] and equal.inputs[0].producer()
    if not largest or largest.op_type != "ReduceMax" or largest.inputs[0] is not term.value:
        return False
    return bool(attribute(largest, "keepdims", 1)) and list(reduced(largest)) == [len(shape_of(term.value)) - 1]


def _take_factors(editor: Editor, attention: ir.Node, index: int) -> float:
    """Removes the factors on one input, also from behind reshapes and transposes, and returns their product."""
    total, reader, passed = 1.0, attention, []
    while (value := reader.inputs[index]) and (node := value.producer()):
        if not sole_consumer(value) or len(value.uses()) > 1:
            break
        if node.op_type in VIEWS:
            reader, index = node, 0
            passed.append(value)
            continue
        source = next((source for source in node.inputs if source and _factor(node, source)), None)
        if source is None:
            break
        total *= _factor(node, source) or 1.0
        absorb(attention, node)
        editor.bypass(node, source)
        # A value that keeps its name keeps its meaning.
        while passed:
            changed = passed.pop()
            changed.name = editor.fresh(f"{changed.name}.unscaled")
    return total
