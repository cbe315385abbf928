"""Learning from a teacher, with labels and without."""

import json
import math

import numpy as np
import pytest
import torch

import netkiln
from netkiln import Recipe
from netkiln.errors import DataError, ModelError, UsageError
from netkiln.model import Card, Preprocessing
from netkiln.model.recipe import Optimizer
from netkiln.ops.builder import GraphBuilder
from netkiln.passes.size import FIXED_SIZE
from netkiln.training.labelling.imitation import SameProbabilities
from netkiln.training.labelling.logits import Logits

from support import toys
from support.lessons import assert_same_weights, class_set, classifier, segmenter

LABELS = tuple(toys.PRIMARIES)
STILL = Recipe(steps=1, batch=2, order="listed", optimizer=Optimizer(kind="sgd", rate=0))
COLOR = np.array([200.0, 100.0, 30.0])


def linear(weight, preprocessing=toys.UNIT, labels=LABELS, size=(16, 12), stride=1):
    """A segmenter whose logits are `weight` times the input's channels."""
    weight, builder = np.asarray(weight, np.float32), GraphBuilder("linear")
    image = builder.input("image", (1, weight.shape[1], size[1], size[0]))
    scores = builder.op("Conv", image, weight[..., None, None], name="scores", strides=[stride] * 2)
    return builder.finish([scores], Card(task="segment", labels=labels, preprocessing=preprocessing))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def divergence(own, theirs, temperature=2):
    p, q = softmax(theirs / temperature), softmax(own / temperature)
    return temperature**2 * (p * np.log(p / q)).sum()


@pytest.fixture
def flat(tmp_path):
    """Photos of one colour, all of whose pixels are labelled green."""
    toys.save(tmp_path / "flat" / "classes.txt", "\n".join(LABELS))
    for number in range(2):
        toys.save(tmp_path / "flat" / "train" / f"{number}.png", toys.plain(tuple(COLOR)))
        toys.save(tmp_path / "flat" / "trainannot" / f"{number}.png", np.ones((12, 16), np.uint8))
    return tmp_path / "flat"


def test_the_loss_is_a_weighted_mean_of_the_labels_and_the_divergence_at_the_temperature(flat, run):
    own, theirs, distill = np.diag([1, 2, 3]), np.diag([5, -4, 1]), {"weight": 0.7, "temperature": 3}
    result = netkiln.train(linear(own), flat, run, teacher=linear(theirs), recipe=STILL, distill=distill)
    own, theirs = own @ COLOR / 255, theirs @ COLOR / 255
    total = -math.log(softmax(own)[1]) + 0.7 * divergence(own, theirs, 3)
    assert result.history[0].loss == pytest.approx(total / 1.7, 1e-5)
    assert (result.plan.teacher, result.plan.labelled) == ("linear", True)


MEAN, STD, GREY = np.array([10, 60, 120]), np.array([50, 70, 90]), COLOR @ [0.299, 0.587, 0.114]
TEACHERS = {
    "scaled and reversed": (
        linear(np.eye(3), Preprocessing(channels="bgr", mean=MEAN.tolist(), std=STD.tolist())),
        (COLOR[::-1] - MEAN) / STD,
    ),
    "grey": (linear([[1], [2], [-1]], Preprocessing(channels="gray", std=100)), GREY / 100 * np.array([1, 2, -1])),
    "reordered, with one more": (
        linear([[0, 0, 4], [1, 1, 1], [4, 0, 0], [0, 4, 0]], labels=("Blue", "white", "Red", "Green")),
        4 * COLOR / 255,
    ),
    "unnamed, larger and coarser": (linear(4 * np.eye(3), labels=(), size=(32, 24), stride=4), 4 * COLOR / 255),
}


@pytest.mark.parametrize("kind", TEACHERS)
def test_a_teacher_sees_the_batch_in_its_own_terms_and_answers_in_the_students(kind, flat, run):
    (teacher, theirs), student = TEACHERS[kind], linear(np.eye(3), Preprocessing(mean=(90, 80, 70), std=(40, 50, 60)))
    own = (COLOR - (90, 80, 70)) / (40, 50, 60)
    loss = netkiln.train(student, flat, run, teacher=teacher, recipe=STILL).history[0].loss
    assert loss == pytest.approx((-math.log(softmax(own)[1]) + divergence(own, theirs)) / 2, 1e-5)


def test_imitating_decisions_has_a_gradient_where_imitating_scores_has_none():
    logits = Logits("scores", 3, None, False)
    imitation, scores = SameProbabilities(logits, logits, range(3), 2), torch.tensor([[1.0, 3, 0]], requires_grad=True)
    for hard, wanted in ((False, np.zeros(3)), (True, softmax(np.array([1, 3, 0])) - (0, 1, 0))):
        (gradient,) = torch.autograd.grad(imitation.loss([scores], [scores.detach()], (1, 1), hard=hard), scores)
        np.testing.assert_allclose(gradient[0], wanted, atol=1e-6)


def fixed():
    model = linear(np.eye(3))
    model.graph.metadata_props[FIXED_SIZE] = "true"
    return model


