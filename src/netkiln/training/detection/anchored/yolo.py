"""The step that Darknet takes at a [yolo] or [Gaussian_yolo] head, for a whole batch at once.

Darknet writes its deltas (minus the gradient) by hand, straight onto the head's input, and they are not the gradient
of any one loss. They are computed here as it computes them, so that a cfg's learning rate keeps its meaning.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from netkiln.model.anchored import YoloHead
from netkiln.training.detection.anchored.overlap import best_overlap, box_direction, iou, shape_overlap
from netkiln.training.detection.anchored.slots import Slots, growth, pick_among_equals

# A box near a truth is spared only once it is this sure of some class.
_SOME_CLASS = 0.25
# Gaussian YOLO adds this to each deviation where it normalises the density.
_DEVIATION_FLOOR = 0.3


@dataclass(frozen=True)
class _Predictions:
    """One row for each slot."""

    # x and y in cells from the cell's corner, then width and height as the head encodes them.
    encoded: Tensor
    # In fractions of the image, as are the anchors.
    boxes: Tensor
    anchors: Tensor
    cells: Tensor
    # Empty but for a Gaussian head.
    deviations: Tensor
    objectness: Tensor
    classes: Tensor


@dataclass(frozen=True)
class _Positives:
    """One row for each pair of a slot and a truth that it must learn, in the order that Darknet meets them."""

    slots: Tensor
    boxes: Tensor
    classes: Tensor
    # From `counters_per_class`.
    weights: Tensor
    # The first rows are positive through `truth_thresh`, and this is their IoU.
    early_overlaps: Tensor


def yolo_deltas(output: Tensor, truths: Tensor, head: YoloHead, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The deltas, shaped like `output`, and the loss that Darknet prints, summed over the images.

    `truths` is images x boxes x (class, centre x, centre y, width, height) in fractions; empty boxes are padding.
    """
    slots = Slots.of(output, len(head.mask))
    table = slots.table(output)
    anchors = output.new_tensor(head.anchors) / output.new_tensor(size)
    predicted = _predictions(table, slots, head, anchors)
    overlap, nearest = best_overlap(predicted.boxes.view(slots.images, -1, 4), truths[..., 1:])
    positives = _positives(truths, slots, head, anchors, overlap, nearest)

    objectness = _objectness_deltas(predicted, positives, head, overlap.flatten())
    classes = _class_deltas(predicted, positives, head)
    rows = _box_deltas(predicted, positives, head, slots.grid(output))
    boxes = table.new_zeros(len(slots), rows.shape[1]).index_add_(0, positives.slots, rows)
    if head.iou_thresh < 1:
        boxes /= ((classes > 0).sum(1) * (objectness != 0)).clamp(min=1)[:, None]

    loss = objectness.square().sum() + classes.square().sum()
    if head.iou_loss == "mse":
        loss = loss + boxes.square().sum()
    elif len(rows):
        loss = loss + head.iou_normalizer * (1 - iou(predicted.boxes[positives.slots], positives.boxes)).mean()
    return slots.output(torch.cat([boxes, objectness[:, None], classes], 1)), loss


def _predictions(table: Tensor, slots: Slots, head: YoloHead, anchors: Tensor) -> _Predictions:
    fields = 8 if head.gaussian else 4
    box, deviations = (table[:, :8:2], table[:, 1:8:2]) if head.gaussian else (table[:, :4], table[:, :0])
    # With new_coords, the convolution before the head has applied the sigmoid.
    offsets, scores = (part if head.new_coords else part.sigmoid() for part in (box[:, :2], table[:, fields:]))
    offsets = (offsets - 0.5) * head.scale_x_y + 0.5
    cells, numbers = slots.places(table)
    own = anchors[list(head.mask)][numbers]
    sizes = own * (4 * box[:, 2:].square() if head.new_coords else growth(box[:, 2:]))
    return _Predictions(
        encoded=torch.cat([offsets, box[:, 2:]], 1),
        boxes=torch.cat([(cells + offsets) / slots.grid(table), sizes], 1),
        anchors=own,
        cells=cells,
        deviations=deviations.sigmoid(),
        objectness=scores[:, 0],
        classes=scores[:, 1:],
    )


