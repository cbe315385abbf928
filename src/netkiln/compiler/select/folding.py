"""Fills vectors that a few output channels would leave half empty, by taking neighbouring pixels as one."""

import math
from dataclasses import replace

import numpy as np

from netkiln.compiler.convolution import Convolution, Epilogue
from netkiln.compiler.structs import Function
from netkiln.compiler.tensor import Tensor, ceil_div
from netkiln.model.graph import Array

_MOST_PIXELS = 4


def pixels_to_fold(convolution: Convolution, lanes: int) -> int:
    """How many pixels fill whole vectors best; 1 where they cannot be joined."""
    weights, epilogue = convolution.weights, convolution.epilogue
    # The new weights hold zeros, through which an FP16 overflow would spread to the next pixel as NaN.
    if not isinstance(weights, np.ndarray) or weights.dtype == np.float16 or convolution.has_nibbles:
        return 1
    if convolution.groups > 1 or convolution.window.dilations[1] > 1:
        return 1
    count = math.gcd(lanes // math.gcd(lanes, convolution.filters), convolution.out.shape[2], _MOST_PIXELS)
    return count if all(map(_is_dense, filter(None, (convolution.out, epilogue.residual)))) else 1


def can_fold_input(convolution: Convolution, count: int) -> bool:
    source = convolution.source
    return convolution.window.strides[1] == 1 and _is_dense(source) and source.shape[2] % count == 0


def _folded_weights(convolution: Convolution, count: int, with_input: bool) -> Array:
    """Each pixel's filters, moved along a wider kernel."""
    weights, window = convolution.weights, convolution.window
    assert isinstance(weights, np.ndarray)
    first = -window.pads_begin[1] % count if with_input else 0
    width = first + window.kernel[1] + (count - 1) * window.strides[1]
    wide = np.zeros((count, *weights.shape[:3], ceil_div(width, count) * count if with_input else width), weights.dtype)
    for pixel in range(count):
        wide[pixel, ..., first + pixel * window.strides[1] :][..., : window.kernel[1]] = weights
    wide = wide.reshape(-1, *wide.shape[2:])
    if not with_input:
        return wide
    by_pixel = wide.reshape(*wide.shape[:3], -1, count).transpose(0, 4, 1, 2, 3)
    return by_pixel.reshape(len(wide), -1, *by_pixel.shape[3:])


def fold(convolution: Convolution, count: int, with_input: bool) -> Convolution:
    """`with_input`, the input's pixels are joined too, which keeps the stride at 1."""
    window, weights = convolution.window, _folded_weights(convolution, count, with_input)
    stride = 1 if with_input else window.strides[1] * count
    pads = window.pads_begin[0], ceil_div(window.pads_begin[1], count if with_input else 1)
    window = replace(window, kernel=weights.shape[2:], strides=(window.strides[0], stride), pads_begin=pads)
    source = _joined(convolution.source, count) if with_input else convolution.source
    out, epilogue = _joined(convolution.out, count), _repeated(convolution.epilogue, count)
    return Convolution(out, source, weights, window, 1, epilogue)


def depthwise_pixels_to_fold(convolution: Convolution, lanes: int) -> int:
    """How many pixels make one vector; 1 where they cannot be joined."""
    count, rest = divmod(lanes, convolution.groups)
    images = [image for image in (convolution.out, convolution.source, convolution.epilogue.residual) if image]
    is_plain = convolution.window.strides[1] == 1 and all(_is_dense(i) and i.dtype == np.float32 for i in images)
    return count if is_plain and not rest and convolution.out.shape[2] % count == 0 else 1


def fold_depthwise(convolution: Convolution, count: int) -> Convolution:
    """As kernels/depthwise.h takes it: only the output's pixels are joined."""
    window = replace(convolution.window, strides=(convolution.window.strides[0], count))
    out, epilogue = _joined(convolution.out, count), _repeated(convolution.epilogue, count)
    return replace(convolution, out=out, window=window, epilogue=epilogue)


def _is_dense(image: Tensor) -> bool:
    return image.is_adjacent(0) and image.strides[2] == image.shape[0]


def _joined(image: Tensor, count: int) -> Tensor:
    channels, height, width = image.shape
    shape, strides = (channels * count, height, width // count), (1, image.strides[1], channels * count)
    return replace(image, shape=shape, strides=strides)


def _repeated(epilogue: Epilogue, count: int) -> Epilogue:
    def function(single: Function) -> Function:
        return single if single.slopes is None else replace(single, slopes=np.tile(single.slopes, count))

    return replace(
        epilogue,
        bias=np.tile(epilogue.bias, count),
        first=function(epilogue.first),
        affine=epilogue.affine and (np.tile(epilogue.affine[0], count), np.tile(epilogue.affine[1], count)),
        residual=epilogue.residual and _joined(epilogue.residual, count),
        last=function(epilogue.last),
        rescaling=epilogue.rescaling and epilogue.rescaling.repeated(count),
        units=None if epilogue.units is None else np.tile(epilogue.units, count),
    )
