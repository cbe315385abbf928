"""The loss's gradient against Darknet's deltas: cases worked out by hand, and its rules followed one box at a time."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from netkiln.model.anchored import RegionHead, YoloHead
from netkiln.training.detection.anchored.objective import detection_loss

SIZE = (64, 48)
ANCHORS = ((6, 8), (16, 12), (20, 30), (44, 36))
HEAD = YoloHead(anchors=ANCHORS, mask=(1, 2, 3))
CLASSES, ROWS, COLUMNS = 3, 3, 4


def deltas_of(raw, truths, head, size=SIZE):
    """`raw` is images x anchors x fields x rows x columns."""
    output = torch.tensor(raw, requires_grad=True)
    loss = detection_loss([output.flatten(1, 2)], torch.tensor(truths), [head], size)
    loss.backward()
    return -output.grad.numpy() * len(raw), loss.item()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def edges(box):
    x, y, w, h = box
    return np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2])


def overlap(a, b, generalized=False):
    common = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common
    hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    return common / union - generalized * (hull - union) / hull


def slope(function, point):
    return np.array([(function(point + step) - function(point - step)) / 2e-7 for step in np.eye(4) * 1e-7])


def metric_step(box, truth, kind):
    left, top, right, bottom = slope(lambda at: overlap(at, edges(truth), kind == "giou"), edges(box))
    step = np.array([left + right, top + bottom, right - left, bottom - top])
    if kind in ("diou", "ciou"):

        def distance(at):
            return np.sum((at[:2] - truth[:2]) ** 2)

        def diagonal(at):
            return np.sum((np.maximum(edges(at), edges(truth))[2:] - np.minimum(edges(at), edges(truth))[:2]) ** 2)

        step -= slope(distance, box) / diagonal(box)
        step += slope(diagonal, box) * distance(box) / diagonal(box) ** 2 * [-1, -1, 1, 1]
    if kind == "ciou":
        turn = math.atan(truth[2] / truth[3]) - math.atan(box[2] / box[3])
        v = 4 * turn**2 / math.pi**2
        alpha = v / (1 - overlap(edges(box), edges(truth)) + v + 1e-6)
        step[2:] += alpha * 8 * turn / math.pi**2 * np.array([box[3], -box[2]])
    return step


def one_box_at_a_time(raw, truths, head):
    """The deltas of one image."""
    out = raw.copy() if head.new_coords else sigmoid(raw)
    out[:, 2:4] = raw[:, 2:4]
    out[:, :2] = out[:, :2] * head.scale_x_y - (head.scale_x_y - 1) / 2
    delta, anchors = np.zeros_like(raw), np.array(head.anchors) / SIZE
    truths = [truth for truth in truths if truth[3] > 0]
    counts = np.array(head.counters_per_class or [1] * CLASSES)

    def box_at(a, row, column):
        x, y, w, h = out[a, :4, row, column]
        size = 4 * np.array([w, h]) ** 2 if head.new_coords else np.exp([w, h])
        return np.array([(column + x) / COLUMNS, (row + y) / ROWS, *(size * anchors[head.mask[a]])])

    def learn(a, row, column, truth):
        here, got = delta[a, :, row, column], out[a, :, row, column]
        label, box, weight = int(truth[0]), truth[1:], counts.max() / counts[int(truth[0])]
        if head.iou_loss == "mse":
            ratio = box[2:] / anchors[head.mask[a]]
            size = np.sqrt(ratio / 4) if head.new_coords else np.log(ratio)
            wanted = np.array([box[0] * COLUMNS - column, box[1] * ROWS - row, *size])
            here[:4] += (2 - box[2] * box[3]) * (wanted - got[:4]) * head.iou_normalizer * weight
        else:
            step = metric_step(box_at(a, row, column), box, head.iou_loss) * head.iou_normalizer * weight
            step[2:] *= 1 if head.new_coords else np.exp(got[2:4])
            here[:4] += step.clip(-head.max_delta, head.max_delta)
        target = np.eye(CLASSES)[label] * (1 - head.label_smooth_eps) + head.label_smooth_eps / 2
        if here[5 + label]:
            here[5 + label] = (target - got[5:])[label] * weight
        elif head.focal_loss:
            p = got[5 + label]
            here[5:] = (target - got[5:]) * -0.5 * (1 - p) * (2 * p * math.log(p) + p - 1)
        else:
            here[5:] = target - got[5:]
            here[5 + label] *= weight * head.cls_normalizer if head.counters_per_class else 1
        return weight

    for a, row, column in np.ndindex(len(head.mask), ROWS, COLUMNS):
        overlaps = [overlap(edges(box_at(a, row, column)), edges(truth[1:])) for truth in truths]
        best, objectness, wanted = max(overlaps, default=0), out[a, 4, row, column], 0
        if best > head.ignore_thresh and out[a, 5:, row, column].max() > 0.25:
            wanted = best if head.objectness_smooth else objectness
        if best > head.truth_thresh:
            wanted = 1
            learn(a, row, column, truths[np.argmax(overlaps)])
        delta[a, 4, row, column] = head.obj_normalizer * (wanted - objectness)
    for truth in truths:
        fits = [overlap(edges([0, 0, *truth[3:]]), edges([0, 0, *anchor])) for anchor in anchors]
        row, column = int(truth[2] * ROWS), int(truth[1] * COLUMNS)
        for a, number in enumerate(head.mask):
            if number == np.argmax(fits) or fits[number] > head.iou_thresh:
                weight = learn(a, row, column, truth)
                if not head.objectness_smooth or delta[a, 4, row, column] == 0:
                    delta[a, 4, row, column] = weight * head.obj_normalizer * (1 - out[a, 4, row, column])
    if head.iou_thresh < 1:
        delta[:, :4] /= np.maximum((delta[:, 5:] > 0).sum(1, keepdims=True), 1)
    return delta


def crowded_batch(head):
    """Three images: 14 boxes, of which many share a slot; 3 boxes; none."""
    random = np.random.default_rng(0)
    raw = random.normal(0, 0.7, (3, len(head.mask), 5 + CLASSES, ROWS, COLUMNS))
    raw[:, :, 5:] -= 1.2
    labels, centres = random.integers(CLASSES, size=(3, 14, 1)), random.uniform(0.3, 0.7, (3, 14, 2))
    truths = np.concatenate([labels, centres, random.uniform(0.05, 0.7, (3, 14, 2))], axis=2)
    truths[1, 3:] = truths[2] = 0
    return sigmoid(raw) if head.new_coords else raw, truths


@pytest.mark.parametrize("iou_loss", ["mse", "iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"iou_thresh": 0.213, "iou_normalizer": 0.07, "scale_x_y": 1.2, "cls_normalizer": 0.5, "ignore_thresh": 0.3},
        {"new_coords": True, "scale_x_y": 2, "objectness_smooth": True, "obj_normalizer": 4, "max_delta": 0.5},
        {"label_smooth_eps": 0.1, "counters_per_class": (10, 40, 20), "cls_normalizer": 0.5, "iou_thresh": 0.4},
        {"truth_thresh": 0.45, "focal_loss": True},
    ],
    ids=["v3", "v4", "csp", "weighted", "truth_thresh"],
)
def test_the_gradient_is_darknets_delta(keys, iou_loss):
    head = dataclasses.replace(HEAD, iou_loss=iou_loss, **keys)
    raw, truths = crowded_batch(head)
    expected = np.stack([one_box_at_a_time(*image, head) for image in zip(raw, truths, strict=True)])
    assert np.count_nonzero(expected[:, :, 2]) > 5
    np.testing.assert_allclose(deltas_of(raw, truths, head)[0], expected, atol=1e-6)


def test_squared_error_by_hand():
    # All outputs are 0, so each sigmoid is 0.5. The 32x36 box is nearest the 44x36 anchor; it is in row 1, column 2.
    deltas, loss = deltas_of(np.zeros((1, 3, 8, 3, 4)), [[[1, 0.5625, 0.5, 0.5, 0.75]]], HEAD)
    box = 0.75 * (2 - 0.375) * np.array([0.25 - 0.5, 0, math.log(32 / 44), 0])
    np.testing.assert_allclose(deltas[0, 2, :, 1, 2], [*box, 0.5, -0.5, 0.5, -0.5], atol=1e-7)
    # In that cell the 16x12 anchor is background. The 20x30 one has IoU 600 / 1152, over ignore_thresh.
    assert deltas[0, :2, 4, 1, 2].tolist() == [-0.5, 0]
    assert loss == pytest.approx((deltas**2).sum())


def test_iou_by_hand():
    # The 0.5 x 0.5 prediction lies inside a truth of 0.8 x 0.8. Each edge gains 0.5 / 0.64 by moving outwards.
    head = YoloHead(anchors=((32, 24),), mask=(0,), iou_loss="iou", iou_normalizer=0.07)
    deltas, loss = deltas_of(np.zeros((1, 1, 6, 1, 1)), [[[0, 0.5, 0.5, 0.8, 0.8]]], head)
    np.testing.assert_allclose(deltas.ravel(), [0, 0, 0.07 / 0.64, 0.07 / 0.64, 0.5, 0.5], atol=1e-7)
    assert loss == pytest.approx(0.25 + 0.25 + 0.07 * (1 - 0.25 / 0.64))


def test_a_gaussian_head_by_hand():
    # Deviations are 0.5. The errors are 0.1 in x and ln 1.2 in width; the emphasis is 2 - 0.3.
    head = YoloHead(anchors=((32, 24),), mask=(0,), gaussian=True, iou_normalizer=1, uc_normalizer=2)
    deltas, _ = deltas_of(np.zeros((1, 1, 10, 1, 1)), [[[0, 0.6, 0.5, 0.6, 0.5]]], head)
    errors = np.array([0.1, 0, math.log(1.2), 0])
    np.testing.assert_allclose(deltas.ravel()[:8:2], 0.85 * errors / 0.25, atol=1e-6)
    np.testing.assert_allclose(deltas.ravel()[1:8:2], 2 * 0.85 * (errors**2 / 0.125 - 1 / 0.8), atol=1e-6)


def test_a_region_head_by_hand():
    head = RegionHead(anchors=((0.3, 0.3), (1, 1)), softmax=True, bias_match=True, rescore=True, object_scale=5)
    raw = np.zeros((1, 2, 7, 2, 2))
    raw[0, 0, 2] = 1
    truths = [[[0, 0.7, 0.3, 0.5, 0.4], [1, 0.75, 0.2, 0.5, 0.4]]]
    deltas, _ = deltas_of(raw, truths, head)
    # The second truth replaces the first. The prediction, 0.5 x 0.5 at (0.75, 0.25), holds it: IoU 0.8.
    expected = [0, -0.1 * 0.25, 0, math.log(0.8), 5 * (0.8 - 0.5) * 0.25, -0.5, 0.5]
    np.testing.assert_allclose(deltas[0, 1, :, 0, 1], expected, atol=1e-7)
    np.testing.assert_allclose(deltas[0, 0, :, 1, 0], [0, 0, 0, 0, -0.125, 0, 0])


@pytest.mark.parametrize(
    "head",
    [
        HEAD,
        dataclasses.replace(HEAD, iou_loss="ciou", iou_thresh=0.2),
        dataclasses.replace(HEAD, iou_loss="giou", new_coords=True),
        dataclasses.replace(HEAD, gaussian=True),
        RegionHead(ANCHORS[:3], softmax=True),
    ],
)
@pytest.mark.parametrize("boxes", ["none", "empty", "tiny", "corner"])
@pytest.mark.parametrize("spread", [0, 200])
def test_odd_boxes_and_wild_outputs_give_finite_numbers(head, boxes, spread):
    random = np.random.default_rng(0)
    tiny = np.concatenate([np.zeros((700, 1)), random.random((700, 2)), np.full((700, 2), 1e-4)], axis=1)
    rows = {"none": np.zeros((0, 5)), "empty": [[1, 0.5, 0.5, 0, 0.3]], "tiny": tiny, "corner": [[1, 1, 1, 0.1, 0.1]]}
    raw = random.normal(0, spread, (1, 3, 12, 3, 4)).astype(np.float32)
    deltas, loss = deltas_of(raw, np.array([rows[boxes]], np.float32), head)
    assert math.isfinite(loss)
    assert np.isfinite(deltas).all()
    if boxes in ("none", "empty"):
        assert not deltas[:, :, :4].any()


def test_a_nan_that_no_truth_looks_at_still_shows_in_the_loss():
    raw = np.zeros((1, 3, 8, 3, 4))
    raw[0, 0, 2, 0, 0] = math.nan
    assert math.isnan(deltas_of(raw, np.zeros((1, 0, 5)), HEAD)[1])
