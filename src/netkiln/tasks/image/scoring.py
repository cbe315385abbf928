"""Judges a made image by its peak signal-to-noise ratio: against the true one, or against another engine's."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from netkiln.data.datasets import Truth
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparer, Distance, variation_of
from netkiln.tasks.class_scores import length
from netkiln.tasks.image.whole import Tiles
from netkiln.tasks.maps import shown_part
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import MeanScorer

# Equal images have no noise, and count as this.
_MOST_DB = 100.0
# A matte's edge goes from black to white, so moving it by a pixel costs this much more than noise in a photo does.
_MATTE_DB = 8.0
# BT.601's luma from 16 to 235, which papers on super-resolution score.
_LUMA = np.array([65.481, 128.553, 24.966], np.float32) / 255


def psnr(difference: Array) -> float:
    """From a difference in grey levels."""
    noise = length(difference) / math.sqrt(max(difference.size, 1))
    return min(20 * math.log10(255 / noise), _MOST_DB) if noise else _MOST_DB


class ImageScorer(MeanScorer):
    headline, image_score = "psnr", "the PSNR in dB"
    titles: ClassVar = {"psnr": "PSNR, dB", "psnr_y": "PSNR of luma, dB", "mae": "Mean error"}
    resizes, rounds = ("stretch", "letterbox"), (2, 8)

    def __init__(self, model: str, tiles: Tiles | None) -> None:
        super().__init__((), np.zeros(0, int))
        self._model, self._tiles = model, tiles

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert prediction.image is not None and truth.image is not None
        tiles, made = self._tiles, np.atleast_3d(prediction.image)
        scale, (left, top) = (tiles.x.scale, tiles.cropped) if tiles else (1, (0, 0))
        if truth.scale != scale:
            raise DataError(
                f"the data's true images are {truth.scale} times the size of their inputs, "
                f"and {self._model} makes them {scale} times",
                f"Give the pairs for x{scale}.",
            )
        made, true = made[max(-top, 0) :, max(-left, 0) :], truth.image[max(top, 0) :, max(left, 0) :]
        height, width = min(len(made), len(true)), min(made.shape[1], true.shape[1])
        difference = np.subtract(made[:height, :width], true[:height, :width], dtype=np.float32)
        border = scale if 1 < scale < min(height, width) / 2 else 0
        luma = difference[border : height - border, border : width - border] @ _LUMA
        self.rows.append((psnr(difference), psnr(luma), float(np.abs(difference).mean(dtype=np.float64))))
        return self.rows[-1][0]

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        return None if truth.image is None else Prediction("image", image=truth.image)


class SameImages(Comparer):
    measure, words, title = "psnr_db", "PSNR", "PSNR"
    expected: ClassVar = {"fp32": 70.0, "fp16": 45.0, "int8": 36.0}

    def __init__(self, task: Any, precision: str) -> None:
        super().__init__(task, precision)
        self._levels = task.levels
        self._noises: list[float] = []

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = self.answers(actual, expected, placement)
        maps = (shown_part(self.task.maps.read(side[0]), placement) for side in (actual, expected))
        made, wanted = map(self._levels.apply, maps)
        decibels = psnr(made - wanted)
        self._noises.append(_noise(decibels))
        # An empty matte does not vary, so its error is set against one grey level.
        spread = max(length(wanted - wanted.mean()), math.sqrt(wanted.size))
        return Compared((ours, theirs), decibels, 1, length(made - wanted), spread, length(made - wanted) / spread)

    def judge(self, same: float, total: int) -> tuple[float, bool | None]:
        threshold = self.expected[self.precision] - (0 if self.task.tiles else _MATTE_DB)
        found = Distance(_noise(same / total), variation_of(self._noises), total)
        return threshold, same / total >= threshold or found.is_within(_noise(threshold))

    @staticmethod
    def shown(value: float) -> str:
        return f"{value:.1f} dB"


def _noise(decibels: float) -> float:
    return math.pow(10, -decibels / 20)
