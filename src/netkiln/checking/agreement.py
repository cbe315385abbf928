"""Whether two engines give the same answers in the task's own terms, with scores that are close."""

import heapq
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from netkiln.checking.ties import has_jumps, on_same_ranking, rankings_of, traced
from netkiln.engines.base import Engine
from netkiln.engines.choose import create_engine
from netkiln.errors import NetkilnError
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.seed import SEEDED
from netkiln.progress import Progress, no_progress
from netkiln.tasks import task_of, task_type
from netkiln.tasks.agreement import Compared, Comparer, Distance, Measure, all_hold
from netkiln.tasks.raw.agreement import RawOutputs
from netkiln.tasks.results import Prediction
from netkiln.tasks.samples import Sample

Precision = Literal["fp32", "fp16", "bf16", "int8"]

# How far a tensor may be from its reference, as a fraction of the reference's largest value. INT8 must be exact.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 2e-2}

# How far the scores' spread must stand above their error, for every task. 12 dB is an error of a quarter.
_LEAST_DB = {"fp32": 50.0, "fp16": 30.0, "bf16": 24.0, "int8": 12.0}
# Fewer than this settle only clear cases, so it is the least that is asked for.
FEWEST_ASKED = 4
_WORST_KEPT = 4
_NOTHING: Mapping[str, Array] = {}


@dataclass(frozen=True)
class SampleAgreement:
    name: str
    path: Path | None
    index: int
    value: float
    # The subject's answer and the reference's, as in `Compared`. None where the network has no task.
    answers: tuple[Prediction | None, Prediction | None] | None = field(
        repr=False, compare=False, metadata={"json": False}
    )
    harm: float | None = field(repr=False, metadata={"json": False})


@dataclass(frozen=True)
class Agreement:
    """The share of equal top-1 classes, equal pixels or matched boxes, and the signal-to-noise ratio of their scores.

    Where there is no task, or no box to match, both are the ratio of the worst `part` of the outputs.
    """

    measure: str
    value: float
    threshold: float
    # What else the task asks, such as an embedding's nearest neighbours.
    further: tuple[Measure, ...]
    scores_db: float
    scores_threshold: float
    # None where the samples are too few to tell. About `samples_needed` would.
    passed: bool | None
    samples: int
    samples_needed: int | None
    part: str | None
    # The samples that agree least, the worst first.
    worst: tuple[SampleAgreement, ...]
    # None where the measure is that ratio.
    comparer: type[Comparer] | None = field(repr=False, metadata={"json": False})

    def __str__(self) -> str:
        ratio = f"{self.scores_db:.1f} dB (needs {self.scores_threshold:.0f})"
        if self.comparer is None:
            return f"signal-to-noise ratio of the worst output, {self.part}: {ratio}"
        shown = self.comparer.shown
        share = f"{self.comparer.words}: {shown(self.value)} (needs {shown(self.threshold)})"
        return "; ".join([share, *map(str, self.further), f"signal-to-noise ratio of the scores: {ratio}"])


def measure_agreement(
    subject_engine: Engine,
    reference_engine: Engine,
    samples: Sequence[Sample],
    precision: str,
    *,
    progress: Progress = no_progress,
) -> Agreement:
    """Runs both engines on every sample. `precision` is the subject's, and sets the thresholds."""
    tally = AgreementTally(subject_engine.model, reference_engine.model, precision)
    outputs, rankings = subject_engine.model.output_shapes, rankings_of(subject_engine.model)
    for index, sample in enumerate(samples):
        found = traced(subject_engine, sample.inputs, {*outputs, *rankings}) if rankings else {}
        actual = [found[name] for name in outputs] if outputs.keys() <= found.keys() else subject_engine(*sample.inputs)
        tally.add(sample, actual, reference_engine(*sample.inputs), found)
        progress("Comparing answers", index + 1, len(samples))
    return tally.result()


