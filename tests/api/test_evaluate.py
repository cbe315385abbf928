import json

import numpy as np
import pytest

from netkiln.api.evaluate import evaluate
from netkiln.api.load import load
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import DataError, NetkilnWarning
from netkiln.model import Card, Preprocessing
from netkiln.ops.builder import GraphBuilder

from support import shared
from support.toys import color_classifier, color_segmenter, fixed_detector, painted, plain, save, stripes, voc_xml


def score(model, data, **options):
    return evaluate(ReferenceEngine(model), data, **options)


def color_folders(root, **folders):
    for folder, colors in folders.items():
        for number, color in enumerate(colors):
            save(root / folder.lstrip("_") / f"{number}.png", plain(color))
    return root


def test_classes_are_matched_by_name_and_not_by_folder_rank(tmp_path):
    result = score(color_classifier(), color_folders(tmp_path, Blue=["blue", "blue", "green"], red=["red"]))
    assert result.metrics == pytest.approx({"top1": 3 / 4, "top5": 1, "class_accuracy": (2 / 3 + 1) / 2})
    assert result.confusion.labels == ("Blue", "red", "(other)")
    assert result.confusion.matrix.tolist() == [[2, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert result.worst[0].image == str(tmp_path / "Blue" / "2.png")


def test_numbered_folders_are_matched_by_their_numbers(tmp_path):
    assert score(color_classifier(labels=()), color_folders(tmp_path, _2=["blue"], _0=["red"])).metrics["top1"] == 1


@pytest.mark.parametrize(
    ("labels", "folders", "cause"),
    [
        ((), ("blue", "green", "red"), "has no class names"),
        (("cat", "dog", "hen"), ("blue", "green", "red"), "no class in common"),
        ((), ("1", "2", "3"), "numbered 1 to 3"),
    ],
)
def test_classes_that_cannot_be_matched_are_refused(tmp_path, labels, folders, cause):
    with pytest.raises(DataError, match=cause):
        score(color_classifier(labels), color_folders(tmp_path, **{name: ["red"] for name in folders}))


def test_a_bad_image_is_skipped_and_named(tmp_path):
    save(color_folders(tmp_path, red=["red"], blue=["blue"]) / "red" / "bad.png", b"?")
    with pytest.warns(NetkilnWarning, match=r"bad\.png"):
        result = score(color_classifier(), tmp_path)
    assert (result.samples, result.skipped, result.metrics["top1"]) == (2, 1, 1)


def test_the_val_split_is_the_default(tmp_path):
    color_folders(tmp_path / "train", red=["blue"], blue=["red"])
    color_folders(tmp_path / "val", red=["red"], blue=["blue"])
    assert [score(color_classifier(), tmp_path, split=split).metrics["top1"] for split in (None, "all")] == [1, 0.5]


def test_masks_are_scored_from_one_confusion_matrix_without_the_void(tmp_path):
    save(tmp_path / "classes.txt", "blue\ngreen\nred\nunlabelled")
    for name, seen, truth in (("a", (0, 0, 1, 1), (2, 1, 1, 3)), ("b", (0, 0, 0, 2), (2, 2, 2, 2))):
        save(tmp_path / "images" / f"{name}.png", painted(stripes(*seen)))
        save(tmp_path / "masks" / f"{name}.png", stripes(*truth))
    result = score(color_segmenter(), tmp_path)
    assert {row.name: row.metrics["iou"] for row in result.classes} == {"blue": 0, "green": 1 / 2, "red": 4 / 6}
    expected = {"miou": (1 / 2 + 4 / 6) / 3, "pixel_accuracy": 5 / 7, "class_accuracy": (1 / 2 + 4 / 5) / 2}
    assert result.metrics == pytest.approx(expected)


def test_labels_may_merge_several_of_the_models_classes(tmp_path):
    save(tmp_path / "classes.txt", "road\ncar\nsky")
    save(tmp_path / "images" / "a.png", painted(stripes(0, 1, 2, 2)))
    save(tmp_path / "masks" / "a.png", stripes(1, 0, 1, 2))
    with pytest.warns(NetkilnWarning, match="not scored: sky"):
        assert score(color_segmenter(("car", "road", "car")), tmp_path).metrics["miou"] == 1


def box_set(root, *boxes):
    save(root / "a.png", plain("red", 32, 32))
    save(root / "a.xml", voc_xml(*boxes, size=(32, 32)))
    return root


def test_ap_follows_the_precision_envelope(tmp_path):
    found = [(0, 0.9, 0, 0, 8, 8), (0, 0.8, 10, 10, 18, 18), (0, 0.7, 20, 20, 28, 26.2), (0, 0.95, 20, 0, 28, 8)]
    truths = ("cat", 0, 0, 8, 8), ("cat", 20, 20, 28, 28), ("cat", 20, 0, 28, 8, 1)
    result = score(fixed_detector(found, ("cat",)), box_set(tmp_path, *truths))
    # Past the difficult box: a hit, a false box, and a hit at IoU 0.775. COCO samples 101 recalls at 10 IoUs.
    both, first_only = (51 + 50 * 2 / 3) / 101, 51 / 101
    expected = {"ap50": both, "ap": 0.6 * both + 0.4 * first_only, "darknet_map": (1 + 2 / 3) / 2, "precision": 2 / 3}
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected)
    assert result.confusion.matrix.tolist() == [[2, 0], [1, 0]]


def test_a_voc_model_is_scored_on_its_own_classes_under_cocos_names(tmp_path):
    save(tmp_path / "classes.txt", "zebra\ntv\ndining table\ncouch")
    model = fixed_detector([(0, 0.9, 0, 0, 8, 8), (2, 0.9, 9, 9, 18, 18)], ("tvmonitor", "sofa", "diningtable"))
    box_set(tmp_path, ("tv", 0, 0, 8, 8), ("dining table", 9, 9, 18, 18), ("zebra", 1, 20, 9, 30))
    with pytest.warns(NetkilnWarning, match="not scored: zebra"):
        metrics = score(model, tmp_path).metrics
    # Darknet counts the absent sofa as 0, and COCO leaves it out.
    assert (metrics["ap50"], metrics["darknet_map"]) == pytest.approx((1, 2 / 3))


def test_a_detector_that_finds_nothing_scores_0(tmp_path):
    assert score(fixed_detector([], ("cat",)), box_set(tmp_path, ("cat", 0, 0, 8, 8))).metrics["ap50"] == 0


def test_the_flags_that_the_search_prints_give_its_score(tmp_path, cli):
    # Class 0 is a first channel above 0, so only BGR about mid-grey tells these two apart.
    builder = GraphBuilder("sign")
    pooled = builder.op("GlobalAveragePool", builder.input("image", (1, 3, 8, 8)), name="pool")
    weight = np.array([[1, -1], [0, 0], [0, 0]], np.float32)
    scores = builder.op("Gemm", builder.op("Flatten", pooled, name="flat"), weight, name="scores")
    builder.finish([scores], Card()).save(tmp_path / "sign.onnx")
    data = color_folders(tmp_path / "data", _0=[(0, 0, 135)], _1=[(255, 0, 120)])
    command = "eval", tmp_path / "sign.onnx", "--data", data, "--engine", "reference"
    flags = "--channels bgr --mean 127.5 --std 127.5 --resize crop"
    assert f"Best preprocessing: {flags}" in cli(*command, "--find-preprocessing").out
    assert json.loads(cli(*command, *flags.split(), "--json").out)["metrics"]["top1"] == 1


@pytest.mark.slow
def test_mobilenet_reaches_its_reference_accuracy():
    folder = shared("models", "onnx", "mobilenet-v1-0.25-128")
    central = Preprocessing(mean=(127.5,), std=(127.5,), resize="crop", crop_fraction=0.875, interpolation="area")
    model = load(folder / "mobilenet_v1_0.25_128.onnx", labels=folder / "labels.txt", card=Card(preprocessing=central))
    metrics = evaluate(model, shared("data", "imagenet")).metrics
    assert (metrics["top1"], metrics["top5"]) == pytest.approx((0.462, 0.706), abs=2.5 / 500)


@pytest.mark.slow
def test_yolox_nano_reaches_its_reference_ap():
    folder = shared("models", "onnx", "yolox-nano")
    model = load(folder / "yolox_nano.onnx", preprocess="raw", channels="bgr", resize="letterbox")
    metrics = evaluate(model, shared("data", "coco")).metrics
    assert (metrics["ap50"], metrics["ap"]) == pytest.approx((0.508, 0.334), abs=0.01)
