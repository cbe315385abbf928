"""Learns what another tool's NMS does by running it on made-up boxes, and confirms that our decoding does the same.

Exporters spell the same few choices in countless ways, so no graph is matched against a pattern. Each choice has a
scene that shows it. Scenes that mix everything then go through both the tail and `decode_boxes`.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from netkiln.model import Decoding
from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.detect.decode import decode_boxes
from netkiln.tasks.detect.layout import layout_of
from netkiln.tasks.detect.overlap import overlaps_of
from netkiln.tasks.placement import unmoved

Coding = Literal["corners", "center"]
# An output, and a place in its rows.
_Column = tuple[int, int]

# From a box's corners to each number that may stand for it: the corners themselves, the centre and the size.
_MEASURES = np.vstack([np.eye(4), np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])])
# No measure of these is in proportion to another.
_MARKERS = np.array([[11, 23, 47, 83], [37, 7, 91, 29], [5, 53, 19, 97], [61, 41, 73, 67]]) / 100
_BOX, _OTHER_BOX = (0.1, 0.1, 0.4, 0.4), (0.6, 0.6, 0.9, 0.9)
# The most boxes that a scene asks the tail to keep: its time grows with their square.
_CROWD = 1200
_MIXED_SCENES, _MIXED_BOXES = 4, 120
# Limits are found to this many decimals, and scenes keep this far from the limit on IoU, where rounding would decide.
_SCORE_DECIMALS, _IOU_DECIMALS, _IOU_MARGIN = 5, 3, 0.02
# For values that may have passed through FP16.
_TOLERANCE = 2e-3


class TailError(Exception):
    """Says what a tail does that a Decoding cannot express."""


@dataclass(frozen=True)
class Tail:
    """The end of a detector."""

    # From cells x 4 boxes and cells x columns scores to its outputs, or to none where it fails.
    run: Callable[[Array, Array], Sequence[Array]]
    cells: int
    columns: int
    # The input's width and height, and roughly the number that a box gives for its far side.
    size: tuple[int, int]
    extent: float


@dataclass(frozen=True)
class Reading:
    """What a tail does. The Decoding lacks `axes` and `units`, and the rest is arithmetic to put before it."""

    decoding: Decoding
    # For each of a box's fields: the most that it may be as it enters NMS, and what it is multiplied by.
    ceiling: Array | None
    scale: Array


def read_tail(tail: Tail, codings: Sequence[Coding] = ("corners", "center")) -> Reading:
    """Raises TailError, unless our decoding gave the tail's own answers."""
    errors = []
    for coding in codings:
        try:
            probe = _Probe(tail, coding)
            decoding = probe.decoding()
            probe.confirm(decoding)
        except TailError as error:
            errors.append(error)
        else:
            ceiling = probe.edges * tail.extent if probe.clips_first and probe.edges is not None else None
            return Reading(decoding, ceiling, np.tile(probe.scale, 2))
    raise errors[0]