class AgreementTally:
    """`measure_agreement`, for a caller who has the outputs already."""

    def __init__(self, subject: Model, reference: Model, precision: str) -> None:
        self._answers: Comparer | None = None
        model = reference if task_type(reference).decodes else subject
        with suppress(NetkilnError):
            task = task_of(model)
            self._answers = task.comparer(task, precision) if task.comparer else None
        self._rankings = rankings_of(reference)
        self._ranker = create_engine(reference, "reference") if self._rankings else None
        scores = [value for node in self._rankings.values() if (value := node.inputs[0])]
        self._raw = RawOutputs([*reference.graph.outputs, *scores])
        self._is_seeded = SEEDED in model.graph.metadata_props
        self._least_db = _LEAST_DB["int8" if has_jumps(reference) else precision]
        self._same, self._total = 0.0, 0
        self._errors: list[float] = []
        self._spreads: list[float] = []
        self._samples, self._finite = 0, True
        self._seen: set[int] = set()
        self._worst: dict[bool, list[tuple[tuple[float, ...], SampleAgreement]]] = {True: [], False: []}

    def add(
        self, sample: Sample, actual: Sequence[Array], expected: Sequence[Array], chosen: Mapping[str, Array] = _NOTHING
    ) -> None:
        """`chosen` has the subject's indices from each TopK, by the reference's names."""
        # A copy of an earlier sample is no new evidence.
        if (key := fingerprint(sample)) not in self._seen:
            self._seen.add(key)
            self._add_new(sample, actual, expected, chosen)
        self._samples += 1

    def result(self) -> Agreement:
        answers = self._answers if self._total else None
        if answers:
            distance, part = Distance.of(self._errors, self._spreads), None
            threshold, are_same = answers.judge(self._same, self._total)
            if self._is_seeded:
                threshold, are_same = 0.0, True  # Its answers are all near-ties, and mean nothing.
        else:
            distance, part = self._raw.worst()
            threshold, are_same = self._least_db, True
        scores_db = _in_decibels(distance.value if self._finite else math.inf)
        limit = math.pow(10, -self._least_db / 20)
        further = answers.further() if answers and not self._is_seeded else ()
        passed = all_hold(self._finite, are_same, distance.is_within(limit), *(measure.passed for measure in further))
        # Images that showed nothing will be as common among further ones.
        needed = math.ceil(distance.images_needed(limit) * len(self._seen) / max(distance.images, 1))
        return Agreement(
            measure=answers.measure if answers else "snr_db",
            value=self._same / self._total if answers else scores_db,
            threshold=threshold,
            further=further,
            scores_db=scores_db,
            scores_threshold=self._least_db,
            passed=passed,
            samples=self._samples,
            samples_needed=max(needed, 2 * len(self._seen), FEWEST_ASKED) if passed is None else None,
            part=part,
            worst=tuple(entry for _, entry in self._worst[not answers]),
            comparer=type(answers) if answers else None,
        )

    def is_among_worst(self, index: int) -> bool:
        """Whether the sample that was added at this place is one of those that agree least so far."""
        return any(entry.index == index for _, entry in self._worst[not self._total])

    def _add_raw(
        self, sample: Sample, actual: Sequence[Array], expected: Sequence[Array], chosen: Mapping[str, Array]
    ) -> float:
        """Rows are compared with the same rows, wherever the reference ranks them. The ranking is a part of its own."""
        if self._ranker and self._rankings.keys() <= chosen.keys():
            indices = {name: chosen[name] for name in self._rankings}
            found, ours, theirs = on_same_ranking(self._ranker, sample.inputs, indices)
            actual, expected = [*actual, *ours], [*(found[name] for name in self._ranker.model.output_shapes), *theirs]
        return self._raw.add(actual, expected)

    def _add_new(
        self, sample: Sample, actual: Sequence[Array], expected: Sequence[Array], chosen: Mapping[str, Array]
    ) -> None:
        finite = [all(np.isfinite(array).all() for array in side) for side in (actual, expected)]
        self._finite &= all(finite)
        snr = _in_decibels(self._add_raw(sample, actual, expected, chosen) if all(finite) else math.inf)
        found = None
        if self._answers and all(finite):
            found = self._answers.compare(actual, expected, sample.placement)
        elif self._answers:
            task, sides = self._answers.task, zip((actual, expected), finite, strict=True)
            ours, theirs = (task.decode(side, sample.placement, task.limits) if fine else None for side, fine in sides)
            found = Compared((ours, theirs), 0, 1, 0, 0, math.inf)
        if found:
            self._same, self._total = self._same + found.same, self._total + found.total
            self._errors.append(found.error)
            self._spreads.append(found.spread)
            self._remember(sample, (found.same / found.total if found.total else 1.0, snr), found, by_snr=False)
        self._remember(sample, (snr,), found, by_snr=True)

    def _remember(self, sample: Sample, rank: tuple[float, ...], found: Compared | None, *, by_snr: bool) -> None:
        """`rank` is the sample's agreement, and then what breaks a tie."""
        answers, harm = (found.answers, found.harm) if found else (None, None)
        entry = rank, SampleAgreement(sample.name, sample.path, self._samples, rank[0], answers, harm)
        self._worst[by_snr] = heapq.nsmallest(_WORST_KEPT, [*self._worst[by_snr], entry], key=lambda pair: pair[0])


def fingerprint(sample: Sample) -> int:
    """The same for samples with the same inputs."""
    return hash(tuple(array.tobytes() for array in sample.inputs))


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies. No noise is infinitely good, and NaN infinitely bad."""
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(signal + noise) else -math.inf


def _in_decibels(distance: float) -> float:
    return 2 * decibels(1, distance)


def harm_to_answers(
    models: tuple[Model, Model], sample: Sample, actual: Sequence[Array], expected: Sequence[Array]
) -> float:
    """How far an error moves the answers. Noise misleads: a head may clip scores far below any cut, at no loss."""
    tally = AgreementTally(*models, "int8")
    tally.add(sample, actual, expected)
    agreement = tally.result()
    harm = agreement.worst[0].harm
    return math.pow(10, -agreement.value / 20) if harm is None else harm
