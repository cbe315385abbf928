"""Runs the subject and the reference on one sample at a time, and hands each pair of tensors to its tally."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from netkiln.checking.agreement import TOLERANCES, Precision, harm_to_answers
from netkiln.checking.bits import BitTally
from netkiln.checking.dumps import DumpReader
from netkiln.checking.pairing import find_taps
from netkiln.checking.rounding import RoundingTally, relative_error
from netkiln.checking.sides import Replacements, Side, precision_of, side_of
from netkiln.checking.tally import LayerTally
from netkiln.checking.ties import choosers_of, is_ranking, trace_on_indices
from netkiln.compress.fp16 import is_fp16, widen
from netkiln.engines.base import Engine
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.model.half_sums import HalfSums
from netkiln.passes.integer import is_quantized
from netkiln.tasks.samples import Sample

# Outputs of the subject and of the reference, each on its own indices, by their own names. With the subject's
# come its indices from each TopK.
Outputs = tuple[Mapping[str, Array], Mapping[str, Array]]
PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "bf16", "int8")
# The second is NCSDK's limit for its FP16 device. Trained layers reach 0.003 with FP32 sums, 0.007 with FP16 sums, and
# 0.016 with Winograd in halves.
FP16_TOLERANCES = {
    HalfSums.NONE: TOLERANCES["fp16"],
    HalfSums.SHORT: 2e-2,
    HalfSums.DIRECT: 2e-2,
    HalfSums.WINOGRAD: 4e-2,
}


@dataclass(frozen=True)
class LayerComparison:
    subject: Side
    reference: Side
    reference_engine: Engine
    # By the names that the subject's engines yield.
    tallies: Mapping[str, LayerTally]
    # The lower of the two sides' precisions, which sets the thresholds.
    precision: Precision
    # The most that a layer's own error may be. None for INT8.
    tolerance: float | None
    # Where the subject must equal the integer reference.
    bits: BitTally | None


class Observer(ABC):
    def __init__(self, comparison: LayerComparison) -> None:
        self.comparison = comparison
        self.unfused_difference: float | None = None
        self.rounding = RoundingTally(comparison.reference.model)

    @abstractmethod
    def observe(self, index: int, sample: Sample) -> Outputs: ...

    def harm_of(self, suspects: Sequence[LayerTally], sample: Sample) -> list[float]:
        """For each, what its own error alone does to the answers. Zero where that cannot be measured."""
        return [0.0] * len(suspects)

    def _weigh_rounding(self, sample: Sample, found: Mapping[LayerTally, Array], expected: Mapping[str, Array]) -> None:
        actual = {tally.tap.counterpart: array for tally, array in found.items()}
        if self.comparison.precision == "fp32" and self.rounding.may_explain(actual, expected):
            self.rounding.add(sample.inputs, actual, expected)

    def _expected(self, sample: Sample, replace: Mapping[str, Array] | None = None) -> dict[str, Array]:
        trace = self.comparison.reference_engine.trace(*sample.inputs, replace=replace)
        return self.comparison.reference.true_tensors(sample.inputs, trace)


class EngineObserver(Observer):
    def __init__(self, comparison: LayerComparison, engine: Engine, make_unfused: Callable[[], Engine] | None) -> None:
        """`make_unfused` is called if `engine` turns out to keep some layers' results to itself."""
        super().__init__(comparison)
        self._engine, self._make_unfused = engine, make_unfused
        self._unfused: Engine | None = None

    @property
    def engines(self) -> list[Engine]:
        return [self._engine, self._unfused] if self._unfused else [self._engine]

    def observe(self, index: int, sample: Sample) -> Outputs:
        expected = self._expected(sample)
        fed = self._replacements(expected, lambda tally: True)
        # At INT8, pooling indices that differ are part of the loss. Rows in another order would hide all the rest.
        is_float = self.comparison.precision != "int8"
        on_same_indices = self._replacements(
            expected, lambda tally: tally.tap.chooser is not None and (is_float or is_ranking(tally.tap.chooser))
        )

        outputs, seen = {}, set()
        for tally, actual in self._read(self._engine, sample, on_same_indices):
            tally.add_accumulated(sample, actual, expected)
            seen.add(tally)
            if tally.tap.is_output or tally.tap.counterpart in self.rounding.watched:
                outputs[tally] = actual
        self._weigh_rounding(sample, outputs, expected)
        for tally, actual in self._read(self._engine, sample, fed):
            tally.add_own(sample, actual, expected)

        if self._make_unfused and len(seen) < len(self.comparison.tallies):
            self._unfused = self._unfused or self._make_unfused()
            for tally, actual in self._read(self._unfused, sample, on_same_indices):
                if tally not in seen:
                    tally.fused = True
                    tally.add_accumulated(sample, actual, expected)
                elif tally in outputs and tally.tap.is_output and not tally.tap.chooser:
                    difference = relative_error(actual, outputs[tally])
                    self.unfused_difference = max(self.unfused_difference or 0.0, difference)
            for tally, actual in self._read(self._unfused, sample, fed):
                tally.add_own(sample, actual, expected, alone=not tally.fused)

        if bits := self.comparison.bits:
            integers = dict(bits.reference.trace(*sample.inputs))
            for name, actual in self._engine.trace(*sample.inputs, replace=integers):
                if name in integers:
                    bits.add(sample, name, actual, integers[name])
        names = self.comparison.subject.model.output_shapes
        ranks = any(is_ranking(tally.tap.chooser) for tally in seen)
        chosen = _given_out(self._read(self._engine, sample, Replacements(()))) if ranks else {}
        return chosen | dict(zip(names, self._engine(*sample.inputs), strict=True)), expected

    def harm_of(self, suspects: Sequence[LayerTally], sample: Sample) -> list[float]:
        expected, reference = self._expected(sample), self.comparison.reference
        fed, own = self._replacements(expected, lambda tally: True), {}
        for engine in reversed(self.engines):
            own.update({tally: actual for tally, actual in self._read(engine, sample, fed) if tally in suspects})
        models, harms = (self.comparison.subject.model, reference.model), []
        for tally in suspects:
            moved = self._expected(sample, reference.replacing({tally.tap.counterpart: own[tally]}))
            moved[tally.tap.counterpart] = own[tally].reshape(moved[tally.tap.counterpart].shape)
            sides = ([tensors[name] for name in reference.model.output_shapes] for tensors in (moved, expected))
            harms.append(harm_to_answers(models, sample, *sides))
        return harms

    def _replacements(self, expected: Mapping[str, Array], wanted: Callable[[LayerTally], bool]) -> Replacements:
        taps = (tally.tap for tally in self.comparison.tallies.values() if wanted(tally))
        return self.comparison.subject.replacing({tap.stored.tensor: expected[tap.counterpart] for tap in taps})

    def _read(self, engine: Engine, sample: Sample, replace: Replacements) -> Iterator[tuple[LayerTally, Array]]:
        for name, array in engine.trace(*sample.inputs, replace=replace):
            if tally := self.comparison.tallies.get(name):
                yield tally, tally.tap.stored.to_true(array)


