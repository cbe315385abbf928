"""A detector learns from another."""

import math

import numpy as np
import pytest
import torch

import netkiln
from netkiln.errors import DataError, UsageError
from netkiln.passes.seed import SEEDED
from netkiln.tasks import task_of
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import logit
from netkiln.training.detection.anchor_free.cells import Channels, Coding, Heads, Level
from netkiln.training.detection.anchor_free.imitation import SameCells
from netkiln.training.detection.anchor_free.resizing import cell_heads
from netkiln.training.detection.anchored.imitation import SameSlots, _Candidates, _candidates
from netkiln.training.detection.imitation import imitation_loss

from support import toys
from support.cell_detectors import cell_detector
from support.detectors import block_photos, small_detector

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")


def candidate(corners, classes, objectness=None):
    scores = (None if values is None else torch.tensor([[[*map(logit, values)]]]) for values in (classes, objectness))
    return _Candidates(torch.tensor([[corners]], dtype=torch.float32), *scores)


def divergence(wanted, given):
    return sum(p * math.log(p / q) for p, q in ((wanted, given), (1 - wanted, 1 - given)) if p)


# They share 2 of the 6 pixels that they cover. Their centres are 1 apart, in a hull of 3 by 2.
FIRST, SECOND, BOX_LOSS = (0, 0, 2, 2), (1, 0, 3, 2), 1 - 2 / 6 + 1 / 13


def test_classes_and_boxes_count_as_far_as_the_teacher_sees_an_object():
    own, theirs = candidate(FIRST, (0.3, 0.6), [0.4]), candidate(SECOND, (0.1, 0.9), [0.8])
    wanted = divergence(0.8, 0.4) + 0.8 * (divergence(0.1, 0.3) + divergence(0.9, 0.6) + 5 * BOX_LOSS)
    assert [*map(float, imitation_loss(own, theirs, (0, 1), 5, hard=False))] == pytest.approx([wanted, 0.8], 1e-5)
    decided = -math.log(0.4 * 0.7 * 0.6) + 5 * BOX_LOSS
    assert float(imitation_loss(own, theirs, (0, 1), 5, hard=True)[0]) == pytest.approx(decided, 1e-5)


def test_an_object_of_a_class_that_the_student_lacks_is_background():
    own, theirs, sure = candidate(FIRST, [0.3], [0.4]), candidate(SECOND, (0.009, 0.9), [0.8]), 0.008
    assert float(imitation_loss(own, theirs, [0], 1, hard=False)[0]) == pytest.approx(divergence(sure, 0.4), 1e-5)


def test_without_objectness_every_class_score_counts_and_the_best_weighs_the_box():
    own, theirs = candidate(FIRST, (0.3, 0.6)), candidate(SECOND, (0.9, 0.1))
    wanted = divergence(0.1, 0.3) + divergence(0.9, 0.6) + 0.9 * BOX_LOSS
    assert float(imitation_loss(own, theirs, (1, 0), 1, hard=False)[0]) == pytest.approx(wanted, 1e-5)


def test_scores_with_and_without_an_objectness_agree_where_their_products_do():
    apart, joined = candidate(FIRST, (0.25, 0.999999), [0.8]), candidate(FIRST, (0.2, 0.8))
    for own, theirs in ((apart, joined), (joined, apart)):
        assert float(imitation_loss(own, theirs, (0, 1), 1, hard=False)[0]) == pytest.approx(0, abs=1e-4)


def test_the_bins_of_a_sure_cell_are_imitated_too():
    """Both give the same box, from 1 stride each way, but the teacher's bins are less sure of that."""
    level = Level(8, Channels(0, slice(0, 12)), Channels(0, slice(12, 13)), None)
    imitation = SameCells(cell_heads(model := cell_detector("yolov8", ("cat",))), model, [0], one_to_one=False)
    imitation._own = imitation._theirs = Heads(("map",), (level,), Coding("distances", 0.5))
    own, theirs = (
        [torch.tensor([*np.log(bins * 4), logit(0.5)]).reshape(1, 13, 1, 1)] for bins in ([1, 8, 1], [1, 2, 1])
    )
    wanted = 0.5 * (0.5 * math.log(0.25 / 0.1) + 0.5 * math.log(0.5 / 0.8))
    assert float(imitation.loss(own, theirs, (8, 8), hard=False)) == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    ("student", "teacher", "words"),
    [
        ("end-to-end", "yolov8", "has no NMS"),
        ("yolox", None, "from each cell"),
        (None, "yolox", "not Darknet's"),
    ],
)
def test_another_kind_of_detector_is_refused(student, teacher, words, tmp_path):
    darknet = netkiln.load(small_detector(tmp_path, classes=3), random_weights=True)
    del darknet.graph.metadata_props[SEEDED]
    student, teacher = (cell_detector(one, tuple(toys.PRIMARIES)) if one else darknet for one in (student, teacher))
    with pytest.raises(UsageError, match=words):
        netkiln.train(student, block_photos(tmp_path / "blocks", 2), teacher=teacher, dry_run=True)


