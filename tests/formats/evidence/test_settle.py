"""A Card is settled from evidence, and what has none is never guessed."""

import numpy as np
import pytest

import netkiln
from netkiln.errors import UnsupportedError, UsageError
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.ops.builder import GraphBuilder

from support import shared
from support.heads import HEIGHT, WIDTH, fixed_model, photo

SOFTMAX, SIGMOID = [("Softmax", {"axis": 1})], [("Sigmoid", {})]
# Each cell's centre and stride, for strides 8, 16 and 32.
CELLS = np.array(
    [((x + 0.5) * s, (y + 0.5) * s, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]
).T
FOUND = 40


def shaped(*shapes, last=(), channels=3, **card):
    return fixed_model([np.zeros(shape, np.float32) for shape in shapes], Card(**card), last, channels=channels)


def names(count):
    return [f"class{number}" for number in range(count)]


def detector(*, corners=False, fractions=False, transposed=False, after=()):
    """A head as Ultralytics' are: boxes two strides wide around each cell, of which one scores for class 1 of 3."""
    builder = GraphBuilder("head")
    builder.input("image", (1, 3, HEIGHT, WIDTH))
    centres, halves = CELLS[:2], CELLS[[2, 2]]
    boxes = np.concatenate([centres - halves, centres + halves] if corners else [centres, 2 * halves])
    unit = 1 / np.array([[WIDTH], [HEIGHT]] * 2) if fractions else np.ones((4, 1))
    logits = np.full((1, 3, CELLS.shape[1]), -9.0)
    logits[0, 1, FOUND] = 3
    parts = [builder.op("Mul", boxes[None], unit, name="boxes"), builder.op("Sigmoid", logits, name="scores")]
    parts += [builder.op(op, np.full((1, 1, CELLS.shape[1]), 0.5), name=f"{op}{at}") for at, op in enumerate(after)]
    output = builder.op("Concat", *parts, axis=1, name="output")
    return builder.finish([builder.op("Transpose", output, perm=[0, 2, 1], name="rows") if transposed else output])


def scaling(*steps):
    builder = GraphBuilder("scaling")
    value = builder.input("image", (1, 3, 8, 8))
    for op, constant in steps:
        value = builder.op(op, value, np.reshape(constant, (-1, 1, 1)).astype(np.float32), name=op)
    return builder.finish([builder.op("Relu", value, name="output")])


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(shaped((1, 1, HEIGHT, WIDTH)), id="depth"),
        pytest.param(shaped((1, 1, HEIGHT, WIDTH), last=SIGMOID), id="disparity"),
        pytest.param(shaped((1, 3, HEIGHT, WIDTH)), id="denoiser"),
        pytest.param(shaped((1, 128)), id="embedding"),
        pytest.param(shaped((1, 4), last=SIGMOID), id="coordinates"),
        pytest.param(shaped((1, 96, 37), last=[("Softmax", {"axis": 2})]), id="characters"),
        pytest.param(shaped((1, 85, 4, 6)), id="a head"),
        pytest.param(shaped((1, 84, CELLS.shape[1])), id="the shape of boxes"),
        pytest.param(shaped((1, 300, 6)), id="end to end"),
        pytest.param(detector(after=["Abs"]), id="angles"),
        pytest.param(detector(after=["Abs", "Sigmoid"] * 17), id="keypoints"),
    ],
)
def test_a_shape_alone_gives_no_task(model):
    loaded = netkiln.load(model, preprocess="unit")
    answer = netkiln.compile(loaded, "reference").predict(photo(20, 10))
    assert loaded.card.task == answer.task == "raw"
    assert [output.shape for output in answer.outputs] == list(model.output_shapes.values())
    for field in ("classes", "probabilities", "mask", "boxes"):
        with pytest.raises(UsageError, match="task"):
            getattr(answer, field)


@pytest.mark.parametrize(
    ("model", "labels", "task", "origin"),
    [
        (shaped((1, 10), last=SOFTMAX), 0, "classify", "graph"),
        (shaped((1, 1000, 1, 1)), 0, "classify", "graph"),
        (shaped((1, 10)), 10, "classify", "labels"),
        (shaped((1, 1)), 2, "classify", "labels"),
        (shaped((1, 4, 16, 24), last=SOFTMAX), 0, "segment", "graph"),
        (shaped((1, 4, HEIGHT, WIDTH), last=[("ArgMax", {"axis": 1})]), 0, "segment", "graph"),
        (shaped((1, HEIGHT, WIDTH, 5)), 5, "segment", "labels"),
        (shaped((1, 1, HEIGHT, WIDTH), last=SIGMOID), 1, "segment", "labels"),
        (shaped((1, CELLS.shape[1], 85)), 80, "detect", "graph"),
    ],
)
def test_the_last_layer_and_the_labels_are_evidence(model, labels, task, origin):
    card = netkiln.load(model, labels=names(labels) or None).card
    assert (card.task, card.origins["task"]) == (task, origin)


