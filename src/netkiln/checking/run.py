"""Checks an engine or a device's dump: the pass over the samples, and the report that comes of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from netkiln.checking.agreement import TOLERANCES, Agreement, AgreementTally, Precision
from netkiln.checking.bits import RepeatTally
from netkiln.checking.causes import diagnose_inexact
from netkiln.checking.dumps import DumpReader, DumpWriter
from netkiln.checking.observers import DumpObserver, EngineObserver, LayerComparison, Observer, comparison_of
from netkiln.checking.pairing import pair_outputs
from netkiln.checking.results import CheckReport, Failure, LayerCheck
from netkiln.checking.sides import side_of
from netkiln.checking.verdict import Verdict
from netkiln.engines.base import Engine
from netkiln.engines.half_sums import HalfSumsEngine
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.native import NativeEngine
from netkiln.errors import DataError
from netkiln.model import Model
from netkiln.model.graph import name_of
from netkiln.model.half_sums import HalfSums, half_sums_in
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample
from netkiln.text import counted, some

# Quantizing and converting leave up to this share of tensors that stand for nothing in the original.
_FEW = 0.1


def check_engine(
    comparison: LayerComparison,
    engine: Engine,
    samples: Sequence[Sample],
    repeat: int,
    writer: DumpWriter | None,
    progress: Progress,
) -> CheckReport:
    observer = EngineObserver(comparison, engine, _unfused(engine))
    repeats = RepeatTally(engine, comparison.subject, repeat)

    def stream() -> Iterator[Sample]:
        for index, sample in enumerate(samples):
            yield sample
            if repeat > 1:
                repeats.add(sample)
            if writer:
                writer.write(index, sample, observer.engines)

    report = _compare(observer, stream(), len(samples), progress)
    failure = report.first_failure or repeats.failure(report.layers[-1].name)
    is_reference = isinstance(engine, IntegerEngine | HalfSumsEngine)
    name = "reference" if is_reference else type(engine).__name__.removesuffix("Engine").lower()
    repeatability = repeats.result() if repeat > 1 else None
    report = replace(report, engine=name, repeatability=repeatability)
    if failure:
        report = replace(report, passed=False, first_failure=failure, images_needed=None)
    if writer and (others := [folder.name for folder in writer.others()]):
        return noted(report, [f"The dump's folder also holds samples of an earlier run: {some(others)}"])
    return report


def check_dump(
    folder: Path,
    model: Model,
    reference: Model,
    photos: Sequence[Sample] | None,
    precision: Precision | None,
    threads: int,
    progress: Progress,
) -> CheckReport:
    side = side_of(model)
    reader = DumpReader(folder, side)
    precision = precision or ("fp16" if side.precision == "fp32" and reader.has_halves() else side.precision)
    half_sums = max([HalfSums.DIRECT, *half_sums_in(model.graph).values()])
    observer = DumpObserver(comparison_of(side, reference, precision, threads, exact=True, half_sums=half_sums), reader)
    report = _compare(observer, reader.samples(photos), len(reader), progress)
    notes = []
    if absent := len(observer.comparison.tallies) - len(report.layers):
        tensors = counted(absent, "tensor")
        notes.append(f"The dump lacks {tensors}, so a fault there shows in the next layer that it has.")
    if unknown := reader.unknown_files():
        notes.append(f"Skipped {counted(len(unknown), 'file')} with the name of no tensor: {some(unknown)}")
    if reader.other_inputs:
        notes.append(
            f"The dump's input is not what netkiln makes of {some(reader.other_inputs)}: check the preprocessing."
        )
    return noted(replace(report, subject=f"the dump in {folder}", engine="dump"), notes)


def noted(report: CheckReport, notes: Sequence[str], advice: str = "") -> CheckReport:
    """`advice` is for a failure that has no cure of its own."""
    failure = report.first_failure and replace(report.first_failure, advice=report.first_failure.advice or advice)
    return replace(report, notes=(*notes, *report.notes), first_failure=failure)


def _compare(observer: Observer, samples: Iterable[Sample], count: int, progress: Progress) -> CheckReport:
    """The report on `count` samples. What ran the subject, and on which kind of input, is the caller's to fill in."""
    comparison = observer.comparison
    agreement, worst = _observe(observer, samples, count, progress)
    judged = list(_judged(observer, agreement, worst))
    failure = next((failure for _, failure in judged if failure), None)
    bits = comparison.bits
    if bits and bits.differing and not failure:  # In a tensor that stands for none of the reference's.
        name, sample = next(iter(bits.first_sample.items()))
        failure = Failure(name, "mismatch", diagnose_inexact(bits.differing[name]).detail, sample.name, sample.path)
    arithmetic = "integer arithmetic" if comparison.reference.precision == "int8" else "FP32"
    # FP32 is judged by its layers, which one image shows. Reduced precision also needs evidence about the answers.
    needed = agreement.samples_needed if agreement and not failure and comparison.precision != "fp32" else None
    return CheckReport(
        passed=None if needed else failure is None,
        images_needed=needed,
        first_failure=failure,
        subject=comparison.subject.model.name,
        reference=f"{comparison.reference.model.name} in {arithmetic}",
        engine="",
        precision=comparison.precision,
        samples=count,
        real_images=True,
        tolerance=comparison.tolerance,
        agreement=agreement,
        unfused_difference=observer.unfused_difference,
        bit_exact=not bits.differing if bits else None,
        notes=tuple(_notes(observer, agreement)),
        layers=tuple(layer for layer, _ in judged),
    )


