"""`quantize`: from a float Model to an FP16 or INT8 one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from netkiln.api.compile import compile, require_compilable, require_model
from netkiln.api.evaluate import evaluate
from netkiln.checking.agreement import FEWEST_ASKED, Agreement, Precision, measure_agreement
from netkiln.checking.agreement.confidence import all_hold
from netkiln.compress.fp16 import Repair, is_fp16, repair_fp16, widen
from netkiln.compress.int8 import Quantizer, Summary, meet_score, summarise
from netkiln.data.datasets import Dataset, open_dataset
from netkiln.errors import NetkilnWarning, QuantizationError, UsageError, warn
from netkiln.files import StrPath
from netkiln.inspection.health import require_healthy
from netkiln.model import Model
from netkiln.model.card import Calibration, Quantization, Rescale, validation_problems
from netkiln.passes.integer import is_quantized
from netkiln.progress import Progress, no_progress
from netkiln.quantizing.calibration import HELD_OUT_EVERY, calibration_samples, hold_out, warn_if_few
from netkiln.tasks.conventions import task_of
from netkiln.tasks.samples import Sample, SampleSource
from netkiln.tasks.scores import HEADLINE

# Scores are ratios of counts, so a drop of exactly the limit may come out a rounding error over it.
_SLACK = 1e-9


@dataclass(frozen=True)
class Exam:
    """Labelled data to score on, and by how much the score may fall."""

    data: StrPath | Dataset | None = None
    split: str | None = None
    max_drop: float | None = None
    engine: str = "native"
    threads: int = 1


@dataclass(frozen=True)
class Accuracy:
    # top1, miou or ap50, as fractions.
    metric: str
    fp32: float
    quantized: float
    max_drop: float | None
    samples: int


@dataclass(frozen=True)
class QuantizeReport:
    model: Model = field(repr=False, metadata={"json": False})
    precision: str
    calibration_samples: int
    # None where the images are too few to tell. About `images_needed` would, those for calibration included.
    passed: bool | None = None
    images_needed: int | None = None
    # On images kept out of calibration. With too few for that it is on those of calibration, and can only fail.
    held_out: bool = False
    agreement: Agreement | None = None
    accuracy: Accuracy | None = None
    int8: Summary | None = None
    fp16: Repair | None = None

    @property
    def misses_max_drop(self) -> bool:
        """It may also meet it only with every layer in float."""
        accuracy = self.accuracy
        if accuracy is None or accuracy.max_drop is None:
            return False
        is_within = accuracy.fp32 - accuracy.quantized <= accuracy.max_drop + _SLACK
        return not is_within or precision_of(self.model) != self.precision

    @property
    def finding(self) -> str:
        """What `passed` rests on, in words."""
        agreement = self.agreement
        if self.misses_max_drop:
            return f"no {self.precision.upper()} model is within --max-drop"
        assert agreement is not None
        where = "kept out of calibration" if self.held_out else "that it was calibrated on"
        found = f"{agreement}, on {agreement.samples:,} image(s) {where}"
        return f"it takes about {self.images_needed} different images to tell; {found}" if self.images_needed else found


def precision_of(model: Model) -> Precision:
    return "int8" if is_quantized(model) else "fp16" if is_fp16(model) else "fp32"


def quantize(
    model: Model,
    precision: str,
    samples: SampleSource | None = None,
    *,
    calibration: Calibration = "auto",
    rescale: Rescale = "fixed",
    weight_bits: int = 8,
    keep_float: Sequence[str] = (),
    integer_only: bool = False,
    max_drop: float | None = None,
    data: StrPath | Dataset | None = None,
    split: str | None = None,
    engine: str = "native",
    threads: int = 1,
    verify: bool = True,
    progress: Progress = no_progress,
) -> Model:
    """An "int8" or "fp16" Model, calibrated on a folder of photos, their paths, or preprocessed arrays.

    With `max_drop`, the most sensitive layers stay in float until the score on `data`, run by `engine`, falls by no
    more than that. The Card's `quantization.kept_float` lists them. Without `samples`, `data` gives the images.
    A network that unpools keeps its first layers in float, unless `integer_only`.

    Every fifth sample is kept out of calibration. If the answers on those are too far from FP32's, it raises
    QuantizationError, which holds the Model. With `verify=False` it calibrates on every sample, judges nothing but
    `max_drop`, and also takes a Model that cannot be compiled.
    """
    settings = _settings(
        calibration=calibration,
        rescale=rescale,
        weight_bits=weight_bits,
        keep_float=keep_float,
        integer_only=integer_only,
    )
    exam = Exam(data, split, max_drop, engine, threads)
    opened, exam = _prepare(model, precision, samples, settings, exam, for_c=verify)
    exam = Exam(threads=threads) if max_drop is None else exam
    report = (_make_and_judge if verify else _make)(model, precision, opened, settings, exam, progress)
    if report.passed is False or report.misses_max_drop:
        raise QuantizationError(report)
    if report.images_needed:
        warn(f"{model.name} in {precision.upper()} was not judged: {report.finding}")
    return report.model


def quantize_and_judge(
    model: Model,
    precision: str,
    samples: SampleSource | None,
    exam: Exam,
    *,
    progress: Progress = no_progress,
    **options: Any,
) -> QuantizeReport:
    """`quantize` with its `options`, which reports a failure instead of raising it."""
    settings = _settings(**options)
    opened, exam = _prepare(model, precision, samples, settings, exam, for_c=True)
    return _make_and_judge(model, precision, opened, settings, exam, progress)


def _make_and_judge(
    model: Model, precision: str, samples: Sequence[Sample], settings: Quantization, exam: Exam, progress: Progress
) -> QuantizeReport:
    calibration, held_out = hold_out(samples)
    report = _make(model, precision, calibration, settings, exam, progress)
    ours, theirs = (compile(side, "reference", threads=exam.threads) for side in (report.model, _in_fp32(model)))
    agreement = measure_agreement(ours, theirs, held_out or calibration, precision, progress=progress)
    passed = all_hold(agreement.passed, True if held_out else None, not report.misses_max_drop)
    needed = (agreement.samples_needed if held_out else None) or FEWEST_ASKED
    return replace(
        report,
        passed=passed,
        images_needed=needed * HELD_OUT_EVERY if passed is None else None,
        held_out=bool(held_out),
        agreement=agreement,
        int8=summarise(report.model) if is_quantized(report.model) else None,
    )


def _in_fp32(model: Model) -> Model:
    return widen(model) if is_fp16(model) else model


def _settings(keep_float: Sequence[str] = (), **fields: Any) -> Quantization:
    try:
        return Quantization(kept_float=(keep_float,) if isinstance(keep_float, str) else tuple(keep_float), **fields)
    except ValidationError as cause:
        raise UsageError("the settings for quantizing are not valid", *validation_problems(cause)) from cause


def _prepare(
    model: Model, precision: str, samples: SampleSource | None, settings: Quantization, exam: Exam, *, for_c: bool
) -> tuple[Sequence[Sample], Exam]:
    """Finds every fault that can be found before the work starts."""
    require_model(model, "quantize")
    if precision not in ("int8", "fp16"):
        raise UsageError(f"{precision} is not a precision to quantize to", "Choose int8 or fp16.")
    if precision == "fp16" and settings != Quantization():
        raise UsageError(
            "--calibration, --rescale, --weight-bits, --keep-float and --integer-only apply only to --precision int8"
        )
    if exam.max_drop is not None and not 0 <= exam.max_drop < 1:
        raise UsageError(f"--max-drop {exam.max_drop:g} is not a fraction below 1", "One point of accuracy is 0.01.")
    if exam.data is None and (exam.max_drop is not None or exam.split):
        raise UsageError("--max-drop and --split need labelled images to score on", "Give --data.")
    if exam.data is None and exam.engine != "native":
        raise UsageError(f"--engine {exam.engine} only scores labelled images", "Give --data, or leave it out.")
    if settings.integer_only and (settings.kept_float or exam.max_drop is not None):
        raise UsageError("--keep-float and --max-drop leave layers in float, which --integer-only forbids")
    if is_quantized(model):
        raise UsageError(f"{model.name} is INT8 already", "Quantize the float model that it was made from.")
    require_healthy(model)
    if for_c:
        require_compilable(model)
    data = exam.data
    dataset = data if data is None or isinstance(data, Dataset) else open_dataset(data, task=task_of(model))
    opened = calibration_samples(model, samples, dataset)
    if precision == "int8":
        warn_if_few(opened)
    return opened, replace(exam, data=dataset)


def _make(
    model: Model, precision: str, samples: Sequence[Sample], settings: Quantization, exam: Exam, progress: Progress
) -> QuantizeReport:
    quantizer = Quantizer(_in_fp32(model), samples, settings, progress) if precision == "int8" else None
    accuracy = None if exam.data is None else _accuracy(_in_fp32(model), exam, progress)

    def score(candidate: Model) -> float:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NetkilnWarning)  # Scoring the float model has given them once.
            return _accuracy(candidate, exam, progress).quantized

    if quantizer and accuracy and exam.max_drop is not None:
        best = meet_score(quantizer, score, accuracy.fp32 - exam.max_drop - _SLACK)
        return QuantizeReport(best.model, precision, len(samples), accuracy=replace(accuracy, quantized=best.score))
    if quantizer:
        made, repair = quantizer.quantize().model, None
    else:
        repair = repair_fp16(model, samples, progress=progress)
        made = repair.model
    accuracy = accuracy and replace(accuracy, quantized=score(made))
    return QuantizeReport(made, precision, len(samples), accuracy=accuracy, fp16=repair)


def _accuracy(model: Model, exam: Exam, progress: Progress) -> Accuracy:
    assert exam.data is not None
    # Only the reference engine rounds to FP16 as a device does.
    engine = "reference" if is_fp16(model) else exam.engine
    found = evaluate(model, exam.data, split=exam.split, engine=engine, threads=exam.threads, progress=progress)
    metric = HEADLINE[found.task]
    return Accuracy(metric, found.metrics[metric], found.metrics[metric], exam.max_drop, found.samples)
