"""`check`: every layer of a network against its FP32 reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from netkiln.api.check_subjects import PRECISIONS, at_precision, comparison_of, side_of
from netkiln.api.compile import compile, require_compilable, require_model
from netkiln.api.quantize import precision_of
from netkiln.checking.agreement import FEWEST_ASKED, Precision
from netkiln.checking.dumps import DumpReader, DumpWriter
from netkiln.checking.observers import Comparison, DumpObserver, EngineObserver
from netkiln.checking.repeat import RepeatTally
from netkiln.checking.results import CheckReport
from netkiln.checking.run import compare
from netkiln.data.datasets.splits import spread
from netkiln.engines.base import Engine
from netkiln.engines.choose import model_of
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.native import NativeEngine
from netkiln.engines.reference import Accumulation, ReferenceEngine
from netkiln.errors import NotRunError, UsageError
from netkiln.files import StrPath
from netkiln.model import Model
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample, SampleSource, open_samples, picked, seeded_samples
from netkiln.tasks.scores.matching import some

_SEEDED_SAMPLES = 2
_SEEDED_NOTES = {
    "fp32": "The input was seeded. Real images (--images) may reach other values.",
    "fp16": "The input was seeded, which does not rule out overflow. Give real images with --images.",
    "int8": "The input was seeded, so it says little about accuracy. Give real images with --images.",
}
_NO_ORIGINAL_NOTES = {
    "fp16": "The reference has the rounded weights too. Give the FP32 original with --against to see all the loss.",
    "int8": "Accuracy was not checked. Give the FP32 original with --against to see the loss by layer.",
}
_MODEL_ADVICE = "The two models differ in this layer. Compare its weights and settings."
_ENGINE_ADVICE = "If it passes with --engine reference, the engine is at fault. Another --target may avoid that."
_SUMS_ADVICE = "If it passes without --accumulate fp16, have the device keep its sums in FP32."
_DEVICE_ADVICE = "See how the device's converter treats this layer: its weights, padding and folded batch norm."
_SAY_PRECISION = " If the device computes in FP16 or INT8, say so with --precision."


def check(
    model: Model | Engine,
    samples: SampleSource | None = None,
    *,
    reference: Model | None = None,
    precision: Precision | None = None,
    accumulate: Accumulation = "fp32",
    engine: str | None = None,
    target: str = "host",
    threads: int = 1,
    limit: int | None = None,
    repeat: int = 1,
    dump: StrPath | None = None,
    against_dump: StrPath | None = None,
    seed: int = 0,
    force: bool = False,
    progress: Progress = no_progress,
) -> CheckReport:
    """Compares every layer of a Model (run by `engine`, by default the compiled C) or of a ready Engine.

    `reference` is the FP32 original, by default the model itself. `precision` converts the model first: "fp16" as a
    plain device would, with no repair and with sums of type `accumulate`; "int8" by calibrating on half the samples.
    Without `samples` the input is seeded; `limit` takes that many, evenly spaced. `repeat` runs each sample that often.
    `dump` is a folder to write each tensor to, and `against_dump` one to read the subject's tensors from.
    """
    given = model_of(model, "check")
    require_model(reference or given, "check")
    _require_options(precision, accumulate, limit, repeat)
    if limit and samples is None:
        raise UsageError("--limit chooses among the images of --images", "Give them, or leave it out.")
    own, original = precision_of(given), reference or given
    notes = [_NO_ORIGINAL_NOTES[own]] if reference is None and own != "fp32" else []
    if reference and None not in (ways := {given.card.preprocessing, reference.card.preprocessing}) and len(ways) > 1:
        notes.append(f"The two models preprocess photos differently. Both got the input of {given.name}.")
    quantizes = precision == "int8" != own and against_dump is None
    inputs = None
    if samples is not None:
        inputs = open_samples(samples, _with_preprocessing(given, original))
        inputs = picked(inputs, spread(range(len(inputs)), limit))

    if against_dump is not None:
        if dump is not None or repeat > 1 or (engine, target, accumulate) != (None, "host", "fp32"):
            raise UsageError(
                "--against-dump runs no subject",
                "--engine, --target, --accumulate, --dump and --repeat have nothing to act on.",
            )
        report = _check_dump(Path(against_dump), given, original, inputs, precision, threads, progress)
        return _noted(report, notes, _DEVICE_ADVICE + _SAY_PRECISION * (report.precision == "fp32"))

    if isinstance(model, Engine) and (precision not in (None, own) or accumulate != "fp32" or target != "host"):
        raise UsageError("a ready Engine cannot change its precision or its target", "Give the Model instead.")
    calibration: Sequence[Sample] = ()
    if quantizes:
        if inputs is None or len(inputs) < 2:
            raise UsageError("--precision int8 needs real images, to calibrate on and to check on", "Give --images.")
        if engine in (None, "native"):
            require_compilable(given)
        calibration, inputs = inputs[::2], inputs[1::2]
        notes.append(f"It was calibrated on {len(calibration):,} other image(s).")
    subject = at_precision(given, precision or own, calibration, progress)
    side = side_of(subject)
    progress("Compiling", 0, None)
    described = f"{given.name} {'as plain' if side.precision == 'fp16' != own else 'in'} {side.precision.upper()}"
    described += " with FP16 sums" * (accumulate == "fp16")
    try:
        running = model if isinstance(model, Engine) else _engine(subject, engine, accumulate, target, threads)
    except NotRunError as why:
        reasons = why.message, *why.details
        return CheckReport(None, None, described, original.name, "native", side.precision, 0, False, notes=reasons)
    exact = not isinstance(running, IntegerEngine)
    comparison = comparison_of(side, original, side.precision, threads, exact=exact, half_sums=accumulate == "fp16")
    writer = None if dump is None else DumpWriter(Path(dump), side, given.job, force=force)
    report = _check_engine(
        comparison, running, inputs or seeded_samples(given, _SEEDED_SAMPLES, seed), repeat, writer, progress
    )
    if inputs is None:
        notes.append(_SEEDED_NOTES[report.precision])
        if report.precision != "fp32" and report.agreement and report.passed:
            report = replace(report, passed=None, images_needed=FEWEST_ASKED)
    elif quantizes and report.images_needed:
        report = replace(report, images_needed=2 * report.images_needed)
    advice = _MODEL_ADVICE if reference and report.bit_exact is not False else _ENGINE_ADVICE
    advice = _SUMS_ADVICE if accumulate == "fp16" else advice
    return _noted(replace(report, subject=described, real_images=inputs is not None), notes, advice)


def _check_engine(
    comparison: Comparison,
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

    report = compare(observer, stream(), len(samples), progress)
    failure = report.first_failure or repeats.failure(report.layers[-1].name)
    name = "reference" if isinstance(engine, IntegerEngine) else type(engine).__name__.removesuffix("Engine").lower()
    repeatability = repeats.result() if repeat > 1 else None
    report = replace(report, engine=name, repeatability=repeatability)
    if failure:
        report = replace(report, passed=False, first_failure=failure, images_needed=None)
    if writer and (others := [folder.name for folder in writer.others()]):
        return _noted(report, [f"The dump's folder also holds samples of an earlier run: {some(others)}"])
    return report


def _check_dump(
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
    observer = DumpObserver(comparison_of(side, reference, precision, threads, exact=True, half_sums=True), reader)
    report = compare(observer, reader.samples(photos), len(reader), progress)
    notes = []
    if absent := len(observer.comparison.tallies) - len(report.layers):
        notes.append(f"The dump lacks {absent} tensor(s), so a fault there shows in the next layer that it has.")
    if unknown := reader.unknown_files():
        notes.append(f"{len(unknown)} file(s) have the name of no tensor, and were passed over: {some(unknown)}")
    if reader.other_inputs:
        notes.append(
            f"The dump's input is not what netkiln makes of {some(reader.other_inputs)}: check the preprocessing."
        )
    return _noted(replace(report, subject=f"the dump in {folder}", engine="dump"), notes)


def _with_preprocessing(model: Model, reference: Model) -> Model:
    return model.with_card(model.card.replace(preprocessing=model.card.preprocessing or reference.card.preprocessing))


def _engine(subject: Model, name: str | None, accumulate: Accumulation, target: str, threads: int) -> Engine:
    if accumulate == "fp32":
        return compile(subject, name or "native", threads=threads, target=target)
    if precision_of(subject) != "fp16":
        raise UsageError("--accumulate fp16 is for FP16 networks", "Add --precision fp16.")
    if name not in (None, "reference") or target != "host":
        raise UsageError(
            f"the {name or 'native'} engine keeps its sums in FP32",
            "Leave out --engine and --target to simulate FP16 sums.",
        )
    return ReferenceEngine(subject, threads, accumulate=accumulate)


def _unfused(engine: Engine) -> Callable[[], Engine] | None:
    if not isinstance(engine, NativeEngine):
        return None
    return partial(NativeEngine, engine.model, engine.threads, target=engine.plan.target.name, fuse=False)


def _noted(report: CheckReport, notes: Sequence[str], advice: str = "") -> CheckReport:
    """`advice` is for a failure that has no cure of its own."""
    failure = report.first_failure and replace(report.first_failure, advice=report.first_failure.advice or advice)
    return replace(report, notes=(*notes, *report.notes), first_failure=failure)


def _require_options(precision: str | None, accumulate: str, limit: int | None, repeat: int) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise UsageError(f"{precision} is not a precision", "The precisions are fp32, fp16 and int8.")
    if accumulate not in ("fp32", "fp16"):
        raise UsageError(f"sums cannot be kept in {accumulate}", "Give fp32 or fp16.")
    for flag, count in (("--limit", limit), ("--repeat", repeat)):
        if count is not None and count < 1:
            raise UsageError(f"{flag} {count} must be at least 1")
