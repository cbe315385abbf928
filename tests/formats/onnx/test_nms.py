"""Detectors that end in NMS, spelled as several exporters do, against ONNX Runtime on the whole file."""

import json
import lzma

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.engines.choose import require_compilable
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, UnsupportedError
from netkiln.model import Card, Decoding

from support import shared
from support.heads import as_rows, assert_same_boxes, photo
from support.onnx_text import onnx_model, run_onnx, weights

SIZE = WIDTH, HEIGHT = 96, 64
PHOTO = photo(*SIZE)
CENTRES = np.indices((8, 12))[::-1].reshape(2, -1).T * 8.0 + 4
GRID = np.hstack([CENTRES - 12, CENTRES + 12])
# Gives b, 1 x 96 x 4 corners in pixels, and s, 1 x 96 x 3 scores.
NETWORK = """
c = Conv<strides=[8,8]>(x, w); r = Reshape(c, by_field); t = Transpose<perm=[0,2,1]>(r)
offsets, logits = Split<axis=2>(t, parts); b = Add(offsets, grid); s = Sigmoid(logits)
"""
CONSTANTS = {
    "w": (weights(7, 3, 8, 8) - weights(7, 3, 8, 8)[..., ::-1]) / 2,
    "grid": GRID,
    "by_field": [1, 7, -1],
    "parts": [4, 3],
    "iou": [0.3],
    "score": [0.4],
    **{f"n{number}": [number] for number in (0, 1, 2, 3, 4, 5, 12, 20, 999)},
    **{f"at{number}": number for number in range(3)},
    "image_and_box": [0, 2],
    "column": [-1, 1],
    "swap": [1, 0, 3, 2],
    "sides": np.float32(SIZE * 2),
    "apart": 640.0,
    "zero": 0.0,
    "one": 1.0,
    "to_centres": np.float32([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]]),
    "to_corners": np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
}


def each_class(boxes="b", scores="s", most="n999", given=None, attributes=""):
    """Gives the kept boxes, scores and classes as kb, ks and kc."""
    return f"""
    st = Transpose<perm=[0,2,1]>({scores}); k = NonMaxSuppression{attributes}({boxes}, st, {most}, iou, score)
    ks = GatherND(st, k); at = Gather<axis=1>(k, image_and_box); kb = GatherND({given or boxes}, at)
    kc = Gather<axis=1>(k, at1)
    """


ROWS = """
cf = Cast<to=1>(kc); cc = Reshape(cf, column); sc = Reshape(ks, column); rows = Concat<axis=1>(cc, sc, kb)
"""
BEST = """
count = Shape(ks); both = Concat<axis=0>(count, n20); fewer = ReduceMin(both); top, order = TopK(ks, fewer)
y = Gather(rows, order)
"""
ALL = "y = Identity(rows)"
ONE_NMS = """
m = ReduceMax<keepdims=1>(s, n2); id = ArgMax<axis=2>(s); idf = Cast<to=1>(id); shift = Mul(idf, {})
moved = Add(corners, shift); mt = Transpose<perm=[0,2,1]>(m); k = NonMaxSuppression(moved, mt, n20, iou, score)
at = Gather<axis=1>(k, image_and_box); kb = GatherND(corners, at); ks = GatherND(m, at); kc = GatherND(id, at)
"""
CENTRED = "centred = MatMul(b, to_centres); corners = MatMul(centred, to_corners);"
TAILS = {
    "yolov7": (CENTRED + ONE_NMS.format("apart") + ROWS + ALL, {"best_class_only": True, "across_classes": False}),
    "agnostic": (CENTRED + ONE_NMS.format("zero") + ROWS + ALL, {"across_classes": True, "max_boxes": 20}),
    "limit_for_each_class": (each_class(most="n12") + ROWS + BEST, {"max_class_boxes": 12, "max_boxes": 20}),
    "centres": (
        CENTRED + each_class("centred", attributes="<center_point_box=1>", given="corners") + ROWS + ALL,
        {"boxes": "center", "max_boxes": None},
    ),
    "tensorflow": (
        "f = Div(b, sides); yx = Gather<axis=2>(f, swap);"
        + each_class("yx").replace("kb =", "found =")
        + "clipped = Clip(found, zero, one); xy = Gather<axis=1>(clipped, swap); kb = Identity(xy);"
        + ROWS
        + BEST,
        {"axes": "yx", "units": "fractions", "clip": True},
    ),
    "paddle": (
        "twice = Concat<axis=1>(scale_factor, scale_factor); scaled = Div(b, twice);"
        + each_class("scaled").replace("ks =", "s0 =").replace("kb =", "b0 =").replace("kc =", "c0 =")
        + "nz = NonZero(c0); real = Squeeze(nz, n0); ks = Gather(s0, real); kb = Gather(b0, real);"
        + "kc = Gather(c0, real);"
        + ROWS
        + BEST,
        {"background": "first", "first_class": 1, "classes": 3},
    ),
    "mmdeploy": (
        """m = ReduceMax<keepdims=0>(s, n2); top_m, likely = TopK(m, n60); picked = Squeeze(likely, n0)
        pb = Gather<axis=1>(b, picked); ps = Gather<axis=1>(s, picked);"""
        + each_class("pb", "ps")
        + ROWS
        + BEST,
        {"axes": "xy", "units": "pixels"},
    ),
    "scaled_afterwards": (
        "f = Div(b, sides);" + each_class("f").replace("kb =", "found =") + "kb = Mul(found, sides);" + ROWS + ALL,
        {"units": "pixels"},
    ),
    "clipped_first": (
        """m = ReduceMax<keepdims=0>(s, image_and_box); sure = Greater(m, score); pb = Compress<axis=1>(b, sure)
        ps = Compress<axis=1>(s, sure); inside = Max(pb, zero); clipped = Min(inside, sides);"""
        + each_class("clipped", "ps")
        + ROWS
        + ALL,
        {"clip": True},
    ),
    "objectness": (
        """centred = MatMul(b, to_centres); joined = Concat<axis=2>(centred, s); table = Squeeze(joined, n0)
        objectness = Gather<axis=1>(table, at4); sure = Greater(objectness, lowest)
        some = Compress<axis=0>(table, sure)
        batch = Unsqueeze(some, n0); box, weight, raw = Split<axis=2>(batch, three_parts); product = Mul(weight, raw)
        corners = MatMul(box, to_corners);"""
        + each_class("corners", "product")
        + ROWS
        + ALL,
        {"classes": 2, "boxes": "center"},
    ),
}