@pytest.mark.parametrize(
    ("teacher", "error", "words"),
    [
        (toys.color_classifier(), UsageError, "teacher colors is a classifier, and painter is a segmenter"),
        (linear(np.eye(3), labels=("red", "green", "sky")), UsageError, "lacks these classes of .*: blue"),
        (linear(np.eye(3), None), UsageError, "teacher linear does not say how its pixels are scaled"),
        (linear(np.eye(3), Preprocessing(std=4095)), UsageError, "takes rgb as stored"),
        (linear(np.full((3, 3), np.nan)), ModelError, "has NaN in layer scores"),
        (fixed(), UsageError, "cannot run at 8x8"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_the_folder_is_made(teacher, error, words, flat, run):
    with pytest.raises(error, match=words):
        netkiln.train(segmenter(), flat, run, teacher=teacher, augment={"crop": (8, 8)})
    assert not run.exists()


def test_the_estimate_of_memory_holds_the_teacher(flat):
    large = linear(np.eye(3), size=(640, 480))
    alone, taught = (netkiln.train(segmenter(), flat, teacher=one, dry_run=True).plan for one in (None, large))
    # Its input and its output, for each image.
    assert taught.memory.needed - alone.memory.needed > taught.batch * 2 * 3 * 640 * 480 * 4
    assert "The teacher sees each example at 640x480." in taught.notices


def test_photos_alone_teach_the_teachers_classes_and_the_score_is_called_agreement(cli, tmp_path, run):
    photos, labels = class_set(tmp_path / "photos"), ("fire", "grass", "sea")
    classifier(classes=5).save(student := tmp_path / "student.onnx")
    toys.color_classifier(labels, Preprocessing(std=32)).save(teacher := tmp_path / "teacher" / "best.onnx")
    outcome = cli(
        "train", student, "--images", photos, "--teacher", teacher.parent, "--steps", 20, "--rate", 0.1, "-o", run
    )
    for text in (outcome.out, (run / "report.html").read_text("utf-8")):
        assert "agreement with the teacher" in text and "not accuracy" in text
    assert "Agreement (Top-1) 1.000" in outcome.err and "has no images" not in outcome.err
    engine = netkiln.compile(netkiln.load(run / "best.onnx"), engine="torch")
    assert tuple(engine.predict(photos / name / "0.png").classes[0].label for name in LABELS) == labels


def test_agreement_is_the_usual_score_against_the_teachers_answers(cli, tmp_path, run):
    """The student takes blue for green. Of 12 columns, the teacher finds 2 red, 4 green and 6 blue."""
    toys.save(tmp_path / "photos" / "0.png", toys.painted(np.tile([0] * 2 + [1] * 4 + [2] * 6, (12, 1))))
    linear([[1, 0, 0], [0, 1, 1], [0, 0, 0]], size=(12, 12)).save(student := tmp_path / "student.onnx")
    linear(np.eye(3), size=(12, 12)).save(teacher := tmp_path / "teacher.onnx")
    flags = "--images", tmp_path / "photos", "--teacher", teacher, "--steps", 1, "--rate", 0, "--json"
    result = json.loads(cli("train", student, "-o", run, *flags).out)
    assert result["metrics"]["miou"] == pytest.approx((1 + 4 / 10 + 0) / 3) and result["plan"]["labelled"] is False


def test_a_damaged_photo_is_named_or_left_out(masks):
    toys.save(masks / "train" / "5.png", b"not a picture")
    options = {"images": masks / "train", "teacher": toys.color_segmenter(), "dry_run": True}
    with pytest.raises(DataError, match=r"5\.png"):
        netkiln.train(segmenter(), **options)
    (masks / "train" / "5.png").rename(masks / "train" / "0.png")
    assert [fault.file.name for fault in netkiln.train(segmenter(), skip_bad=True, **options).skipped] == ["0.png"]


def test_photos_need_a_teacher_and_no_data_beside_them(masks, run):
    with pytest.raises(UsageError, match="need a teacher"):
        netkiln.train(segmenter(), out=run, images=masks)
    with pytest.raises(UsageError, match="not both"):
        netkiln.train(segmenter(), masks, run, images=masks, teacher=toys.color_segmenter())


@pytest.mark.parametrize("labelled", [True, False])
def test_a_resumed_run_ends_with_the_same_bits(labelled, masks, tmp_path):
    recipe = Recipe(batch=4, validate_every=2).changed({"augment": {"flip": 0.5, "zoom": (0.8, 1.2)}})
    options = {"teacher": segmenter(labels=LABELS, dropout=0.5), "recipe": recipe}
    options |= {"data": masks} if labelled else {"images": masks / "train"}
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        result = netkiln.train(segmenter(dropout=0.2), out=tmp_path / folder, steps=steps, resume=True, **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert not any("teacher" in notice for notice in result.plan.notices)


def test_resuming_names_another_teacher_and_refuses_a_forgotten_one(flat, run):
    def train(**options):
        return netkiln.train(linear(np.eye(3)), out=run, recipe=STILL, resume=True, **options).plan.notices

    train(data=flat, teacher=linear(np.eye(3)))
    assert "The teacher is not the same as before." in train(data=flat, teacher=linear(2 * np.eye(3)))
    with pytest.raises(UsageError, match="was trained with a teacher"):
        train(data=flat)
    with pytest.raises(UsageError, match="was trained with labels"):
        train(images=flat / "train", teacher=linear(np.eye(3)))
    assert "distill.weight from 1 to 0" in train(data=flat, distill={"weight": 0})[-1]
