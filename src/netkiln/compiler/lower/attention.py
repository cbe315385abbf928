"""Attention as one step, on views of its operands where they are."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.lower.attention_pattern import ATTENTION, Form, Term
from netkiln.compiler.lower.context import Context
from netkiln.compiler.lower.roundings import ROUNDS
from netkiln.compiler.select.attention import Attention, IntegerAttention
from netkiln.compiler.tensor import Tensor, constant, row_major, temporary
from netkiln.model.bfloat16 import BFLOAT16
from netkiln.model.graph import Array, attribute, constant_of, shape_of


def attention(context: Context, node: ir.Node) -> None:
    form: Form = node.meta[ATTENTION]
    value, (query, key, values) = node.outputs[0], map(context.tensor, node.inputs[:3])
    query, key = _swap(query, form.swapped_scores), _swap(key, not form.swapped_scores)
    values = _swap(values, form.swapped_output)
    # The keys' type tells the kernel to round.
    if ROUNDS in node.meta and (key.dtype != BFLOAT16 or not key.is_adjacent(key.rank - 1)):
        key = context.dense_copy(key, dtype=BFLOAT16)
    first, last = np.broadcast_shapes(query.shape[:-2], key.shape[:-2]), shape_of(value)[:-2]
    # Reshapes between the products group the heads and windows in several ways. The finest keeps biases unrepeated.
    heads = max([last, first, *(term.shape[:-2] for term in form.terms)], key=lambda shape: sum(n > 1 for n in shape))

    def regrouped(tensor: Tensor, leading: Sequence[int]) -> Tensor:
        whole = tensor.broadcast((*leading, *tensor.shape[-2:]))
        return context.reshape(whole, *heads, *tensor.shape[-2:])

    query, key, values = regrouped(query, first), regrouped(key, first), regrouped(values, last)
    # Laid out like the queries, the heads are joined again without a copy.
    rank = len(last) + 2
    like = query.reshaped((*last, *query.shape[-2:]))
    order = (*(axis for axis in (like.order if like else row_major(rank)) if axis != rank - 1), rank - 1)
    order = tuple(_swapped_axes(rank)[axis] for axis in order) if form.swapped_output else order
    out, shape = context.narrow_result(value, order), (*query.shape[:-1], values.shape[-1])
    if not _swap(out, form.swapped_output).reshaped(shape):
        out = _swap(temporary((*last, *shape[-2:]), out.dtype), form.swapped_output)

    bias = _bias(context, form.biases, heads) if form.biases else None
    mask = _term(context, form.mask, heads) if form.mask else None
    operands = _swap(out, form.swapped_output).reshape(*shape), query, key, values, bias, mask
    scores = structs.Scores(form.scale, form.cap or 0.0, form.fill, form.masks_if, form.mask_first, form.guard)
    context.emit(Attention(tuple(tensor and tensor.batched(len(heads)) for tensor in operands), scores))
    context.bind(value, out)


def integer_attention(context: Context, node: ir.Node) -> None:
    query, key, values = map(context.tensor, node.inputs)
    heads = query.rank - 2
    out = context.result(node.outputs[0], (*(axis for axis in query.order if axis != heads + 1), heads + 1))
    table = constant(np.concatenate([attribute(node, "factors"), attribute(node, "scales")]))
    operands = (tensor.batched(heads) for tensor in (out, query, _swap(key, True), values))
    plain = structs.Scores(1.0, 0.0, 0.0, masks_if=False, mask_first=False, guard="no_guard")
    context.emit(IntegerAttention((*operands, table), plain, attribute(node, "zeros"), attribute(node, "shift")))
    context.bind(node.outputs[0], out)


def _swapped_axes(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _swap(tensor: Tensor, swapped: bool) -> Tensor:
    return tensor.transpose(_swapped_axes(tensor.rank)) if swapped else tensor


def _array(term: Term, heads: Sequence[int]) -> Array | None:
    """A constant, with size 1 along the axes where it repeats."""
    array = constant_of(term.value)
    if array is None:
        return None
    whole = np.broadcast_to(array, term.shape).reshape(*heads, *term.shape[-2:])
    whole = whole.swapaxes(-1, -2) if term.swapped else whole
    return whole[tuple(slice(None if stride else 1) for stride in whole.strides)]


def _stored(array: Array, term: Term, heads: Sequence[int]) -> Tensor:
    """With adjacent queries, as the kernel's lanes lie."""
    matrix = term.shape[-2:][:: -1 if term.swapped else 1]
    return constant(array, tuple(_swapped_axes(array.ndim))).broadcast((*heads, *matrix))


def _term(context: Context, term: Term, heads: Sequence[int]) -> Tensor:
    """As [head...][query][key]."""
    if (array := _array(term, heads)) is not None:
        return _stored(array, term, heads)
    whole = context.tensor(term.value).broadcast(term.shape)
    return _swap(context.reshape(whole, *heads, *term.shape[-2:]), term.swapped)


def _bias(context: Context, biases: Sequence[tuple[Term, float]], heads: Sequence[int]) -> Tensor:
    """The sum of the terms, each times its factor. Constants are summed here, and the others by steps."""
    arrays = [(_array(term, heads), factor) for term, factor in biases]
    with np.errstate(over="ignore"):  # Two masks of the lowest float make minus infinity, as they do at run time.
        known = [array.astype(np.float32) * np.float32(factor) for array, factor in arrays if array is not None]
        total = _stored(sum(known[1:], known[0]), biases[0][0], heads) if known else None
    for term, factor in (bias for bias in biases if constant_of(bias[0].value) is None):
        tensor = _term(context, term, heads)
        if total is None and factor == 1:
            total = tensor
            continue
        parts = tensor, total or constant(np.zeros((), np.float32)).broadcast(tensor.shape)
        sizes = [size if any(part.strides[axis] for part in parts) else 1 for axis, size in enumerate(tensor.shape)]
        addend, earlier = (Tensor(part.buffer, part.dtype, (*sizes,), part.strides, part.offset) for part in parts)
        partial = temporary(sizes, np.float32)
        context.emit(
            calls.elementwise(partial, "multiply_add", [addend, constant(np.array(factor, np.float32)), earlier])
        )
        total = partial.broadcast(tensor.shape)
    assert total is not None
    return total
