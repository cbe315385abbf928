"""Tells amplified rounding from a fault.

A deep network can amplify FP32's rounding until two sound engines are further apart than any fixed limit. Then float64
decides: the subject may be twice as far from it as the reference is.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.checking.agreement import TOLERANCES
from netkiln.checking.ties import choosers_of
from netkiln.engines.reference import Float64Engine
from netkiln.model import Model
from netkiln.model.graph import Array, name_of

_TIMES_THE_REFERENCE = 2
# Past this a comparison shows nothing, so rounding is no excuse.
_HOPELESS = 0.1


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    differing = actual != expected
    if not differing.any():
        return 0.0
    worst = float(np.abs(actual[differing].astype(np.float64) - expected[differing]).max())
    largest = float(np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0))
    return worst / largest if largest and math.isfinite(worst) else math.inf


class RoundingTally:
    """The largest distance from float64 of each tensor in `watched`, on either side."""

    def __init__(self, reference: Model, threads: int = 1) -> None:
        self._engine, self.choosers = Float64Engine(reference, threads), choosers_of(reference)
        # The outputs, and what indices are chosen from.
        sources = (name_of(node.inputs[0]) for node in self.choosers.values())
        self.watched = {*reference.output_shapes, *sources} - set(self.choosers)
        self.subject: dict[str, float] = defaultdict(float)
        self.reference: dict[str, float] = defaultdict(float)

    def add(
        self, inputs: Sequence[Array], actual: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Both sides must have run on the indices in `expected`. Returns float64's tensors."""
        indices = {name: expected[name] for name in self.choosers if name in expected}
        exact = {name: array for name, array in self._engine.trace(*inputs, replace=indices) if name in self.watched}
        for tensors, errors in ((actual, self.subject), (expected, self.reference)):
            for name in exact.keys() & tensors.keys():
                errors[name] = max(errors[name], relative_error(tensors[name].reshape(exact[name].shape), exact[name]))
        return exact

    def may_explain(self, actual: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
        """Whether the sides are far enough apart to need float64, and near enough for rounding to be the cause."""
        names = self.watched & actual.keys()
        errors = [relative_error(actual[name].reshape(expected[name].shape), expected[name]) for name in names]
        for name, error in zip(names, errors, strict=True):
            if error > 2 * _HOPELESS:
                self.subject[name] = max(self.subject[name], error)
        return TOLERANCES["fp32"] < max(errors, default=0) <= 2 * _HOPELESS

    def limit(self, name: str) -> float:
        limit = _TIMES_THE_REFERENCE * self.reference[name]
        return limit if TOLERANCES["fp32"] < limit <= _HOPELESS else TOLERANCES["fp32"]

    @property
    def explains_all(self) -> bool:
        """Whether float64 was needed, and found the subject within every limit."""
        return bool(self.subject) and all(error <= self.limit(name) for name, error in self.subject.items())
