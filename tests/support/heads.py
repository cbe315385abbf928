"""Models with made-up outputs, and a slow box decoder written straight from each family's formulas."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, Decoding, Head, Preprocessing
from netkiln.ops.builder import GraphBuilder

SIZE = WIDTH, HEIGHT = 96, 64
CLASSES = 7
TREE = (-1, -1, 0, 0, 1, 1, 3)
ANCHORS = ((20.0, 30.0), (45.0, 25.0))


def fixed_model(outputs, card=None, last=(), size=SIZE, channels=3):
    """A Model that gives these arrays whatever its input, after the operators in `last`: (type, attributes)."""
    builder = GraphBuilder("fixed")
    builder.input("image", (1, channels, size[1], size[0]))
    values = [builder.constant("stored", array) for array in outputs]
    for op_type, attributes in last:
        values = [builder.op(op_type, value, name=op_type, **attributes) for value in values]
    return builder.finish(values, card)


def photo(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@dataclass(frozen=True)
class Detector:
    decoding: Decoding
    outputs: list

    def model(self, **preprocessing):
        return fixed_model(self.outputs, Card(decoding=self.decoding, preprocessing=Preprocessing(**preprocessing)))


def make_detectors():
    random = np.random.default_rng(5)

    def normal(*shape, spread=1.0):
        return random.normal(0, spread, shape).astype(np.float32)

    def uniform(*shape):
        return random.random(shape, np.float32)

    def darknet(heads, outputs, **fields):
        return Detector(Decoding(layout="darknet", classes=CLASSES, heads=heads, **fields), outputs)

    fields, cells = 2 * (5 + CLASSES), ((1.5, 2.0), (2.5, 1.0))
    yolo = (Head(kind="yolo", anchors=ANCHORS, scale_xy=1.2), Head(kind="yolo", anchors=ANCHORS[::-1]))
    yolox, yolov5, yolov8 = uniform(1, 126, 5 + CLASSES), uniform(1, 378, 5 + CLASSES), uniform(1, 4 + CLASSES, 126)
    yolov5[..., :4] *= 70
    yolov8[:, :4] *= 70
    families = {
        "yolo": darknet(yolo, [normal(1, fields, 4, 6), normal(1, fields, 8, 12)]),
        "diou": darknet(yolo, [normal(1, fields, 4, 6), normal(1, fields, 8, 12)], nms="diou", nms_beta=0.8),
        "new_coords": darknet(
            (Head(kind="yolo", anchors=ANCHORS, scale_xy=2, new_coords=True),), [uniform(1, fields, 4, 6)]
        ),
        "gaussian": darknet((Head(kind="gaussian", anchors=ANCHORS),), [normal(1, fields + 8, 4, 6, spread=1.5)]),
        "region": darknet((Head(kind="region", anchors=cells, softmax=True),), [normal(1, fields, 4, 6, spread=2)]),
        "raw_region": darknet((Head(kind="region", anchors=cells),), [normal(1, fields, 4, 6)]),
        "tree": darknet((Head(kind="region", anchors=cells, parents=TREE),), [normal(1, fields, 4, 6, spread=2)]),
        "detection": darknet((Head(kind="detection", side=3, boxes=2, sqrt=True),), [1.3 * uniform(1, 9 * 17)]),
        "yolox": Detector(Decoding(layout="yolox", classes=CLASSES), [yolox]),
        "yolov5": Detector(Decoding(layout="yolov5", classes=CLASSES), [yolov5]),
        "yolov8": Detector(Decoding(layout="yolov8", classes=CLASSES), [yolov8]),
    }
    # Centres in fractions, y first, and a background before the scores of classes 1 and up.
    ssd = Decoding(layout="separate", classes=CLASSES, boxes="center", axes="yx", units="fractions")
    ssd, tables = ssd.replace(background="first", first_class=1), [uniform(1, 150, 4), uniform(CLASSES, 150)]
    return families | {
        "across_classes": Detector(ssd.replace(best_class_only=True, across_classes=True, max_candidates=40), tables),
        "limited_classes": Detector(ssd.replace(max_class_candidates=12, max_class_boxes=9), tables),
    }


DETECTORS = make_detectors()


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def tree_scores(raw):
    paths = []
    for index, parent in enumerate(TREE):
        share = math.exp(raw[index]) / sum(math.exp(raw[other]) for other in range(CLASSES) if TREE[other] == parent)
        paths.append(share * (paths[parent] if parent >= 0 else 1))
    deepest = max(index for index, path in enumerate(paths) if path > 0.5)
    return [path * (index == deepest) for index, path in enumerate(paths)]


def darknet_cells(head, output, threshold):
    """(centre x, centre y, width, height) as fractions, and the class scores."""
    if head.kind == "detection":
        cells = head.side**2
        classes, objectness, boxes = np.split(output[0], [cells * CLASSES, cells * (CLASSES + head.boxes)])
        for cell, number in itertools.product(range(cells), range(head.boxes)):
            x, y, w, h = boxes.reshape(cells, head.boxes, 4)[cell, number]
            box = (x + cell % head.side) / head.side, (y + cell // head.side) / head.side, w * w, h * h
            yield box, objectness[cell * head.boxes + number] * classes[cell * CLASSES :][:CLASSES]
        return
    _, _, rows, columns = output.shape
    for number, row, column in np.ndindex(len(head.anchors), rows, columns):
        raw = list(np.split(output[0, :, row, column], len(head.anchors))[number])
        certainty = 1
        if head.kind == "gaussian":
            certainty = 1 - sum(map(sigmoid, raw[1:8:2])) / 4
            del raw[1:8:2]
        x, y, w, h, objectness, *scores = raw
        if head.new_coords:
            w, h = 4 * w * w, 4 * h * h
        else:
            x, y, w, h, objectness = sigmoid(x), sigmoid(y), math.exp(w), math.exp(h), sigmoid(objectness)
        if head.parents:
            scores, objectness = tree_scores(scores), objectness > threshold
        elif head.softmax:
            scores = np.exp(scores) / np.exp(scores).sum()
        elif head.kind != "region" and not head.new_coords:
            scores = map(sigmoid, scores)
        s, (anchor_w, anchor_h) = head.scale_xy, head.anchors[number]
        unit_w, unit_h = (columns, rows) if head.kind == "region" else SIZE
        centre = (column + s * x - (s - 1) / 2) / columns, (row + s * y - (s - 1) / 2) / rows
        yield (*centre, w * anchor_w / unit_w, h * anchor_h / unit_h), [objectness * certainty * p for p in scores]


def all_cells(detector, threshold):
    layout, outputs = detector.decoding.layout, [output.astype(float) for output in detector.outputs]
    if layout == "darknet":
        for head, output in zip(detector.decoding.heads, outputs, strict=True):
            yield from darknet_cells(head, output, threshold)
    elif layout == "separate":
        for (y, x, h, w), scores in zip(outputs[0][0], outputs[1].T, strict=True):
            lowest = scores[1:].max() if detector.decoding.best_class_only else 0
            yield (x, y, w, h), [0, *scores[1:] * (scores[1:] >= lowest)]
    elif layout == "yolox":
        places = [(s, *place) for s in (8, 16, 32) for place in np.ndindex(HEIGHT // s, WIDTH // s)]
        for (stride, row, column), raw in zip(places, outputs[0][0], strict=True):
            box = np.array([column + raw[0], row + raw[1], math.exp(raw[2]), math.exp(raw[3])]) * stride
            yield box / (SIZE * 2), raw[4] * raw[5:]
    else:
        for raw in outputs[0][0] if layout == "yolov5" else outputs[0][0].T:
            scores = raw[4] * raw[5:] if layout == "yolov5" else raw[4:]
            yield raw[:4] / (SIZE * 2), scores * (scores == scores.max())


def overlap(a, b, decoding):
    def extent(axis, low, high):
        return high(box[axis] + box[axis + 2] / 2 for box in (a, b)) - low(
            box[axis] - box[axis + 2] / 2 for box in (a, b)
        )

    shared = max(extent(0, max, min), 0) * max(extent(1, max, min), 0)
    iou = shared / (a[2] * a[3] + b[2] * b[3] - shared)
    if decoding.nms != "diou":
        return iou
    distance = (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2
    return iou - (distance / (extent(0, min, max) ** 2 + extent(1, min, max) ** 2)) ** decoding.nms_beta


def expected_boxes(detector, photo_size, score, iou):
    """Rows of (class, score, left, top, right, bottom), best first, for a photo that was stretched to the input."""
    cells = all_cells(detector, score)
    candidates = [(value, index, box) for box, scores in cells for index, value in enumerate(scores) if value > score]
    kept, entered, decoding = [], [], detector.decoding
    for value, index, box in sorted(candidates, key=lambda candidate: -candidate[0])[: decoding.max_candidates]:
        entered.append(index)
        rivals = [rival for other, _, rival in kept if other == index or decoding.across_classes]
        if (
            entered.count(index) > (decoding.max_class_candidates or math.inf)
            or len(rivals) == decoding.max_class_boxes
        ):
            continue
        if all(overlap(box, rival, decoding) <= iou for rival in rivals):
            kept.append((index, value, box))
    rows = np.array([(i, p, x - w / 2, y - h / 2, x + w / 2, y + h / 2) for i, p, (x, y, w, h) in kept])
    if detector.decoding.layout in ("yolov5", "yolov8"):
        rows[:, 2:] = rows[:, 2:].clip(0, 1)
    return rows * (1, 1, *photo_size, *photo_size)


def as_rows(boxes):
    return np.array([(box.index, box.score, *box.xyxy) for box in boxes]).reshape(-1, 6)


def assert_same_boxes(actual, expected):
    """The same rows, best first. Scores that differ only by rounding may come in either order."""
    assert len(actual) == len(expected)
    assert (np.diff(actual[:, 1]) <= 0).all()
    same = np.isclose(actual[:, None], expected[None], rtol=1e-5, atol=(0, 1e-5, 0.01, 0.01, 0.01, 0.01)).all(axis=2)
    assert same.any(axis=0).all() and same.any(axis=1).all()


def predict(output, last=(), size=(192, 128), score=None, preprocessing=None, task="classify", **card):
    model = fixed_model([output], Card(task=task, preprocessing=preprocessing or Preprocessing(), **card), last)
    return ReferenceEngine(model).predict(photo(*size), score=score)
