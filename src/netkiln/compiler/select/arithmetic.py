"""A convolution's epilogue as its kernels take it: constants, and a table with rows of one value per channel."""

import numpy as np

from netkiln.compiler.calls import describe_image, rows_of
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.plan import Constants, Rows
from netkiln.compiler.tensor import Tensor, constant, round_up

Operands = tuple[Tensor | None, ...]


def describe(
    convolution: Convolution, weights: Tensor, lanes: int, offset: int | None = None
) -> tuple[Constants, Operands]:
    """The constants beside the geometry, and the operands.

    Integer products read each value less `offset`; None means less the zero point, as the sums are defined.
    """
    # A vector may start at any channel, so a row has room for one more.
    straddles = convolution.filters % lanes and convolution.groups > 1 and not convolution.is_depthwise
    length = round_up(convolution.out.shape[0], lanes) + (lanes if straddles else 0)
    constants, table = (
        _integers(convolution, length, offset) if convolution.is_integer else _floats(convolution, length)
    )
    return constants, (convolution.out, convolution.source, weights, table, convolution.epilogue.residual)


def operand_rows(convolution: Convolution) -> tuple[Rows | None, ...]:
    residual = convolution.epilogue.residual
    return (
        rows_of(convolution.out),
        rows_of(convolution.source, convolution.window),
        None,
        None,
        rows_of(residual) if residual else None,
    )


def _floats(convolution: Convolution, length: int) -> tuple[Constants, Tensor]:
    epilogue = convolution.epilogue
    scales, shifts = epilogue.affine or (None, None)
    optional = {"first_slopes": epilogue.first.slopes, "scales": scales, "shifts": shifts}
    rows = {name: row for name, row in {**optional, "last_slopes": epilogue.last.slopes}.items() if row is not None}
    table = np.zeros((1 + len(rows), length), np.float32)
    table[:, : convolution.out.shape[0]] = [epilogue.bias, *rows.values()]
    fields: Constants = {"first": epilogue.first.describe(), "last": epilogue.last.describe()}
    fields |= {name: (index + 1) * length for index, name in enumerate(rows)}
    if epilogue.residual:
        fields["residual"] = describe_image(epilogue.residual)
    return {"epilogue": fields}, constant(table)


def _integers(convolution: Convolution, length: int, offset: int | None) -> tuple[Constants, Tensor]:
    epilogue, weights, channels = convolution.epilogue, convolution.weights, convolution.out.shape[0]
    assert epilogue.rescaling is not None
    fields, multipliers, shifts = epilogue.rescaling.route()
    bias = epilogue.bias
    if offset is not None:
        assert isinstance(weights, np.ndarray)
        bias = bias + (offset - epilogue.input_zero) * weights.sum(axis=(1, 2, 3), dtype=np.int64)
    words, narrow = np.zeros((1 + len(multipliers), length), "<i4"), np.ones(length, np.uint8)
    words[:, :channels], narrow[:channels] = [bias, *multipliers], shifts
    table = constant(np.concatenate([words.view(np.uint8).ravel(), narrow]))
    return {"rescaling": {**fields, "channels": length}, "zero": epilogue.input_zero}, table