def test_a_card_that_was_put_on_by_hand_is_evidence_too():
    model = netkiln.load(shaped((1, 2))).with_card(Card(labels=("cat", "dog"), preprocessing=Preprocessing()))
    assert netkiln.compile(model, "reference").predict(photo(9, 9)).classes[0].label == "cat"


def test_a_model_that_was_saved_raw_takes_evidence_later(tmp_path):
    netkiln.load(shaped((1, 10))).save(tmp_path / "m.onnx")
    assert netkiln.load(tmp_path / "m.onnx", labels=names(10)).card.task == "classify"
    netkiln.load(shaped((1, 10)), task="raw").save(tmp_path / "raw.onnx")
    assert netkiln.load(tmp_path / "raw.onnx", labels=names(10)).card.task == "raw"


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fractions", [False, True])
@pytest.mark.parametrize("corners", [False, True])
def test_boxes_are_read_as_the_graph_codes_them(corners, fractions, transposed):
    head = detector(corners=corners, fractions=fractions, transposed=transposed)
    x, y, stride = CELLS[:, FOUND]
    for told in ({}, {"labels": names(3)}, {"card": Card(decoding=Decoding(layout="yolov8", classes=3))}):
        model = netkiln.load(head, preprocess="unit", **told)
        (box,) = netkiln.compile(model, "reference").predict(photo(2 * WIDTH, 2 * HEIGHT)).boxes
        assert box.index == 1
        assert box.xyxy == pytest.approx(2 * np.array([x - stride, y - stride, x + stride, y + stride]))


def test_a_detector_whose_layout_is_not_known_is_refused():
    model = netkiln.load(shaped((1, 84, CELLS.shape[1])), task="detect", preprocess="unit")
    with pytest.raises(UsageError, match=r"layout=.yolov8."):
        netkiln.compile(model, "reference").predict(photo(9, 9))


@pytest.mark.parametrize("model", [shaped((1, 10), last=SOFTMAX), shaped((1, 10)), shaped((1, 4, 16, 24))])
def test_labels_that_fit_no_output_are_refused(model):
    with pytest.raises(UsageError, match="has 9 labels"):
        netkiln.load(model, labels=names(9))


def test_tensorflows_background_class_is_named():
    assert netkiln.load(shaped((1, 1001)), labels=names(1000)).card.labels[:2] == ("background", "class0")


def test_several_outputs_need_a_choice():
    model = netkiln.load(shaped((1, 512), (1, 10)), task="classify", preprocess="unit")
    with pytest.raises(UsageError, match="does not say which to decode"):
        netkiln.compile(model, "reference").predict(photo(9, 9))


def test_photos_are_refused_without_evidence_and_the_choices_work():
    model = netkiln.load(scaling())
    with pytest.raises(UsageError, match="does not say how its pixels are scaled") as refusal:
        netkiln.compile(model, "reference").predict(photo(8, 8))
    red = np.tile(np.array([255, 130, 130], np.uint8), (8, 8, 1))
    first_channel = {"imagenet": (1 - 0.485) / 0.229, "unit": 1, "signed": 1, "raw": 255, "caffe": 130 - 103.939}
    for name, expected in first_channel.items():
        assert name in str(refusal.value)
        answer = netkiln.compile(netkiln.load(model, preprocess=name), "reference").predict(red)
        assert answer.outputs[0][0, 0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("steps", "std"),
    [
        ([("Mul", 1 / 255)], 1),
        ([("Div", 127.5), ("Sub", 1)], 1),
        ([("Add", [-104, -117, -123])], 1),
        ([("Sub", [0.485, 0.456, 0.406]), ("Div", [0.229, 0.224, 0.225])], 255),
        ([("Mul", 0.7)], None),
    ],
)
def test_a_graph_that_scales_its_pixels_is_not_scaled_again(steps, std):
    preprocessing = netkiln.load(scaling(*steps)).card.preprocessing
    assert (preprocessing and (preprocessing.mean, preprocessing.std)) == (std and ((0,), (std,)))


