"""The cells that have weights: Conv, Deconv, Fc and BatchNorm. They are built with their fillers' values."""

import math

import numpy as np
import onnx_ir as ir
from numpy.random import Generator

from netkiln.data.ini import Section
from netkiln.formats.n2d2.cell import Cell, Mark
from netkiln.formats.n2d2.mapping import connections, groups_of, spelled
from netkiln.model.graph import CONNECTIONS, MISSING, Array, shape_of

_FILLERS = ("HeFiller", "XavierFiller", "NormalFiller", "UniformFiller", "ConstantFiller")
_USUAL_DEVIATION = 0.05


def convolution(cell: Cell) -> ir.Value:
    x, table = cell.joined(image=True), connections(cell)
    kernel, groups = cell.pair("Kernel", ("Width", "Height"), None), groups_of(table)
    if cell.pair("SubSample", ("X", "Y"), 1) != (1, 1):
        raise cell.refusal("has a SubSample", "Follow the cell with an Average Pool instead.")
    shape = (cell.outputs, cell.channels // (groups or 1), *kernel)
    weights, metadata = _weights(cell, shape), _metadata(cell, ("OCHW", "HWCO"))
    if groups is None:
        weights *= table[:, :, None, None]
        metadata[CONNECTIONS] = spelled(cell, table)
    transposed = cell.type == "Deconv"
    return cell.op(
        "ConvTranspose" if transposed else "Conv",
        x,
        cell.constant("weights", swapped(weights, groups or 1) if transposed else weights),
        _bias(cell),
        kernel_shape=kernel,
        strides=cell.pair("Stride", ("X", "Y"), 1),
        dilations=cell.pair("Dilation", ("X", "Y"), 1),
        pads=cell.pair("Padding", ("X", "Y"), 0, least=0) * 2,
        group=groups or 1,
        metadata=metadata,
    )


def swapped(weights: Array, groups: int) -> Array:
    """Swaps outputs and channels within each group: from Conv's order of weights to ConvTranspose's, or back."""
    return (
        weights.reshape(groups, -1, *weights.shape[1:])
        .swapaxes(1, 2)
        .reshape(-1, len(weights) // groups, *weights.shape[2:])
    )


def fully_connected(cell: Cell) -> ir.Value:
    x = cell.joined()
    weights = cell.constant("weights", _weights(cell, (cell.outputs, math.prod(shape_of(x)[1:]))))
    rows = x if len(shape_of(x)) == 2 else cell.step("flatten", "Flatten", x)
    return cell.op("Gemm", rows, weights, _bias(cell), transB=1, metadata=_metadata(cell, ("OC", "CO")))


def batch_norm(cell: Cell) -> ir.Value:
    settings, shape = cell.settings, (cell.channels,)
    cell.reserve((4, *shape))
    # N2D2's variances start at 0, which would make a network that is only being timed overflow.
    starts = {"scales": ("Scale", 1), "biases": ("Bias", 0), "means": ("Mean", 0), "variances": ("Variance", 1)}
    operands = [
        cell.constant(role, filled(settings, f"{name}Filler", shape, cell.random, usual))
        for role, (name, usual) in starts.items()
    ]
    return cell.op(
        "BatchNormalization",
        cell.joined(),
        *operands,
        epsilon=settings.number("Epsilon", 0, least=0) or 1e-5,
        momentum=1 - settings.number("MovingAverageMomentum", 0.1, least=0, most=1),
        metadata={MISSING: "weights"},
    )


def _weights(cell: Cell, shape: tuple[int, ...]) -> Array:
    cell.reserve(shape)
    return filled(cell.settings, "WeightsFiller", shape, cell.random)


def _bias(cell: Cell) -> ir.Value | None:
    if cell.settings.flag("NoBias"):
        return None
    return cell.constant("biases", np.ravel(filled(cell.settings, "BiasFiller", (cell.outputs, 1), cell.random)))


def _metadata(cell: Cell, formats: tuple[str, str]) -> dict[str, str]:
    outputs_last = cell.settings.choice("WeightsExportFormat", formats, formats[0]) == formats[1]
    return Mark(cell.type, outputs_last, cell.settings.flag("WeightsExportFlip")).metadata | {MISSING: "weights"}


def filled(settings: Section, key: str, shape: tuple[int, ...], random: Generator, usual: float | None = None) -> Array:
    """An array with outputs on its first axis and channels on its second.

    Without a filler under `key` it holds `usual`, or else small normal values.
    """

    def number(name: str, default: float) -> np.float32:
        return np.float32(settings.number(f"{key}.{name}", default))

    def normal(mean: float | np.floating, deviation: float | np.floating) -> Array:
        return random.standard_normal(shape, np.float32) * np.float32(deviation) + np.float32(mean)

    def uniform(low: float | np.floating, high: float | np.floating) -> Array:
        return random.random(shape, np.float32) * np.float32(high - low) + np.float32(low)

    if key not in settings:
        return normal(0, _USUAL_DEVIATION) if usual is None else np.full(shape, usual, np.float32)
    filler = settings.choice(key, _FILLERS)
    if filler == "ConstantFiller":
        return np.full(shape, number("Value", 0))
    if filler == "NormalFiller":
        return normal(number("Mean", 0), number("StdDev", 1))
    if filler == "UniformFiller":
        return uniform(number("Min", 0), number("Max", 1))
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    fans = {"FanIn": fan_in, "FanOut": fan_out, "Average": (fan_in + fan_out) / 2}
    fan = fans[settings.choice(f"{key}.VarianceNorm", fans, "FanIn")]
    if filler == "HeFiller":
        array = normal(number("MeanNorm", 0) / fan, math.sqrt(2 / fan))
    elif settings.choice(f"{key}.Distribution", ("Uniform", "Normal"), "Uniform") == "Normal":
        array = normal(0, math.sqrt(1 / fan))
    else:
        array = uniform(-math.sqrt(3 / fan), math.sqrt(3 / fan))
    array *= number("Scaling", 1)
    return array
