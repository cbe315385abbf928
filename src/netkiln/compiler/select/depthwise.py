"""Depthwise convolution: kernels/depthwise.h and integer_depthwise.h."""

from functools import partial

import numpy as np

from netkiln.compiler.calls import TYPES, describe_geometry, row_by_row
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.plan import Call
from netkiln.compiler.select import folding
from netkiln.compiler.select.arithmetic import describe, operand_rows
from netkiln.compiler.select.tiles import Candidate, Packer
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import ceil_div, round_up
from netkiln.model.graph import Array


def candidate(convolution: Convolution, target: Target) -> Candidate:
    count = folding.depthwise_pixels_to_fold(convolution, target.lanes)
    vectors = convolution.pixels // count * ceil_div(convolution.groups, target.lanes)
    cycles = vectors * (convolution.taps + 4) * 0.6
    weight_bytes = round_up(convolution.groups, target.lanes) * convolution.taps * convolution.weights.dtype.itemsize
    return Candidate("depthwise", cycles, weight_bytes, partial(_build, target, count, cycles))


def _build(target: Target, count: int, cycles: float, convolution: Convolution, packer: Packer) -> list[Call]:
    array, source = convolution.weights, convolution.source
    assert isinstance(array, np.ndarray)
    weights = packer.pack(array, ("depthwise", count), lambda: _packed(np.tile(array[:, 0], (count, 1, 1)), target))
    if count > 1:
        convolution = folding.fold_depthwise(convolution, count)
    constants, operands = describe(convolution, weights, target.lanes, target.dot.offset * (array.dtype == np.int8))
    # Scalar integers share their registers with the pointers.
    longest = 4 if convolution.is_integer and target.lanes == 1 else 8
    spans = {"weight_type": TYPES[weights.dtype], "span": _span(convolution.out.shape[2], longest)}
    constants = {"spans": describe_geometry(convolution.out, source, convolution.window) | spans, **constants}
    call = Call("depthwise", constants, operands, cycles, variant=f"{count} pixels as one" * (count > 1))
    if convolution.is_integer:
        padding_row = (source.shape[2] - 1) * source.strides[2] + source.shape[0]
        call = Call("integer_depthwise", constants, operands, cycles, padding_row)
    return [row_by_row(call, "spans", operand_rows(convolution))]


def _span(width: int, longest: int) -> int:
    """The shortest span that covers a row in as few spans as the longest does, so that the last is nearly as long."""
    return ceil_div(width, ceil_div(width, longest))


def _packed(filters: Array, target: Target) -> Array:
    """From [channel][row][column]. The last vector is moved back to end with the channels, as in access.h."""
    lanes, is_narrow = target.lanes, filters.dtype == np.int8
    taps, adjacent = (target.dot.taps, min(target.dot.taps, target.dot.adjacent)) if is_narrow else (1, 1)
    filters = np.pad(filters, [(0, max(0, lanes - len(filters))), (0, -filters.shape[1] % taps), (0, 0)])
    starts = np.minimum(np.arange(0, len(filters), lanes), len(filters) - lanes)
    split = filters[starts[:, None] + np.arange(lanes)].reshape(
        len(starts), lanes, -1, taps // adjacent, adjacent, filters.shape[2]
    )
    return split.transpose(0, 2, 5, 3, 1, 4).astype(np.int32 if filters.dtype == np.int16 else filters.dtype)
