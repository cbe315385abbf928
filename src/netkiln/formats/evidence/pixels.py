"""What the first layers of a graph say about the pixels that it takes."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, constant_of, dtype_of, sole_consumer

_PASSED_THROUGH = {"Identity", "Transpose", "Squeeze", "Cast", "Clip", "Pad", "Resize"}
# Where a graph's own (x - mean) / std lies in these ranges, it is meant for pixels up to 255, or up to 1.
_BYTE_MEAN, _BYTE_STD = (90, 140), (50, 256.5)
_UNIT_MEAN, _UNIT_STD = (0.35, 0.55), (0.15, 0.55)


def read_scaling(image: ir.Value) -> dict[str, tuple[float]]:
    """Claims on the preprocessing, for a graph that scales its pixels itself or takes them as bytes; otherwise none."""
    mean, std = np.zeros(1), np.ones(1)
    node = sole_consumer(image)
    while node is not None:
        if node.op_type == "Cast" and dtype_of(node.outputs[0]) == np.uint8:
            return _divided_by(1)
        if node.op_type not in _PASSED_THROUGH:
            if (step := _affine(node)) is None:
                break
            mean, std = mean + step[0] * std, std * step[1]
            if _within(std, _BYTE_STD) or _within(mean, _BYTE_MEAN):
                return _divided_by(1)
            if (_within(mean, _UNIT_MEAN) and _within(std, _UNIT_STD)) or np.allclose(std, 1 / 255):
                return _divided_by(255)
        node = sole_consumer(node.outputs[0])
    return {}


def _affine(node: ir.Node) -> tuple[Array, Array] | None:
    """The mean and std by which the node normalises each channel, if that is all that it does."""
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    constant = constant_of(node.inputs[1])
    if constant is None and node.op_type in ("Add", "Mul"):
        constant = constant_of(node.inputs[0])
    if constant is None or constant.size not in (1, 3) or (node.op_type == "Mul" and not constant.all()):
        return None
    values, zero, one = constant.astype(float).ravel(), np.zeros(1), np.ones(1)
    if node.op_type in ("Add", "Sub"):
        return values if node.op_type == "Sub" else -values, one
    return zero, values if node.op_type == "Div" else 1 / values


def _within(values: Array, limits: tuple[float, float]) -> bool:
    return bool(((limits[0] <= values) & (values <= limits[1])).all())


def _divided_by(std: float) -> dict[str, tuple[float]]:
    return {"preprocessing.mean": (0.0,), "preprocessing.std": (std,)}
