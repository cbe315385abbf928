"""Average precision by Darknet's rules and by COCO's, of boxes, masks, keypoints and rotated boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln.data.datasets import TrueBox
from netkiln.data.objects import Extras, rle_of, rle_overlaps
from netkiln.model.graph import Array
from netkiln.tasks.detect.overlap import MATCH_IOU, overlaps_of, rotated_overlaps
from netkiln.tasks.keypoints import object_area, oks
from netkiln.tasks.results import Box

# COCO neither rewards nor misses a box whose area is outside the range being scored. That suits a difficult box.
_IGNORED_AREA = 1e11


@dataclass(frozen=True)
class Likeness:
    """Of one image, by one extra. It is all that AP needs, so no mask is kept."""

    # From 0 to 1, for each box that was found and each true one.
    table: Array
    # Which of the true ones have that extra. The others are neither hits nor misses.
    labelled: list[bool]


@dataclass(frozen=True)
class ScoredImage:
    truths: tuple[TrueBox, ...]
    # The boxes found, best first, and for each whether Darknet counts it as a hit (1), false (0) or not at all (-1).
    corners: Array
    scores: Array
    classes: Array
    verdicts: Array
    # By the names that `extra_names` gives.
    likenesses: Mapping[str, Likeness] = field(default_factory=dict)


def counts(box: TrueBox) -> bool:
    return not (box.difficult or box.crowd)


def darknet_verdicts(overlaps: Array, classes: Array, truths: tuple[TrueBox, ...], match: float = MATCH_IOU) -> Array:
    """Each box claims the truth that it overlaps most, taken or not, and only the first claim is a hit."""
    verdicts = np.zeros(len(classes), np.int8)
    near = (overlaps > match) & (classes[:, None] == [box.index for box in truths])
    candidates = overlaps * near * [counts(box) for box in truths]
    taken = set()
    for row in np.flatnonzero(near.any(axis=1)):
        best = candidates[row].argmax()
        if not candidates[row, best]:
            verdicts[row] = -1
        elif best not in taken:
            verdicts[row] = 1
            taken.add(best)
    return verdicts


def darknet_ap(scores: Array, hits: Array, wanted: int, points: int = 0) -> float:
    """The area under the precision envelope, or its mean at `points` recalls from 0 to 1.

    A class with no boxes in the data scores 0, and still counts in the mean.
    """
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if points and wanted:
        reached = np.searchsorted(hits.cumsum() / wanted, np.linspace(0, 1, points) - 1e-9)
        return float(np.append(envelope, 0)[reached].mean())
    return float((envelope * hits).sum() / wanted) if wanted else 0.0


def extra_names(extras: Extras) -> list[str]:
    """How the metrics of each start."""
    given = {"rotated": extras.rotated, "keypoint": extras.keypoints, "mask": extras.masks}
    return [name for name in given if given[name]]


def likeness_by(name: str, extras: Extras, boxes: Sequence[Box], truths: Sequence[TrueBox]) -> Likeness:
    """It holds for pairs of one class. An object that lacks the extra is matched by its box."""
    table = overlaps_of(*(np.reshape([box.xyxy for box in side], (-1, 4)) for side in (boxes, truths)))
    if name == "mask":
        labelled = [true.mask is not None for true in truths]
        masks = [true.mask.rle() for true in truths if true.mask]
        crowds = [true.crowd for true in truths if true.mask]
        for row, box in enumerate(boxes):
            if box.cutout and any(true.mask and true.index == box.index for true in truths):
                table[row, labelled] = rle_overlaps([rle_of(box.cutout.whole())], masks, crowds)[0]
    elif name == "rotated":
        labelled = [True] * len(truths)
        table = rotated_overlaps(
            *(np.array([box.corners for box in side]).reshape(-1, 4, 2) for side in (boxes, truths))
        )
    else:
        labelled = [true.keypoints is not None and bool(true.keypoints[:, 2].any()) for true in truths]
        points = np.array([box.keypoints for box in boxes]).reshape(-1, extras.keypoints, 3)
        for column, true in enumerate(truths):
            table[:, column] = _keypoint_likeness(points, true, extras.sigmas)
    return Likeness(table.astype(np.float32), labelled)


def _keypoint_likeness(found: Array, true: TrueBox, sigmas: Sequence[float]) -> Array:
    area = object_area(true.xyxy, true.area)
    if true.keypoints is not None and true.keypoints[:, 2].any():
        return oks(found, true.keypoints, area, sigmas)
    # COCO's rule for an object with no labelled point: they may lie anywhere in three times its box.
    low, high = np.reshape(true.xyxy, (2, 2))
    beyond = found[..., :2] - found[..., :2].clip(2 * low - high, 2 * high - low)
    return oks(beyond, np.tile([0, 0, 1], (found.shape[1], 1)), area, sigmas)


def coco_precision(images: Sequence[ScoredImage], index: int, extra: str | None = None) -> Array:
    """One class's, by IoU (0.5 to 0.95), recall and size (any, small, medium, large); NaN with nothing to find."""
    # Imported here because it takes a third of a second, which the other tasks need not pay.
    from faster_coco_eval import COCO, COCOeval_faster

    truths: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    tables: list[Array] = []

    def add(entries: list[dict[str, Any]], xyxy: Any, area: float | None = None, **more: float) -> None:
        left, top, right, bottom = map(float, xyxy)
        box = [left, top, right - left, bottom - top]
        ids = {"id": len(entries) + 1, "image_id": len(tables), "category_id": 0}
        entries.append({**ids, "bbox": box, "area": area or box[2] * box[3], **more})

    for image in images:
        rows = np.flatnonzero(image.classes == index)
        columns = [column for column, box in enumerate(image.truths) if box.index == index]
        for column in columns:
            box = image.truths[column]
            is_ignored = box.difficult or (extra and not image.likenesses[extra].labelled[column])
            add(truths, box.xyxy, _IGNORED_AREA if is_ignored else box.area, iscrowd=int(box.crowd))
        for row in rows:
            add(found, image.corners[row], score=float(image.scores[row]), iscrowd=0)
        if columns or len(rows):
            tables.append(image.likenesses[extra].table[rows][:, columns] if extra else rows)
    if not truths:
        return np.full((10, 101, 4), np.nan)

    listed = {"images": [{"id": number} for number in range(len(tables))], "categories": [{"id": 0}]}
    evaluation = COCOeval_faster(*(COCO({**listed, "annotations": side}) for side in (truths, found)), "bbox")
    if extra:
        evaluation.computeIoU = lambda image, _: tables[image].astype(float) if tables[image].size else []
    # COCO's own limit is 100 boxes of a class in an image; here `max_boxes` has set the limit already.
    evaluation.params.maxDets = [max(100, *map(len, tables))]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[:, :, 0, :, -1]
    return np.where(precision < 0, np.nan, precision)
