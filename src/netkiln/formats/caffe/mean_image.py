"""A mean image varies from pixel to pixel, which no Card can say. The rest of it becomes the network's first layer."""

import dataclasses

import cv2
import numpy as np

from netkiln.formats.caffe.network import Top
from netkiln.formats.caffe.prototxt import Prototxt
from netkiln.formats.caffe.schema import new
from netkiln.model.graph import Array


def variation(image: Array, crop: int, size: tuple[int, int]) -> Array | None:
    """The mean image less each channel's average, where the network sees it and at its size. None if that is zero."""
    if not np.ptp(image, axis=(1, 2)).any():
        return None
    image = (image - image.mean(axis=(1, 2), keepdims=True, dtype=float)).astype(np.float32)
    if crop:
        top, left = (max(side - crop, 0) // 2 for side in image.shape[1:])
        image = image[:, top : top + crop, left : left + crop]
    return np.stack([cv2.resize(plane, size) for plane in image])


def with_bias_after(prototxt: Prototxt, top: Top, name: str) -> Prototxt:
    """The network with a fixed Bias layer, of a number for each channel and pixel, in place on an input."""
    layers = list(prototxt.net.layer)
    place = layers.index(top.layer.message) + 1
    settings = {"param": [{"lr_mult": 0, "decay_mult": 0}], "bias_param": {"axis": 1, "num_axes": 3}}
    net = new("Net")
    net.CopyFrom(prototxt.net)
    net.layer.insert(place, new("Layer", name=name, type="Bias", bottom=[top.blob], top=[top.blob], **settings))
    return dataclasses.replace(prototxt, net=net, lines=(*prototxt.lines[:place], *prototxt.lines[place - 1 :]))
