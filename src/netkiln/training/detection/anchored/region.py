"""The step that Darknet takes at YOLOv2's [region] head. Where truths share a slot, the last one counts.

Darknet also draws every box weakly towards its anchor for the first 12,800 images. A new head here starts at its
anchors, and needs no such pull.
"""

import torch
from torch import Tensor

from netkiln.model.anchored import RegionHead
from netkiln.training.detection.anchored.overlap import best_overlap, iou, shape_overlap
from netkiln.training.detection.anchored.slots import Slots, growth, pick_among_equals


def region_deltas(output: Tensor, truths: Tensor, head: RegionHead) -> tuple[Tensor, Tensor]:
    """As `yolo_deltas`."""
    slots = Slots.of(output, len(head.anchors))
    table, grid = slots.table(output), slots.grid(output)
    cells, numbers = slots.places(table)
    anchors = table.new_tensor(head.anchors)[numbers] / grid
    offsets, objectness = table[:, :2].sigmoid(), table[:, 4].sigmoid()
    boxes = torch.cat([(cells + offsets) / grid, anchors * growth(table[:, 2:4])], 1)
    encoded = torch.cat([offsets, table[:, 2:4]], 1)
    slopes = torch.cat([offsets * (1 - offsets), torch.ones_like(offsets)], 1)
    objectness_slopes = objectness * (1 - objectness)

    deltas = torch.zeros_like(table)
    overlap = best_overlap(boxes.view(slots.images, -1, 4), truths[..., 1:])[0].flatten()
    deltas[:, 4] = -head.noobject_scale * objectness * objectness_slopes * (overlap <= head.thresh)

    image, truth = (truths[..., 3:] > 0).all(2).nonzero(as_tuple=True)
    rows = truths[image, truth]
    choices = slots.holding(image, torch.arange(slots.anchors, device=rows.device)[:, None], rows[:, 1:3]).T
    fits = shape_overlap(rows[:, None, 3:], anchors[choices] if head.bias_match else boxes[choices, 2:])
    chosen = choices.gather(1, fits.argmax(1, keepdim=True))[:, 0]
    rows = rows[pick_among_equals(chosen, "last")]

    wanted = torch.cat([rows[:, 1:3] * grid - cells[chosen], (rows[:, 3:] / anchors[chosen]).log()], 1)
    deltas[chosen, :4] = head.coord_scale * (wanted - encoded[chosen]) * slopes[chosen]
    sureness = iou(boxes[chosen], rows[:, 1:]) if head.rescore else 1
    deltas[chosen, 4] = head.object_scale * (sureness - objectness[chosen]) * objectness_slopes[chosen]
    scores = table[chosen, 5:].softmax(1) if head.softmax else table[chosen, 5:]
    deltas[chosen, 5:] = head.class_scale * (torch.zeros_like(scores).scatter_(1, rows[:, :1].long(), 1) - scores)
    return slots.output(deltas), deltas.square().sum()
