"""A small detector with masks, keypoints or rotated boxes, in the form that Ultralytics exports."""

import numpy as np
import onnx

from support.onnx_text import onnx_model

SIDE, CELLS, POINTS = 64, 16, 17
_CENTRES = np.stack(np.meshgrid(*[np.arange(8, SIDE, 16)] * 2)).reshape(2, CELLS)
# For each task: the fields that it adds to each cell, and the layers that make `extra` of their raw values `e`.
_EXTRAS = {
    "segment": (32, "extra = Identity(e); p = Conv<strides=[4,4]>(x, fine); prototypes = Relu(p)"),
    "pose": (
        3 * POINTS,
        "k = Reshape(e, points); xy, v = Split<axis=2>(k, parts); at = Add(xy, centres); seen = Sigmoid(v);"
        "j = Concat<axis=2>(at, seen); extra = Reshape(j, flat)",
    ),
    "obb": (1, "t = Sigmoid(e); extra = Mul(t, turn)"),
}


def _unit(*shape, seed=0):
    """Filters that keep their input's variance."""
    return np.float32(np.random.default_rng(seed).normal(0, np.prod(shape[1:]) ** -0.5, shape))


def instance_detector(task, path):
    """Each of its 4x4 cells gives a box of about 13x6 pixels, of one of two classes."""
    fields, layers = _EXTRAS[task]
    heads = "".join(f"{name}4 = Conv(f, {name}_weights); {name} = Reshape({name}4, flat);" for name in "bse")
    proto = onnx_model(
        (1, 3, SIDE, SIDE),
        f"c = Conv<strides=[16,16]>(x, coarse); f = Relu(c); {heads} boxes = Add(b, grid); scores = Sigmoid(s);"
        f"{layers}; y = Concat<axis=1>(boxes, scores, extra)",
        outputs="y, prototypes" if task == "segment" else "y",
        coarse=_unit(16, 3, 16, 16),
        fine=_unit(32, 3, 4, 4),
        b_weights=_unit(4, 16, 1, 1, seed=1),
        s_weights=4 * _unit(2, 16, 1, 1, seed=2),
        e_weights=4 * _unit(fields, 16, 1, 1, seed=3),
        grid=np.float32([*_CENTRES, [13] * CELLS, [6] * CELLS]),
        centres=np.float32(_CENTRES),
        flat=[1, -1, CELLS],
        points=[1, POINTS, 3, CELLS],
        parts=[2, 1],
        turn=np.pi / 2,
    )
    metadata = {"task": task, "stride": "16", "names": "{0: 'cat', 1: 'dog'}"}
    onnx.helper.set_model_props(proto, metadata | ({"kpt_shape": f"[{POINTS}, 3]"} if task == "pose" else {}))
    onnx.save(proto, path)
    return path