def detector(tail, outputs="y", **constants):
    inputs = f"float[1,3,{HEIGHT},{WIDTH}] x" + ", float[1,2] scale_factor" * ("scale_factor" in tail)
    more = {"lowest": 0.1, "n60": [60], "at4": 4, "three_parts": [4, 1, 2]}
    return onnx_model(inputs, NETWORK + tail, 18, outputs, **CONSTANTS | more | constants)


def own_rows(proto):
    tensor = np.float32(PHOTO.transpose(2, 0, 1)[None] / 255)
    return run_onnx(proto, *[tensor, np.ones((1, 2), np.float32)][: len(proto.graph.input)])[0]


@pytest.mark.parametrize("name", TAILS)
def test_the_card_gives_the_boxes_that_the_graph_gave(name):
    tail, fields = TAILS[name]
    proto = detector(tail)
    model, expected = netkiln.load(proto, preprocess="unit"), own_rows(proto)
    assert {field: getattr(model.card.decoding, field) for field in fields} == fields
    assert (model.card.decoding.score, model.card.decoding.iou) == (0.4, 0.3)
    require_compilable(model)
    if name == "tensorflow":
        expected[:, 2:] *= SIZE * 2
    assert len(expected) > 5
    assert_same_boxes(as_rows(ReferenceEngine(model).predict(PHOTO).boxes), expected)


def test_a_graph_that_gives_only_the_places_of_its_boxes_loads_and_keeps_its_card_when_saved(tmp_path):
    proto = detector(each_class(), "k")
    netkiln.load(proto, preprocess="unit").save(tmp_path / "a.onnx")
    boxes = ReferenceEngine(netkiln.load(tmp_path / "a.onnx")).predict(PHOTO).boxes
    assert sorted(box.index for box in boxes) == own_rows(proto)[:, 1].tolist()


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (each_class().replace("ks =", "s0 =") + "ks = Sqrt(s0);", "the score that it was given"),
        (each_class().replace("kb =", "b0 =") + "kb = Round(b0);", "more than boxes"),
        # Pixels counted inclusively, which makes small boxes overlap more.
        ("wider = Add(b, far);" + each_class("wider", given="b"), "small boxes"),
        ("stricter = Mul(s, by_class);" + each_class(scores="stricter").replace("D(st", "D(true"), "made-up boxes"),
    ],
    ids=["other scores", "rounded boxes", "other overlap", "a limit for each class"],
)
def test_a_tail_that_does_more_is_refused_with_the_cut_that_works(tail, reason):
    constants = {"far": np.float32([0, 0, 1, 1]), "by_class": np.float32([1, 0.6, 1])}
    proto = detector("true = Transpose<perm=[0,2,1]>(s);" + tail + ROWS + ALL, **constants)
    with pytest.raises(UnsupportedError, match=rf"(?s){reason}.*outputs=\['b', '(s|st)'\]"):
        netkiln.load(proto)
    assert netkiln.load(proto, outputs=["b", "s"]).card.decoding is None


