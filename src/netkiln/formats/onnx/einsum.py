"""Einsum as transposes, sums and products, two operands at a time from the left."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from netkiln.formats.onnx.inline import Body
from netkiln.model.graph import attribute, integers, shape_of
from netkiln.ops.shapes import ShapeError
from netkiln.passes.size import FIXED_SIZE

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class _Term:
    """An operand, with a label for each axis. Those that an ellipsis stands for are numbers, counted from its end."""

    value: ir.Value
    labels: tuple[str, ...]

    def sizes(self, labels: Sequence[str]) -> list[int]:
        """1 for an axis that it lacks."""
        return [shape_of(self.value)[self.labels.index(label)] if label in self.labels else 1 for label in labels]


def einsum(body: Body, node: ir.Node) -> Sequence[ir.Value]:
    terms, wanted = _parse(node)
    sizes = {label: max(term.sizes([label])[0] for term in terms) for term in terms for label in term.labels}
    for term in terms:
        if any(size not in (1, sizes[label]) for label, size in zip(term.labels, shape_of(term.value), strict=True)):
            raise ShapeError(node, "axes with one label differ in size")
    terms = [_without_repeats(body, term) for term in terms]
    for index, term in enumerate(terms):
        others = {label for other in terms if other is not term for label in other.labels}
        # An axis of 1 that meets a longer one is broadcast, and summing over it drops it.
        whole = {label for label in term.labels if term.sizes([label]) == [sizes[label]]}
        terms[index] = _summed(body, term, whole & {*others, *wanted})
    total, *rest = terms
    while rest:
        term, *rest = rest
        total = _product(body, total, term, {*wanted, *(label for later in rest for label in later.labels)})
    return [_arranged(body, _summed(body, total, wanted), wanted)]


def _parse(node: ir.Node) -> tuple[list[_Term], list[str]]:
    equation = attribute(node, "equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    misfit = ShapeError(node, f"they do not fit the equation {equation[:100]}")
    if not all(re.fullmatch(_TERM, text) for text in (*given.split(","), result)):
        raise misfit
    if given.count(",") + 1 != len(node.inputs):
        raise misfit

    def labels_of(text: str, spanned: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *map(str, reversed(range(spanned if dots else 0))), *after]

    terms = []
    for text, value in zip(given.split(","), node.inputs, strict=True):
        labels = labels_of(text, len(shape_of(value)) - len(text.replace("...", "")))
        if value is None or len(labels) != len(shape_of(value)):
            raise misfit
        terms.append(_Term(value, tuple(labels)))
    used = [label for term in terms for label in term.labels]
    result = result if arrow else "..." + "".join(sorted(x for x in used if x.isalpha() and used.count(x) == 1))
    wanted = labels_of(result, len({label for label in used if label.isdigit()}))
    if len(set(wanted) & set(used)) != len(wanted):
        raise misfit
    return terms, wanted


def _transposed(body: Body, value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else body.op("Transpose", value, perm=order)


def _arranged(body: Body, term: _Term, labels: Sequence[str]) -> ir.Value:
    return _transposed(body, term.value, [term.labels.index(label) for label in labels if label in term.labels])


def _reshaped(body: Body, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if shape_of(value) == tuple(shape):
        return value
    body.graph.metadata_props[FIXED_SIZE] = "true"
    return body.op("Reshape", value, integers(*shape))


def _without_repeats(body: Body, term: _Term) -> _Term:
    """Two axes with one label give their diagonal."""
    value, labels = term.value, list(term.labels)
    while label := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        value = _transposed(body, value, others + pair)
        *outer, rows, size = shape_of(value)
        flat = _reshaped(body, value, [*outer, rows * size])
        value = body.op("Slice", flat, *map(integers, (0, size * size, -1, size + 1)))
        labels = [*(labels[axis] for axis in others), label]
    return _Term(value, tuple(labels))


def _summed(body: Body, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    value = body.op("ReduceSum", term.value, integers(*axes), keepdims=0) if axes else term.value
    return _Term(value, tuple(label for label in term.labels if label in kept))


def _product(body: Body, left: _Term, right: _Term, kept: Collection[str]) -> _Term:
    if left.value.const_value is not None:
        left, right = right, left  # Weights on the right can be packed and quantized.
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    if not inner or not rows + columns:
        labels = [*left.labels, *columns]
        factors = (_reshaped(body, _arranged(body, term, labels), term.sizes(labels)) for term in (left, right))
        return _summed(body, _Term(body.op("Mul", *factors), tuple(labels)), kept)

    def matrices(term: _Term, down: list[str], across: list[str]) -> ir.Value:
        shape = [*term.sizes(batch), math.prod(term.sizes(down)), math.prod(term.sizes(across))]
        return _reshaped(body, _arranged(body, term, batch + down + across), shape)

    product = body.op("MatMul", matrices(left, rows, inner), matrices(right, inner, columns))
    return _Term(_reshaped(body, product, left.sizes(batch + rows) + right.sizes(columns)), (*batch, *rows, *columns))