def _observe(
    observer: Observer, samples: Iterable[Sample], count: int, progress: Progress
) -> tuple[Agreement | None, list[Sample]]:
    """The agreement, unless some output is missing on either side, and the samples that agree least."""
    comparison = observer.comparison
    subject, reference = comparison.subject.model, comparison.reference.model
    ours = {theirs: name for name, theirs in pair_outputs(subject, reference).items()}
    answers = None if _is_its_own_reference(comparison) else AgreementTally(subject, reference, comparison.precision)
    worst: dict[int, Sample] = {}
    for index, sample in enumerate(samples):
        progress("Checking layers", index, count)
        if not all(np.isfinite(array).all() for array in sample.inputs):
            raise DataError(f"{sample.path or sample.name} gives an input that holds NaN or infinity")
        actual, expected = observer.observe(index, sample)
        if answers and all(ours.get(name) in actual for name in reference.output_shapes):
            outputs = [actual[ours[name]].reshape(shape) for name, shape in reference.output_shapes.items()]
            taps = (tally.tap for tally in comparison.tallies.values() if tally.tap.stored.tensor in actual)
            chosen = {tap.counterpart: actual[tap.stored.tensor] for tap in taps}
            answers.add(sample, outputs, [expected[name] for name in reference.output_shapes], chosen)
            worst = {place: kept for place, kept in (*worst.items(), (index, sample)) if answers.is_among_worst(place)}
        else:
            answers = None
        del actual, expected  # Or two samples' tensors would be alive at once.
    return answers.result() if answers else None, list(worst.values())


def _judged(
    observer: Observer, agreement: Agreement | None, worst: list[Sample]
) -> Iterator[tuple[LayerCheck, Failure | None]]:
    comparison = observer.comparison
    tallies = [tally for tally in comparison.tallies.values() if tally.accumulated.count]
    is_rounding = observer.rounding.explains_all
    verdict = Verdict(tallies, comparison, is_rounding=is_rounding)
    if comparison.precision == "fp32":
        verdict.blame_for_weights()
        if not is_rounding:
            verdict.blame_for_drift()
    if agreement and agreement.passed is False and not is_rounding:
        verdict.blame_for_loss(
            lambda suspects: np.sum([observer.harm_of(suspects, sample) for sample in worst], axis=0).tolist()
        )
    for tally in tallies:
        status, why = verdict.status_of(tally)
        inexact = comparison.bits.first_sample.get(name_of(tally.tap.stored.value)) if comparison.bits else None
        layer = tally.result(status, why.cause if why else None, inexact)
        if why and status == "failed":
            where = layer.worst_image, layer.worst_path
            yield (
                layer,
                Failure(
                    layer.name, why.cause, why.detail, *where, why.advice, str(why.cure) if why.cure else None, why.cure
                ),
            )
        else:
            yield layer, None


def _notes(observer: Observer, agreement: Agreement | None) -> Iterator[str]:
    comparison, rounding = observer.comparison, observer.rounding
    if rounding.explains_all or any(rounding.limit(name) > TOLERANCES["fp32"] for name in rounding.watched):
        ours, theirs = (max(errors.values()) for errors in (rounding.subject, rounding.reference))
        yield f"The network amplifies rounding: the subject is {ours:.1e} from float64, and the reference {theirs:.1e}."
    total = len(comparison.subject.stored)
    if (unpaired := total - len(comparison.tallies)) > _FEW * total:
        yield f"{unpaired} of {total} tensors are not in the reference, so a fault there shows in the next layer."
    if agreement is None and not _is_its_own_reference(comparison):
        yield "The answers were not compared, because an output is missing on one side."


def _is_its_own_reference(comparison: LayerComparison) -> bool:
    """An INT8 Model without its FP32 original has only its bits to be checked."""
    return comparison.precision == "int8" and comparison.reference.model is comparison.subject.model


def _unfused(engine: Engine) -> Callable[[], Engine] | None:
    if not isinstance(engine, NativeEngine):
        return None
    return partial(NativeEngine, engine.model, engine.threads, target=engine.plan.target.name, fuse=False)