class _Probe:
    """Its boxes are corners, as shares of the tail's extent. An answer has rows of score, column and corners."""

    def __init__(self, tail: Tail, coding: Coding) -> None:
        self.tail, self.coding, self.random = tail, coding, np.random.default_rng(0)
        # Tails pad their answers with the first or the last candidate, so those stay empty.
        self.places = self.random.permutation(np.arange(1, tail.cells - 1))
        if len(self.places) < 2:
            raise TailError("it has too few boxes to be tried")
        ends: dict[Literal["first", "last"], int] = {"first": 0, "last": tail.columns - 1}
        unused = [end for end, column in ends.items() if not self._locate(_MARKERS[0], column, 0.987)]
        self.background = unused[0] if unused else None
        self.scored = np.arange("first" in unused, tail.columns - ("last" in unused))
        if len(unused) == 2:
            raise TailError("its outputs are not rows of a box and the score that it was given")
        self._find_columns()
        self.edges = self._clipping()
        # Only clipping makes these two overlap.
        pair = [(0, 0, 0.5, 0.5), (-20, -20, 0.5, 0.5)]
        is_clipped = self.edges is not None and coding == "corners"
        self.clips_first = is_clipped and self._count(pair, self.scored[[0, 0]], [0.987, 0.961]) == 1

    def decoding(self) -> Decoding:
        one, other = self.scored[0], self.scored[-1]
        score = _boundary(lambda score: self._count([_BOX], [one], [score]) > 0, _SCORE_DECIMALS)
        # Where a scene's scores end, well above the limit.
        self.high = (1 + score) / 2
        found: dict[str, Any] = {"score": score, "across_classes": False, "best_class_only": False}
        if one != other:
            both = np.zeros((1, self.tail.columns))
            both[0, [one, other]] = self._falling(2)
            found["across_classes"] = self._count([_BOX, _BOX], [one, other]) < self._count(
                [_BOX, _OTHER_BOX], [one, other]
            )
            found["best_class_only"] = len(self._answer(np.array([_BOX]), both)) == 1
        found |= self._counts()
        if self._count([_BOX, _OTHER_BOX], [one, one]) == 2:
            found["iou"] = self._iou_limit(side=1)
            if abs(self._iou_limit(side=0.02) - found["iou"]) > _IOU_MARGIN / 4:
                raise TailError("small boxes overlap in another way for it than large ones")
        return Decoding(
            layout="separate",
            classes=self.first_class + len(self.scored),
            first_class=self.first_class,
            background=self.background,
            boxes=self.coding,
            clip=self.edges is not None,
            **found,
        )

    def confirm(self, decoding: Decoding) -> None:
        shapes = {"boxes": (self.tail.cells, 4), "scores": (self.tail.cells, self.tail.columns)}
        plain = decoding.replace(axes="xy", units="pixels", clip=False)
        layout = layout_of("the tail", shapes, plain, (1, 1), [""] * decoding.classes)
        iou = Limits().iou if decoding.iou is None else decoding.iou
        limits = Limits(decoding.score or 0, iou, decoding.max_boxes or self.tail.cells * self.tail.columns)
        for number in range(_MIXED_SCENES):
            corners, scores = self._mixed_scene(limits, _MIXED_BOXES >> 2 * number)
            boxes = decode_boxes(layout, self._arrays(self._entering(corners), scores), unmoved((1, 1)), limits)
            first = self.scored[0] - self.first_class
            ours = np.array([(box.score, box.index + first, *box.xyxy) for box in boxes]).reshape(-1, 6)
            ours[:, 2:] /= self.tail.extent
            if self.edges is not None:
                ours[:, 2:] = ours[:, 2:].clip(0, self.edges)
            theirs = self._answer(corners, scores)
            if len(ours) != len(theirs):
                raise TailError(f"of some made-up boxes it keeps {len(theirs)}, where plain NMS keeps {len(ours)}")
            if not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE):
                raise TailError("on made-up boxes, its answers differ from those of plain NMS")

    def _find_columns(self) -> None:
        """Shows the tail one box at a time, and sees which columns of its outputs follow what."""
        columns, scores = np.resize(self.scored[[0, -1, len(self.scored) // 2]], 4), (0.987, 0.961, 0.993, 0.974)
        rows = [self._locate(*marker) for marker in zip(_MARKERS, columns.tolist(), scores, strict=True)]
        measures = (_MARKERS * self.tail.extent) @ _MEASURES.T
        score_at, self.class_at, self.first_class = None, None, 0
        self.box_at: dict[int, tuple[_Column, float]] = {}
        for at in rows[0]:
            values = np.array([row.get(at, np.nan) for row in rows])
            ratios, offsets = values[:, None] / measures, values - columns
            fitting = np.flatnonzero(np.ptp(ratios, axis=0) < _TOLERANCE * ratios[0])
            if np.allclose(values, scores, rtol=0, atol=_TOLERANCE):
                score_at = at
            elif np.ptp(values) == 0:
                continue  # The number of the image, of the one class, or of the boxes.
            elif np.ptp(offsets) == 0 and values[0] in (0, 1):
                self.class_at, self.first_class = at, int(values[0])
            elif len(fitting):
                self.box_at[int(fitting[0])] = at, float(ratios[:, fitting[0]].mean())
            else:
                raise TailError("its outputs hold more than boxes, scores and classes")
        factors = [[factor for measure, (_, factor) in self.box_at.items() if measure % 2 == axis] for axis in (0, 1)]
        is_box = all(len(pair) == 2 and math.isclose(*pair, rel_tol=_TOLERANCE) for pair in factors)
        if score_at is None or not is_box or (self.class_at is None and len(self.scored) > 1):
            raise TailError("its outputs do not hold a box, a score and a class in each row")
        self.score_at = score_at
        self.scale = np.array([1 if abs(pair[0] - 1) < _TOLERANCE / 2 else pair[0] for pair in factors])

    def _clipping(self) -> Array | None:
        """The far edges that it clips boxes to."""
        large = np.array([-0.5, -0.5, 4, 4]) * max(self.tail.size) / min(self.tail.size)
        answer = self._answer(large[None], self._scores(self.scored[:1], [0.987]))[:, 2:]
        if len(answer) == 1 and np.allclose(answer, large, rtol=_TOLERANCE):
            return None
        far = answer[:, 2:] * self.tail.extent * self.scale
        sides = (1, 1), self.tail.size, self.tail.size[::-1]
        if len(answer) != 1 or not any(
            np.allclose(far, side, rtol=_TOLERANCE, atol=1 if side[0] > 1 else 0) for side in sides
        ):
            raise TailError("it drops large boxes, or clips them to something other than the image")
        return np.tile(answer[0, 2:], 2)

    def _iou_limit(self, side: float) -> float:
        def suppresses(iou: float) -> bool:
            return self._count(np.array([(0, 0, 1, 1), (0, 0, iou, 1)]) * side, self.scored[[0, 0]]) == 1

        return _boundary(suppresses, _IOU_DECIMALS)

    def _counts(self) -> dict[str, int | None]:
        """The limits on how many boxes enter NMS and leave it."""
        one, other, room = self.scored[0], self.scored[-1], len(self.places)

        def entering(last: int) -> int | None:
            """How many copies of one box it takes to crowd out a worse box elsewhere."""

            def is_lost(copies: int) -> bool:
                return self._count([_BOX] * copies + [_OTHER_BOX], [one] * copies + [last]) < 2

            return _first(is_lost, room - 1) if is_lost(room - 1) and not is_lost(1) else None

        def leaving(columns: Array) -> int | None:
            count = min(room, _CROWD)
            side = math.isqrt(count) + 1
            starts = np.stack(np.divmod(np.arange(count), side), axis=1)
            kept = self._count(np.hstack([starts, starts + 0.8]) / side, np.resize(columns, count))
            return kept if 0 < kept < count else None

        in_all, of_class = entering(other) if one != other else None, entering(one)
        total, each = leaving(self.scored), leaving(self.scored[:1])
        return {
            "max_candidates": in_all,
            "max_class_candidates": of_class if of_class != in_all else None,
            "max_class_boxes": each if each not in (total, of_class) else None,
            "max_boxes": total,
        }

    def _mixed_scene(self, limits: Limits, count: int) -> tuple[Array, Array]:
        """Clusters of large and small boxes, some over the edge, each with scores for a few classes."""
        random, count = self.random, min(count, len(self.places))
        cluster = random.integers(0, count // 8 + 1, count)
        sizes = np.exp(random.uniform(-3.5, -0.7, (count, 1)) + random.uniform(-0.3, 0.3, (count, 2)))[cluster]
        centres = random.uniform(0, 1, (count, 2))[cluster]
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
        corners += np.tile(sizes, 2) * random.uniform(-0.6, 0.6, (count, 4)) * random.uniform(0, 0.75, (count, 1))
        overlaps = overlaps_of(self._entering(corners), self._entering(corners))
        corners = corners[~np.tril((np.abs(overlaps - limits.iou) < _IOU_MARGIN) & (overlaps > 0), -1).any(axis=1)]
        columns = random.choice([0, self.tail.columns - 1, *random.choice(self.scored, 2)], (len(corners), 2))
        # All differ, and a fifth lie under the limit.
        shares = (random.permutation(columns.size).reshape(-1, 2) + 0.5) / columns.size
        scores = np.zeros((len(corners), self.tail.columns))
        np.put_along_axis(scores, columns, np.interp(shares, (0, 0.2, 1), (0, limits.score, 1)), axis=1)
        return corners, scores

    def _entering(self, corners: Array) -> Array:
        return corners.clip(0, self.edges) if self.clips_first else corners

    def _falling(self, count: int) -> Array:
        return np.linspace(1, self.high, count + 1)[1:]

    def _scores(self, columns: Any, values: Any) -> Array:
        scores = np.zeros((len(columns), self.tail.columns), np.float32)
        scores[np.arange(len(columns)), columns] = values
        return scores

    def _count(self, corners: Any, columns: Any, values: Any = None) -> int:
        """How many of these boxes it keeps, each with a score in one column. Without `values`, the scores fall."""
        scores = self._scores(columns, self._falling(len(columns)) if values is None else values)
        return len(self._answer(np.array(corners), scores))

    def _arrays(self, corners: Array, scores: Array) -> tuple[Array, Array]:
        # The other candidates share one box, far from the rest, so that even a tail with no limit soon drops them.
        boxes = np.tile([-9.0, -9, -8, -8], (self.tail.cells, 1))
        table = np.zeros((self.tail.cells, self.tail.columns), np.float32)
        boxes[self.places[: len(corners)]], table[self.places[: len(corners)]] = corners, scores
        boxes = boxes @ _MEASURES[4:].T if self.coding == "center" else boxes
        return (boxes * self.tail.extent).astype(np.float32), table

    def _columns(self, corners: Array, scores: Array) -> dict[_Column, Array]:
        """The columns of each output that has a row for each box."""
        outputs = self.tail.run(*self._arrays(corners, scores))
        wide = [output for output in outputs if output.ndim > 1 and output.shape[-1] >= 4]
        rows = math.prod(max(wide, key=lambda output: output.ndim).shape[:-1]) if wide else 0
        return {
            (index, place): column
            for index, output in enumerate(outputs)
            if rows and output.size and not output.size % rows
            for place, column in enumerate(output.reshape(rows, -1).T.astype(np.float64))
        }

    def _locate(self, corners: Array, column: int, score: float) -> dict[_Column, float]:
        """The row that answers one box; empty where none has its score."""
        found = self._columns(corners[None], self._scores([column], [score]))
        rows = [row for values in found.values() for row in np.flatnonzero(np.abs(values - score) < _TOLERANCE / 2)]
        return {at: values[rows[0]] for at, values in found.items()} if rows else {}

    def _answer(self, corners: Array, scores: Array) -> Array:
        found = self._columns(corners, scores)
        if not found.keys() >= {self.score_at, *(at for at, _ in self.box_at.values()), self.class_at or self.score_at}:
            return np.empty((0, 6))
        measures = [found[at] / factor / self.tail.extent for at, factor in self.box_at.values()]
        classes = found[self.class_at] - self.first_class if self.class_at else np.zeros_like(measures[0])
        boxes = np.linalg.pinv(_MEASURES[list(self.box_at)]) @ measures
        rows = np.vstack([found[self.score_at], classes + self.scored[0], boxes]).T
        rows = rows[(rows[:, 0] > 0) & (classes >= 0)]
        return np.asarray(rows[np.argsort(-rows[:, 0], kind="stable")])


def _first(holds: Callable[[int], bool], most: int) -> int:
    """The least number from 1 to `most` for which something holds that then goes on holding."""
    return bisect.bisect_left(range(most), True, lo=1, key=holds)


def _boundary(holds: Callable[[float], bool], decimals: int) -> float:
    """The fraction above which something holds."""
    steps = 10**decimals
    return float((_first(lambda step: holds((step - 0.5) / steps), steps + 1) - 1) / steps)
