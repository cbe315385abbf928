"""How two engines' answers are compared, and what a few images show about all the others.

Each test gives True, False, or None where the images are too few.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Any, ClassVar

from netkiln.model.graph import Array
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction

# How often chance alone may fail a sound network, and pass one that is just over the limit.
_FALSE_ALARMS, _FALSE_PASSES = 0.01, 0.05
# The least that distances are taken to vary between images, as a share of their mean. A few can be alike by chance.
_LEAST_VARIATION = 0.4
FEWEST = 2
# With this many images the measured distance decides, or a network at the limit would never be judged.
ENOUGH = 100


@dataclass(frozen=True)
class Compared:
    """One image. A mask counts as one answer."""

    # The subject's and the reference's. One that is missing came from outputs that are not finite.
    answers: tuple[Prediction | None, Prediction | None]
    same: float
    total: int
    # Euclidean lengths: of the difference between the two sides' scores, and of the reference's scores.
    error: float
    spread: float
    # Zero for the same answers. Unlike `same`, it moves before any answer has changed.
    harm: float


@dataclass(frozen=True)
class Measure:
    """A share or a mean, of which more is better, with its verdict."""

    name: str
    words: str
    value: float
    threshold: float
    passed: bool | None

    def __str__(self) -> str:
        return f"{self.words}: {self.value:.2%} (needs {self.threshold:.2%})"


class Comparer(ABC):
    """Compares one task's answers, image by image."""

    # What is counted: in JSON, in a sentence, and as a heading.
    measure: ClassVar[str]
    words: ClassVar[str]
    title: ClassVar[str]
    # The share that a sound network gets the same over many images, in "fp32", "fp16" and "int8".
    expected: ClassVar[Mapping[str, float]]

    def __init__(self, task: Any, precision: str) -> None:
        # Both floats of 16 bits must keep the same answers, so a task's limits for FP16 serve BF16 too.
        self.task, self.precision = task, "fp16" if precision == "bf16" else precision

    @abstractmethod
    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared: ...

    def answers(
        self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None
    ) -> tuple[Any, Any]:
        """The subject's Prediction and the reference's, at the task's usual limits."""
        ours, theirs = (self.task.decode(side, placement, self.task.limits) for side in (actual, expected))
        return ours, theirs

    def judge(self, same: float, total: int) -> tuple[float, bool | None]:
        """The share that passes, and whether `same` of `total` does."""
        return judge_count(round(same), total, self.expected[self.precision])

    def further(self) -> tuple[Measure, ...]:
        """What else must hold, over all the images that it has compared."""
        return ()

    @staticmethod
    def shown(value: float) -> str:
        """A value of its measure, which need not be a share."""
        return f"{value:.2%}"

    @classmethod
    def caption(cls, share: float) -> str:
        """For one image."""
        return f"{cls.title if cls.title.isupper() else cls.title.lower()} {cls.shown(share)}"


class MeanComparer(Comparer):
    """For a measure of each image, up to 1, whose mean is judged. Falling short is a failure only on enough images."""

    def __init__(self, task: Any, precision: str) -> None:
        super().__init__(task, precision)
        # `compare` adds to them. There are none where no image gave finite outputs.
        self.shares: list[float] = []

    def least_mean(self, total: int) -> float:
        return self.expected[self.precision]

    def judge(self, same: float, total: int) -> tuple[float, bool | None]:
        least = self.least_mean(total)
        lost = Distance.of([max(1 - share, 0) for share in self.shares], [1.0] * len(self.shares))
        return least, same / total >= least or (bool(self.shares) and lost.is_within(1 - least))


@dataclass(frozen=True)
class Distance:
    """The error of some scores, as a share of the scores' own spread."""

    value: float
    # The standard deviation between images, as a share of the mean, and the number of images that it rests on.
    variation: float
    images: int

    @staticmethod
    def of(errors: Sequence[float], spreads: Sequence[float]) -> "Distance":
        """From each image's error and spread. An image with neither, such as one with no box, shows nothing."""
        pairs = [pair for pair in zip(errors, spreads, strict=True) if any(pair)]
        error, spread = sum(errors), sum(spreads)
        if not 0 < error < math.inf or not spread:
            return Distance(math.inf if error else 0.0, 0.0, len(pairs))
        residuals = [1 + len(pairs) * (ours / error - theirs / spread) for ours, theirs in pairs]
        return Distance(error / spread, variation_of(residuals), len(pairs))

    def is_within(self, limit: float) -> bool | None:
        return None if self.images < self.images_needed(limit) else self.value <= limit

    def images_needed(self, limit: float) -> int:
        """The number at which a one-sided confidence bound clears the limit. Errors vary by factors, hence the log."""
        fewest, risk = (FEWEST, _FALSE_PASSES) if self.value <= limit else (1, _FALSE_ALARMS)
        gap = abs(math.log(self.value / limit)) if self.value else math.inf
        reach = NormalDist().inv_cdf(1 - risk) * max(self.variation, _LEAST_VARIATION)
        return ENOUGH if reach >= gap * math.sqrt(ENOUGH) else max(fewest, math.ceil((reach / gap) ** 2))


def variation_of(values: Sequence[float]) -> float:
    return stdev(values) / mean if len(values) > 1 and 0 < (mean := fmean(values)) < math.inf else 0.0


def judge_count(same: int, count: int, share: float) -> tuple[float, bool | None]:
    """The least share of `count` answers that passes, and the verdict, where a sound network gets `share` the same.

    It fails on more misses than chance explains, by the binomial distribution. It never passes on less than half.
    """
    log_chance, covered, explained = count * math.log(share), 0.0, 0
    while explained < count and (covered := covered + math.exp(log_chance)) <= 1 - _FALSE_ALARMS:
        log_chance += math.log((count - explained) / (explained + 1) * (1 - share) / share)
        explained += 1
    least = count - min(explained, count // 2)
    return least / count, True if same >= least else None if same >= count - explained else False


def all_hold(*verdicts: bool | None) -> bool | None:
    return False if False in verdicts else None if None in verdicts else True
