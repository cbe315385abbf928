"""All that is learned about one tensor as the samples go by."""

import math
from collections.abc import Mapping

import numpy as np

from netkiln.checking.figures import ClippingTally, ErrorTally, Extent
from netkiln.checking.pairing import Tap
from netkiln.checking.results import Cause, LayerCheck, Status
from netkiln.checking.ties import near_ties
from netkiln.model.graph import Array, name_of
from netkiln.tasks.samples import Sample

# INT8 has no tolerance. This only tells near-ties apart in its figures: about two steps.
_INT8_TIE = 0.005


class LayerTally:
    """Arrays are in their true scale. `expected` holds all the reference's tensors."""

    def __init__(self, tap: Tap, tolerance: float | None) -> None:
        self.tap, self._tolerance = tap, tolerance
        self.accumulated, self.own = ErrorTally(), ErrorTally()
        # Where the tensor ends a fused step, `own` covers that whole step, and this the last layer alone.
        self.alone = ErrorTally()
        self.fused = False
        self.near_ties = 0
        self.clipping = ClippingTally(tap.stored.grid) if tap.stored.grid else None
        self._indices = Extent(), Extent()

    def add_accumulated(self, sample: Sample, actual: Array, expected: Mapping[str, Array]) -> None:
        self.near_ties += self._add(self.accumulated, sample, actual, expected, math.inf)
        if self.tap.chooser:
            self._indices[0].add(actual)
            self._indices[1].add(expected[self.tap.counterpart])
        if self.clipping:
            self.clipping.add(expected[self.tap.counterpart].reshape(actual.shape))

    def add_own(self, sample: Sample, actual: Array, expected: Mapping[str, Array], *, alone: bool = False) -> None:
        self._add(self.alone if alone else self.own, sample, actual, expected, self._tolerance or math.inf)

    def _add(
        self, errors: ErrorTally, sample: Sample, actual: Array, expected: Mapping[str, Array], tolerance: float
    ) -> int:
        """Returns the number of near-ties."""
        wanted, node = expected[self.tap.counterpart], self.tap.chooser
        if node is None:
            errors.add(sample, actual, wanted, tolerance)
            return 0
        actual, source = actual.reshape(wanted.shape), expected.get(name_of(node.inputs[0]))
        tied = False if source is None else near_ties(node, source, actual, wanted, self._tolerance or _INT8_TIE)
        errors.add(sample, (actual == wanted) | tied, np.ones(wanted.shape))
        return int(np.count_nonzero(tied))

    def result(self, status: Status, cause: Cause | None, worst: Sample | None) -> LayerCheck:
        """`worst` overrides the sample with the largest error."""
        stored, of_indices = self.tap.stored, self.tap.chooser is not None
        actual, expected = self._indices if of_indices else (self.accumulated.actual, self.accumulated.expected)
        errors = self.accumulated if status == "inherited" else self.own
        worst = worst or Sample(errors.worst_image, [], errors.worst_path)
        return LayerCheck(
            name=self.tap.name,
            tensor=stored.tensor,
            op=stored.layer.op_type.removeprefix("Integer") if stored.layer else "Input",
            shape=stored.shape,
            status=status,
            cause=cause,
            range=actual.range,
            reference_range=expected.range,
            non_finite=actual.non_finite,
            scale=stored.scale,
            accumulated=self.accumulated.result(of_indices=of_indices),
            own=self.own.result(of_indices=of_indices),
            worst_image=worst.name,
            worst_path=worst.path,
            fused=self.fused,
            near_ties=self.near_ties,
            clipping=self.clipping.result() if self.clipping else None,
        )
