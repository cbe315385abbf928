"""Assignment and loss, against plain loops and arithmetic."""

import math

import pytest
import torch

from netkiln.training.detection.anchor_free.assignment import Truths, assign
from netkiln.training.detection.anchor_free.cells import Channels, Coding, Heads, Level
from netkiln.training.detection.anchor_free.losses import cell_loss


def cells_of(boxes, classes, kind="distances", objectness=None):
    """One level of stride 8."""
    whole, maps = slice(None), [boxes, classes, objectness]
    level = Level(8, Channels(0, whole), Channels(1, whole), None if objectness is None else Channels(2, whole))
    return Heads((), (level,), Coding(kind, 0.5 if kind == "distances" else 0)).read(maps)


def truths_of(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Truths(table[:, 0].long(), table[:, 1].long(), table[:, 2:])


def iou(a, b):
    common = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("one_to_one", [False, True])
def test_each_truth_takes_its_best_aligned_cells(seed, one_to_one):
    torch.manual_seed(seed)
    edges, logits = 0.5 + 2 * torch.rand(2, 4, 6, 8), torch.randn(2, 2, 6, 8)
    rows = [(0, 0, 2, 3, 41, 38), (0, 1, 10, 6, 50, 42), (1, 1, 9, 9, 31, 23), (1, 0, 1, 1, 63, 47)]
    wanted = {}
    for number, (image, label, *truth) in enumerate(rows):
        found = []
        for y, x in ((y, x) for y in range(6) for x in range(8)):
            left, top, right, bottom = (8 * edges[image, :, y, x]).tolist()
            across, down = 8 * x + 4, 8 * y + 4
            if truth[0] < across < truth[2] and truth[1] < down < truth[3]:
                overlap = iou((across - left, down - top, across + right, down + bottom), truth)
                found.append((float(logits[image, label, y, x].sigmoid()) ** 0.5 * overlap**6, overlap, 8 * y + x))
        for alignment, overlap, cell in sorted(found)[-10:]:
            wanted[image, cell] = max(wanted.get((image, cell), (0,)), (overlap, alignment, number))
    expected = {}
    for number, (_, label, *_) in enumerate(rows):
        own = sorted((alignment, overlap, key) for key, (overlap, alignment, n) in wanted.items() if n == number)
        own = own[-1:] if one_to_one else own
        expected |= {(*key, label): a / own[-1][0] * max(o for _, o, _ in own) for a, _, key in own}
    found = assign(cells_of(edges, logits), truths_of(*rows), one_to_one=one_to_one)
    keys = zip(found.images.tolist(), found.cells.tolist(), found.labels.tolist(), strict=True)
    assert dict(zip(keys, found.scores.tolist(), strict=True)) == pytest.approx(expected, rel=1e-4)


def test_a_box_between_the_cells_centres_is_still_learned():
    cells = cells_of(torch.ones(1, 4, 4, 4), torch.zeros(1, 1, 4, 4))
    assert assign(cells, truths_of((0, 0, 13, 21, 16, 24)), one_to_one=False).cells.tolist() == [2 * 4 + 1]


def loss_of(cells, *rows):
    return float(cell_loss(cells, assign(cells, truths_of(*rows), one_to_one=False)))


def test_the_loss_of_one_cell_with_bins():
    """Even bins of 0, 1 and 2 give a box from -4 to 12 each way. The truth is its left half and 2 pixels more."""
    cells = cells_of(torch.zeros(1, 12, 1, 1), torch.full((1, 2, 1, 1), math.log(1 / 3)))
    overlap, apart = 10 / 16, 3**2 / (2 * 16**2)
    scores = -overlap * math.log(1 / 4) - (2 - overlap) * math.log(3 / 4)
    assert loss_of(cells, (0, 1, -4, -4, 6, 12)) == pytest.approx(
        scores + overlap * (5 * (1 - overlap + apart) + math.log(3))
    )


def test_the_loss_of_one_cell_with_objectness():
    """A box of one stride about the cell's centre, and a truth twice as wide."""
    box = torch.tensor([0.5, 0.5, 0, 0]).reshape(1, 4, 1, 1)
    cells = cells_of(box, torch.zeros(1, 3, 1, 1), "center", torch.zeros(1, 1, 1, 1))
    boxes = 5 * 0.5 + (0.5 / 2 + 0.5 / 2) / 4
    assert loss_of(cells, (0, 2, -4, 0, 12, 8)) == pytest.approx(math.log(2) + 0.5 * (3 * math.log(2) + boxes))


def test_a_batch_without_boxes_learns_background_and_a_stray_nan_shows():
    edges = torch.ones(1, 4, 2, 2)
    assert loss_of(cells_of(edges, torch.zeros(1, 3, 2, 2))) == pytest.approx(12 * math.log(2))
    edges[0, 0, 1, 1] = math.inf
    assert math.isnan(loss_of(cells_of(edges, torch.zeros(1, 3, 2, 2))))
