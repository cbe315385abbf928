"""One short function per operator, in one table. Each reads its node once, and gives the function that runs it."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch.nn import functional

from netkiln.engines.torch import indexing, movement, recurrent, sampling, windows
from netkiln.engines.torch.layer import Function, Layer, with_gradient_of
from netkiln.model.graph import dtype_of
from netkiln.ops import RESHAPES, of_kind, operator_of

Operator = Callable[[Layer], Function]


def _plain(function: Function) -> Operator:
    return lambda layer: function


def _chained(function: Function) -> Operator:
    return lambda layer: lambda *operands: reduce(function, operands)


def _selu(layer: Layer) -> Function:
    alpha, gamma = layer.get("alpha", 1.6732632), layer.get("gamma", 1.0507010)
    return lambda x: gamma * functional.elu(x, alpha)


def _hard_sigmoid(layer: Layer) -> Function:
    alpha, beta = layer.get("alpha", 0.2), layer.get("beta", 0.5)
    return lambda x: (alpha * x + beta).clamp(0, 1)


def _leaky_relu(layer: Layer) -> Function:
    slope = layer.get("alpha", 0.01)
    return partial(functional.leaky_relu, negative_slope=slope, inplace=layer.may_overwrite and slope > 0)


def _clip(layer: Layer) -> Function:
    return lambda x, low=None, high=None: x if low is None and high is None else x.clamp(low, high)


def _prelu(layer: Layer) -> Function:
    def run(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        if x.ndim == 4 and slope.shape[-3:] == (slope.numel(), 1, 1):
            return functional.prelu(x, slope.flatten().to(x.dtype))
        return torch.where(x < 0, x * slope, x)

    return run


def _is_infinite(layer: Layer) -> Function:
    above, below = bool(layer.get("detect_positive", 1)), bool(layer.get("detect_negative", 1))
    return lambda x: (x.isposinf() & above) | (x.isneginf() & below)


def _power(layer: Layer) -> Function:
    return torch.pow if dtype_of(layer.node.outputs[0]).kind == "f" else lambda x, y: x.pow(y.long()).to(x.dtype)


_FUNCTIONS: dict[str, Operator] = {
    **{
        name: _plain(getattr(torch, name.lower()))
        for name in (
            *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Sign"),
            *("Sigmoid", "Sin", "Sqrt", "Tanh"),
        )
    },
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    "Celu": lambda layer: partial(functional.celu, alpha=layer.get("alpha", 1.0)),
    "Clip": _clip,
    "Elu": lambda layer: partial(functional.elu, alpha=layer.get("alpha", 1.0)),
    "Gelu": lambda layer: partial(functional.gelu, approximate=layer.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "IsInf": _is_infinite,
    "IsNaN": _plain(torch.isnan),
    "LeakyRelu": _leaky_relu,
    "Not": _plain(torch.logical_not),
    "Relu": lambda layer: torch.relu_ if layer.may_overwrite else torch.relu,
    # Gradients pass straight through, so that a network which rounds its activations can learn.
    "Round": _plain(lambda x: with_gradient_of(x, x.round())),
    "Selu": _selu,
    "Swish": _plain(functional.silu),
    "ThresholdedRelu": lambda layer: partial(functional.threshold, threshold=layer.get("alpha", 1.0), value=0.0),
    "Add": _plain(torch.add),
    "And": _plain(torch.logical_and),
    "Div": indexing.divide,
    "Equal": _plain(torch.eq),
    "Greater": _plain(torch.gt),
    "GreaterOrEqual": _plain(torch.ge),
    "Less": _plain(torch.lt),
    "LessOrEqual": _plain(torch.le),
    "Max": _chained(torch.maximum),
    "Mean": _plain(lambda *operands: reduce(torch.add, operands) / len(operands)),
    "Min": _chained(torch.minimum),
    "Mod": indexing.divide,
    "Mul": _plain(torch.mul),
    "Or": _plain(torch.logical_or),
    "Pow": _power,
    "PRelu": _prelu,
    "Sub": _plain(torch.sub),
    "Sum": _chained(torch.add),
    "Where": _plain(torch.where),
    "Xor": _plain(torch.logical_xor),
}

# Each takes a tensor and axes, and keeps those axes.
_REDUCTIONS: dict[str, Function] = {
    "GlobalAveragePool": lambda x, axes: x.mean(axes, True),
    "GlobalMaxPool": lambda x, axes: x.amax(axes, True),
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes, True),
    "ReduceLogSum": lambda x, axes: x.sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: x.logsumexp(axes, True),
    "ReduceMax": lambda x, axes: x.amax(axes, True),
    "ReduceMean": lambda x, axes: x.mean(axes, True),
    "ReduceMin": lambda x, axes: x.amin(axes, True),
    "ReduceProd": lambda x, axes: reduce(lambda part, axis: part.prod(axis, True), axes, x),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


def _integer_mean(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return x.sum(axes, True).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _on_integers(function: Function, x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return torch.as_tensor(function(x.long(), axes), dtype=x.dtype)


def reduction(layer: Layer) -> Function:
    function, keeps = _REDUCTIONS[layer.node.op_type], layer.get("keepdims", 1)
    if dtype_of(layer.node.outputs[0]).kind in "iu":
        function = partial(_on_integers, _integer_mean if layer.node.op_type == "ReduceMean" else function)
    layer.constant(1)  # Computed axes are refused.
    axes = list(operator_of(layer.node).axes(layer.node))
    if not axes:  # To torch, no axes means all of them.
        return lambda x, *_: function(x.unsqueeze(-1), [-1]).squeeze(-1)
    return lambda x, *_: function(x, axes) if keeps else function(x, axes).squeeze(axes)


def argmax(layer: Layer) -> Function:
    find = torch.argmax if layer.node.op_type == "ArgMax" else torch.argmin
    axis, keeps = layer.axis(0), bool(layer.get("keepdims", 1))
    if layer.get("select_last_index"):
        return lambda x: x.shape[axis] - 1 - find(x.flip(axis), axis, keeps)
    return lambda x: find(x, axis, keeps)


def gemm(layer: Layer) -> Function:
    alpha, beta = layer.get("alpha", 1.0), layer.get("beta", 1.0)
    turns_a, turns_b = layer.get("transA"), layer.get("transB")

    def run(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None) -> torch.Tensor:
        a, b = a.T if turns_a else a, b.T if turns_b else b
        # In one call, so that a product of halves is scaled before it is rounded.
        return torch.addmm(a.new_zeros(()) if c is None else c, a, b, beta=beta, alpha=alpha)

    return run


def softmax(layer: Layer) -> Function:
    function, axis = torch.softmax if layer.node.op_type == "Softmax" else torch.log_softmax, layer.axis(-1)
    return lambda x: function(x, axis)


def batch_norm(layer: Layer) -> Function:
    # One value in a channel has no variance, as after a global pool at batch 1.
    learns = layer.training and layer.samples * math.prod(layer.shape) > layer.shape[1]
    # ONNX's momentum is the weight of the old statistics, and torch's that of the new.
    options = learns, 1 - layer.get("momentum", 0.9), layer.get("epsilon", 1e-5)
    return lambda x, scale, bias, mean, variance: functional.batch_norm(x, mean, variance, scale, bias, *options)


def group_norm(layer: Layer) -> Function:
    """GroupNormalization, and InstanceNormalization as its case of one channel per group."""
    groups, epsilon = layer.get("num_groups", layer.shape[1]), layer.get("epsilon", 1e-5)
    return lambda x, scale, bias: torch.group_norm(x, groups, scale, bias, epsilon)


def layer_norm(layer: Layer) -> Function:
    shape, epsilon = layer.shape[layer.axis(-1) :], layer.get("epsilon", 1e-5)

    def run(x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if scale.shape == shape and (bias is None or bias.shape == shape):
            return functional.layer_norm(x, shape, scale, bias, epsilon)
        return functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)

    def with_statistics(x: torch.Tensor, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        variance, mean = torch.var_mean(x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
        return (run(x, *parameters), mean, (variance + epsilon).rsqrt())[: len(layer.node.outputs)]

    return with_statistics if len(layer.node.outputs) > 1 else run


def lp_norm(layer: Layer) -> Function:
    order, axis = layer.get("p", 2), layer.axis(-1)
    return lambda x: functional.normalize(x, order, axis, torch.finfo(torch.float32).tiny)


def lrn(layer: Layer) -> Function:
    size, bias, beta = layer.get("size"), layer.get("bias", 1.0), layer.get("beta", 0.75)
    factor, channels = layer.get("alpha", 1e-4) / size, layer.shape[1]
    # torch's own centres an even window on the other side.
    sides = [0, 0] * (len(layer.shape) - 2) + [(size - 1) // 2, size // 2]

    def run(x: torch.Tensor) -> torch.Tensor:
        squares = functional.pad(x.square(), sides)
        return x * (bias + factor * sum(squares[:, start : start + channels] for start in range(size))) ** -beta

    return run


OPERATORS: dict[str, Operator] = {
    **_FUNCTIONS,
    **dict.fromkeys(_REDUCTIONS, reduction),
    **dict.fromkeys(RESHAPES, movement.reshape),
    **dict.fromkeys(("ArgMax", "ArgMin"), argmax),
    **dict.fromkeys(("Cast", "CastLike"), movement.cast),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), group_norm),
    **dict.fromkeys(("LogSoftmax", "Softmax"), softmax),
    "AveragePool": windows.average_pool,
    "BatchNormalization": batch_norm,
    "Concat": movement.concat,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transposed,
    "CumSum": indexing.cumulative_sum,
    "DepthToSpace": movement.depth_to_space,
    "DequantizeLinear": movement.dequantize,
    "Dropout": movement.dropout,
    "Expand": movement.expand,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "Gemm": gemm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_norm,
    "LRN": lrn,
    "MatMul": lambda layer: torch.matmul,
    "MaxPool": windows.max_pool,
    "MaxUnpool": windows.max_unpool,
    "Pad": movement.pad,
    "QuantizeLinear": movement.quantize,
    "Resize": windows.resize,
    "AffineGrid": sampling.affine_grid,
    "GridSample": sampling.grid_sample,
    **dict.fromkeys(of_kind("recurrent"), recurrent.recurrent),
    "LpPool": windows.lp_pool,
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_nd,
    "Slice": movement.slice_,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Tile": movement.tile,
    "TopK": indexing.top_k,
    "Transpose": movement.transpose,
}
