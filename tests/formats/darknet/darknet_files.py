"""Small cfg files, and ways to run them."""

import re
import struct

import cv2
import numpy as np

from netkiln.engines.reference import ReferenceEngine
from netkiln.formats import ReadOptions, darknet

NET = "[net] width=12 height=8 channels=3"
CONV = "[convolutional] filters=8 size=3 pad=1 activation=leaky"
# Layer 0 has 8 * (4 + 27) = 248 floats; layer 1 has 14 * (1 + 8) = 126.
DETECTOR = (
    f"{CONV} batch_normalize=1 [convolutional] filters=14 activation=linear "
    "[yolo] classes=2 num=3 mask=1,2 anchors=1,2,3,4,5,6"
)


def write_cfg(folder, layers, net=NET, name="net.cfg"):
    """Each word becomes a line."""
    path = folder / name
    path.write_text("\n".join(f"{net} {layers}".split()) + "\n")
    return path


def write_weights(path, values, header=None):
    """`values` is an array, or the number of positive random values."""
    if isinstance(values, int):
        values = np.random.default_rng(0).uniform(0.1, 1, values)
    path.write_bytes((header or struct.pack("<3iQ", 0, 2, 5, 0)) + np.asarray(values, "<f4").tobytes())
    return path


def read(path, **options):
    return darknet.read(path, ReadOptions(**options))


def image(width=12, height=8):
    return np.random.default_rng(2).random((1, 3, height, width), np.float32)


def outputs(model, x=None):
    return ReferenceEngine(model)(image(*model.size) if x is None else x)


def opencv_outputs(cfg, weights, x, model):
    """OpenCV's tensors at the model's outputs, which must be convolutions with no activation."""
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    net.enableWinograd(False)
    net.setInput(x)
    return net.forward([re.match(r"conv_\d+", name)[0] for name in model.output_shapes])
