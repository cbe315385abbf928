"""Judges depth by its relative error: against measured depth, or against another engine's."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from netkiln.data.datasets import Truth
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model.card import DepthOutput
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, MeanComparer
from netkiln.tasks.class_scores import length
from netkiln.tasks.maps import shown_part
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import MeanScorer

# Eigen's delta 1 is the share of pixels within this factor of the truth.
_DELTA = 1.25
# A map that varies by less than this share of its values is flat, and its error is set against that share.
_FLAT = 0.01


class DepthScorer(MeanScorer):
    headline, image_score, direction = "abs_rel", "the mean relative error", -1
    titles: ClassVar = {"abs_rel": "AbsRel", "rmse": "RMSE", "delta1": "Delta 1"}
    scorable = "has a true depth where the network saw the photo"
    resizes, rounds = ("stretch", "letterbox"), (8, 32)

    def __init__(self, meaning: DepthOutput) -> None:
        super().__init__((), np.zeros(0, int))
        if meaning.kind is None:
            raise UsageError(
                "the model does not say what its depth means, and the score depends on that",
                f"Give {Keyword('card')} a file with `depth: {{kind: inverse}}` for relative inverse depth (MiDaS,",
                "Depth Anything), `kind: metric` for true distances, or `kind: relative` for those at any scale.",
            )
        self._kind, self._truth_scale = meaning.kind, meaning.truth_scale
        self._last: Array | None = None

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert prediction.depth is not None and truth.depth is not None
        measured, kind = self._in_units(truth.depth), self._kind
        counts = np.isfinite(measured) & np.isfinite(prediction.depth)
        if not counts.any():
            return None
        true = measured[counts].astype(np.float64)
        self._last = prediction.depth if kind == "metric" else _aligned(prediction.depth, counts, true, kind)
        given = self._last[counts]
        error = float(np.mean(np.abs(given - true) / true))
        within = float(np.mean((given < true * _DELTA) & (true < given * _DELTA)))
        self.rows.append((error, math.sqrt(np.mean(np.square(given - true))), within))
        return error

    def as_scored(self, prediction: Prediction) -> Prediction:
        """Of the prediction that was added last, in the unit that the true depth is stored and drawn in."""
        assert self._last is not None
        return Prediction("depth", depth=self._last * np.float32(self._truth_scale or 1))

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        return None if truth.depth is None else Prediction("depth", depth=_measured(truth.depth))

    def _in_units(self, stored: Array) -> Array:
        if self._kind == "metric" and self._truth_scale is None and stored.dtype.kind != "f":
            raise UsageError(
                "the true depth is stored as integers, which do not say their unit",
                "Put what they hold for one of the model's in its Card: `depth: {kind: metric, truth_scale: 1000}`.",
                "For metres, that is 1000 in NYU Depth and ScanNet, 256 in KITTI, and 5000 in TUM's.",
            )
        return np.asarray(_measured(stored) / np.float32(self._truth_scale or 1))


def _measured(stored: Array) -> Array:
    """float32, with NaN where the sensor had no reading: 0, or the most that the type holds."""
    most = np.inf if stored.dtype.kind == "f" else 65535 if stored.max() <= 65535 else np.iinfo(stored.dtype).max
    return np.where((stored > 0) & (stored < most), stored, np.nan).astype(np.float32)


def _aligned(given: Array, counts: Array, true: Array, kind: str) -> Array:
    """Depth, by the scale and shift that fit best in least squares, as MiDaS's authors score it.

    The fit may put pixels at or beyond infinity, so those are brought in to the farthest true depth.
    """
    ours, wanted = given[counts].astype(np.float64), 1 / true if kind == "inverse" else true
    centred = ours - ours.mean()
    # A negative scale would pass a map that has near and far the wrong way round.
    scale = max(centred @ wanted / (centred @ centred or 1), 0)
    fitted = (given - ours.mean()) * scale + wanted.mean()
    return np.asarray(1 / np.maximum(fitted, wanted.min()) if kind == "inverse" else fitted, np.float32)


class SameDepth(MeanComparer):
    """An image's relative error is its mean absolute error over its mean depth, since inverse depth may be 0."""

    measure, words, title = "relative_accuracy", "1 - relative error", "1 - relative error"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.95}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = self.answers(actual, expected, placement)
        given, wanted = (
            shown_part(self.task.maps.read(side[0]), placement).astype(np.float64) for side in (actual, expected)
        )
        off, size = float(np.abs(given - wanted).sum()), float(np.abs(wanted).sum())
        error = off / max(size, off) if off else 0.0
        self.shares.append(1 - error)
        spread = max(length(wanted - wanted.mean()), _FLAT * length(wanted))
        return Compared((ours, theirs), 1 - error, 1, length(given - wanted), spread, error)
