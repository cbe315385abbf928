"""What input and data layers say about the network's input: its shape, and how images were prepared."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import cv2
import numpy as np

from netkiln.data.datasets import caffe_lmdb
from netkiln.data.images import image_size
from netkiln.data.listing import listed_image
from netkiln.data.paths import is_file, locate, numbered_lines
from netkiln.errors import DataError, UnsupportedError, UsageError, warn
from netkiln.formats.caffe.caffemodel import read_binaryproto
from netkiln.formats.caffe.network import CaffeNetwork, Spec, Top
from netkiln.formats.caffe.prototxt import Prototxt
from netkiln.formats.caffe.schema import Message, as_written, new
from netkiln.keywords import Keyword
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.text import counted

LISTS = {"ImageData": "image_data_param", "DenseImageData": "dense_image_data_param"}
# These decode images with OpenCV, so they give BGR from 0 to 255 even without a transform_param.
_IMAGE_READERS = ("Data", "AnnotatedData", "WindowData", *LISTS)


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    preprocessing: Preprocessing | None = None
    # What a mean image adds to the preprocessed input.
    bias: Array | None = None


def read_input(
    top: Top, network: CaffeNetwork, path: Path, size: tuple[int, int] | None, blobs: Mapping[str, list[Array]]
) -> Input:
    """`path` is the prototxt's. The shape has batch 1 and, for an image, `size` if that is given."""
    spec = top.layer
    shape = _declared_shape(top)
    if not shape and top.position and spec.type != "Input":
        raise spec.error(
            f"gives {top.blob}, which the network needs besides the image",
            f"Use the deploy prototxt, or name the layers to end at with {Keyword('outputs')}.",
            kind=UnsupportedError,
        )
    if shape and len(shape) != 4:
        shape = (1, *shape[1:]) if len(shape) > 1 else shape
        if min(shape) < 1:
            raise spec.error(f"gives {top.blob} a dim of {min(shape)}, which must be at least 1")
        return Input(shape)
    transform = transform_of(spec.message)
    mean_image = _mean_image(spec, transform, path)
    stored: tuple[int, int] | None
    if shape:
        channels, stored = shape[1], (shape[3], shape[2])
    else:
        record = record_shape(spec, path)
        channels = record[0] if record else _channels(top, network, transform, mean_image, blobs)
        stored = stored_size(spec, mean_image, path)
    size = size or crop_of(spec, transform) or stored or _listed_size(spec, path)
    if not size or min(channels, *size) < 1:
        raise spec.error(
            "does not say how large the input is", f"Give it as in {Keyword('size', (480, 360))}.", kind=UsageError
        )
    known = spec.type in _IMAGE_READERS or spec.message.HasField("transform_param")
    preprocessing = _preprocessing(spec, transform, channels, mean_image, stored) if known else None
    varying = None if mean_image is None else variation(mean_image, transform.crop_size, size)
    bias = None if varying is None else -transform.scale * varying
    return Input((1, channels, size[1], size[0]), preprocessing, bias)


def _declared_shape(top: Top) -> tuple[int, ...]:
    """The shape that the file spells out, with its own batch size; empty if it has none."""
    message = top.layer.message
    if message.type == "MemoryData" and not top.position:
        memory = message.memory_data_param
        return memory.batch_size, memory.channels, memory.height, memory.width
    shapes = message.input_param.shape or message.dummy_data_param.shape
    return tuple(shapes[min(top.position, len(shapes) - 1)].dim) if shapes else ()


def list_settings(spec: Spec) -> Message:
    return getattr(spec.message, LISTS.get(spec.type, "image_data_param"))


def transform_of(layer: Message) -> Message:
    """The transform_param, with the fields that older files keep among the data layer's own."""
    transform = new("transform")
    for older in (layer.data_param, layer.image_data_param):
        for name in ("scale", "mean_file", "crop_size"):
            if older.HasField(name):
                setattr(transform, name, getattr(older, name))
    transform.MergeFrom(layer.transform_param)
    return transform


def _mean_image(spec: Spec, transform: Message, path: Path) -> Array | None:
    """The mean_file as channels x height x width. A model's tensors are read from its own folder only."""
    if not transform.mean_file:
        return None
    file = path.parent / PureWindowsPath(transform.mean_file).name
    if not is_file(file):
        warn(
            f"{spec.place} subtracts the mean image {transform.mean_file}, so its preprocessing is unknown. "
            "Put that file beside the prototxt."
        )
        return None
    image = read_binaryproto(file)
    if image.ndim not in (3, 4) or not image.size or not np.isfinite(image).all():
        raise spec.error(f"has the mean_file {file}, which is not an image")
    return image[0] if image.ndim == 4 else image


