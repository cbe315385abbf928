"""Whether a subject has the same bits as the integer reference, and as its own earlier runs."""

from collections import Counter

import numpy as np

from netkiln.checking.agreement import TOLERANCES
from netkiln.checking.results import Failure, Repeatability
from netkiln.checking.rounding import relative_error
from netkiln.checking.sides import Side
from netkiln.checking.ties import is_tipped
from netkiln.engines.base import Engine
from netkiln.engines.integer import IntegerEngine
from netkiln.keywords import Keyword
from netkiln.model.graph import Array, name_of
from netkiln.tasks.samples import Sample


class BitTally:
    """Compares tensors of the integer form, each computed from the same inputs on both sides."""

    def __init__(self, reference: IntegerEngine) -> None:
        self.reference = reference
        # By name: how many values differ, and the first sample where any does, without its inputs.
        self.differing: Counter[str] = Counter()
        self.first_sample: dict[str, Sample] = {}
        self._after_floats = {
            name_of(node.outputs[0])
            for node in reference.integer.graph
            if node.op_type == "QuantizeLinear" and node.inputs[0] and node.inputs[0].producer()
        }

    def add(self, sample: Sample, name: str, actual: Array, expected: Array) -> None:
        count = int(np.count_nonzero(actual != expected))
        if expected.dtype.kind == "f" and relative_error(actual, expected) <= TOLERANCES["fp32"]:
            return
        if count and not (name in self._after_floats and is_tipped(actual, expected)):
            self.differing[name] += count
            self.first_sample.setdefault(name, Sample(sample.name, [], sample.path))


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
                if output.tobytes() == earlier.tobytes():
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
        advice = (
            f"Try {Keyword('threads', 1)}. If they still vary, a layer is random, or reads memory that nothing wrote."
        )
        where = self._varied.name, self._varied.path
        return Failure(self._first_layer or last_layer, "mismatch", "its results vary between runs", *where, advice)

    def _where_runs_part(self, sample: Sample) -> str | None:
        first = dict(self._engine.trace(*sample.inputs))
        for name, array in self._engine.trace(*sample.inputs):
            if array.tobytes() != first[name].tobytes():
                stored = self._side.stored.get(name)
                return name_of(stored.layer) if stored and stored.layer else name
        return None