class DumpObserver(Observer):
    """A device cannot be fed the reference's tensors. So for a layer's own error, the reference is fed the device's."""

    def __init__(self, comparison: LayerComparison, dump: DumpReader) -> None:
        super().__init__(comparison)
        self._dump = dump

    def observe(self, index: int, sample: Sample) -> Outputs:
        plain = self._expected(sample)
        found: dict[LayerTally, Array] = {}
        for tally in self.comparison.tallies.values():
            stored = tally.tap.stored
            if (actual := self._dump.tensor(index, stored, plain[tally.tap.counterpart])) is not None:
                found[tally] = actual
        # The dump's input is what the device was given, and not yet the integers that it makes of that.
        computed = {tally.tap.stored.tensor: found[tally] for tally in found if tally.tap.stored.layer}
        if not computed:
            raise self._dump.nothing_found(index)

        given = {tally.tap.counterpart: actual for tally, actual in found.items()}
        own = self._expected(sample, self.comparison.reference.replacing(given))
        for tally, actual in found.items():
            tally.add_own(sample, actual, own)

        expected, tolerance = plain, self.comparison.tolerance
        if tolerance and (choosers := choosers_of(self.comparison.reference.model)):
            chosen = {name: given.get(name, own[name]).reshape(own[name].shape) for name in choosers if name in own}
            trace = trace_on_indices(self.comparison.reference_engine, sample.inputs, chosen, tolerance)
            expected = self.comparison.reference.true_tensors(sample.inputs, trace)
        for tally, actual in found.items():
            tally.add_accumulated(sample, actual, expected)
        self._weigh_rounding(sample, found, expected)

        if bits := self.comparison.bits:
            device = self.comparison.subject.replacing(computed)
            for name, wanted in bits.reference.trace(*sample.inputs, replace=device):
                if name in device:
                    bits.add(sample, name, device[name], wanted)
        return _given_out(found.items()), plain


def _given_out(tensors: Iterable[tuple[LayerTally, Array]]) -> dict[str, Array]:
    taps = ((tally.tap, array) for tally, array in tensors)
    return {tap.stored.tensor: array for tap, array in taps if tap.is_output or is_ranking(tap.chooser)}


def comparison_of(
    subject: Side, reference: Model, precision: Precision, threads: int, *, exact: bool, half_sums: HalfSums
) -> LayerComparison:
    """`precision` is what the subject runs in, and `half_sums` says how far it may keep FP16 sums in FP16.

    With `exact`, an INT8 subject must equal the integer reference.
    """
    lowest = max(precision, precision_of(reference), key=PRECISIONS.index)
    tolerance = FP16_TOLERANCES[half_sums] if lowest == "fp16" else TOLERANCES.get(lowest)
    engine: Engine
    if is_quantized(reference):
        engine = IntegerEngine(reference)
    else:
        engine = ReferenceEngine(widen(reference) if is_fp16(reference) else reference, threads)
    theirs = side_of(engine.model)
    tallies = {name: LayerTally(tap, tolerance) for name, tap in find_taps(subject, theirs).items()}
    bits = BitTally(IntegerEngine(subject.model)) if exact and subject.precision == "int8" else None
    return LayerComparison(subject, theirs, engine, tallies, lowest, tolerance, bits)