def _positives(
    truths: Tensor, slots: Slots, head: YoloHead, anchors: Tensor, overlap: Tensor, nearest: Tensor
) -> _Positives:
    sizes = truths[..., None, 3:]
    # The best of all anchors, which may be another head's.
    taken = shape_overlap(sizes, anchors).argmax(2, keepdim=True) == torch.tensor(head.mask, device=truths.device)
    if head.iou_thresh < 1:
        taken |= shape_overlap(sizes, anchors[list(head.mask)], head.iou_thresh_kind) > head.iou_thresh
    image, truth, anchor = (taken & (sizes > 0).all(3)).nonzero(as_tuple=True)
    assigned = truths[image, truth]

    # Rounding can put the IoU of equal boxes above 1.
    early_image, early = (overlap.clamp(max=1) > max(head.truth_thresh, 0)).nonzero(as_tuple=True)
    rows = torch.cat([truths[early_image, nearest[early_image, early]], assigned])
    classes = rows[:, 0].long()
    counts = truths.new_tensor(head.counters_per_class)
    return _Positives(
        slots=torch.cat([early_image * overlap.shape[1] + early, slots.holding(image, anchor, assigned[:, 1:3])]),
        boxes=rows[:, 1:],
        classes=classes,
        weights=(counts.max() / counts[classes]).clamp(max=head.max_delta) if len(counts) else rows.new_ones(len(rows)),
        early_overlaps=overlap[early_image, early],
    )


def _objectness_deltas(predicted: _Predictions, positives: _Positives, head: YoloHead, overlap: Tensor) -> Tensor:
    objectness = predicted.objectness
    near = (overlap > head.ignore_thresh) & (predicted.classes.amax(1) > _SOME_CLASS)
    deltas = torch.where(near, overlap - objectness if head.objectness_smooth else 0.0, -objectness)

    count = len(positives.early_overlaps)
    early, slots = positives.slots[:count], positives.slots[count:]
    deltas[early] = (positives.early_overlaps.square() if head.objectness_smooth else 1) - objectness[early]
    wanted = positives.weights[count:] * (1 - objectness[slots])
    if head.objectness_smooth:
        deltas[slots] = torch.where(deltas[slots] == 0, wanted[pick_among_equals(slots, "first")], deltas[slots])
    else:
        deltas[slots] = wanted[pick_among_equals(slots, "last")]
    return head.obj_normalizer * deltas


def _class_deltas(predicted: _Predictions, positives: _Positives, head: YoloHead) -> Tensor:
    """A slot's first truth sets every class, and each later one only its own."""
    slots, classes, floor = positives.slots, positives.classes, head.label_smooth_eps / 2
    scores = predicted.classes[slots]
    own_scores = predicted.classes[slots, classes]
    first = pick_among_equals(slots, "first")
    is_first = first == torch.arange(len(first), device=first.device)
    others, own = floor - scores, positives.weights * (1 - floor - own_scores)
    if head.focal_loss:
        focus = (1 - own_scores) * (1 - own_scores - 2 * own_scores.xlogy(own_scores)) / 2
        others, own = -scores * focus[first, None], torch.where(is_first, focus * (1 - own_scores), own)
    elif head.counters_per_class:
        own = torch.where(is_first, own * head.cls_normalizer, own)
    if head.objectness_smooth:
        early = slice(len(positives.early_overlaps))
        own[early] = positives.weights[early] * (positives.early_overlaps.square() - own_scores[early])

    deltas = torch.zeros_like(predicted.classes)
    deltas[slots] = others
    deltas[slots, classes] = own[pick_among_equals(slots * deltas.shape[1] + classes, "last")]
    return deltas


def _box_deltas(predicted: _Predictions, positives: _Positives, head: YoloHead, grid: Tensor) -> Tensor:
    """One row for each positive."""
    slots, truths = positives.slots, positives.boxes
    encoded, ratios = predicted.encoded[slots], truths[:, 2:] / predicted.anchors[slots]
    sizes = ratios.sqrt() / 2 if head.new_coords else ratios.log()
    errors = torch.cat([truths[:, :2] * grid - predicted.cells[slots], sizes], 1) - encoded
    # Small boxes count up to twice.
    emphasis = 2 - truths[:, 2:].prod(1, keepdim=True)
    deltas = emphasis * errors
    if head.gaussian:
        deltas, deviation_deltas = _likelihood_deltas(errors, predicted.deviations[slots], emphasis)
    if head.iou_loss != "mse":
        deltas = box_direction(predicted.boxes[slots], truths, head.iou_loss)
        if not head.new_coords:
            deltas[:, 2:] *= growth(encoded[:, 2:])
    deltas = deltas * head.iou_normalizer * positives.weights[:, None]
    if head.gaussian:
        deltas = torch.stack([deltas, deviation_deltas * head.uc_normalizer], 2).flatten(1)
    elif head.iou_loss == "mse":
        return deltas
    return deltas.nan_to_num(0, 0, 0).clamp(-head.max_delta, head.max_delta)


def _likelihood_deltas(errors: Tensor, deviations: Tensor, emphasis: Tensor) -> tuple[Tensor, Tensor]:
    """For a Gaussian head's means and its deviations."""
    squares = (errors / deviations).square()
    density = (-squares / 2).exp() / (math.sqrt(2 * math.pi) * (deviations + _DEVIATION_FLOOR))
    weight = emphasis / 2 * density / (density + 1e-9)
    return weight * errors / deviations.square(), weight * (squares / deviations - 1 / (deviations + _DEVIATION_FLOOR))
