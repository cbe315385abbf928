"""Makes a Model FP16, BF16 or INT8, and judges whether its answers hold."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from netkiln.checking.agreement import FEWEST_ASKED, Precision, measure_agreement
from netkiln.checking.sides import precision_of
from netkiln.compiler.targets import Target
from netkiln.compress.bf16 import to_bf16, without_rounding
from netkiln.compress.fp16 import is_fp16, plain_fp16, repair_sizes, widen
from netkiln.compress.int8 import Quantizer, meet_score, summarise
from netkiln.data.datasets import Dataset
from netkiln.data.datasets.splits import spread
from netkiln.engines.choose import checked_model, create_engine, engine_for, require_compilable
from netkiln.engines.half_sums import HalfSumsEngine
from netkiln.errors import NetkilnWarning, UsageError
from netkiln.evaluation import evaluation_by, set_up_scoring
from netkiln.files import StrPath
from netkiln.formats.onnx.nms import without_nms
from netkiln.inspection.health import require_healthy
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.bfloat16 import has_bfloats
from netkiln.model.card import Quantization, validation_problems
from netkiln.model.half_sums import half_sums_in
from netkiln.passes.integer import is_quantized
from netkiln.progress import Progress, no_progress
from netkiln.quantizing.calibration import HELD_OUT_EVERY, calibration_samples, dataset_for, hold_out, warn_if_few
from netkiln.quantizing.half_sums import allow_half_sums
from netkiln.quantizing.results import SLACK, Accuracy, QuantizeReport
from netkiln.tasks import scorer_of
from netkiln.tasks.agreement import ENOUGH, all_hold
from netkiln.tasks.samples import Sample, SampleSource, at_size_of, picked

# What FP16 sums may add, tried in turn while the answers fail: they are never the cause of a failure.
_SHARES_OF_NOISE = 1, 0.25, 0


@dataclass(frozen=True)
class AccuracyGoal:
    """Labelled data to score on, and by how much the score may fall."""

    data: StrPath | Dataset | None = None
    split: str | None = None
    max_drop: float | None = None
    engine: str = "native"
    threads: int = 1
    # Whether to score where no `max_drop` depends on it.
    is_reported: bool = True


def quantize_and_judge(
    model: Model,
    precision: str,
    samples: SampleSource | None,
    goal: AccuracyGoal,
    *,
    verify: bool = True,
    progress: Progress = no_progress,
    keep_float: Sequence[str] = (),
    other_sizes: Sequence[Model] = (),
    half_sums: bool = True,
    **options: Any,
) -> QuantizeReport:
    """`quantize` with its `options`, which reports a failure instead of raising it.

    Without `half_sums`, an FP16 Model is only for CPUs that keep their sums in FP32, and is quicker to make.
    """
    try:
        settings = Quantization(
            kept_float=(keep_float,) if isinstance(keep_float, str) else tuple(keep_float), **options
        )
    except ValidationError as cause:
        raise UsageError("the settings for quantizing are not valid", *validation_problems(cause)) from cause
    model = without_nms(checked_model(model, "quantize"))
    model, *other_sizes = map(_unrounded, (model, *other_sizes))
    _require_quantizable(model, precision, settings, goal)
    if verify:
        require_compilable(model)
    dataset = dataset_for(model, goal.data)
    has_none = precision == "bf16" and samples is None and dataset is None
    opened = () if has_none else calibration_samples(model, samples, dataset)
    if precision == "int8":
        warn_if_few(opened)
    goal = replace(goal, data=dataset if goal.is_reported or goal.max_drop is not None else None)
    calibration: Sequence[Sample] = ()
    if precision == "bf16":
        held_out = picked(opened, spread(range(len(opened)), ENOUGH))
    else:
        calibration, held_out = hold_out(opened) if verify else (opened, ())
    report = _make(model, other_sizes, precision, calibration, settings, goal, progress)
    samples, judge = held_out or calibration, partial(_judged, bool(held_out), goal.threads, progress)
    repairs = [made.fp16 for made in (report, *report.at_other_sizes) if made.fp16 and half_sums]
    for share in _SHARES_OF_NOISE:
        allow_half_sums(repairs, calibration, share, progress)
        if not verify:
            return report
        pairs = zip(report.at_other_sizes, other_sizes, strict=True)
        others = tuple(judge(made, other, at_size_of(other, samples)) for made, other in pairs)
        judged = replace(judge(report, model, samples), at_other_sizes=others)
        if all(made.passed is not False for made in (judged, *others)) or not half_sums_in(report.model.graph):
            break
    return judged


def _judged(
    held_out: bool, threads: int, progress: Progress, report: QuantizeReport, model: Model, samples: Sequence[Sample]
) -> QuantizeReport:
    if not samples:
        return replace(report, passed=False if report.misses_max_drop else None, images_needed=FEWEST_ASKED)
    ours, theirs = (create_engine(side, "reference", threads=threads) for side in (report.model, _in_fp32(model)))
    if half_sums_in(report.model.graph):
        # The answers must hold on every CPU, and so with the sums that round the most.
        ours = HalfSumsEngine(report.model, threads)
    agreement = measure_agreement(ours, theirs, samples, report.precision, progress=progress)
    passed = all_hold(agreement.passed, True if held_out else None, not report.misses_max_drop)
    needed = (agreement.samples_needed if held_out else None) or FEWEST_ASKED
    needed *= HELD_OUT_EVERY if report.calibration_samples else 1
    return replace(
        report,
        passed=passed,
        images_needed=needed if passed is None else None,
        held_out=held_out,
        agreement=agreement,
        int8=summarise(report.model) if is_quantized(report.model) else None,
    )


def at_precision(model: Model, precision: Precision, calibration: Sequence[Sample], progress: Progress) -> Model:
    """FP16 is what a plain device makes of the model: `check` never repairs its subject."""
    own = precision_of(model)
    if own == precision:
        return model
    if own == "int8":
        raise UsageError(f"{model.name} is INT8, and cannot become {precision.upper()}", "Give its FP32 original.")
    if precision == "int8":
        return quantize_and_judge(model, "int8", calibration, AccuracyGoal(), verify=False, progress=progress).model
    if precision == "bf16":
        return to_bf16(_in_fp32(model))
    return plain_fp16(_unrounded(model)) if precision == "fp16" else _in_fp32(_unrounded(model))


def _in_fp32(model: Model) -> Model:
    return widen(model) if is_fp16(model) else model


def _unrounded(model: Model) -> Model:
    return without_rounding(model) if has_bfloats(model.graph) else model


def _require_quantizable(model: Model, precision: str, settings: Quantization, goal: AccuracyGoal) -> None:
    """Finds every fault that can be found before the work starts."""
    max_drop, give_data = Keyword("max_drop"), f"Give {Keyword('data')}"
    if precision not in ("int8", "fp16", "bf16"):
        raise UsageError(f"{precision} is not a precision to quantize to", "Choose int8, fp16 or bf16.")
    if precision != "int8" and settings != Quantization(kept_float=settings.kept_float * (precision == "bf16")):
        names = "calibration", "rescale", "weight_bits", *["keep_float"] * (precision == "fp16"), "integer_only"
        *some, last = (str(Keyword(name)) for name in names)
        raise UsageError(f"{', '.join(some)} and {last} apply only to {Keyword('precision', 'int8')}")
    if goal.max_drop is not None and not 0 <= goal.max_drop < 1:
        raise UsageError(
            f"{Keyword('max_drop', goal.max_drop)} is not a fraction below 1", "One point of accuracy is 0.01."
        )
    if goal.data is None and (goal.max_drop is not None or goal.split):
        raise UsageError(f"{max_drop} and {Keyword('split')} need labelled images to score on", f"{give_data}.")
    if goal.data is None and goal.engine != "native":
        raise UsageError(
            f"{Keyword('engine', goal.engine)} only scores labelled images", f"{give_data}, or leave it out."
        )
    if settings.integer_only and (settings.kept_float or goal.max_drop is not None):
        raise UsageError(
            f"{Keyword('keep_float')} and {max_drop} leave layers in float, which {Keyword('integer_only')} forbids"
        )
    if is_quantized(model):
        raise UsageError(f"{model.name} is INT8 already", "Quantize the float model that it was made from.")
    require_healthy(model)


def _make(
    model: Model,
    other_sizes: Sequence[Model],
    precision: str,
    samples: Sequence[Sample],
    settings: Quantization,
    goal: AccuracyGoal,
    progress: Progress,
) -> QuantizeReport:
    quantizer = None
    if precision == "int8":
        quantizer = Quantizer(_in_fp32(model), samples, settings, progress, [_in_fp32(other) for other in other_sizes])
    accuracy = None if goal.data is None else _accuracy(_in_fp32(model), goal, progress)

    def score(candidate: Model) -> float:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NetkilnWarning)  # Scoring the float model has given them once.
            return _accuracy(candidate, goal, progress).quantized

    if quantizer and accuracy and goal.max_drop is not None:
        sign = accuracy.direction
        best = meet_score(quantizer, lambda made: sign * score(made), sign * accuracy.fp32 - goal.max_drop - SLACK)
        accuracy = replace(accuracy, quantized=sign * best.score)
        return QuantizeReport(best.model, precision, len(samples), accuracy=accuracy)
    if quantizer:
        made = quantizer.quantize()
        first, *others = (QuantizeReport(one, precision, len(samples)) for one in (made.model, *made.at_other_sizes))
    elif precision == "bf16":
        rounded = (to_bf16(_in_fp32(one), settings.kept_float) for one in (model, *other_sizes))
        first, *others = (QuantizeReport(one, precision, 0) for one in rounded)
    else:
        repairs = repair_sizes([model, *other_sizes], samples, progress)
        first, *others = (QuantizeReport(one.model, precision, len(samples), fp16=one) for one in repairs)
    accuracy = accuracy and replace(accuracy, quantized=score(first.model))
    return replace(first, accuracy=accuracy, at_other_sizes=tuple(others))


def _accuracy(model: Model, goal: AccuracyGoal, progress: Progress) -> Accuracy:
    assert goal.data is not None
    # Only the reference engine rounds to FP16 as a device does.
    engine = "reference" if is_fp16(model) else goal.engine
    make_engine = partial(engine_for, model, engine, goal.threads)
    found = evaluation_by(set_up_scoring(model, make_engine, goal.data, goal.split, progress))
    scorer = scorer_of(found.task)
    score = found.metrics[found.headline]
    return Accuracy(found.headline, score, score, goal.max_drop, found.samples, scorer.direction)


def quantize_if_asked(
    model: Model,
    precision: str | None,
    samples: SampleSource | None,
    options: Mapping[str, Any],
    progress: Progress,
    other_sizes: Sequence[Model],
    target: Target,
) -> QuantizeReport | None:
    own = precision_of(model)
    if precision == "fp32" != own:
        raise UsageError(f"{model.name} is {own.upper()}, and cannot be made FP32 again", "Build its FP32 original.")
    if precision not in (None, own):
        how = {"other_sizes": other_sizes, "half_sums": target.has_half_arithmetic, **options}
        return quantize_and_judge(model, str(precision), samples, AccuracyGoal(), progress=progress, **how)
    if options:
        raise UsageError(
            f"{Keyword('calibration')}, {Keyword('weight_bits')} and other INT8 options apply only while quantizing",
            f"Give a float model, and {Keyword('precision', 'int8')}.",
        )
    require_healthy(model)
    return None
