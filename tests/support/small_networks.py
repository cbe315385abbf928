"""Whole networks, small enough to compile in a second or two."""

from functools import cache

import numpy as np

import netkiln
from netkiln.model import Card, Preprocessing

from support.onnx_text import onnx_model, weights

PIXELS = Preprocessing(mean=(120, 110, 100), std=(60, 55, 70))


def _filters(*shape):
    return weights(*shape) * np.float32(np.sqrt(4 / np.prod(shape[1:])))


def mobile(height=37, width=24):
    """A stem, an inverted residual, a concatenation, a pool and a head: every kind of link that a chain has."""
    body = """
        [stem] a = Conv<strides=[2,1], pads=[1,1,1,1]>(x, w1, b1); r = Relu(a);
        [expand] e = Conv(r, w2); f = Relu(e);
        [depthwise] d = Conv<group=24, pads=[2,1,2,1]>(f, w3); g = LeakyRelu<alpha=0.1>(d);
        [project] p = Conv(g, w4); [sum] s = Add(p, r);
        [side] q = Conv<dilations=[2,2], pads=[2,2,2,2]>(s, w5); [join] c = Concat<axis=1>(s, q);
        [gate] t = Tanh(c); [pool] m = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(t);
        [head] y = Conv<strides=[3,2]>(m, w6)
    """
    shapes = {"w1": (8, 3, 3, 3), "w2": (24, 8, 1, 1), "w3": (24, 1, 5, 3), "w4": (8, 24, 1, 1), "w5": (4, 8, 3, 3)}
    constants = {name: _filters(*shape) for name, shape in {**shapes, "w6": (5, 12, 1, 1)}.items()}
    return onnx_model((1, 3, height, width), body, b1=weights(8), **constants)


def photos(count, height=37, width=24):
    """Pixels with their channels last, and the tensors that they become."""
    pixels = np.random.default_rng(count).integers(0, 256, (count, 1, height, width, 3), np.uint8)
    real = (pixels.astype(np.float32) - np.float32(PIXELS.mean)) / np.float32(PIXELS.std)
    return list(pixels), list(np.ascontiguousarray(real.transpose(0, 1, 4, 2, 3)))


@cache
def mobile_model(precision="fp32"):
    model = netkiln.load(mobile()).with_card(Card(preprocessing=PIXELS))
    return model if precision == "fp32" else netkiln.quantize(model, precision, photos(16)[1], verify=False)


def tiny(seed=0):
    return onnx_model((1, 3, 6, 6), "[only] c = Conv(x, w); y = Relu(c)", w=weights(4, 3, 3, 3, seed=seed))


def yolo11():
    """YOLO11's blocks as Ultralytics exports them: C3k2, SPPF, C2PSA, upsampling and the DFL head."""
    lines, constants = [], {}

    def conv(name, source, depth, filters, size=1, stride=1, groups=1, activated=True):
        constants[f"{name}_w"], constants[f"{name}_b"] = (
            _filters(filters, depth // groups, size, size),
            weights(filters),
        )
        window = f"strides=[{stride},{stride}], pads={[size // 2] * 4}, group={groups}"
        lines.append(f"{name}{'_c' * activated} = Conv<{window}>({source}, {name}_w, {name}_b)")
        lines.extend([f"{name}_s = Sigmoid({name}_c)", f"{name} = Mul({name}_c, {name}_s)"] * activated)

    conv("stem", "x", 3, 16, 3, 2)
    conv("down", "stem", 16, 32, 3, 2)
    lines.append("left, right = Split<axis=1, num_outputs=2>(down)")
    conv("inner", "right", 16, 16, 3)
    lines.append("added = Add(right, inner); joined = Concat<axis=1>(left, right, added)")
    conv("p3", "joined", 48, 32)
    conv("p4", "p3", 32, 32, 3, 2)
    pool = "MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>"
    lines.append(f"m1 = {pool}(p4); m2 = {pool}(m1); m3 = {pool}(m2); pyramid = Concat<axis=1>(p4, m1, m2, m3)")
    conv("sppf", "pyramid", 128, 32)
    conv("qkv", "sppf", 32, 64, activated=False)
    lines.append(
        "heads = Reshape(qkv, by_head); q, k, v = Split<axis=2>(heads, parts); qt = Transpose<perm=[0,1,3,2]>(q);"
        "scores = MatMul(qt, k); scaled = Mul(scores, root); attention = Softmax<axis=-1>(scaled);"
        "at = Transpose<perm=[0,1,3,2]>(attention); mixed = MatMul(v, at); flat = Reshape(mixed, as_image);"
        "values = Reshape(v, as_image)"
    )
    conv("position", "values", 32, 32, 3, groups=32, activated=False)
    lines.append("seen = Add(flat, position); psa = Add(sppf, seen)")
    lines.append(
        'up = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">(psa, , twice)'
    )
    lines.append("neck = Concat<axis=1>(up, p3)")
    conv("near", "neck", 64, 67, activated=False)
    conv("far", "psa", 32, 67, activated=False)
    lines.append(
        "n = Reshape(near, cells); f = Reshape(far, cells); all = Concat<axis=2>(n, f);"
        "box, classes = Split<axis=1>(all, fields); bins = Reshape(box, by_side); bt = Transpose<perm=[0,2,1,3]>(bins);"
        "shares = Softmax<axis=1>(bt); expected = Conv(shares, ramp); sides = Reshape(expected, four);"
        "before, after = Split<axis=1, num_outputs=2>(sides);"
        " low = Sub(anchors, before); high = Add(anchors, after);"
        "both = Add(low, high); centre = Div(both, two); size = Sub(high, low); xywh = Concat<axis=1>(centre, size);"
        "boxes = Mul(xywh, strides); probabilities = Sigmoid(classes); y = Concat<axis=1>(boxes, probabilities)"
    )
    constants |= {"by_head": [1, 2, 32, 24], "parts": [8, 8, 16], "root": 8**-0.5, "as_image": [1, 32, 4, 6]}
    constants |= {
        "twice": [1.0, 1, 2, 2],
        "cells": [1, 67, -1],
        "fields": [64, 3],
        "by_side": [1, 4, 16, 120],
        "two": 2.0,
    }
    constants |= {"ramp": np.arange(16.0).reshape(1, 16, 1, 1), "four": [1, 4, 120], "anchors": weights(1, 2, 120)}
    constants |= {"strides": np.repeat([0.04, 0.08], [96, 24])[None]}
    return onnx_model((1, 3, 32, 48), "; ".join(lines), outputs="y, attention", **constants)