@pytest.mark.parametrize(
    ("steps", "channels"),
    [
        ([("Sub", [104, 117, 123])], "bgr"),
        ([("Div", 255), ("Sub", [0.406, 0.456, 0.485])], "bgr"),
        ([("Sub", [0.406, 0.456, 0.485]), ("Div", [0.225, 0.224, 0.229])], "bgr"),
        ([("Sub", [123.68, 116.78, 103.94])], "rgb"),
        ([("Sub", 117)], "rgb"),
    ],
)
def test_a_graph_that_subtracts_imagenets_mean_shows_its_order_of_channels(steps, channels):
    assert netkiln.load(scaling(*steps)).card.preprocessing.channels == channels
    assert netkiln.load(scaling(*steps), channels="rgb").card.preprocessing.channels == "rgb"


def test_a_graph_that_turns_rgb_into_bgr_itself_takes_rgb():
    builder = GraphBuilder("keras")
    turned = builder.op("Gather", builder.input("image", (1, 3, 8, 8)), np.array([2, 1, 0]), name="turned", axis=1)
    centred = builder.op("Sub", turned, np.reshape([103.939, 116.779, 123.68], (3, 1, 1)), name="centred")
    assert netkiln.load(builder.finish([centred])).card.preprocessing.channels == "rgb"


def test_each_source_fills_only_what_those_above_leave_open(tmp_path):
    own = Preprocessing(std=(255,), interpolation="darknet", channels="bgr")
    (tmp_path / "card.yaml").write_text("preprocessing: {resize: letterbox, channels: bgr}")
    card = netkiln.load(shaped((1, 10), preprocessing=own), card=tmp_path / "card.yaml", channels="rgb").card
    assert card.preprocessing == own.replace(resize="letterbox", channels="rgb")
    origins = [card.origins[f"preprocessing.{name}"] for name in ("channels", "resize", "std")]
    assert origins == ["flags", "card", "file"]
    with pytest.raises(UsageError, match="does not say how its pixels are scaled"):
        netkiln.load(shaped((1, 10)), card=Card(preprocessing=Preprocessing(resize="letterbox")))


def test_yolox_gets_its_own_padding_unless_a_card_says_otherwise():
    yolox, flags = shaped((1, CELLS.shape[1], 85)), {"task": "detect", "preprocess": "raw", "resize": "letterbox"}
    padded = netkiln.load(yolox, **flags).card.preprocessing
    assert (padded.pad_value, padded.pad_anchor) == (114, "top-left")
    padded = netkiln.load(yolox, card=Card(preprocessing=Preprocessing(pad_value=0)), **flags).card.preprocessing
    assert (padded.pad_value, padded.pad_anchor) == (0, "top-left")


@pytest.mark.parametrize(
    ("mean", "std", "advice"),
    [
        (0.5, 0.5, r"mean=.127\.5.*std=.127\.5"),
        ([0.4, 0.4, 0.2], None, r"mean=.102.0, 102.0, 51.0"),
        (127.5, 0.0078125, r"mean=.127\.5.*std=.128"),
    ],
)
def test_fractions_are_refused_with_the_values_meant(mean, std, advice):
    with pytest.raises(UsageError, match=advice):
        netkiln.load(shaped((1, 10)), mean=mean, std=std)


def test_a_card_may_give_one_mean_and_std_as_plain_numbers(tmp_path):
    (card := tmp_path / "card.yaml").write_text("preprocessing: {mean: 127.5, std: 128}")
    preprocessing = netkiln.load(shaped((1, 10)), card=card).card.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((127.5,), (128,))


def test_fractions_in_a_card_are_refused_too():
    card = Card(preprocessing=Preprocessing(mean=(0.5,), std=(0.5,)))
    with pytest.raises(UsageError, match="fractions"):
        netkiln.load(shaped((1, 10)), card=card)
    with pytest.raises(UsageError, match="fractions"):
        netkiln.compile(shaped((1, 10)).with_card(card), "reference").predict(photo(9, 9))


def test_inputs_that_do_not_fit_a_photo_are_refused():
    with pytest.raises(UsageError, match="takes 1 channel"):
        netkiln.load(shaped((1, 10), channels=1), preprocess="unit", channels="rgb")
    with pytest.raises(UnsupportedError, match="takes 1x6x64x96"):
        netkiln.load(shaped((1, 10), channels=6), preprocess="unit")


def test_a_card_that_only_letterboxes_keeps_darknets_scale():
    cfg = shared("models", "darknet", "yolo-fastest-1.1", "yolo-fastest-1.1.cfg")
    model = netkiln.load(cfg, card=Card(preprocessing=Preprocessing(resize="letterbox")))
    answer = netkiln.compile(model, "reference").predict(shared("data/coco/images/val2017/000000000785.jpg"))
    assert [box.label for box in answer.boxes] == ["person", "skis"]
