"""`quantize`, `eval`, `data` and `train` on detectors with masks, keypoints and rotated boxes."""

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.checking.agreement import AgreementTally
from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError, NetkilnWarning, UnsupportedError
from netkiln.quantizing import AccuracyGoal, quantize_and_judge
from netkiln.tasks.samples import Sample

from support.compiling import make_test
from support.detectors import block_photos, small_detector
from support.instances import SIDE, instance_detector
from support.toys import save

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

MEASURES = {"segment": "mask_iou", "pose": "oks", "obb": "rotated_iou"}
METRICS = {"segment": "mask_ap50", "pose": "keypoint_ap50", "obb": "rotated_ap50"}


def photos(count):
    tiles = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return list(tiles.repeat(SIDE // 8, axis=1).repeat(SIDE // 8, axis=2))


def as_input(rgb):
    return rgb.transpose(2, 0, 1)[None] / np.float32(255)


@pytest.fixture
def model(task, tmp_path):
    return netkiln.load(instance_detector(task, tmp_path / "net.onnx"))


def spoiled(task, outputs):
    """The same boxes and scores, with masks moved by a cell, keypoints by 2.5 pixels, or angles by 14 degrees."""
    first, *others = (output.copy() for output in outputs)
    first[:, 6::3] += {"segment": 0, "pose": 2.5, "obb": 0.25}[task]
    return [first, *(np.roll(other, 1, axis=3) for other in others)]


@pytest.mark.parametrize("task", MEASURES)
def test_slightly_spoiled_extras_fail_although_the_boxes_match(task, model):
    engine, tally = netkiln.compile(model, engine="reference"), AgreementTally(model, model, "int8")
    for rgb in photos(12):
        outputs = engine(as_input(rgb))
        tally.add(Sample("photo", (as_input(rgb),)), spoiled(task, outputs), outputs)
    agreement = tally.result()
    (measure,) = agreement.further
    assert agreement.value > agreement.threshold and agreement.scores_db > agreement.scores_threshold
    assert (measure.name, measure.passed, agreement.passed) == (MEASURES[task], False, False)


@pytest.mark.parametrize("task", MEASURES)
def test_a_sound_int8_model_passes(task, model):
    report = quantize_and_judge(model, "int8", list(map(as_input, photos(40))), AccuracyGoal())
    (measure,) = report.agreement.further
    assert (report.passed, measure.name) == (True, MEASURES[task]) and measure.value < 1


def row_of(box, task):
    left, top, right, bottom = np.clip(box.xyxy, 0, SIDE)
    values = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]) / SIDE
    if task == "pose":
        values = [*values, *(box.keypoints / (SIDE, SIDE, np.inf) + (0, 0, 2)).ravel()]
    elif task == "obb":
        values = box.corners.ravel() / SIDE
    elif task == "segment":
        large = box.mask.astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        parts = [part[:, 0] for part in cv2.findContours(large, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]]
        # One outline that goes round each part, and returns to its start in between.
        values = (np.concatenate([[*part, part[0], parts[0][0]] for part in parts]).ravel() + 0.5) / (8 * SIDE)
    return " ".join(map(str, [box.index, *values]))


def labelled_by(model, task, folder):
    """The model's own answers as YOLO text."""
    engine = netkiln.compile(model, engine="reference")
    for number, rgb in enumerate(photos(3)):
        save(folder / "images" / f"{number}.png", rgb)
        rows = [row_of(box, task) for box in engine.predict(rgb).boxes]
        save(folder / "labels" / f"{number}.txt", "\n".join(rows))
    return save(folder / "data.yaml", "train: images\nval: images\nnames: [cat, dog]")


@pytest.mark.parametrize("task", METRICS)
def test_a_model_scores_fully_on_its_own_answers(task, model, tmp_path):
    result = netkiln.evaluate(model, labelled_by(model, task, tmp_path), engine="reference")
    assert (result.headline, result.samples) == (METRICS[task], 3)
    assert result.metrics[result.headline] == pytest.approx(1) and "ap50" in result.metrics


@pytest.mark.parametrize("task", METRICS)
def test_on_plain_boxes_only_the_boxes_are_scored(task, model, tmp_path):
    with pytest.warns(NetkilnWarning, match="which are not scored"):
        result = netkiln.evaluate(model, labelled_by(model, "detect", tmp_path), engine="reference")
    assert result.headline == "ap50" and METRICS[task] not in result.metrics and result.metrics["ap50"] > 0.9


@pytest.mark.parametrize("task", ["pose"])
def test_another_count_of_keypoints_is_refused(model, tmp_path):
    data = labelled_by(model, "detect", tmp_path)
    save(data, data.read_text() + "\nkpt_shape: [5, 2]")
    with pytest.raises(DataError, match=r"has 5 keypoints, and net gives 17"):
        netkiln.evaluate(model, data, engine="reference")


@pytest.mark.parametrize("task", ["pose"])
def test_ultralytics_settings_count_a_boxs_second_class(model, tmp_path):
    data = labelled_by(model, "pose", tmp_path)
    for file in (tmp_path / "labels").iterdir():
        save(file, "\n".join(f"{1 - int(row[0])}{row[1:]}" for row in file.read_text().splitlines()))
    usual, theirs = (netkiln.evaluate(model, data, ultralytics=choice, engine="reference") for choice in (False, True))
    assert usual.metrics["ap50"] == 0 < 0.1 < theirs.metrics["ap50"]


@pytest.mark.parametrize("task", ["pose"])
def test_labels_may_be_a_data_yaml(model, tmp_path):
    names = save(tmp_path / "data.yaml", "path: elsewhere\nval: images\nnames:\n  0: no\n  1: yes")
    assert netkiln.load(tmp_path / "net.onnx", labels=names).card.labels == ("no", "yes")


@pytest.mark.parametrize("task", METRICS)
def test_training_is_refused(task, model, tmp_path):
    with pytest.raises(
        UnsupportedError, match=r"net gives (masks|17 keypoints|rotated boxes), which netkiln cannot train"
    ):
        netkiln.train(model, labelled_by(model, task, tmp_path), out=tmp_path / "run")


def test_plain_boxes_are_trained_on_outlines(tmp_path):
    data = block_photos(tmp_path / "blocks", count=2)
    boxes = [sample.read()[1].boxes for sample in open_dataset(data).samples]
    for file in data.glob("labels/*/*.txt"):
        rows = [(row[0], row[1:3] + row[3:] * [[-0.5, -0.5], [0.5, 0], [0, 0.5]]) for row in np.loadtxt(file)]
        save(file, "\n".join(" ".join(map(str, [index, *points.ravel()])) for index, points in rows))
    outlined = open_dataset(data)
    found = [box.xyxy for sample in outlined.samples for box in sample.read()[1].boxes]
    assert outlined.extras.masks and np.allclose(found, [box.xyxy for image in boxes for box in image])
    netkiln.train(small_detector(tmp_path), outlined, out=tmp_path / "run", steps=1, batch=2)
    assert netkiln.load(tmp_path / "run" / "best.onnx").card.labels == outlined.classes.names


@pytest.mark.slow
# The box around a random mask is not the model's own, so those labels are plain.
@pytest.mark.parametrize(("task", "labels"), [("segment", "detect"), ("obb", "obb")])
def test_the_generated_c_finds_the_models_own_answers(labels, model, tmp_path):
    data = labelled_by(model, labels, tmp_path / "data")
    built = netkiln.build(model, tmp_path / "c", data=data, test_vectors=3, target="portable")
    assert "recall 1.0000, precision 1.0000" in make_test(built.folder, "CFLAGS=-O0").stdout
