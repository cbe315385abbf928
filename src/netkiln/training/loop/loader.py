"""Batches of examples, made ahead of their use by a few threads.

An example depends only on the seed, its number and how far the run is. So threads, processes and resuming change no
result, and the loader has no state to save.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from netkiln.data.datasets import Finding, Sample, Truth
from netkiln.data.levels import pixels_for
from netkiln.data.photo import Photo
from netkiln.errors import DataError, NetkilnError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.training.objective import Draw, Objective, Size

# The examples that one task of a thread makes. Fewer would cost more in handing over than in making.
_EXAMPLES_PER_TASK = 8
_BATCHES_AHEAD = 2
# Keeps the random streams apart.
_ORDER, _EXAMPLE = 1, 2


@dataclass(frozen=True)
class Batch:
    images: Array
    targets: tuple[Array, ...]
    # For each image, the files that it was made of.
    names: tuple[str, ...]


class Photos:
    """Decoded samples, kept in memory as far as `budget` bytes go. A file that has changed is read again."""

    def __init__(self, samples: Sequence[Sample], budget: int, *, skip_bad: bool) -> None:
        self.samples = samples
        # What broke after the audit, by sample.
        self.faults: dict[int, Finding] = {}
        self._budget, self.skip_bad = budget, skip_bad
        self._kept: dict[int, tuple[object, Photo, Truth]] = {}

    def read(self, index: int) -> tuple[Sample, Photo, Truth]:
        """With `skip_bad`, the next sound sample stands in for a faulty one."""
        for place in range(index, index + len(self.samples)):
            place %= len(self.samples)
            sample = self.samples[place]
            stamp, kept = _stamp(sample), self._kept.get(place)
            if kept and kept[0] == stamp:
                return sample, kept[1], kept[2]
            photo, truth = sample.read_photo()
            fault = truth.fault
            if photo is not None and fault is None:
                self._keep(place, stamp, photo, truth)
                return sample, photo, truth
            assert fault is not None
            self.faults[place] = fault
            if not self.skip_bad:
                raise broken_since_audit(fault)
        raise DataError(f"none of the training images can be read any more; the first is {self.faults[0]}")

    def _keep(self, place: int, stamp: object, photo: Photo, truth: Truth) -> None:
        size = photo.pixels.nbytes + sum(getattr(part, "nbytes", 0) for part in vars(truth).values())
        if size <= self._budget:
            self._budget -= size
            self._kept[place] = stamp, photo, truth


def broken_since_audit(fault: Finding) -> DataError:
    advice = f"Mend it, or add {Keyword('skip_bad', True)}."
    return DataError(f"{fault}, though it was sound when the run began", advice)


def _stamp(sample: Sample) -> object:
    if sample.pixels is not None:
        return None
    files = sample.path, getattr(sample.read_truth, "path", sample.path)
    try:
        return [(stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, files)]
    except OSError:
        return object()


@dataclass(frozen=True)
class Loader:
    objective: Objective
    photos: Photos
    threads: int
    # This process's share of each batch.
    share: range
    # Gives float32 memory of a shape, for a batch's images.
    allocate: Callable[[tuple[int, ...]], Array]

    def batches(self, step: int, images: int, done_at: Callable[[int], float]) -> Generator[Batch, None, None]:
        """From `step` on, when `images` have been seen. A thread's error is raised in its batch's turn.

        `done_at` gives the share of the run that is done by a step.
        """
        pool = ThreadPoolExecutor(self.threads, "netkiln-loader")
        waiting: deque[list[Future[list[tuple[Array, Any, str]]]]] = deque()
        try:
            for later in count():
                first, done = images + later * self.objective.recipe.batch, done_at(step + later)
                numbers = range(first + self.share.start, first + self.share.stop)
                size = self.objective.size_at(step + later)
                parts = (numbers[at : at + _EXAMPLES_PER_TASK] for at in range(0, len(numbers), _EXAMPLES_PER_TASK))
                waiting.append([pool.submit(self._examples, part, size, done) for part in parts])
                if len(waiting) > _BATCHES_AHEAD:
                    made = (example for task in waiting.popleft() for example in task.result())
                    pixels, targets, names = zip(*made, strict=True)
                    yield Batch(self._stacked(pixels), self.objective.collate(targets), names)
        finally:
            pool.shutdown(cancel_futures=True)

    def _stacked(self, images: Sequence[Array]) -> Array:
        """NCHW, with the channels last in memory."""
        batch = self.allocate((len(images), *images[0].shape[1:], len(images[0])))
        return np.stack([image.transpose(1, 2, 0) for image in images], out=batch).transpose(0, 3, 1, 2)

    def _examples(self, numbers: range, size: Size, done: float) -> list[tuple[Array, Any, str]]:
        return [self._example(number, size, done) for number in numbers]

    def _example(self, number: int, size: Size, done: float) -> tuple[Array, Any, str]:
        recipe, total = self.objective.recipe, len(self.photos.samples)
        rng = np.random.default_rng([recipe.seed, _EXAMPLE, number])
        epoch, index = divmod(number, total)
        if recipe.order != "listed":
            index = int(rng.integers(total) if recipe.order == "drawn" else _order(recipe.seed, epoch, total)[index])
        names: list[str] = []

        def read(place: int) -> tuple[Array, Truth]:
            names.append(self.photos.samples[place].name)
            sample, photo, truth = self.photos.read(place)
            names[-1] = sample.name
            return pixels_for(photo, self.objective.preprocessing), truth

        try:
            draw = Draw(rng, lambda: read(index), lambda: read(int(rng.integers(total))), done)
            return *self.objective.example(draw, size), " + ".join(names)
        except NetkilnError:
            raise
        except Exception as cause:
            files = " + ".join(names) or self.photos.samples[index].name
            raise DataError(f"{files} cannot be made into an example: {type(cause).__name__}: {cause}") from cause


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, total: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(total)
