"""How well boxes (centre x, centre y, width, height) agree, and which way Darknet moves one towards another."""

import math

import torch
from torch import Tensor

from netkiln.model.anchored import BoxLoss

_TINY = 1e-30
# Box pairs compared at a time, which bounds the memory that crowded images take.
_MOST_PAIRS = 2**21


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Broadcasts over all but the last axis. An empty box overlaps nothing."""
    common = _common_side(first, second, 0) * _common_side(first, second, 1)
    return common / (first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - common).clamp(min=_TINY)


def _common_side(first: Tensor, second: Tensor, axis: int) -> Tensor:
    one, other = first[..., axis + 2], second[..., axis + 2]
    reach = (one + other) / 2 - (first[..., axis] - second[..., axis]).abs()
    return torch.minimum(reach, torch.minimum(one, other)).clamp(min=0)


def best_overlap(boxes: Tensor, truths: Tensor) -> tuple[Tensor, Tensor]:
    """For images x boxes x 4 and images x truths x 4: each box's highest IoU in its image, and with which truth."""
    step = max(_MOST_PAIRS // (len(truths) * truths.shape[1]), 1)
    parts = [iou(part[:, :, None], truths[:, None]).max(dim=2) for part in boxes.split(step, dim=1)]
    return torch.cat([part.values for part in parts], 1), torch.cat([part.indices for part in parts], 1)


def shape_overlap(sizes: Tensor, anchors: Tensor, kind: BoxLoss = "iou") -> Tensor:
    """The agreement of (width, height) pairs that share one centre, where DIoU is IoU."""
    common = torch.minimum(sizes, anchors).prod(-1)
    union = (sizes.prod(-1) + anchors.prod(-1) - common).clamp(min=_TINY)
    overlap = common / union
    if kind == "giou":
        return overlap - 1 + union / torch.maximum(sizes, anchors).prod(-1)
    if kind == "ciou":
        _, unlikeness, weight = _aspect_terms(anchors, sizes, overlap)
        return overlap - weight * unlikeness
    return overlap


def box_direction(boxes: Tensor, truths: Tensor, kind: BoxLoss) -> Tensor:
    """Darknet's step in x, y, width and height for each row.

    It is the metric's gradient but for three things that its learning rates have come to rely on: the overlap's part
    for width and height is doubled, the enclosing box's part of DIoU has the opposite sign for x and y, and CIoU's
    aspect part lacks its division by the squared diagonal.
    """
    centre, size, true_centre, true_size = boxes[:, :2], boxes[:, 2:], truths[:, :2], truths[:, 2:]
    low, high = centre - size / 2, centre + size / 2
    true_low, true_high = true_centre - true_size / 2, true_centre + true_size / 2
    shared = (torch.minimum(high, true_high) - torch.maximum(low, true_low)).clamp(min=0)
    hull = torch.maximum(high, true_high) - torch.minimum(low, true_low)
    common = shared.prod(1, keepdim=True)
    union = size.prod(1, keepdim=True) + true_size.prod(1, keepdim=True) - common
    hull_area = hull.prod(1, keepdim=True)

    def outwards(inside: Tensor, outside: Tensor) -> Tensor:
        """The metric's gain as an edge moves outwards. An edge's length is the other axis's side."""
        common_gain = shared.flip(1) * inside * (common > 0)
        union_gain = size.flip(1) - common_gain
        gain = (common_gain - common / union * union_gain) / union
        if kind == "giou":
            gain = gain + (union_gain - union / hull_area * hull.flip(1) * outside) / hull_area
        return gain

    low_outside, high_outside = (low < true_low).to(boxes.dtype), (high > true_high).to(boxes.dtype)
    low_gain, high_gain = outwards(low > true_low, low_outside), outwards(high < true_high, high_outside)
    shift, growth = high_gain - low_gain, high_gain + low_gain
    if kind in ("diou", "ciou"):
        offset = true_centre - centre
        diagonal = hull.square().sum(1, keepdim=True)
        pull = offset.square().sum(1, keepdim=True) / diagonal * hull / diagonal
        shift = shift + 2 * offset / diagonal - 2 * pull * (high_outside - low_outside)
        growth = growth + pull * (high_outside + low_outside)
    if kind == "ciou":
        turn, _, weight = _aspect_terms(size, true_size, (common / union)[:, 0])
        growth = growth + (weight * turn * 8 / math.pi**2)[:, None] * torch.stack([size[:, 1], -size[:, 0]], 1)
    return torch.cat([shift, growth], 1)


def _aspect_terms(size: Tensor, true_size: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CIoU's angle between the two diagonals, its v and its alpha."""
    turn = torch.atan2(true_size[..., 0], true_size[..., 1]) - torch.atan2(size[..., 0], size[..., 1])
    unlikeness = 4 / math.pi**2 * turn.square()
    return turn, unlikeness, unlikeness / (1 - overlap + unlikeness + 1e-6)
