"""Made-up outputs of each family of detectors, and what they mean by that family's own formulas."""

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np

import netkiln
from netkiln.model import Card, Decoding, Preprocessing

from support.heads import HEIGHT, SIZE, WIDTH, fixed_model

V5_ANCHORS = np.reshape([10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (3, 3, 2))
V7_ANCHORS = np.reshape([12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401], (3, 3, 2))


@dataclass
class Candidate:
    # In input pixels.
    centre: np.ndarray
    size: np.ndarray
    scores: np.ndarray
    keypoints: np.ndarray | None = None
    angle: float | None = None
    mask_logits: np.ndarray | None = None


@dataclass
class Family:
    decoding: dict
    outputs: list
    candidates: list
    best_only: bool = False
    clip: bool = False
    nms: bool = True
    across: bool = False

    def model(self, known=True, **preprocessing):
        card = Card(decoding=Decoding(**self.decoding) if known else None, preprocessing=Preprocessing(**preprocessing))
        model = fixed_model([np.ascontiguousarray(output, np.float32) for output in self.outputs], card)
        return netkiln.load(model) if known else model

    def expected(self, score, iou):
        """(class, score, candidate) for each box that stays, best first."""
        found = [
            (index, value, one)
            for one in self.candidates
            for index, value in enumerate(one.scores)
            if value > score and (value == max(one.scores) or not self.best_only)
        ]
        found.sort(key=lambda item: -item[1])
        kept = []
        for place, (index, value, one) in enumerate(found):
            is_turned = one.angle is not None
            rivals = (
                rival for other, _, rival in (found[:place] if is_turned else kept) if other == index or self.across
            )
            if not self.nms or all((probiou if is_turned else plain_iou)(one, rival) <= iou for rival in rivals):
                kept.append((index, value, one))
        return kept


def plain_iou(a, b):
    low, high = (np.array([one.centre + sign * one.size / 2 for one in (a, b)]) for sign in (-1, 1))
    shared = (high.min(axis=0) - low.max(axis=0)).clip(0).prod()
    return shared / (a.size.prod() + b.size.prod() - shared)


def turn(angle):
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def probiou(a, b):
    first, second = (turn(one.angle) @ np.diag(one.size**2 / 12) @ turn(one.angle).T for one in (a, b))
    mixed, gap, det = (first + second) / 2, a.centre - b.centre, np.linalg.det
    distance = gap @ np.linalg.solve(mixed, gap) / 8 + math.log(det(mixed) / math.sqrt(det(first) * det(second))) / 2
    return 1 - math.sqrt(max(1 - math.exp(-distance), 0))


def corners_of(one):
    return one.centre + (np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * one.size / 2) @ turn(one.angle).T


def mask_of(one, xyxy, size):
    """For a photo that was stretched to the input."""
    columns, rows = np.arange(size[0]), np.arange(size[1])[:, None]
    inside = (columns >= xyxy[0]) & (columns < xyxy[2]) & (rows >= xyxy[1]) & (rows < xyxy[3])
    return inside & (cv2.resize(one.mask_logits, size, interpolation=cv2.INTER_LINEAR) > 0)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(values):
    return np.exp(values) / np.exp(values).sum(axis=-1, keepdims=True)


def shape_at(stride):
    return math.ceil(HEIGHT / stride), math.ceil(WIDTH / stride)


def cells(*strides):
    return [(stride, np.array(cell[::-1])) for stride in strides for cell in np.ndindex(shape_at(stride))]


def by_stride(rows, *strides):
    return [part[None] for part in np.split(rows, np.cumsum([math.prod(shape_at(s)) for s in strides])[:-1])]


def ultralytics(random, extra, *, rows=False, channels_last=False):
    places = cells(8, 16, 32)
    centres = np.array([(cell + random.random(2)) * stride for stride, cell in places])
    sizes, scores = random.uniform(10, 40, centres.shape), random.random((len(places), 3)) ** 3
    found = [Candidate(*parts) for parts in zip(centres, sizes, scores, strict=True)]
    decoding, more, after = {"layout": ("end-to-end" if rows else "yolov8") + extra, "classes": 3}, [], centres[:, :0]
    if extra == "-seg":
        # The first is a bias, by which some masks come out empty.
        prototypes, after = random.normal(size=(5, HEIGHT // 4, WIDTH // 4)), random.normal(size=(len(places), 5))
        prototypes[0] = 6
        more = [(prototypes.transpose(1, 2, 0) if channels_last else prototypes)[None]]
        for one, weights in zip(found, after, strict=True):
            one.mask_logits = np.tensordot(weights, prototypes, 1)
    elif extra == "-pose":
        points = np.dstack(
            [centres[:, None] + random.normal(0, 8, (len(places), 17, 2)), random.random((len(places), 17))]
        )
        after = points.reshape(len(places), -1)
        for one, own in zip(found, points, strict=True):
            one.keypoints = own
    elif extra == "-obb":
        after = random.uniform(-0.7, 2.3, (len(places), 1))
        for one, (angle,) in zip(found, after, strict=True):
            one.angle = angle
    if rows:
        boxes = [centres, sizes] if extra == "-obb" else [centres - sizes / 2, centres + sizes / 2]
        table = np.column_stack([*boxes, scores.max(axis=1), scores.argmax(axis=1), after])
    else:
        table = np.hstack([centres, sizes, scores, after]).T
    if channels_last:
        table[:4] /= np.array(SIZE * 2)[:, None]
    decoding["units"] = "fractions" if channels_last else "pixels"
    outputs = [*more, table[None]] if channels_last else [table[None], *more]
    return Family(decoding, outputs, found, best_only=True, clip=extra != "-obb", nms=not rows)


def anchor_heads(random, layout, anchors, stored):
    heads = [random.normal(-0.5, 1, (3, *shape_at(stride), 8)) for stride in (8, 16, 32)]
    found = []
    for stride, head, sizes in zip((8, 16, 32), heads, anchors, strict=True):
        for anchor, row, column in np.ndindex(head.shape[:3]):
            raw = sigmoid(head[anchor, row, column])
            centre = (2 * raw[:2] - 0.5 + (column, row)) * stride
            found.append(Candidate(centre, (2 * raw[2:4]) ** 2 * sizes[anchor], raw[4] * raw[5:]))
    outputs = {
        "five": [head[None] for head in heads],
        "nchw": [head.transpose(0, 3, 1, 2).reshape(1, 24, *head.shape[1:3]) for head in heads[::-1]],
        "nhwc": [head.transpose(1, 2, 0, 3).reshape(1, *head.shape[1:3], 24) for head in heads],
        "joined": [np.vstack([head.reshape(-1, 8) for head in heads])[None]],
    }
    return Family({"layout": layout}, outputs[stored], found, best_only=True, clip=True)


def distance_bins(random, layout, strides, bins=8, offset=0.5):
    places = cells(*strides)
    raw, logits = random.normal(0, 2, (len(places), 4 * bins)), random.normal(-2, 1.5, (len(places), 3))
    found = []
    for (stride, cell), own, scores in zip(places, raw, sigmoid(logits), strict=True):
        before, after = (softmax(own.reshape(4, bins)) @ np.arange(bins) * stride).reshape(2, 2)
        found.append(Candidate((cell + offset) * stride + (after - before) / 2, before + after, scores))
    if layout == "yolov8-heads":
        parts = zip(by_stride(np.hstack([raw, logits]), *strides), strides, strict=True)
        outputs = [part[0].T.reshape(1, -1, *shape_at(stride)) for part, stride in parts]
    elif layout == "nanodet-plus":
        outputs = [np.hstack([sigmoid(logits), raw])[None]]
    else:
        outputs = by_stride(sigmoid(logits), *strides) + by_stride(raw, *strides)
    return Family({"layout": layout}, outputs, found, best_only=True, clip=True)


def fastestdet(random):
    table = np.hstack([random.random((24, 1)), random.normal(-0.5, 1, (24, 4)), softmax(random.normal(size=(24, 3)))])
    found = [
        Candidate((cell + np.tanh(raw[1:3])) * 16, sigmoid(raw[3:5]) * SIZE, raw[0] ** 0.6 * raw[5:] ** 0.4)
        for (_, cell), raw in zip(cells(16), table, strict=True)
    ]
    return Family({"layout": "fastestdet"}, [table.T.reshape(1, 8, 4, 6)], found, best_only=True)


def queries(random, layout):
    logits, boxes = random.normal(-2, 1.5, (50, 6)), random.uniform(0.1, 0.9, (50, 4))
    logits[:, -1] += 3 * (layout == "detr")
    scores = softmax(logits)[:, :-1] if layout == "detr" else sigmoid(logits := logits - 0.5)
    found = [Candidate(box[:2] * SIZE, box[2:] * SIZE, own) for box, own in zip(boxes, scores, strict=True)]
    return Family({"layout": layout}, [logits[None], boxes[None]], found, best_only=layout == "detr", nms=False)


def yunet(random):
    places = cells(8, 16, 32)
    parts = [random.random((len(places), 1)) ** 2, random.random((len(places), 1))]
    parts += [random.normal(0.5, 0.5, (len(places), width)) for width in (4, 10)]
    found = [
        Candidate((cell + box[:2]) * s, np.exp(box[2:]) * s, np.sqrt(cls * obj), (cell + points.reshape(5, 2)) * s)
        for (s, cell), cls, obj, box, points in zip(places, *parts, strict=True)
    ]
    return Family({"layout": "yunet"}, [level for part in parts for level in by_stride(part, 8, 16, 32)], found)


def blazeface(random):
    points = [(cell + 0.5) * stride for stride, cell in cells(8, 16) for _ in range(2 if stride == 8 else 6)]
    raw, logits = random.normal(0, 3, (len(points), 16)), random.normal(-3, 2, (len(points), 1))
    raw[:, 2:4] += 20
    found = [
        Candidate(point + own[:2], own[2:4], sigmoid(score), point + own[4:].reshape(6, 2))
        for point, own, score in zip(points, raw, logits, strict=True)
    ]
    return Family({"layout": "blazeface"}, [raw[None], logits[None]], found)


def from_priors(priors, raw, scores):
    return [
        Candidate(prior[:2] + 0.1 * own[:2] * prior[2:], prior[2:] * np.exp(0.2 * own[2:4]), score)
        for prior, own, score in zip(np.array(priors), raw, scores, strict=True)
    ]


def ultraface(random):
    sides = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
    priors = [(*(cell + 0.5) * s, *np.minimum(side, SIZE)) for s, cell in cells(*sides) for side in sides[s]]
    raw, scores = random.normal(size=(len(priors), 4)), softmax(random.normal((2, 0), 1.3, (len(priors), 2)))
    scores[-1] = 0.001, 0.999
    return Family({"layout": "ultraface"}, [raw[None], scores[None]], from_priors(priors, raw, scores * (0, 1)))


def face_mask(random):
    pairs = {8: (0.04, 0.056), 16: (0.08, 0.11), 32: (0.16, 0.22), 64: (0.32, 0.45), 128: (0.64, 0.72)}
    priors = [
        np.array([*(cell + 0.5) / shape_at(s)[::-1], side * ratio**0.5, side / ratio**0.5]) * (SIZE * 2)
        for s, cell in cells(*pairs)
        for side, ratio in ((pairs[s][0], 1), (pairs[s][1], 1), (pairs[s][0], 0.62), (pairs[s][0], 0.42))
    ]
    raw, scores = random.normal(size=(len(priors), 4)), sigmoid(random.normal(-3.5, 1.5, (len(priors), 2)))
    scores[-1] = 0.001, 0.999
    found = from_priors(priors, raw, scores)
    return Family({"layout": "face-mask-ssd"}, [raw[None], scores[None]], found, best_only=True, clip=True, across=True)


def stored_priors(random):
    """No preset's: y first, a table of anchors, a column to skip, keypoints, and a softmax with a background."""
    priors, raw = random.uniform(0.1, 0.9, (40, 4)), random.normal(size=(40, 12))
    found = from_priors(priors * (SIZE * 2), raw[:, [1, 0, 3, 2]], softmax(raw[:, 9:])[:, 1:])
    for one, prior, own in zip(found, priors * (SIZE * 2), raw, strict=True):
        one.keypoints = prior[:2] + 0.1 * own[5:9].reshape(2, 2)[:, ::-1] * prior[2:]
    decoding = {"layout": "custom", "outputs": [["box", "unused", "keypoints", "classes"]], "priors": priors.tolist()}
    decoding |= {"boxes": "center", "axes": "yx", "units": "anchors", "offset_scale": 0.1, "size_scale": 0.2}
    decoding |= {"sizes": "exp", "keypoints": [2, 2], "activation": "softmax", "background": "first"}
    return Family(decoding, [raw.T[None]], found)


def make_families():
    random = np.random.default_rng(18)
    heads = {"five": "yolov5", "nchw": "yolov7", "nhwc": "yolov5", "joined": "yolov7"}
    return {
        **{
            family + extra: ultralytics(random, extra, rows=family == "end-to-end")
            for family, extra in itertools.product(("yolov8", "end-to-end"), ("-seg", "-pose", "-obb"))
        },
        "end-to-end": ultralytics(random, "", rows=True),
        "tflite-seg": ultralytics(random, "-seg", channels_last=True),
        **{
            f"heads-{stored}": anchor_heads(random, f"{name}-heads", V5_ANCHORS if "5" in name else V7_ANCHORS, stored)
            for stored, name in heads.items()
        },
        "yolov8-heads": distance_bins(random, "yolov8-heads", (8, 16, 32), bins=16),
        "picodet": distance_bins(random, "picodet", (8, 16, 32, 64)),
        "nanodet": distance_bins(random, "nanodet", (8, 16, 32)),
        "nanodet-plus": distance_bins(random, "nanodet-plus", (8, 16, 32, 64), offset=0),
        "fastestdet": fastestdet(random),
        "detr": queries(random, "detr"),
        "rt-detr": queries(random, "rt-detr"),
        "yunet": yunet(random),
        "blazeface": blazeface(random),
        "ultraface": ultraface(random),
        "face-mask-ssd": face_mask(random),
        "stored-priors": stored_priors(random),
    }


FAMILIES = make_families()
