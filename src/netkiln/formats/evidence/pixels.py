"""What the first layers of a graph say about the pixels that it takes."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, dtype_of, sole_consumer
from netkiln.ops import ARITHMETIC, CARRIERS, KEEP_MEANING, QUANTIZATION, where
from netkiln.passes.integer.epilogues import linear_step

_PASSED_THROUGH = KEEP_MEANING - QUANTIZATION - {"Concat"} | {"Clip"}
# Where a graph's own (x - mean) / std lies in these ranges, it is meant for pixels up to 255, or up to 1.
_BYTE_MEAN, _BYTE_STD = (90, 140), (50, 256.5)
_UNIT_MEAN, _UNIT_STD = (0.35, 0.55), (0.15, 0.55)
# ImageNet's mean colour with blue first. Caffe's, Detectron's and torchvision's figures are all within 1.5 of it.
_BGR_MEAN = (103.9, 116.6, 123.2)
# After one of these, the channels may be in another order than the input's.
_REORDERING = where(lambda record: record.values == "moved") - CARRIERS - {"Pad"}


def read_scaling(image: ir.Value) -> dict[str, object]:
    """Claims on the preprocessing, for a graph that scales its pixels itself or takes them as bytes; otherwise none."""
    mean, std = np.zeros(1), np.ones(1)
    divisor: float | None = None
    is_bgr = may_be_reordered = False
    node = sole_consumer(image)
    while node is not None:
        may_be_reordered |= node.op_type in _REORDERING
        if node.op_type == "Cast" and dtype_of(node.outputs[0]) == np.uint8:
            divisor = divisor or 1
        elif node.op_type not in _PASSED_THROUGH:
            step = linear_step(node) if node.op_type in ARITHMETIC else None
            if step is None or not step[1].all() or max(step[1].size, step[2].size) not in (1, 3):
                break
            std = std / step[1].ravel()
            mean = mean - step[2].ravel() * std
            divisor = divisor or _divisor(mean, std)
            if divisor and not may_be_reordered:
                is_bgr |= np.allclose(mean * divisor, _BGR_MEAN, atol=1.5)
        node = sole_consumer(node.outputs[0])
    if divisor is None:
        return {}
    order = {"preprocessing.channels": "bgr"} if is_bgr else {}
    return {"preprocessing.mean": (0.0,), "preprocessing.std": (divisor,), **order}


def _divisor(mean: Array, std: Array) -> float | None:
    """What bytes must be divided by for a graph that computes (x - mean) / std, where that shows."""
    if _within(std, _BYTE_STD) or _within(mean, _BYTE_MEAN):
        return 1
    if (_within(mean, _UNIT_MEAN) and _within(std, _UNIT_STD)) or np.allclose(std, 1 / 255):
        return 255
    return None


def _within(values: Array, limits: tuple[float, float]) -> bool:
    return bool(((limits[0] <= values) & (values <= limits[1])).all())
