"""Whether an engine gives the same bits every time."""

from netkiln.checking.results import Failure, Repeatability
from netkiln.checking.rounding import relative_error
from netkiln.checking.sides import Side
from netkiln.engines.base import Engine
from netkiln.model.graph import Array, name_of
from netkiln.tasks.samples import Sample


class RepeatTally:
    def __init__(self, engine: Engine, side: Side, runs: int) -> None:
        self._engine, self._side, self._runs = engine, side, runs
        self._largest = 0.0
        self._first_layer: str | None = None
        # The first sample whose outputs varied, without its inputs.
        self._varied: Sample | None = None

    def add(self, sample: Sample) -> None:
        first = self._engine(*sample.inputs)
        for _ in range(self._runs - 1):
            for output, earlier in zip(self._engine(*sample.inputs), first, strict=True):
                if _same_bits(output, earlier):
                    continue
                self._largest = max(self._largest, relative_error(output, earlier))
                self._varied = self._varied or Sample(sample.name, [], sample.path)
                self._first_layer = self._first_layer or self._where_runs_part(sample)

    def result(self) -> Repeatability:
        image = self._varied.name if self._varied else None
        return Repeatability(self._runs, self._varied is None, self._largest, self._first_layer, image)

    def failure(self, last_layer: str) -> Failure | None:
        if self._varied is None:
            return None
        advice = "Try --threads 1. If they still vary, a layer is random, or reads memory that nothing wrote."
        where = self._varied.name, self._varied.path
        return Failure(self._first_layer or last_layer, "mismatch", "its results vary between runs", *where, advice)

    def _where_runs_part(self, sample: Sample) -> str | None:
        first = dict(self._engine.trace(*sample.inputs))
        for name, array in self._engine.trace(*sample.inputs):
            if not _same_bits(array, first[name]):
                stored = self._side.stored.get(name)
                return name_of(stored.layer) if stored and stored.layer else name
        return None


def _same_bits(first: Array, second: Array) -> bool:
    return first.tobytes() == second.tobytes()