@pytest.mark.parametrize("head", ["", "scale_x_y=2 new_coords=1"])
def test_a_darknet_heads_best_candidate_is_the_decoders_best_box(head, tmp_path):
    model, random = netkiln.load(small_detector(tmp_path, head=head), random_weights=True), np.random.default_rng(0)
    outputs = [random.random(shape, np.float32) for shape in model.output_shapes.values()]
    (box,) = task_of(model).decode(outputs, None, Limits(max_boxes=1)).boxes
    found = _candidates(model, [*map(torch.from_numpy, outputs)], (64, 64))
    scores = (found.objectness.sigmoid() * found.classes.sigmoid())[0]
    place, index = divmod(int(scores.argmax()), 2)
    assert (index, float(scores.max())) == (box.index, pytest.approx(box.score, 1e-5))
    assert found.boxes[0, place].tolist() == pytest.approx(box.xyxy, abs=1e-3)


def test_a_teacher_with_other_grids_is_refused(tmp_path):
    student = netkiln.load(small_detector(tmp_path), random_weights=True)
    (cfg := small_detector(tmp_path)).write_text(cfg.read_text().replace("stride=2", "stride=1", 1))
    with pytest.raises(UsageError, match="has 2 anchors on 8x8 cells and 2 anchors on 16x16 cells"):
        SameSlots(student, netkiln.load(cfg, random_weights=True), (0, 1))


@pytest.mark.slow
def test_one_anchor_free_family_learns_the_blocks_from_another_alone(tmp_path):
    blocks = block_photos(tmp_path / "blocks")
    still = {"flip": 0, "zoom": (1, 1), "mosaic": 0, "hue": 0, "saturation": 1, "exposure": 1}
    options = {"steps": 200, "batch": 8, "layers": (), "freeze": [], "optimizer": {"rate": 0.01}}
    options |= {"augment": still, "validate_every": 1000, "threads": 1}
    teacher = netkiln.train(cell_detector("yolov8", ("cat",)), blocks, tmp_path / "teacher", **options).best
    student, photos = cell_detector("picodet", ("cat",)), blocks / "images" / "train"
    result = netkiln.train(student, out=tmp_path / "run", images=photos, teacher=teacher, **options)
    assert netkiln.evaluate(netkiln.load(result.best), blocks, engine="torch").metrics["ap50"] > 0.8


@pytest.mark.slow
def test_a_detector_with_other_anchors_learns_the_blocks_from_a_teacher_alone(tmp_path):
    blocks, still = block_photos(tmp_path / "blocks"), {"flip": 0, "jitter": 0}
    options = {"steps": 150, "batch": 8, "augment": still, "optimizer": {"kind": "adamw", "rate": 0.01}, "threads": 1}
    teacher = netkiln.train(small_detector(tmp_path, classes=3), blocks, tmp_path / "teacher", **options).best
    student = small_detector(tmp_path, head="anchors=10,10,12,18,26,20,30,30", name="student.cfg")
    result = netkiln.train(
        student, out=tmp_path / "run", images=blocks / "images" / "train", teacher=teacher, **options
    )
    assert result.plan.labels == tuple(toys.PRIMARIES) and result.metrics["ap50"] > 0.8
    assert netkiln.evaluate(netkiln.load(result.best), blocks, engine="torch").metrics["ap50"] > 0.8

    toys.save(tmp_path / "empty" / "0.png", toys.plain((110, 110, 110), 80, 64))
    with pytest.raises(DataError, match="finds nothing"):
        netkiln.train(student, images=tmp_path / "empty", teacher=teacher, dry_run=True)