def _channels(
    top: Top, network: CaffeNetwork, transform: Message, mean_image: Array | None, blobs: Mapping[str, list[Array]]
) -> int:
    spec = top.layer
    if spec.type in LISTS:
        return 3 if list_settings(spec).is_color else 1
    if transform.force_color or transform.force_gray:
        return 3 if transform.force_color else 1
    if mean_image is not None or len(transform.mean_value) > 1:
        return len(transform.mean_value if mean_image is None else mean_image)
    for layer in network.layers:
        if layer.type == "Convolution" and layer.name in blobs and blobs[layer.name][0].ndim == 4:
            return int(blobs[layer.name][0].shape[1] * layer.message.convolution_param.group)
        if layer.type not in ("LRN", "BatchNorm", "BN", "Scale", "Power", "Dropout", "Pooling", "Split"):
            break
    warn(f"{spec.place} does not say how many channels the input has, so it gets 3. For 1, set force_gray: true.")
    return 3


def crop_of(spec: Spec, transform: Message) -> tuple[int, int] | None:
    dense = spec.message.dense_image_data_param
    crop = transform.crop_size or dense.crop_width, transform.crop_size or dense.crop_height
    return crop if all(crop) else None


def database_of(spec: Spec, path: Path) -> Path | None:
    """The LMDB that a Data layer reads, if it is there. `path` is the prototxt's."""
    source = locate(spec.message.data_param.source, path) if spec.type == "Data" else None
    return source if source and caffe_lmdb.is_database(source) else None


def record_shape(spec: Spec, path: Path) -> tuple[int, int, int] | None:
    """Channels, height and width of a Data layer's first image. A faulty database must not stop the network loading."""
    if not (database := database_of(spec, path)):
        return None
    try:
        channels, height, width = caffe_lmdb.first_shape(database)
    except DataError as cause:
        warn(cause.message)
        return None
    transform = spec.message.transform_param
    return 3 if transform.force_color else 1 if transform.force_gray else channels, height, width


def stored_size(spec: Spec, mean_image: Array | None, path: Path) -> tuple[int, int] | None:
    """(width, height) of the images before any crop."""
    settings = list_settings(spec)
    if settings.new_width and settings.new_height:
        return settings.new_width, settings.new_height
    shape = record_shape(spec, path) if mean_image is None else mean_image.shape
    return (shape[2], shape[1]) if shape else None


def _listed_size(spec: Spec, path: Path) -> tuple[int, int] | None:
    """The size of the first image in the layer's list."""
    if spec.type not in LISTS:
        return None
    settings = list_settings(spec)
    try:
        source = locate(settings.source, path)
        if source is None:
            raise DataError(f"Its list, {settings.source}, was not found.")
        first = next((line for _, line in numbered_lines(source)), None)
        return None if first is None else image_size(listed_image(settings.root_folder + first, source)[0])
    except DataError as cause:
        raise spec.error(
            "takes the input's size from the first image of its list",
            cause.message,
            f"Give the size as in {Keyword('size', (480, 360))}.",
            kind=UsageError,
        ) from cause


def _preprocessing(
    spec: Spec, transform: Message, channels: int, mean_image: Array | None, stored: tuple[int, int] | None
) -> Preprocessing | None:
    if channels not in (1, 3) or (transform.mean_file and mean_image is None):
        return None
    means = list(transform.mean_value) if mean_image is None else mean_image.mean(axis=(1, 2), dtype=float).tolist()
    if len(means) not in (0, 1, channels) or not all(map(math.isfinite, means)):
        raise spec.error(f"has the mean {means}, for an input of {counted(channels, 'channel')}")
    if not 0 < transform.scale < math.inf:
        raise spec.error(f"has the scale {transform.scale:g}, which must be positive")
    # Caffe's tools stretch each photo to the stored size. One that is not square is taken for the photos' own shape.
    is_stretched = transform.crop_size and stored and stored[0] == stored[1]
    return Preprocessing(
        channels="bgr" if channels == 3 else "gray",
        mean=tuple(map(as_written, means)) or (0.0,),
        std=(as_written(1 / transform.scale),),
        resize="stretch-crop" if is_stretched else "crop" if transform.crop_size else "stretch",
        crop_fraction=min(1.0, transform.crop_size / min(stored)) if transform.crop_size and stored else 1.0,
    )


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
    """The network with a fixed Bias layer on an input, for a mean that varies by pixel, which no Card can say."""
    layers = list(prototxt.net.layer)
    place = layers.index(top.layer.message) + 1
    settings = {"param": [{"lr_mult": 0, "decay_mult": 0}], "bias_param": {"axis": 1, "num_axes": 3}}
    net = new("Net")
    net.CopyFrom(prototxt.net)
    net.layer.insert(place, new("Layer", name=name, type="Bias", bottom=[top.blob], top=[top.blob], **settings))
    return dataclasses.replace(prototxt, net=net, lines=(*prototxt.lines[:place], *prototxt.lines[place - 1 :]))
