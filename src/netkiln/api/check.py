"""`check`: every layer of a network against its FP32 reference."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from netkiln.checking.agreement import FEWEST_ASKED, Precision
from netkiln.checking.dumps import DumpWriter
from netkiln.checking.observers import PRECISIONS, comparison_of
from netkiln.checking.results import CheckReport
from netkiln.checking.run import check_dump, check_engine, noted
from netkiln.checking.sides import precision_of, side_of
from netkiln.checking.verify import half_sums_used
from netkiln.compiler.targets import find_target
from netkiln.data.datasets.splits import spread
from netkiln.engines.base import Engine
from netkiln.engines.choose import checked_model, create_engine, model_of, require_compilable
from netkiln.engines.half_sums import HalfSumsEngine
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.reference import Accumulation, ReferenceEngine
from netkiln.errors import NotRunError, UsageError
from netkiln.files import StrPath
from netkiln.formats.onnx.nms import without_nms
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.half_sums import HalfSums
from netkiln.progress import Progress, no_progress
from netkiln.quantizing import at_precision
from netkiln.tasks.samples import Sample, SampleSource, open_samples, picked, seeded_samples
from netkiln.text import counted

_SEEDED_SAMPLES = 2
_SEEDED_NOTES = {
    "fp32": "The input was seeded. Real images ({}) may reach other values.",
    "fp16": "The input was seeded, which does not rule out overflow. Give real images with {}.",
    "bf16": "The input was seeded, so it says little about accuracy. Give real images with {}.",
    "int8": "The input was seeded, so it says little about accuracy. Give real images with {}.",
}
_NO_ORIGINAL_NOTES = {
    "fp16": "The reference has the rounded weights too. Give the FP32 original with {} to see all the loss.",
    "bf16": "The reference rounds in the same way. Give the FP32 original with {} to see the loss.",
    "int8": "Accuracy was not checked. Give the FP32 original with {} to see the loss by layer.",
}
_DEVICE_ADVICE = "See how the device's converter treats this layer: its weights, padding and folded batch norm."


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
    """Compares every layer of a network with its FP32 reference, and names the first that goes wrong.

    Args:
        model: The Model to check, or a ready Engine. An Engine keeps its own kind, precision and target.
        samples: A folder or a list file of photos, their paths, or preprocessed arrays. None takes seeded input, which
            cannot show that a reduced precision is accurate enough.
        reference: The FP32 original to compare with. None takes the model itself.
        precision: Converts the model first. "fp16" converts as a plain device would, with no repair of overflow.
            "bf16" converts as `quantize` does. "int8" calibrates on half the samples and checks on the other half.
            None keeps the model's own precision.
        accumulate: The type in which an FP16 network keeps its sums. "fp16" simulates a device with no wider type.
        engine: The engine that runs the model, named as in `compile`. None takes "native", the generated C.
        target: The CPU to compile for, as `netkiln targets` lists them. "host" is this machine's.
        threads: The CPU threads that the networks run on.
        limit: Takes only this many of the samples, evenly spaced. None takes them all.
        repeat: How many times to run each sample. More than 1 shows whether the results vary between runs.
        dump: A folder to write each of the model's tensors to, as .npy files.
        against_dump: A folder of such files, as a device wrote them. They are checked in place of an engine's tensors.
        seed: The seed of the input where there are no samples.
        force: Lets `dump` replace files that were edited or came from another model.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with each layer's error in `layers`, the `first_failure`, and the `agreement` of the task's answers.
            `passed` is None where the target's code cannot run here, or where it takes `images_needed` real images to
            tell. A failed check raises nothing.

    Example:
        ```python
        report = netkiln.check(model, "photos/", precision="fp16")
        if report.passed is False:
            print(report.first_failure)
        ```
    """
    given = model_of(model, "check")
    reference = reference and checked_model(reference, "check")
    if not isinstance(model, Engine) and engine != "reference":
        given, reference = without_nms(given), reference and without_nms(reference)
    _require_options(precision, accumulate, limit, repeat)
    if limit and samples is None:
        raise UsageError(
            f"{Keyword('limit')} chooses among the images of {Keyword('samples')}", "Give them, or leave it out."
        )
    own, original = precision_of(given), reference or given
    notes = [_NO_ORIGINAL_NOTES[own].format(Keyword("reference"))] if reference is None and own != "fp32" else []
    if reference and None not in (ways := {given.card.preprocessing, reference.card.preprocessing}) and len(ways) > 1:
        notes.append(f"The two models preprocess photos differently. Both got the input of {given.name}.")
    quantizes = precision == "int8" != own and against_dump is None
    inputs = None
    if samples is not None:
        card = given.card.replace(preprocessing=given.card.preprocessing or original.card.preprocessing)
        inputs = open_samples(samples, given.with_card(card))
        inputs = picked(inputs, spread(range(len(inputs)), limit))

    chooses_engine = (engine, target, accumulate) != (None, "host", "fp32")
    if against_dump is not None:
        if dump is not None or repeat > 1 or chooses_engine:
            unused = ", ".join(str(Keyword(name)) for name in ("engine", "target", "accumulate", "dump", "repeat"))
            raise UsageError(f"{Keyword('against_dump')} runs no subject", f"{unused} have nothing to act on.")
        report = check_dump(Path(against_dump), given, original, inputs, precision, threads, progress)
        say_precision = f" If the device computes in FP16 or INT8, say so with {Keyword('precision')}."
        return noted(report, notes, _DEVICE_ADVICE + say_precision * (report.precision == "fp32"))

    if isinstance(model, Engine) and (precision not in (None, own) or chooses_engine):
        raise UsageError("a ready Engine cannot change its kind, precision or target", "Give the Model instead.")
    calibration: Sequence[Sample] = ()
    if quantizes:
        if inputs is None or len(inputs) < 2:
            needs = f"{Keyword('precision', 'int8')} needs real images, to calibrate on and to check on"
            raise UsageError(needs, f"Give {Keyword('samples')}.")
        if engine in (None, "native"):
            require_compilable(given)
        calibration, inputs = inputs[::2], inputs[1::2]
        notes.append(f"It was calibrated on {counted(len(calibration), 'other image')}.")
    subject = at_precision(given, precision or own, calibration, progress)
    side = side_of(subject)
    progress("Compiling", 0, None)
    described = f"{given.name} {'as plain' if side.precision == 'fp16' != own else 'in'} {side.precision.upper()}"
    try:
        running = model if isinstance(model, Engine) else _engine(subject, engine, accumulate, target, threads)
    except NotRunError as why:
        reasons = why.message, *why.details
        return CheckReport(None, None, described, original.name, "native", side.precision, 0, False, notes=reasons)
    exact = not isinstance(running, IntegerEngine)
    half_sums = HalfSums.DIRECT if accumulate == "fp16" else half_sums_used(running)
    described += " with FP16 sums" * bool(half_sums)
    comparison = comparison_of(side, original, side.precision, threads, exact=exact, half_sums=half_sums)
    writer = None if dump is None else DumpWriter(Path(dump), side, given.job, force=force)
    report = check_engine(
        comparison, running, inputs or seeded_samples(given, _SEEDED_SAMPLES, seed), repeat, writer, progress
    )
    if inputs is None:
        notes.append(_SEEDED_NOTES[report.precision].format(Keyword("samples")))
        if report.precision != "fp32" and report.agreement and report.passed:
            report = replace(report, passed=None, images_needed=FEWEST_ASKED)
    elif quantizes and report.images_needed:
        report = replace(report, images_needed=2 * report.images_needed)
    if accumulate == "fp16":
        advice = f"If it passes without {Keyword('accumulate', 'fp16')}, have the device keep its sums in FP32."
    elif report.precision == "bf16" and precision_of(original) != "bf16":
        advice = f"To leave this layer in FP32, quantize with {Keyword('keep_float')} and its name."
    elif reference and report.bit_exact is not False:
        advice = "The two models differ in this layer. Compare its weights and settings."
    elif report.precision != "fp32" and (engine == "reference" or report.bit_exact):
        advice = f"The engine is not at fault: this is what {report.precision.upper()} itself costs."
    else:
        advice = f"If it passes with {Keyword('engine', 'reference')}, the engine is at fault."
        advice += f" Another {Keyword('target')} may avoid that."
    return noted(replace(report, subject=described, real_images=inputs is not None), notes, advice)


def _engine(subject: Model, name: str | None, accumulate: Accumulation, target: str, threads: int) -> Engine:
    if accumulate == "fp32":
        if name == "reference" and precision_of(subject) == "fp16" and target != "host":
            engine = HalfSumsEngine if find_target(target).has_half_arithmetic else ReferenceEngine
            return engine(subject, threads)
        return create_engine(subject, name or "native", threads=threads, target=target)
    if precision_of(subject) != "fp16":
        raise UsageError(
            f"{Keyword('accumulate', 'fp16')} is for FP16 networks", f"Add {Keyword('precision', 'fp16')}."
        )
    if name not in (None, "reference") or target != "host":
        raise UsageError(
            f"the {name or 'native'} engine keeps its sums in FP32, or as the repair allowed",
            f"Leave out {Keyword('engine')} and {Keyword('target')} to simulate FP16 sums.",
        )
    return ReferenceEngine(subject, threads, accumulate=accumulate)


def _require_options(precision: str | None, accumulate: str, limit: int | None, repeat: int) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise UsageError(f"{precision} is not a precision", "The precisions are fp32, fp16, bf16 and int8.")
    if accumulate not in ("fp32", "fp16"):
        raise UsageError(f"sums cannot be kept in {accumulate}", "Give fp32 or fp16.")
    for name, count in (("limit", limit), ("repeat", repeat)):
        if count is not None and count < 1:
            raise UsageError(f"{Keyword(name, count)} must be at least 1")
