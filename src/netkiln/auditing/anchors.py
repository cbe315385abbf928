"""Fits anchors to a data set's boxes, and finds the boxes that a detector's anchors keep it from learning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.auditing.boxes import TrueBoxes, size_warnings
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.anchored import Anchors, RegionHead, trained_heads, with_anchors
from netkiln.model.graph import Array
from netkiln.passes.size import Size
from netkiln.tasks.conventions import image_size_of

_MOST_FITTED = 20_000
_STARTS, _ROUNDS = 8, 100

# A box is badly covered where no anchor has this IoU with it, and the anchors are bad where that holds for this share.
_POOR_IOU, _POOR_SHARE = 0.35, 0.1


@dataclass(frozen=True)
class AnchorFit:
    # The input's width and height, and in its pixels the anchors, smallest first.
    size: Size
    anchors: Anchors
    # Of each box with its best anchor.
    mean_iou: float
    boxes: int

    @property
    def line(self) -> str:
        """As a cfg has it."""
        return "anchors = " + ", ".join(f"{width:g},{height:g}" for width, height in self.anchors)


def fit_anchors(boxes: TrueBoxes, count: int, size: Size) -> AnchorFit:
    """k-means with 1 - IoU as the distance and medians as centres: the best of eight seeded starts."""
    if not 1 <= count <= len(boxes):
        raise UsageError(f"{count} anchors cannot be fitted to {len(boxes):,} boxes")
    random = np.random.default_rng(0)
    every = boxes.sizes * size
    sizes = random.permutation(every)[:_MOST_FITTED]
    fits = [_refined(sizes, _far_apart(sizes, count, random)).round().clip(1) for _ in range(_STARTS)]
    best = max(fits, key=lambda anchors: _overlaps(sizes, anchors).max(axis=1).mean())
    anchors = sorted(map(tuple, best.tolist()), key=lambda anchor: anchor[0] * anchor[1])
    return AnchorFit(size, tuple(anchors), float(_overlaps(every, best).max(axis=1).mean()), len(boxes))


def _overlaps(sizes: Array, anchors: Array) -> Array:
    """Boxes x anchors: IoU with the centres together."""
    common = np.minimum(sizes[:, None, 0], anchors[:, 0]) * np.minimum(sizes[:, None, 1], anchors[:, 1])
    return np.asarray(common / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - common))


def _far_apart(sizes: Array, count: int, random: np.random.Generator) -> Array:
    """k-means++'s start."""
    anchors = sizes[random.integers(len(sizes), size=1)]
    while len(anchors) < count:
        distances = (1 - _overlaps(sizes, anchors).max(axis=1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, sizes[random.choice(len(sizes), p=distances / distances.sum())]])
    return anchors


def _refined(sizes: Array, anchors: Array) -> Array:
    for _ in range(_ROUNDS):
        nearest, moved = _overlaps(sizes, anchors).argmax(axis=1), anchors.copy()
        for index in np.unique(nearest):
            moved[index] = np.median(sizes[nearest == index], axis=0)
        if np.allclose(moved, anchors, atol=0.05):
            break
        anchors = moved
    return anchors


@dataclass(frozen=True)
class _Head:
    # All that compete in this head, in input pixels.
    anchors: Array
    mask: tuple[int, ...]
    stride: Array
    # Input pixels for each unit that the head counts anchors in.
    unit: Array


def _heads_of(model: Model) -> list[_Head]:
    heads = []
    for head, shape in zip(trained_heads(model), model.output_shapes.values(), strict=True):
        stride = np.array(image_size_of(model)) / shape[:1:-1]
        unit = stride if isinstance(head, RegionHead) else np.ones(2)
        heads.append(_Head(np.array(head.anchors) * unit, head.mask, stride, unit))
    return heads


def with_fitted_anchors(model: Model, boxes: TrueBoxes) -> tuple[Model, AnchorFit]:
    """Each anchor that a head uses gives way to the fitted one of its rank by area, so fine grids keep small boxes."""
    heads = _heads_of(model)
    used = {index: head.anchors[index].prod() for head in heads for index in head.mask}
    fit = fit_anchors(boxes, len(used), image_size_of(model))
    fitted = dict(zip(sorted(used, key=used.__getitem__), fit.anchors, strict=True))
    # An anchor that no head uses would keep its boxes from being learnt. At one pixel it takes none.
    lists = [[fitted.get(index, (1, 1)) for index in range(len(head.anchors))] / head.unit for head in heads]
    return with_anchors(model, [tuple(map(tuple, sizes.round(3).tolist())) for sizes in lists]), fit


def anchor_warnings(model: Model, boxes: TrueBoxes) -> Iterator[str]:
    """What keeps the Model from learning these boxes, each with its cure."""
    if not len(boxes):
        return
    heads, size, refit = _heads_of(model), image_size_of(model), Keyword("fit_anchors", True)
    used = {index: head.anchors[index] for head in heads for index in head.mask}
    cover = _overlaps(boxes.sizes * size, np.array(list(used.values()))).max(axis=1)
    if (poor := int((cover < _POOR_IOU).sum())) > _POOR_SHARE * len(boxes):
        fit = fit_anchors(boxes, min(len(used), len(boxes)), size)
        yield (
            f"the anchors cover the boxes badly: {boxes.share(poor)} have an IoU under {_POOR_IOU} with every "
            f"anchor, and the mean is {cover.mean():.2f}. Add {refit} for a mean of {fit.mean_iou:.2f}."
        )
    yield from size_warnings(
        boxes, size, lambda at: _lost(heads, boxes, at)[0], "are lost to another box with the same cell and anchor"
    )
    if (unclaimed := _lost(heads, boxes, size)[1]) > boxes.tolerated:
        yield (
            f"{boxes.share(unclaimed)} are never learnt, because their best anchor is in no head's mask. "
            f"Add {refit}, or put that anchor in a mask."
        )


def _lost(heads: Sequence[_Head], boxes: TrueBoxes, size: Size) -> tuple[int, int]:
    """The boxes that have no slot to themselves but for the first in each, and those that no head takes."""
    claimed, kept = np.zeros(len(boxes), bool), np.zeros(len(boxes), bool)
    for head in heads:
        best = _overlaps(boxes.sizes * size, head.anchors).argmax(axis=1)
        own = np.flatnonzero(np.isin(best, head.mask))
        slots = np.column_stack([boxes.images, best, (boxes.centres * size // head.stride).astype(int)])[own]
        claimed[own] = True
        kept[own[np.unique(slots, axis=0, return_index=True)[1]]] = True
    return int((claimed & ~kept).sum()), int((~claimed).sum())
