"""`quantize`: from a float Model to an FP16, BF16 or INT8 one."""

from collections.abc import Sequence

from netkiln.data.datasets import Dataset
from netkiln.errors import QuantizationError, warn
from netkiln.files import StrPath
from netkiln.model import Model
from netkiln.model.card import Calibration, Rescale
from netkiln.progress import Progress, no_progress
from netkiln.quantizing import AccuracyGoal, quantize_and_judge
from netkiln.tasks.samples import SampleSource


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

    A "bf16" Model needs no calibration, so its samples only judge it. It also takes `keep_float`.

    With `max_drop`, the most sensitive layers stay in float until the score on `data`, run by `engine`, falls by no
    more than that. The Card's `quantization.kept_float` lists them. Without `samples`, `data` gives the images.
    The first layers of a network that unpools, and the last weights before a TopK, stay in float unless `integer_only`.

    Every fifth sample is kept out of calibration. If the answers on those are too far from FP32's, it raises
    QuantizationError, which holds the Model. With `verify=False` it calibrates on every sample, judges nothing but
    `max_drop`, and also takes a Model that cannot be compiled.
    """
    report = quantize_and_judge(
        model,
        precision,
        samples,
        AccuracyGoal(data, split, max_drop, engine, threads, is_reported=False),
        verify=verify,
        progress=progress,
        calibration=calibration,
        rescale=rescale,
        weight_bits=weight_bits,
        keep_float=keep_float,
        integer_only=integer_only,
    )
    if report.passed is False or report.misses_max_drop:
        raise QuantizationError(report)
    if report.images_needed:
        warn(f"{model.name} in {precision.upper()} was not judged: {report.finding}")
    return report.model
