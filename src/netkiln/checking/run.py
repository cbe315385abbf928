"""The pass over the samples, and the report that comes of it."""

from collections.abc import Iterable, Iterator

import numpy as np

from netkiln.checking.agreement import TOLERANCES, Agreement, AgreementTally
from netkiln.checking.causes import diagnose_inexact
from netkiln.checking.observers import Comparison, Observer
from netkiln.checking.pairing import pair_outputs
from netkiln.checking.results import CheckReport, Failure, LayerCheck
from netkiln.checking.verdict import Verdict
from netkiln.errors import DataError
from netkiln.model.graph import name_of
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

# Quantizing and converting leave up to this share of tensors that stand for nothing in the original.
_FEW = 0.1


def compare(observer: Observer, samples: Iterable[Sample], count: int, progress: Progress) -> CheckReport:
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
            answers.add(sample, outputs, [expected[name] for name in reference.output_shapes])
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
    verdict = Verdict(tallies, comparison)
    is_rounding = observer.rounding.explains_all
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
            yield layer, Failure(layer.name, why.cause, why.detail, *where, why.advice, why.command)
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


def _is_its_own_reference(comparison: Comparison) -> bool:
    """An INT8 Model without its FP32 original has only its bits to be checked."""
    return comparison.precision == "int8" and comparison.reference.model is comparison.subject.model
