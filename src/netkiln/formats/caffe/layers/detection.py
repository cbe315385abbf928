"""SSD's layers. The graph decodes the boxes against constant priors, and the Card does the rest."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.formats.caffe.layer import Layer, spelled
from netkiln.formats.caffe.schema import as_written, choice
from netkiln.keywords import Keyword
from netkiln.model import Decoding
from netkiln.model.graph import Array, attribute, constant_of, integers, shape_of

_USUAL_VARIANCE = 0.1
# Caffe takes aspect ratios this close to be the same.
_SAME_RATIO = 1e-6


def prior_box(layer: Layer) -> ir.Value:
    """1 x 2 x 4N: the priors' corners as fractions of the image, then their variances."""
    settings, shapes = layer.message.prior_box_param, [shape_of(value) for value in layer.bottoms(2)]
    layer.require(all(len(shape) == 4 for shape in shapes), "needs a map of features and an image")
    layer.require(min(settings.min_size, default=0) > 0, "needs a min_size above 0")
    layer.require(len(settings.max_size) in (0, len(settings.min_size)), "needs a max_size for each min_size, or none")
    layer.require(min([1, *settings.max_size, *settings.aspect_ratio]) > 0, "needs sizes and ratios above 0")
    layer.require(len(settings.variance) in (0, 1, 4), "needs one variance or four")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if all(abs(ratio - other) >= _SAME_RATIO for other in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    sizes = []
    for index, side in enumerate(settings.min_size):
        squares = [side, *(math.sqrt(side * largest) for largest in settings.max_size[index : index + 1])]
        sizes += [(square, square) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]

    (rows, columns), (height, width) = (shape[2:] for shape in shapes)
    layer.builder.reserve(layer.spec.place, (2, rows, columns, len(sizes), 4))
    image = np.array([settings.img_w or settings.img_size or width, settings.img_h or settings.img_size or height])
    steps = np.array([settings.step_w or settings.step, settings.step_h or settings.step])
    cells = np.indices((rows, columns))[::-1].reshape(2, -1).T[:, None]
    centres, halves = (
        (cells + settings.offset) * (steps if steps.all() else image / (columns, rows)),
        np.array(sizes) / 2,
    )
    corners = np.concatenate([centres - halves, centres + halves], axis=2) / np.tile(image, 2)
    corners = corners.clip(0, 1) if settings.clip else corners
    variances = np.broadcast_to(list(settings.variance) or _USUAL_VARIANCE, corners.shape)
    layer.fix_size()
    return layer.builder.constant(layer.spec.name, np.stack([corners, variances]).reshape(1, 2, -1))


def detection_output(layer: Layer) -> list[ir.Value]:
    """The boxes, as fractions of the input, and their scores."""
    settings, (offsets, scores, stored) = layer.message.detection_output_param, layer.bottoms(3)
    _require_plain(layer)
    table = _priors(stored)
    layer.require(table is not None and table.shape[:2] == (1, 2), "needs the priors of PriorBox layers")
    assert table is not None
    priors, variances = table.reshape(2, -1, 4).astype(float)
    count, classes = len(priors), settings.num_classes
    for value, fields in ((offsets, 4), (scores, classes)):
        shape = shape_of(value)
        layer.require(
            math.prod(shape) == count * fields,
            f"needs {fields} values for each of {count} priors, not {spelled(shape)}",
        )
    variances = np.ones_like(variances) if settings.variance_encoded_in_target else variances
    rows, sizes = layer.op("Reshape", offsets, integers(1, count, 4), part="offsets"), priors[:, 2:] - priors[:, :2]

    def linear(value: ir.Value, factors: Array, starts: Array, part: str) -> ir.Value:
        return layer.op("Add", layer.op("Mul", value, factors, part=f"{part}_shifts"), starts, part=part)

    if (coding := choice(settings, "code_type")) == "CENTER_SIZE":
        first, second = layer.node("Split", rows, integers(2, 2), axis=2, outputs=2, part="halves").outputs
        centres = linear(first, variances[:, :2] * sizes, priors[:, :2] + sizes / 2, "centres")
        growth = layer.op("Exp", layer.op("Mul", second, variances[:, 2:], part="log_growth"), part="growth")
        boxes = layer.op("Concat", centres, layer.op("Mul", growth, sizes, part="sizes"), axis=2, part="boxes")
    else:
        boxes = linear(rows, variances * (np.tile(sizes, 2) if coding == "CORNER_SIZE" else 1), priors, "boxes")
    return [boxes, layer.op("Reshape", scores, integers(1, count, classes), part="scores")]


def decoding_of(layer: Layer) -> Decoding:
    """What a DetectionOutput does with the results of `detection_output`."""
    settings = layer.message.detection_output_param
    background, nms = settings.background_label_id, settings.nms_param
    is_last = background == settings.num_classes - 1
    return Decoding(
        layout="separate",
        classes=settings.num_classes - is_last,
        boxes="center" if choice(settings, "code_type") == "CENTER_SIZE" else "corners",
        axes="xy",
        units="fractions",
        background="first" if background == 0 else "last" if is_last else None,
        first_class=int(background == 0),
        clip=settings.clip,
        max_class_candidates=nms.top_k if nms.top_k > 0 else None,
        score=as_written(max(settings.confidence_threshold, 0)),
        iou=as_written(nms.nms_threshold),
        max_boxes=settings.keep_top_k if settings.keep_top_k > 0 else None,
    )


def _require_plain(layer: Layer) -> None:
    settings = layer.message.detection_output_param
    background, classes, nms = settings.background_label_id, settings.num_classes, settings.nms_param
    layer.require(classes > (0 <= background < classes), "needs a num_classes that leaves a class to find")
    layer.require(0 <= nms.nms_threshold <= 1 and settings.confidence_threshold <= 1, "needs thresholds from 0 to 1")
    unsupported = {
        "a box for each class": not settings.share_location,
        "a background between its classes": 0 < background < classes - 1,
        "adaptive NMS (eta)": nms.eta != 1,
    }
    for feature in filter(unsupported.get, unsupported):
        heads = Keyword("outputs", [top.blob for top in layer.spec.bottoms[:2]])
        raise layer.spec.error(
            f"has {feature}, which is not supported", f"For its raw heads, add: {heads}", kind=UnsupportedError
        )


def _priors(value: ir.Value | None) -> Array | None:
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Concat":
        return constant_of(value)
    parts = [part for part in map(_priors, node.inputs) if part is not None]
    return np.concatenate(parts, attribute(node, "axis")) if len(parts) == len(node.inputs) else None
