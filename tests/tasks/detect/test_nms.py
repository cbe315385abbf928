import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.tasks.base import Limits
from netkiln.tasks.detect.grids import BoxLayout
from netkiln.tasks.detect.nms import suppress

from support.heads import fixed_model, photo


def iou(first, second):
    width = max(min(first[2], second[2]) - max(first[0], second[0]), 0)
    height = max(min(first[3], second[3]) - max(first[1], second[1]), 0)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


@pytest.mark.parametrize(("count", "classes"), [(0, 1), (1, 1), (600, 1), (600, 7)])
def test_many_boxes_give_what_one_by_one_gives(count, classes):
    random = np.random.default_rng(count + classes)
    starts = random.uniform(0, 60, (count, 2))
    corners = np.hstack([starts, starts + random.uniform(15, 30, (count, 2))])
    # Rounded, so that there are ties, which the earlier box wins.
    scores, labels = random.random(count).round(2), random.integers(classes, size=count)
    boxes, expected = corners.tolist(), []
    for box in sorted(range(count), key=lambda box: -scores[box]):
        if not any(labels[box] == labels[other] and iou(boxes[box], boxes[other]) > 0.4 for other in expected):
            expected.append(box)
    layout = BoxLayout((), (96, 96), (), best_class_only=False, clip=False, nms_beta=None)
    assert suppress(layout, corners, scores, labels, Limits(0, 0.4, 1000)).tolist() == expected
    assert suppress(layout, corners, scores, labels, Limits(0, 0.4, 20)).tolist() == expected[:20]


def test_a_weak_box_is_found_behind_many_copies_of_a_strong_one():
    rows = [[20, 20, 10, 10, 0.9 - copy / 1000] for copy in range(100)] + [[60, 40, 10, 10, 0.3]]
    card = Card(decoding=Decoding(layout="yolov8", classes=1), preprocessing=Preprocessing())
    engine = ReferenceEngine(fixed_model([np.float32(rows).T[None]], card))
    assert [box.score for box in engine.predict(photo(96, 64), max_boxes=2).boxes] == pytest.approx([0.9, 0.3])
