"""The loss of an anchor-free detector: its scores, its boxes' overlap, and the place of each edge."""

import torch
from torch import Tensor
from torch.nn import functional

from netkiln.training.detection.anchor_free.assignment import Positives, overlaps
from netkiln.training.detection.anchor_free.cells import Cells

# Beside the scores' loss, which weighs 1.
OVERLAP_WEIGHT, EDGE_WEIGHT = 5.0, 1.0


def cell_loss(cells: Cells, positives: Positives) -> Tensor:
    """Per unit of wanted score. A cell's box counts as much as the score that is wanted of it."""
    corners = cells.corners(positives.images, positives.cells)
    overlap, apart = overlaps(corners, positives.corners)
    # Distance IoU (Zheng and others, 2020), which also draws a box that overlaps nothing.
    boxes = OVERLAP_WEIGHT * (1 - overlap + apart) + EDGE_WEIGHT * _edge_losses(cells, positives, corners).mean(1)
    total = _score_loss(cells, positives) + (boxes * positives.scores).sum()
    # The last term is 0, or NaN if a box that no truth looks at is not finite.
    return total / positives.scores.sum().clamp(min=1) + 0 * cells.raw.detach().sum()


def _score_loss(cells: Cells, positives: Positives) -> Tensor:
    """With objectness, that learns how good a box is, and the classes learn only where there is one."""
    place, entropy = (positives.images, positives.cells), functional.binary_cross_entropy_with_logits
    if cells.objectness is None:
        wanted = torch.zeros_like(cells.classes).index_put_((*place, positives.labels), positives.scores)
        return entropy(cells.classes, wanted, reduction="sum")
    wanted = torch.zeros_like(cells.objectness).index_put_(place, positives.scores[:, None])
    classes = functional.one_hot(positives.labels, cells.classes.shape[2]).to(wanted)
    of_classes = entropy(cells.classes[place], classes, positives.scores[:, None], reduction="sum")
    return entropy(cells.objectness, wanted, reduction="sum") + of_classes


def _edge_losses(cells: Cells, positives: Positives, corners: Tensor) -> Tensor:
    """Positives x 4. Bins learn the two that lie around the true distance (Li and others, 2020)."""
    wanted = cells.distances(positives.corners, positives.cells)
    if cells.bins == 1:
        sides = (wanted[:, :2] + wanted[:, 2:]).clamp(min=1).repeat(1, 2)
        return (cells.distances(corners, positives.cells) - wanted).abs() / sides
    shares = (1 - (wanted.clamp(0, cells.bins - 1)[..., None] - torch.arange(cells.bins).to(wanted)).abs()).clamp(min=0)
    return -(shares * cells.raw[positives.images, positives.cells].unflatten(1, (4, -1)).log_softmax(2)).sum(2)
