"""Tiny anchor-free detectors of 64x64, with batch norm folded, that end as each family's exporter ends them."""

import numpy as np

from netkiln.model import Card, Decoding
from netkiln.model.graph import integers, shape_of
from netkiln.zoo.layers import LayerBuilder

from support.lessons import with_weights
from support.toys import UNIT

STRIDES, BINS = (8, 16), 4
CELLS = np.array([(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(64 // s) for x in range(64 // s)]).T[None]


def _flat(net, x):
    return net.op("Reshape", x, integers(1, shape_of(x)[1], -1), name="flat")


def _head(net, x, channels):
    return net.conv(x, "head", channels, 1, bias=True)


def _yolox(net, maps, classes):
    levels = []
    for x in maps:
        scores = (net.op("Sigmoid", _head(net, x, count), name="scores") for count in (1, classes))
        levels.append(_flat(net, net.op("Concat", _head(net, x, 4), *scores, axis=1, name="level")))
    table = net.op("Concat", *levels, axis=2, name="table")
    return [net.op("Transpose", table, perm=[0, 2, 1], name="output")], {"layout": "yolox"}


def _picodet(net, maps, classes):
    scores, boxes = [], []
    for x in maps:
        parts = net.node(
            "Split", _head(net, x, classes + 4 * BINS), integers(classes, 4 * BINS), axis=1, name="parts", outputs=2
        )
        for found, part in ((scores, net.op("Sigmoid", parts.outputs[0], name="scores")), (boxes, parts.outputs[1])):
            found.append(net.op("Transpose", _flat(net, part), perm=[0, 2, 1], name="output"))
    return scores + boxes, {"layout": "picodet", "bins": BINS}


def _ultralytics(net, maps, classes, bins):
    """The corners in pixels, and the scores."""
    levels = (net.op("Concat", _head(net, x, 4 * bins), _head(net, x, classes), axis=1, name="level") for x in maps)
    table = net.op("Concat", *(_flat(net, level) for level in levels), axis=2, name="table")
    edges, scores = (
        net.op("Slice", table, integers(start), integers(end), integers(1), name="part")
        for start, end in ((0, 4 * bins), (4 * bins, 4 * bins + classes))
    )
    if bins > 1:
        edges = net.op("Reshape", edges, integers(1, 4, bins, -1), name="bins")
        edges = net.op("Softmax", net.op("Transpose", edges, perm=[0, 2, 1, 3], name="turned"), axis=1, name="shares")
        edges = net.op("Conv", edges, np.arange(float(bins)).reshape(1, bins, 1, 1), name="mean")
        edges = net.op("Reshape", edges, integers(1, 4, -1), name="edges")
    edges = net.op("Mul", edges, np.array([-1.0, -1, 1, 1])[:, None], name="outwards")
    corners = net.op("Mul", net.op("Add", edges, CELLS[:, [0, 1, 0, 1]], name="placed"), CELLS[:, 2], name="corners")
    return corners, net.op("Sigmoid", scores, name="scores")


def _yolov8(net, maps, classes):
    corners, scores = _ultralytics(net, maps, classes, BINS)
    low, high = net.node("Split", corners, axis=1, num_outputs=2, name="ends", outputs=2).outputs
    centres = net.op("Div", net.op("Add", low, high, name="sum"), 2.0, name="centres")
    output = net.op("Concat", centres, net.op("Sub", high, low, name="sizes"), scores, axis=1, name="output")
    return [output], {"layout": "yolov8"}


def _end_to_end(net, maps, classes):
    """Each of the 30 best cells, with its best class."""
    table = net.op("Concat", *_ultralytics(net, maps, classes, 1), axis=1, name="joined")
    table = net.op("Transpose", table, perm=[0, 2, 1], name="rows")
    boxes, scores = net.node("Split", table, integers(4, classes), axis=2, name="parts", outputs=2).outputs
    best = net.op("ReduceMax", scores, integers(2), name="best")
    places = net.node("TopK", best, integers(30), axis=1, name="top", outputs=2).outputs[1]
    labels = net.op("Cast", net.op("ArgMax", scores, axis=2, name="class"), to=1, name="labels")
    rows = net.op("Concat", boxes, best, labels, axis=2, name="named")
    output = net.op("Gather", rows, net.op("Reshape", places, integers(-1), name="places"), axis=1, name="output")
    return [output], {"layout": "end-to-end", "units": "pixels"}


FAMILIES = {"yolox": _yolox, "picodet": _picodet, "yolov8": _yolov8, "end-to-end": _end_to_end}


def cell_detector(family, labels, **decoding):
    """With seeded weights, but no mark of that."""
    net, maps = LayerBuilder(family), []
    x = net.input("x", (1, 3, 64, 64))
    for channels in (8, 16, 24, 32):
        maps.append(x := net.op("Relu", net.conv(x, "conv", channels, 3, stride=2, bias=True), name="relu"))
    maps = [net.op("Relu", net.conv(x, "tower", 24, 3, bias=True), name="relu") for x in maps[2:]]
    outputs, own = FAMILIES[family](net, maps, len(labels))
    fields = {"classes": len(labels), "strides": STRIDES} | own | decoding
    card = Card(task="detect", labels=labels, preprocessing=UNIT, decoding=Decoding(**fields))
    return with_weights(net.finish(outputs, card))
