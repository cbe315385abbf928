"""Trained models through the native engine, against the figures that other runtimes gave for them."""

import itertools

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.errors import NetkilnWarning
from netkiln.passes.integer import to_integer

from support import assert_close, shared
from support.tensorflow import layers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tf")]
SELFIE = "tflite/selfie-segmentation/selfiesegmentation_mlkit-256x256-2021_01_19-v1215.f16.tflite"


def photo(path):
    return cv2.imread(str(path))[..., ::-1]


def nchw(image):
    return np.moveaxis(image, 2, 0)[None].astype(np.float32)


def coco(folder, number, suffix):
    return photo(shared("data", "coco", folder, "val2017", f"{number}{suffix}"))


@pytest.mark.parametrize(
    ("name", "mean", "std", "expected"),
    [
        ("mobilenet-v1-0.25-128/mbnet128_0.25_f.tflite", 127.5, 127.5, (0.462, 0.706)),
        ("mobilenet-v1-0.25-128/mbnet128_0.25_q.tflite", 0, 255, (0.382, 0.648)),
        ("mobilenet-v1-0.5-160-uint8/mobilenet_v1_0.5_160_quant.tflite", 128, 128, (0.688, 0.878)),
    ],
)
def test_mobilenets(name, mean, std, expected):
    model = netkiln.load(shared("models", "tflite", name))
    assert not layers(model, "Transpose")
    if "_q" in name:
        integer = to_integer(model)
        assert len(layers(integer, "IntegerConv")) == 28
        assert [len(layers(integer, kind)) for kind in ("QuantizeLinear", "DequantizeLinear")] == [1, 1]
    engine, hits = netkiln.compile(model), []
    # One photo for each even class, in the classes' order.
    for rank, path in enumerate(sorted(shared("data", "imagenet", "images").glob("*/*"))):
        image = photo(path)
        top, left = ((side - 224) // 2 for side in image.shape[:2])
        image = cv2.resize(image[top : top + 224, left : left + 224], model.size, interpolation=cv2.INTER_AREA)
        scores = engine((nchw(image) - mean) / std)[0].ravel()[-1000:]
        hits.append(np.argsort(-scores, kind="stable")[:5] == 2 * rank)
    found = np.mean(hits, axis=0)
    assert (found[0], found.sum()) == pytest.approx(expected, abs=0.01)


def test_metadata_gives_the_card():
    folder = shared("models", "tflite", "mobilenet-v1-0.5-160-uint8")
    card = netkiln.load(folder / "mobilenet_v1_0.5_160_quant.tflite").card
    assert (card.preprocessing.mean, card.preprocessing.std) == ((127.5,), (127.5,))
    assert (len(card.labels), card.labels[0]) == (1001, "background")


def person_ious(model, std):
    """For each photo that a person covers a fifth of."""
    engine, ious = netkiln.compile(model), {}
    for path in shared("data", "coco", "person_masks", "val2017").iterdir():
        if (truth := photo(path)[..., 0] > 0).mean() >= 0.2:
            (output,) = engine(nchw(cv2.resize(coco("images", path.stem, ".jpg"), model.size)) / std)
            mask = cv2.resize(output.squeeze().astype(np.float32), truth.shape[::-1]) > 0.5
            ious[int(path.stem)] = np.sum(mask & truth) / np.sum(mask | truth)
    return np.mean(list(ious.values())), ious[8532]


def test_selfie_with_its_custom_operator():
    path = shared("models", SELFIE)
    model = netkiln.load(path)
    assert person_ious(model, 255) == pytest.approx((0.625, 0.943), abs=0.003)
    x = nchw(cv2.resize(coco("images", "000000008532", ".jpg"), model.size)) / 255
    oracle = cv2.dnn.readNetFromTFLite(str(path))
    oracle.setInput(x)
    assert_close(netkiln.compile(model, "reference")(x)[0].squeeze(), oracle.forward().squeeze(), 1e-3)


def test_deeplab_with_its_uint8_input():
    path = shared("models", "tensorflow", "deeplabv3-mnv2-portrait", "frozen_inference_graph.pb")
    model = netkiln.load(path, size=513, outputs=["SemanticPredictions"])
    assert person_ious(model, 1) == pytest.approx((0.492, 0.935), abs=0.003)


def test_face_mask_ssd():
    model = netkiln.load(shared("models", "tensorflow", "face-mask-ssd", "face_mask_detection.pb"))
    offsets, scores = netkiln.compile(model)(nchw(cv2.resize(coco("images", "000000000785", ".jpg"), model.size)) / 255)
    sizes = {33: (0.04, 0.056), 17: (0.08, 0.11), 9: (0.16, 0.22), 5: (0.32, 0.45), 3: (0.64, 0.72)}
    anchors = [
        ((column + 0.5) / side, (row + 0.5) / side, size * ratio**0.5, size / ratio**0.5)
        for side, (a, b) in sizes.items()
        for row, column in itertools.product(range(side), repeat=2)
        for size, ratio in ((a, 1), (b, 1), (a, 0.62), (a, 0.42))
    ]
    best, label = np.unravel_index(scores.argmax(), scores.shape[1:])
    anchor, offset = np.array(anchors[best]), offsets[0, best]
    centre, half = anchor[:2] + 0.1 * offset[:2] * anchor[2:], anchor[2:] * np.exp(0.2 * offset[2:]) / 2
    assert (label, scores.max()) == (1, pytest.approx(0.831, abs=0.002))
    assert np.ravel([centre - half, centre + half] * np.array([640, 425])) == pytest.approx([355, 67, 384, 95], abs=1)


def test_the_person_detector_of_tflite_micro():
    model = netkiln.load(shared("models", "tflite", "person-detect", "person_detect.tflite"))
    engine = netkiln.compile(model, engine="reference")

    def is_person(image):
        return engine.predict(image).classes[0].index

    # The portrait and the skier; then a bear and a stop sign.
    numbers = 8532, 785, 285, 724
    assert [is_person(coco("images", f"{number:012}", ".jpg")) for number in numbers] == [1, 1, 0, 0]


def test_yolov8_finds_the_skier_with_no_flags():
    model = netkiln.load(shared("models", "tflite", "yolov8n", "yolov8n_int8.tflite"))
    best = netkiln.compile(model, engine="reference").predict(coco("images", "000000000785", ".jpg")).boxes[0]
    assert (best.label, best.xyxy) == ("person", pytest.approx((281, 45, 503, 388), abs=3))


def test_rows_that_tie_in_a_top_k_are_no_fault_of_the_conversion():
    model = netkiln.load(shared("models", "tflite", "yolo26n", "yolo26n_int8.tflite"))
    x = nchw(cv2.resize(coco("images", "000000000785", ".jpg"), (640, 640))) / 255
    (rows,) = netkiln.compile(model, engine="reference")(x)
    assert rows[0, 0] == pytest.approx((0.434, 0.111, 0.781, 0.927, 0.94, 0), abs=0.02)


def test_unet_checkpoint_with_its_training_branches():
    with pytest.warns(NetkilnWarning, match="Softmax is taken as its output"):
        model = netkiln.load(shared("models", "tensorflow", "unet-nuclei-checkpoint", "model.ckpt.meta"))
    assert model.input_shapes == {"placeholders/data": (1, 1, 128, 128)}
    image, published = (
        cv2.imread(str(shared("data", "nuclei", name)), cv2.IMREAD_UNCHANGED).astype(np.float32)
        for name in ("105.png", "105_NucleiPM_1.png")
    )
    image = ((image - image.min()) / np.ptp(image) * 0.983 - 0.198082) / 0.162363

    def tiles(whole):
        return whole[:512, :512].reshape(4, 128, 4, 128).swapaxes(1, 2).reshape(16, 128, 128)

    found, truth = netkiln.compile(model)(tiles(image)[:, None])[0][..., 2], tiles(published) / 255
    iou = np.sum((found > 0.5) & (truth > 0.5)) / np.sum((found > 0.5) | (truth > 0.5))
    assert (np.corrcoef(found.ravel(), truth.ravel())[0, 1], iou) == pytest.approx((0.977, 0.889), abs=0.002)
