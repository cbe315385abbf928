"""One record for each operator. No trait has a default: a family states what its members share, a row the rest."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import onnx_ir as ir

from netkiln.model.graph import attribute, lengths_of, shape_of
from netkiln.model.resize import resize_taps
from netkiln.ops import axes, shapes

# A function takes one tensor, element by element. Arithmetic and logic broadcast several.
Kind = Literal[
    "function", "arithmetic", "logic", "product", "normalisation", "softmax", "pooling", "reduction", "index",
    "reshape", "transpose", "mover", "cast", "quantization", "integer", "sampling", "recurrent",
]  # fmt: skip
Role = Literal["kernel", "bias", "scale", "slope", "statistic"]
# Epilogue: inside the product before it. Table: as a function of one tensor. Unchanged: it needs no rewriting.
Int8Form = Literal["product", "arithmetic", "softmax", "mover", "unchanged", "epilogue", "table"]


@dataclass(frozen=True, kw_only=True)
class Operator:
    kind: Kind
    # Corrects the output shapes that onnx inferred, and raises ShapeError for inputs that it should not have let pass.
    shape: Callable[[ir.Node], None]
    # As Darknet and NCSDK count. A multiply-add is 2, padding included. A pooling tap is 1 for a maximum and 2 for an
    # average. A sum of two tensors is 1 for each value, and softmax is 3. Bias, norms, activations and copies are 0.
    flops: Callable[[ir.Node], int]
    # What a constant is to training, input by input.
    weights: tuple[Role | None, ...]
    # The axes of the first input along which it mixes or reorders values. Samples may be stacked on any other, if
    # `batches` agrees, given which inputs differ between them.
    axes: Callable[[ir.Node], Collection[int]]
    batches: Callable[[ir.Node, Sequence[bool]], bool]
    # How a channel passes: see `Coupling.follow`.
    channels: Literal["broadcast", "per channel", "kept", "moved", "filtered", "fixed"]
    # How a positive factor passes: f(s x, y) = s f(x, y) for the first input, f(s x, s y) = s f(x, y) for all, or as
    # through the product of the first two plus the third. Or it makes no difference, or it cannot pass.
    scale: Literal["first", "all", "product", "ignored", "blocked"]
    # What becomes of values. Selected ones are picked by comparing. Stepped ones jump, so that the least error in an
    # input may change them wholly.
    values: Literal["moved", "selected", "averaged", "converted", "stepped", "computed"]
    # With no form that fits, it stays in float.
    int8: tuple[Int8Form, ...]
    # Whether an engine that stores halves must widen them first, because a square or a sum on the way may overflow.
    fp16: Literal["direct", "widened"]
    # What training must keep for its gradient.
    backward: Literal["inputs", "output", "nothing"]
    # For the docs.
    limits: str


def size_of(value: ir.Value | None) -> int:
    return math.prod(length or 0 for length in lengths_of(value))


def _free(node: ir.Node) -> int:
    return 0


def _per_input(count: int) -> Callable[[ir.Node], int]:
    return lambda node: count * size_of(node.inputs[0])


def _per_tap(count: int) -> Callable[[ir.Node], int]:
    return lambda node: count * size_of(node.outputs[0]) * int(math.prod(attribute(node, "kernel_shape")))


def _per_term(node: ir.Node) -> int:
    return max(0, sum(stored_form(value) is None for value in node.inputs) - 1) * size_of(node.outputs[0])


def _per_filter(node: ir.Node) -> int:
    slid_over = node.inputs[0] if node.op_type.endswith("Transpose") else node.outputs[0]
    return 2 * size_of(slid_over) * math.prod(shape_of(node.inputs[1])[1:])


def _per_product(node: ir.Node) -> int:
    return 2 * size_of(node.outputs[0]) * shape_of(node.inputs[0])[0 if attribute(node, "transA") else -1]


def _per_score(node: ir.Node) -> int:
    return 2 * shape_of(node.inputs[1])[-1] * (size_of(node.inputs[0]) + size_of(node.outputs[0]))


def _per_step(node: ir.Node) -> int:
    return 2 * math.prod(shape_of(node.inputs[0])[:2]) * (size_of(node.inputs[1]) + size_of(node.inputs[2]))


# fmt: off
_WINDOWS, _CONSTANTS = "One or two spatial axes", "Constant shapes and pads"
_TABLE: tuple[Int8Form, ...] = ("table",)
_FUSED: tuple[Int8Form, ...] = ("epilogue", "table")

_elementwise = partial(Operator, shape=shapes.inferred, axes=axes.none, channels="broadcast", limits="")
_function = partial(_elementwise, kind="function", flops=_free, weights=(), batches=axes.first_varies)
_curve = partial(_function, scale="blocked", values="computed", int8=_TABLE)
_rectifier = partial(_function, int8=_FUSED, fp16="direct")
_arithmetic = partial(_elementwise, kind="arithmetic", batches=axes.broadcasts)
_sum = partial(_arithmetic, flops=_per_term, scale="all", values="computed", backward="nothing")
_factor = partial(_arithmetic, flops=_free, values="computed", backward="inputs")
_logic = partial(_elementwise, kind="logic", flops=_free, weights=(), batches=axes.broadcasts, int8=(),
                 backward="inputs")
_product = partial(Operator, kind="product", weights=("kernel", "kernel", "bias"), channels="filtered",
                   scale="product", values="computed", int8=("product",), fp16="direct", backward="inputs")
_norm = partial(Operator, kind="normalisation", flops=_free, batches=axes.first_varies, values="computed",
                fp16="widened", backward="inputs")
_float_norm = partial(_norm, scale="blocked", int8=(), limits="")
_softmax = partial(Operator, kind="softmax", shape=shapes.inferred, weights=(), axes=axes.one(-1), limits="",
                   batches=axes.first_varies, channels="broadcast", scale="blocked", values="computed")
_pooling = partial(Operator, kind="pooling", weights=(), channels="kept", scale="first")
_window = partial(_pooling, shape=shapes.pool, axes=axes.spatial, batches=axes.first_varies, limits=_WINDOWS)
_reduction = partial(Operator, kind="reduction", shape=shapes.inferred, weights=(), axes=axes.reduced,
                     batches=axes.first_varies, channels="kept")
_average = partial(_reduction, scale="first", int8=("arithmetic",), limits="")
_extreme = partial(_reduction, scale="first", values="selected", int8=("mover",), backward="inputs",
                   limits="Bytes are compared as floats, which is exact but links floating-point code")
_float_reduction = partial(_reduction, flops=_free, values="computed", int8=(), fp16="widened", backward="inputs",
                           limits="")
_index = partial(Operator, kind="index", shape=shapes.inferred, flops=_free, weights=(), batches=axes.first_varies,
                 channels="kept", values="selected", fp16="widened", backward="inputs", limits="")
_copy = partial(Operator, flops=_free, weights=(), values="moved", fp16="direct", limits=_CONSTANTS)
_mover = partial(_copy, kind="mover", shape=shapes.inferred, batches=axes.first_varies, channels="moved",
                 scale="first", int8=("mover",), backward="nothing")
_scatter = partial(_mover, axes=axes.every, channels="fixed", scale="blocked", values="computed", int8=(),
                   fp16="widened", backward="inputs", limits="")
_conversion = partial(Operator, shape=shapes.inferred, flops=_free, weights=(), batches=axes.first_varies,
                      scale="blocked", values="converted", int8=("unchanged",), backward="inputs")
# Only the reference and the compiler meet these, once every scale is settled. model/integer.py defines them.
_integer = partial(Operator, kind="integer", shape=shapes.inferred, weights=(), axes=axes.every, channels="fixed",
                   batches=axes.first_varies, scale="blocked", values="computed", int8=("unchanged",), fp16="widened",
                   backward="nothing", limits="")
_sampling = partial(Operator, kind="sampling", flops=_free, weights=(), channels="fixed", values="computed", int8=(),
                    fp16="widened", backward="inputs")
_AFFINE: tuple[Role | None, ...] = (None, "scale", "bias")

_ROWS = {
    "Conv ConvTranspose": _product(shape=shapes.convolution, flops=_per_filter, axes=axes.starting_at(1),
                                   batches=axes.first_varies, limits=f"{_WINDOWS}; by computed weights, in float"),
    "Gemm": _product(shape=shapes.gemm, flops=_per_product, axes=axes.summed, limits="",
                     batches=lambda node, varies: not any(varies[1:]) and axes.broadcasts(node, varies, start=2)),
    "MatMul": _product(shape=shapes.inferred, flops=_per_product, axes=axes.summed, batches=axes.matmul_batches,
                       limits=""),
    "MaxPool": _window(flops=_per_tap(1), values="selected", int8=("mover",), fp16="direct", backward="inputs"),
    "AveragePool": _window(flops=_per_tap(2), values="averaged", int8=("arithmetic",), fp16="widened",
                           backward="inputs"),
    "LpPool": _window(shape=shapes.lp_pool, flops=_per_tap(2), values="computed", int8=(), fp16="widened",
                      backward="inputs"),
    "MaxUnpool": _window(shape=shapes.inferred, batches=lambda node, varies: all(varies[:2]), flops=_free,
                         values="selected", int8=("mover",), fp16="direct", backward="inputs"),
    "Resize": _pooling(shape=shapes.resize, flops=_free, axes=resize_taps, batches=axes.first_varies,
                       values="averaged", int8=("mover", "arithmetic"), fp16="direct", backward="nothing",
                       limits="Every coordinate mode; constant scales; cubic stays in float"),
    "GridSample": _sampling(shape=shapes.grid_sample, axes=axes.spatial, batches=lambda node, varies: all(varies),
                            scale="first", limits="Two spatial axes. A coordinate of NaN gives NaN"),
    "AffineGrid": _sampling(shape=shapes.affine_grid, axes=axes.starting_at(1), batches=axes.first_varies,
                            scale="first", limits="A constant size"),
    "GRU LSTM RNN": Operator(kind="recurrent", shape=shapes.recurrent, flops=_per_step, axes=axes.every,
                             weights=(None, "kernel", "kernel", "bias", None, None, None, "scale"), channels="fixed",
                             batches=axes.first_varies, scale="blocked", values="computed", int8=(), fp16="widened",
                             backward="inputs",
                             limits="Constant weights and lengths; Sigmoid, HardSigmoid, Tanh or Relu"),
    "Add": _sum(weights=("bias", "bias"), int8=("arithmetic", *_FUSED), fp16="direct"),
    "Sub": _sum(weights=("statistic", "statistic"), int8=("arithmetic", *_FUSED), fp16="direct"),
    "Sum": _sum(weights=(), int8=("arithmetic", "table"), fp16="widened"),
    "Mean": _sum(flops=_free, weights=(), int8=_TABLE, fp16="widened"),
    "Mul": _factor(weights=("scale", "scale"), scale="product", int8=("arithmetic", *_FUSED), fp16="direct"),
    "Div": _factor(weights=("statistic", "statistic"), scale="first", int8=_FUSED, fp16="direct"),
    "Pow": _factor(weights=(), scale="blocked", int8=_TABLE, fp16="widened"),
    "Mod": _factor(weights=(), scale="blocked", values="stepped", int8=(), fp16="widened"),
    "Max Min": _factor(weights=(), scale="all", values="selected", int8=("mover", "table"), fp16="direct"),
    "Relu": _rectifier(scale="first", values="selected", backward="output"),
    "Clip": _rectifier(scale="all", values="selected", backward="inputs"),
    "LeakyRelu": _rectifier(scale="first", values="computed", backward="inputs"),
    "PRelu": _rectifier(shape=shapes.last_broadcasts, weights=(None, "slope"), batches=axes.broadcasts, scale="first",
                        values="computed", backward="inputs"),
    "Sigmoid Tanh": _curve(fp16="direct", backward="output"),
    "Gelu HardSwish Mish Swish": _curve(fp16="direct", backward="inputs"),
    "Celu Elu HardSigmoid Selu Softplus Softsign ThresholdedRelu": _curve(fp16="widened", backward="inputs"),
    "Cos Erf Exp Log Reciprocal Sin Sqrt": _curve(fp16="widened", backward="inputs"),
    "Abs Neg": _curve(scale="first", fp16="widened", backward="inputs"),
    "Ceil Floor Round Sign": _curve(values="stepped", fp16="widened", backward="inputs"),
    "BatchNormalization": _norm(shape=shapes.per_channel, weights=(*_AFFINE, "statistic", "statistic"), axes=axes.none,
                                channels="per channel", scale="product", int8=_FUSED, limits="Inference only"),
    "InstanceNormalization": _float_norm(shape=shapes.per_channel, weights=_AFFINE, axes=axes.spatial,
                                         channels="per channel"),
    "GroupNormalization": _float_norm(shape=shapes.per_channel, weights=_AFFINE, axes=axes.starting_at(1),
                                      channels="fixed"),
    "LayerNormalization": _float_norm(shape=shapes.inferred, weights=_AFFINE, channels="broadcast",
                                      axes=lambda node: axes.every(node)[attribute(node, "axis", -1):]),
    "LpNormalization": _float_norm(shape=shapes.inferred, weights=(), axes=axes.one(-1), channels="broadcast"),
    "LRN": _float_norm(shape=shapes.inferred, weights=(), axes=axes.one(1), channels="fixed"),
    "Softmax": _softmax(flops=_per_input(3), int8=("softmax",), fp16="direct", backward="output"),
    "LogSoftmax": _softmax(flops=_free, int8=(), fp16="widened", backward="inputs"),
    "GlobalAveragePool": _average(axes=axes.spatial, flops=_per_input(2), values="averaged", fp16="direct",
                                  backward="nothing"),
    "ReduceMean": _average(flops=_per_input(2), values="averaged", fp16="widened", backward="nothing"),
    "ReduceSum": _average(flops=_free, values="computed", fp16="widened", backward="nothing"),
    "GlobalMaxPool": _extreme(axes=axes.spatial, flops=_per_input(1), fp16="direct"),
    "ReduceMax ReduceMin": _extreme(flops=_per_input(1), fp16="widened"),
    "ReduceL1 ReduceL2": _float_reduction(scale="first"),
    "ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare": _float_reduction(scale="blocked"),
    "ArgMax ArgMin": _index(axes=axes.one(0), scale="ignored", int8=("mover",)),
    "TopK": _index(shape=shapes.top_k, axes=axes.one(-1), scale="first", int8=(), limits="A constant k"),
    "Identity": _mover(kind="reshape", axes=axes.none, int8=("mover", "table")),
    "Flatten Squeeze Unsqueeze": _mover(kind="reshape", axes=axes.none),
    "Reshape": _mover(kind="reshape", shape=shapes.reshape, axes=axes.none),
    "Transpose": _mover(kind="transpose", axes=axes.permuted),
    "Concat": _mover(axes=axes.one(0), batches=lambda node, varies: all(varies), scale="all"),
    "Split": _mover(axes=axes.one(0)),
    "Gather": _mover(shape=shapes.gather, axes=axes.one(0), limits=""),
    "GatherElements": _mover(shape=shapes.by_element, axes=axes.every, limits=""),
    "GatherND": _mover(shape=shapes.by_tuple, axes=axes.every, limits=""),
    "ScatterElements": _scatter(shape=shapes.by_element),
    "ScatterND": _scatter(shape=shapes.by_tuple),
    "CumSum": _float_reduction(shape=shapes.running, axes=axes.running, scale="first", limits="A constant axis"),
    "Slice": _mover(axes=axes.sliced),
    "Pad": _mover(axes=axes.padded, channels="kept", scale="all"),
    "Expand Tile": _mover(axes=axes.every),
    "DepthToSpace SpaceToDepth": _mover(axes=axes.starting_at(1)),
    "Dropout": _mover(axes=axes.none, channels="broadcast", int8=("unchanged",), backward="output"),
    "Equal Greater GreaterOrEqual Less LessOrEqual": _logic(scale="blocked", values="stepped", fp16="widened"),
    "And Or Xor Not": _logic(scale="blocked", values="computed", fp16="widened"),
    "IsInf IsNaN": _logic(scale="ignored", values="computed", fp16="direct"),
    "Where": _logic(scale="all", values="moved", fp16="direct"),
    "Cast CastLike": _conversion(kind="cast", axes=axes.none, channels="broadcast", fp16="direct",
                                 limits="float32, float16, bool, uint8, int8, uint16, int16, int32, int64"),
    "QuantizeLinear DequantizeLinear": _conversion(kind="quantization", axes=axes.scaled, channels="kept",
                                                   fp16="widened", limits="No blocks"),
    "IntegerConv IntegerConvTranspose": _integer(flops=_per_filter, weights=(None, "kernel", "bias")),
    "IntegerMatMul": _integer(flops=_per_product, weights=(None, "kernel", "bias")),
    "IntegerAttention": _integer(flops=_per_score),
    "IntegerAdd": _integer(flops=_per_term),
    "IntegerAveragePool": _integer(flops=_per_tap(2)),
    "IntegerReduceSum": _integer(flops=_per_input(2)),
    "IntegerSoftmax": _integer(flops=_per_input(3)),
    "IntegerLookup IntegerMul IntegerResize": _integer(flops=_free),
}
# fmt: on
OPERATORS = {name: record for names, record in _ROWS.items() for name in names.split()}


def of_kind(*kinds: Kind) -> frozenset[str]:
    return where(lambda record: record.kind in kinds)


def where(holds: Callable[[Operator], object]) -> frozenset[str]:
    """The names of the operators with a trait. One that has no record is in no such set, so passes leave it alone."""
    return frozenset(name for name, record in OPERATORS.items() if holds(record))


# Each value comes out once, at most in another place or type.
CARRIERS = of_kind("reshape", "transpose", "cast", "quantization")


def stored_form(value: ir.Value | None) -> ir.Value | None:
    """The initializer that a value is, or is converted from; None if the value depends on the input."""
    if value is None or value.const_value is not None:
        return value
    node = value.producer()
    if node is None or node.op_type not in CARRIERS:
        return None
    sources = [stored_form(source) for source in node.inputs if source is not None]
    return None if None in sources else sources[0]
