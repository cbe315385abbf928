"""Small image-to-image networks, and photos that are smooth enough to tell a picture from noise."""

import cv2
import numpy as np

import netkiln

from support.onnx_text import onnx_model, run_onnx, weights

# Each is x plus a little, so that it stays a picture. `c` is the number of channels.
BODIES = {
    "denoiser": "a = Conv<pads=[1,1,1,1]>(x, in3); r = Relu(a); b = Conv<pads=[1,1,1,1]>(r, out3); y = Add(x, b)",
    "enlarger": """a = Conv<pads=[1,1,1,1]>(x, in3); r = Relu(a); b = Conv<pads=[1,1,1,1]>(r, nine);
        d = DepthToSpace<blocksize=3>(b); u = Resize<mode="linear">(x, , thrice); y = Add(u, d)""",
    "unet": """a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, in3); p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a);
        u = Resize(p, , twice); b = ConvTranspose<strides=[2,2]>(u, up2); y = Add(x, b)""",
    "unpadded": "a = Conv(x, in3); r = Sigmoid(a); y = Conv(r, mean3)",
    "one short": """a = Conv<pads=[1,1,1,1]>(x, in3); r = Sigmoid(a);
        y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(r, up3)""",
    "global": "m = GlobalAveragePool(x); d = Sub(x, m); y = Add(d, half)",
}


def scene(seed, width, height):
    random = np.random.default_rng(seed)
    coarse = cv2.resize(random.uniform(30, 225, (5, 6, 3)), (width, height))
    return (coarse + random.normal(0, 8, coarse.shape)).clip(0, 255).astype(np.uint8)


def proto_of(name, size, channels=3):
    constants = {
        "in3": weights(8, channels, 3, 3),
        "out3": weights(channels, 8, 3, 3) / 100,
        "nine": weights(9 * channels, 8, 3, 3) / 100,
        "mean3": weights(channels, 8, 3, 3, low=0) / 40,
        "up2": weights(8, channels, 2, 2) / 30,
        "up3": weights(8, channels, 3, 3, low=0) / 16,
        "twice": [1.0, 1, 2, 2],
        "thrice": [1.0, 1, 3, 3],
        "half": 0.5,
    }
    used = {key: value for key, value in constants.items() if key in BODIES[name]}
    return onnx_model((1, channels, *size[::-1]), BODIES[name], **used)


def network(name, size=(32, 24), channels=3, **options):
    return netkiln.load(proto_of(name, size, channels), **{"task": "image", "preprocess": "unit"} | options)


def whole_pass(name, pixels):
    """ONNX Runtime's answer at the photo's own size, in grey levels: height x width x channels."""
    pixels = np.atleast_3d(pixels)
    proto = proto_of(name, pixels.shape[1::-1], pixels.shape[2])
    (output,) = run_onnx(proto, np.float32(pixels.transpose(2, 0, 1)[None] / 255))
    return (255 * output[0].transpose(1, 2, 0)).clip(0, 255)


def assert_within(actual, expected, levels):
    assert actual.shape == expected.shape
    errors = np.abs(actual.astype(np.float32) - expected)
    assert errors.max() <= levels, f"{(errors > levels).sum()} of {errors.size} are off by up to {errors.max()}"
