"""Tells the layers at fault from their victims."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence

from netkiln.checking.causes import Diagnosis, diagnose, diagnose_inexact, diagnose_loss, diagnose_weights
from netkiln.checking.observers import LayerComparison
from netkiln.checking.pairing import Tap, link
from netkiln.checking.results import Status
from netkiln.checking.tally import LayerTally
from netkiln.model.graph import name_of
from netkiln.ops import RECTIFIERS, STEP_FUNCTIONS

# A layer whose own noise is within this many decibels of its reader's explains that reader's.
_EXPLAINS_DB = 6
_SUSPECTS = 16


class Verdict:
    """Judges `tallies`, which are in the order of computing.

    `is_rounding` says that float64 found the outputs sound. A fused step may then differ by the reference's own
    rounding, amplified inside the step, so its layers are judged one by one.
    """

    def __init__(self, tallies: Sequence[LayerTally], comparison: LayerComparison, *, is_rounding: bool) -> None:
        self._is_rounding = is_rounding
        self._tallies = {tally.tap: tally for tally in tallies}
        self._subject, self._reference = comparison.subject, comparison.reference
        self._precision, self._tolerance, self._bits = comparison.precision, comparison.tolerance, comparison.bits
        link(list(self._tallies))
        self.faults: dict[LayerTally, Diagnosis] = {}
        self._harmless: dict[LayerTally, Diagnosis] = {}
        # Taps whose own result is wrong, by their fault or because what they were fed could not be stored.
        self._wrong: set[Tap] = set()
        self._unstorable: set[Tap] = set()
        for tally in tallies:
            self._judge(tally)

    def blame_for_weights(self) -> None:
        """Two FP32 files also differ where a weight does that these images happen to multiply by zero."""
        if self._tolerance is None or self._subject.model is self._reference.model:
            return
        others = {stored.tensor: stored.layer for stored in self._reference.stored.values()}
        for tap, tally in self._tallies.items():
            why = diagnose_weights(tally, others.get(tap.counterpart), self._tolerance)
            if why and tap not in self._wrong:
                self.faults[tally] = why

    def blame_for_drift(self) -> None:
        """At FP32 the outputs must be within the tolerance too, although no layer is beyond it by itself."""
        drifted = [tally for tally in self._tallies.values() if tally.tap.is_output and self._is_off(tally)]
        if not self.faults and any(not self._follows_a_step(tally.tap) for tally in drifted):
            self.blame_for_loss()

    def blame_for_loss(self, harm_of: Callable[[Sequence[LayerTally]], Sequence[float]] | None = None) -> None:
        """The answers are wrong. If no layer is at fault yet, the most harmful of the noisiest ones is."""
        if self.faults:
            return
        tallies = [tally for tally in self._tallies.values() if not tally.tap.chooser] or list(self._tallies.values())
        suspects = heapq.nsmallest(_SUSPECTS, tallies, key=lambda tally: (tally in self._harmless, _own_snr(tally)))
        harms = dict(zip(suspects, harm_of(suspects) if harm_of else [0.0] * len(suspects), strict=True))
        worst = max(suspects, key=harms.__getitem__)
        while explaining := [
            source
            for source in self._all(worst.tap.sources)
            if _own_snr(source) <= _own_snr(worst) + _EXPLAINS_DB and (source.fused or _loses_in_storing(source))
        ]:
            worst = max(explaining, key=lambda source: (harms.get(source, 0.0), -_own_snr(source)))
        self.faults[worst] = diagnose_loss(worst, self._precision)

    def status_of(self, tally: LayerTally) -> tuple[Status, Diagnosis | None]:
        if tally in self.faults:
            return "failed", self.faults[tally]
        if tally in self._harmless:
            return "harmless", self._harmless[tally]
        return "inherited" if self._is_off(tally) or tally.tap in self._wrong else "passed", None

    def _judge(self, tally: LayerTally) -> None:
        tap = tally.tap
        if self._bits and (count := self._bits.differing[name_of(tap.stored.value)]):
            self.faults[tally] = diagnose_inexact(count)
            return
        if tally.alone.count and (self._is_rounding or not self._wrong.isdisjoint(self._inside_step(tap))):
            tally.own = tally.alone
        if not self._is_wrong_itself(tally):
            return
        self._wrong.add(tap)
        if not self._unstorable.isdisjoint(tap.sources):
            self._unstorable.add(tap)
            return
        diagnosis = diagnose(tally, self._all(tap.sources), self._subject, self._precision, self._tolerance)
        if tally.own.actual.non_finite or diagnosis.cause == "underflow":
            self._unstorable.add(tap)
        (self._harmless if self._dies_out(tally, diagnosis) else self.faults)[tally] = diagnosis

    def _is_wrong_itself(self, tally: LayerTally) -> bool:
        own = tally.own
        if own.actual.non_finite or self._tolerance is None:
            return own.actual.non_finite > 0
        if _is_step_function(tally.tap):
            return own.result().wrong_values > 100 * self._tolerance
        # What a fused ReLU leaves of its input may be far smaller than that input, whose rounding it carries.
        peaks = [source.own.expected.peak for source in self._all(tally.tap.sources) if source.fused]
        is_activation = tally.tap.stored.layer and tally.tap.stored.layer.op_type in RECTIFIERS
        return not own.relative_to(max([own.expected.peak, *peaks * bool(is_activation)])) <= self._tolerance

    def _is_off(self, tally: LayerTally) -> bool:
        errors = tally.accumulated
        within = self._tolerance is None or errors.relative_to(errors.expected.peak) <= self._tolerance
        return errors.actual.non_finite > 0 or not within

    def _dies_out(self, tally: LayerTally, diagnosis: Diagnosis) -> bool:
        """Whether values are lost that nothing depends on, as when a ReLU follows minus infinity."""
        if diagnosis.cause == "underflow":
            return not any(tap.is_output or not tap.readers for tap in self._spread(tally.tap, self._is_off))
        if diagnosis.cause != "overflow":
            return False
        spoiled = self._spread(tally.tap, lambda reader: reader.accumulated.actual.non_finite > 0)
        beyond = (reader for tap in spoiled for reader in tap.readers if reader not in spoiled)
        return not any(tap.is_output or not tap.readers for tap in spoiled) and not any(
            map(self._is_off, self._all(beyond))
        )

    def _spread(self, start: Tap, passes_on: Callable[[LayerTally], bool]) -> set[Tap]:
        return _reached([start], lambda tap: (reader for reader in tap.readers if passes_on(self._tallies[reader])))

    def _inside_step(self, tap: Tap) -> set[Tap]:
        """The layers that the compiled step computes on its way to this tap."""
        return _reached([tap], lambda tap: (source for source in tap.sources if self._tallies[source].fused)) - {tap}

    def _follows_a_step(self, tap: Tap) -> bool:
        before = _reached([tap], lambda tap: (source for source in tap.sources if self._is_off(self._tallies[source])))
        return any(map(_is_step_function, before))

    def _all(self, taps: Iterable[Tap]) -> list[LayerTally]:
        return [self._tallies[tap] for tap in taps]


def _reached(pending: list[Tap], following: Callable[[Tap], Iterable[Tap]]) -> set[Tap]:
    found = set(pending)
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return found


def _is_step_function(tap: Tap) -> bool:
    node = tap.stored.layer
    if node is None:
        return False
    rounds = node.op_type == "Cast" and tap.stored.dtype.kind != "f" and not tap.stored.grid
    return node.op_type in STEP_FUNCTIONS or bool(rounds)


def _own_snr(tally: LayerTally) -> float:
    return -math.inf if math.isnan(tally.own.snr_db) else tally.own.snr_db


def _loses_in_storing(tally: LayerTally) -> bool:
    """Then its readers, fed the reference's values, get them just as damaged."""
    return bool(tally.clipping and tally.clipping.cut_off + tally.clipping.rounded >= tally.own.noise / 2)
