"""Integer Winograd with half the multiplications: kernels/inner_products.h."""

import numpy as np

from netkiln.model.graph import Array

# In a vector of shorts, and in one of sums.
CHANNELS, _FILTERS = 8, 4
# With fewer filters, the tiles' terms cost what is saved.
FEWEST_FILTERS = 16
# By the number of points: the sums of the positive and of the negative factors with which kernels/integer.h makes each.
_FACTORS = {
    1: [(1, 0)],
    4: [(1, 1), (2, 0), (1, 1), (1, 1)],
    6: [(5, 5), (2, 8), (5, 5), (3, 3), (3, 3), (5, 5)],
}


def fit_shorts(filters: Array, transform: Array, points: tuple[int, ...], zero: int) -> bool:
    """Whether a transformed input plus a transformed weight always does. `transform` is [point][tap]."""
    down, across = (np.array(_FACTORS[count]) for count in points)
    sizes, sums = (np.kron(down @ signs, across @ signs) for signs in ([1, 1], [1, -1]))
    # Each byte lies within 127.5 of the middle of their range. So does the zero point, which padding stands for.
    room = 2**15 - 1 - (127.5 * sizes + np.abs((127.5 - zero) * sums))
    doubtful = np.abs(transform).sum(axis=1) * max(int(filters.max()), -int(filters.min())) > room
    taps = filters.reshape(-1, transform.shape[1])
    return all(np.abs(taps @ row).max() <= most for row, most in zip(transform[doubtful], room[doubtful], strict=True))


def packed(panel: Array) -> tuple[Array, Array]:
    """The weights of a transformed panel, which is [point][channel][filter], and its filters' terms."""
    split = panel.reshape(len(panel), -1, CHANNELS, panel.shape[-1] // _FILTERS, _FILTERS)
    lanes = np.arange(CHANNELS)
    # [half][turn][lane][point][vector of channels][vector of filters]
    turned = split[:, :, (lanes + np.arange(4).reshape(2, 2, 1)) % CHANNELS, :, lanes % _FILTERS]
    products = (turned[:, 0].astype(np.int32) * turned[:, 1]).reshape(-1, _FILTERS, *turned.shape[3:])
    terms = -products.sum(axis=(0, 3), dtype=np.int64).transpose(2, 1, 0)
    return turned.transpose(3, 4, 0, 5, 1, 2).ravel(), terms.astype("<i4").ravel().view("<i2")
