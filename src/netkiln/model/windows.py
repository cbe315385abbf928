"""The windows of convolution and pooling, which numpy can slide over any number of axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, shape_of


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis, with defaults and `auto_pad` resolved."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_begin: tuple[int, ...]
    pads_end: tuple[int, ...]


def window_of(node: ir.Node) -> Window:
    """The window of a Conv, ConvTranspose or pooling node.

    A transposed convolution's pads crop its output, and are negative where the output is larger than its full size.
    """
    sizes = shape_of(node.inputs[0])[2:]
    rank = len(sizes)
    kernel = attribute(node, "kernel_shape") or shape_of(node.inputs[1])[2:]
    strides = attribute(node, "strides") or (1,) * rank
    dilations = attribute(node, "dilations") or (1,) * rank
    pads = attribute(node, "pads") or (0,) * (2 * rank)
    mode = attribute(node, "auto_pad", "NOTSET")
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    transposed = node.op_type == "ConvTranspose"

    if transposed and (mode.startswith("SAME") or attribute(node, "output_shape")):
        extras = attribute(node, "output_padding") or (0,) * rank
        axes = zip(sizes, strides, spans, extras, shape_of(node.outputs[0])[2:], strict=True)
        totals = [(size - 1) * stride + span + extra - wanted for size, stride, span, extra, wanted in axes]
    elif mode.startswith("SAME"):
        totals = [max(0, (-(-n // s) - 1) * s + span - n) for n, s, span in zip(sizes, strides, spans, strict=True)]
    else:
        pads = (0,) * (2 * rank) if mode == "VALID" else pads
        return Window(kernel, strides, dilations, pads[:rank], pads[rank:])

    begin = tuple(max(0, total // 2 if mode == "SAME_UPPER" else total - total // 2) for total in totals)
    return Window(kernel, strides, dilations, begin, tuple(t - b for t, b in zip(totals, begin, strict=True)))


def padded(images: Array, window: Window, size: tuple[int, ...]) -> Array:
    """Adds zeros: the window's padding, and more at the end if `size` positions need it."""
    axes = zip(images.shape[2:], size, window.kernel, window.strides, window.dilations, window.pads_begin, strict=True)
    pads = [(begin, max(0, (out - 1) * s + (k - 1) * d + 1 - begin - n)) for n, out, k, s, d, begin in axes]
    return np.pad(images, [(0, 0), (0, 0), *pads]) if np.any(pads) else images


def taps(images: Array, window: Window, size: tuple[int, ...]) -> Iterator[Array]:
    """For each place in the kernel, the view of padded images that it meets at `size` positions."""
    for place in np.ndindex(*window.kernel):
        axes = zip(place, window.dilations, window.strides, size, strict=True)
        met = [slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes]
        yield images[tuple([slice(None)] * (images.ndim - len(met)) + met)]


def convolve(images: Array, rows: Array, groups: int, window: Window, size: tuple[int, ...]) -> Array:
    """`rows` hold one filter each: input channels, then places in the kernel."""
    views = list(taps(padded(images, window, size), window, size))
    if len(rows) == groups == images.shape[1]:
        weights = rows.T.reshape(len(views), groups, *[1] * len(size))
        total = views[0] * weights[0]
        for view, weight in zip(views[1:], weights[1:], strict=True):
            total += view * weight
        return np.asarray(total)
    patches = views[0] if len(views) == 1 else np.stack(views, axis=2)
    sums = rows.reshape(groups, -1, rows.shape[1]) @ patches.reshape(len(images), groups, -1, math.prod(size))
    return np.asarray(sums).reshape(len(images), -1, *size)


def convolve_transposed(images: Array, rows: Array, groups: int, window: Window, size: tuple[int, ...]) -> Array:
    batch, given, places = len(images), images.shape[2:], math.prod(window.kernel)
    axes = zip(given, size, window.kernel, window.strides, window.dilations, window.pads_begin, strict=True)
    full = [max((n - 1) * s + (k - 1) * d + 1, begin + out) for n, out, k, s, d, begin in axes]
    total = np.zeros((batch, len(rows), *full), images.dtype)
    weights = np.moveaxis(rows.reshape(groups, len(rows) // groups, -1, places), 3, 0)
    flat = images.reshape(batch, groups, -1, math.prod(given))
    for view, weight in zip(taps(total, window, given), weights, strict=True):
        view += (np.ascontiguousarray(weight) @ flat).reshape(view.shape)
    kept = [slice(begin, begin + out) for begin, out in zip(window.pads_begin, size, strict=True)]
    return total[tuple([slice(None)] * 2 + kept)]