def test_a_limit_on_objectness_beside_that_on_scores_is_refused():
    with pytest.raises(UnsupportedError, match="cannot take over"):
        netkiln.load(detector(TAILS["objectness"][0], lowest=0.7))


def test_boxes_that_follow_no_grid_need_a_card_for_their_axes():
    proto = detector(each_class() + ROWS + ALL, grid=np.random.default_rng(0).permutation(GRID))
    with pytest.raises(ModelError, match=r"(?s)does not show how its boxes are coded.*axes: xy"):
        ReferenceEngine(netkiln.load(proto, preprocess="unit")).predict(PHOTO)
    card = Card(decoding=Decoding(layout="separate", classes=3, axes="xy", units="pixels"))
    boxes = ReferenceEngine(netkiln.load(proto, preprocess="unit", card=card)).predict(PHOTO).boxes
    assert_same_boxes(as_rows(boxes), own_rows(proto))


@pytest.mark.parametrize("labels", [["cat", "dog"], ["background", "cat", "dog"]])
def test_labels_may_leave_the_background_out(labels):
    assert netkiln.load(detector(TAILS["paddle"][0]), labels=labels).card.labels == ("background", "cat", "dog")


def test_the_callers_limits_replace_the_graphs():
    engine = ReferenceEngine(netkiln.load(detector(TAILS["agnostic"][0]), preprocess="unit"))
    assert len(engine.predict(PHOTO, score=0, iou=1, max_boxes=200).boxes) == len(GRID)


@pytest.mark.slow
def test_an_ultralytics_export_with_nms_gives_its_makers_answer():
    proto = onnx.load_from_string(lzma.decompress(shared("models", "seeded", "yolo11n-nms.onnx.xz").read_bytes()))
    expected = json.loads(shared("models", "seeded", "expected.json").read_text())["yolo11n-nms.onnx"]
    skier = shared("data", "coco", "images", "val2017", "000000000785.jpg")
    boxes = ReferenceEngine(netkiln.load(proto)).predict(skier).boxes
    assert len(boxes) == expected["count"]
    for box, best in zip(boxes, expected["best"], strict=False):
        assert (box.index, box.score) == (best["index"], pytest.approx(best["score"], abs=0.001))
        assert box.xyxy == pytest.approx(best["xyxy"], abs=0.1)


@pytest.mark.parametrize("boxes", ["b", "centred"])
@pytest.mark.parametrize("apart", [True, False])
def test_an_ultralytics_export_keeps_the_keypoints_that_its_nms_carries(boxes, apart):
    tail = f"""
    centred = MatMul(b, to_centres); points = MatMul(b, to_points); joined = Concat<axis=2>({boxes}, s, points)
    head = Transpose<perm=[0,2,1]>(joined); table = Transpose<perm=[0,2,1]>(head)
    box, scores, extra = Split<axis=2>(table, columns)
    corners = {"Identity(box)" if boxes == "b" else "MatMul(box, to_corners)"}
    m = ReduceMax<keepdims=1>(scores, n2); sure = Greater(m, score); likely = Where(sure, m, zero)
    id = ArgMax<axis=2>(scores); idf = Cast<to=1>(id); shift = Mul(idf, apart); moved = Add(corners, shift)
    mt = Transpose<perm=[0,2,1]>(likely); k = NonMaxSuppression({"moved" if apart else "corners"}, mt, n999, iou, zero)
    all = Concat<axis=2>(corners, m, idf, extra); at = Gather<axis=1>(k, image_and_box); y = GatherND(all, at)
    """
    proto = detector(tail, columns=[4, 3, 4], to_points=np.eye(4)[[0, 3, 2, 1]])
    metadata = {"task": "pose", "names": "['a', 'b', 'c']", "kpt_shape": "[2, 2]", "args": "{'nms': True}"}
    onnx.helper.set_model_props(proto, metadata)
    model, expected = netkiln.load(proto), own_rows(proto)
    require_compilable(model)
    found = ReferenceEngine(model).predict(PHOTO).boxes
    rows = [(*box.xyxy, box.score, box.index, *box.keypoints[:, :2].ravel()) for box in found]
    assert len(expected) > 5
    np.testing.assert_allclose(rows, expected.clip(0, (*SIZE * 2, 1, 2, *SIZE * 2)), atol=1e-3)
