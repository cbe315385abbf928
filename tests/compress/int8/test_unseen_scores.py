"""A network that found nothing in its calibration images can still be sure of what it finds later."""

import numpy as np
import pytest

import netkiln
from netkiln.engines.integer import IntegerEngine
from netkiln.model import Card, Decoding
from netkiln.model.card import PoseCoding
from netkiln.tasks import task_of

from support.onnx_text import onnx_model
from support.toys import UNIT

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

IMAGE = (1, 3, 8, 8)
# Calibration shows red up to 0.1 alone, so logits stay under -3. White then gives 6, a score of 0.9975.
SURE = 1 / (1 + np.exp(-6))
CONSTANTS = {
    "red": np.float32([10, 0, 0]).reshape(1, 3, 1, 1),
    "low": [-4.0],
    "edges": np.full((4, 3, 1, 1), 0.1, np.float32),
    "yolo": np.float32([[0.1] * 3] * 4 + [[10, 0, 0]] * 2).reshape(6, 3, 1, 1),
    "starts": [0.0] * 4 + [-4.0] * 2,
    "rows": [1, 2, 3],
    "twice": [1.0, 1.0, 2.0, 2.0],
}
LOGITS, SPLIT = "Conv(x, red, low)", "Split<axis=1, num_outputs=6>"


def answer_to_white(body, card=None, outputs="y", **options):
    model = netkiln.load(onnx_model(IMAGE, body, outputs=outputs, **CONSTANTS))
    model = model.with_card(card.replace(preprocessing=UNIT)) if card else model
    dull = np.random.default_rng(0).random((16, *IMAGE), np.float32) * np.float32([0.1, 1, 1]).reshape(3, 1, 1)
    small = netkiln.quantize(model, "int8", list(dull), verify=False, **options)
    task = task_of(small)
    return task.decode(IntegerEngine(small)(np.ones(IMAGE, np.float32)), None, task.limits)


@pytest.fixture(params=[False, True], ids=["default", "integer_only"])
def options(request):
    return {"integer_only": request.param}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"l = {LOGITS}; y = Sigmoid(l)", SURE),
        (f'l = {LOGITS}; r = Resize<mode="linear">(l, , twice); y = Sigmoid(r)', SURE),
        (f"l = {LOGITS}; p = GlobalAveragePool(l); y = Sigmoid(p)", SURE),
        (f"l = Conv(x, yolo, starts); s = Sigmoid(l); a, b, c, d, e, f = {SPLIT}(s); y = Mul(e, f)", SURE**2),
    ],
    ids=["plain", "resized", "pooled", "times objectness"],
)
def test_a_sigmoid_in_the_graph(body, expected, options):
    (scores,) = answer_to_white(body, **options).outputs
    assert scores == pytest.approx(expected, abs=0.01)


def test_a_detector_with_a_map_of_logits(options):
    heads = {"outputs": (("box",), ("classes",)), "strides": (1,), "bins": 1}
    card = Card(task="detect", decoding=Decoding(layout="yolov8-heads", classes=1, **heads))
    answer = answer_to_white(f"y = Conv(x, edges); z = {LOGITS}", card, "y, z", **options)
    assert answer.boxes[0].score == pytest.approx(SURE, abs=0.01)


def test_a_detector_with_logits_beside_its_boxes(options):
    card = Card(task="detect", decoding=Decoding(layout="yolov5-heads", classes=1, strides=(1,), anchors=[[(2, 2)]]))
    answer = answer_to_white("y = Conv(x, yolo, starts)", card, **options)
    assert answer.boxes[0].score == pytest.approx(SURE**2, abs=0.01)


@pytest.mark.parametrize("body", [f"y = {LOGITS}", f'l = {LOGITS}; y = Resize<mode="linear">(l, , twice)'])
def test_a_segmenter_with_one_map(body, options):
    assert answer_to_white(body, Card(task="segment", labels=("flaw",)), **options).mask.all()


def test_a_classifier_with_one_logit(options):
    card = Card(task="classify", labels=("flaw",))
    answer = answer_to_white(f"l = {LOGITS}; y = GlobalAveragePool(l)", card, **options)
    assert answer.probabilities[1] == pytest.approx(SURE, abs=0.01)


def test_heatmaps_of_logits(options):
    answer = answer_to_white(f"y = {LOGITS}", Card(task="pose", scores="logits"), **options)
    assert answer.keypoints[0, 2] == pytest.approx(SURE, abs=0.01)


def test_coordinates_with_a_logit_each(options):
    card = Card(task="pose", scores="logits", pose=PoseCoding(fields=("x", "y", "score"), units="fractions"))
    body = "l = Conv(x, yolo, starts); p = GlobalAveragePool(l); y = Reshape(p, rows)"
    assert answer_to_white(body, card, **options).keypoints[1, 2] == pytest.approx(SURE, abs=0.01)
