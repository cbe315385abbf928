"""Task-aligned assignment (Feng and others, 2021): a true box is learned by the cells that already predict it best."""

from dataclasses import dataclass

import torch
from torch import Tensor

from netkiln.training.detection.anchor_free.cells import Cells

# A cell's alignment with a truth is score ** _SCORE_POWER * IoU ** _OVERLAP_POWER.
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6
_CELLS_PER_TRUTH = 10
_TINY = 1e-9


@dataclass(frozen=True)
class Truths:
    """The true boxes of a batch, one row each."""

    images: Tensor
    labels: Tensor
    # In input pixels.
    corners: Tensor


@dataclass(frozen=True)
class Positives:
    """One row for each cell that is to learn a truth."""

    images: Tensor
    cells: Tensor
    labels: Tensor
    corners: Tensor
    # The score that it should give: its alignment, scaled so that a truth's best one gets that truth's best IoU.
    scores: Tensor


def assign(cells: Cells, truths: Truths, *, one_to_one: bool) -> Positives:
    """`one_to_one` gives each truth a single cell, so that the detector needs no NMS (Wang and others, 2024)."""
    with torch.no_grad():
        truth, cell = _inside(cells, truths.corners).nonzero(as_tuple=True)
        image = truths.images[truth]
        overlap = overlaps(cells.corners(image, cell), truths.corners[truth])[0]
        # As a logarithm, which cannot underflow. Among cells that overlap nothing, the score decides.
        score = cells.scores(image, cell, truths.labels[truth])
        alignment = _SCORE_POWER * (score + _TINY).log() + _OVERLAP_POWER * (overlap + _TINY).log()

        kept = _best(truth, alignment, _CELLS_PER_TRUTH)
        # A cell that several truths want goes to the one that its box overlaps most.
        kept = kept[_best((image * len(cells.centres) + cell)[kept], overlap[kept], 1)]
        kept = kept[_best(truth[kept], alignment[kept], 1)] if one_to_one else kept
        truth, overlap, alignment = truth[kept], overlap[kept], alignment[kept]
        scores = (alignment - _highest(truth, alignment)).exp() * _highest(truth, overlap)
        return Positives(image[kept], cell[kept], truths.labels[truth], truths.corners[truth], scores)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row: IoU, and the squared distance of the centres over that of the enclosing box's corners."""
    common = (torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])).clamp(min=0)
    areas = sum((box[:, 2:] - box[:, :2]).clamp(min=0).prod(1) for box in (first, second))
    hull = torch.maximum(first[:, 2:], second[:, 2:]) - torch.minimum(first[:, :2], second[:, :2])
    apart = (first - second).unflatten(1, (2, 2)).mean(1)
    return common.prod(1) / (areas - common.prod(1) + _TINY), apart.square().sum(1) / (hull.square().sum(1) + _TINY)


def _inside(cells: Cells, corners: Tensor) -> Tensor:
    """Truths x cells. A box narrower than the finest stride counts as that wide, so that it holds a cell's centre."""
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    reach = ((corners[:, 2:] - corners[:, :2]) / 2).clamp(min=cells.strides.min() / 2)
    across, down = ((cells.centres[:, axis] - centres[:, axis, None]).abs() <= reach[:, axis, None] for axis in (0, 1))
    return across & down


def _best(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """The places of the `count` highest values of each group."""
    order = values.argsort(descending=True, stable=True)
    ordered, places = groups[order].sort(stable=True)
    rank = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
    return order[places[rank < count]]


def _highest(groups: Tensor, values: Tensor) -> Tensor:
    """For each value, the highest of its group."""
    _, group = groups.unique(return_inverse=True)
    return values.scatter_reduce(0, group, values, "amax", include_self=False)[group]
