"""Element-wise operators in float64, so that a table made from them is the same on every machine."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute
from netkiln.ops.evaluate import evaluate
from netkiln.passes.integer.epilogue import clip_bounds, linear_step

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _gelu(node: ir.Node, x: Array) -> Array:
    if attribute(node, "approximate") == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))))


_PLAIN: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Add", "Ceil", "Cos", "Exp", "Floor", "Log", "Reciprocal")},
    **{name: getattr(np, name.lower()) for name in ("Sign", "Sin", "Sqrt", "Tanh")},
    "Div": np.divide,
    "Erf": _erf,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "Mean": lambda *terms: np.mean(np.broadcast_arrays(*terms), axis=0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sub": np.subtract,
}
_TUNED: dict[str, Callable[[ir.Node, Array], Array]] = {
    "Celu": lambda node, x: attribute(node, "alpha", 1.0) * _elu(x / attribute(node, "alpha", 1.0), 1.0),
    "Elu": lambda node, x: _elu(x, attribute(node, "alpha", 1.0)),
    "Gelu": _gelu,
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "Selu": lambda node, x: attribute(node, "gamma", 1.0507010) * _elu(x, attribute(node, "alpha", 1.6732632)),
}


def apply(node: ir.Node, arrays: Sequence[Array]) -> Array:
    """The node's output, given an array for each input that it has."""
    with np.errstate(all="ignore"):
        if node.op_type in _PLAIN:
            return np.asarray(_PLAIN[node.op_type](*arrays))
        if node.op_type in _TUNED:
            return _TUNED[node.op_type](node, arrays[0])
        if bounds := clip_bounds(node):
            return np.clip(arrays[0], *bounds)
        if step := linear_step(node):
            return np.asarray(arrays[0] * step[1] + step[2])
    # The rest, such as Max and HardSigmoid, are exactly rounded, so ONNX Runtime's float32 is the same everywhere too.
    return evaluate(node, [array.astype(np.float32) for array in arrays])[0].astype(np.float64)
