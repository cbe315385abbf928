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
    """Makes an INT8, FP16 or BF16 Model from a float one, and checks that its answers hold.

    Every fifth sample, up to 100, is kept out of calibration, and the answers on those samples are compared with
    FP32's. BF16 needs no calibration, so its samples serve only for that comparison. If the samples are too few to
    tell, a warning says so.

    Args:
        model: The float Model.
        precision: "int8", "fp16" or "bf16".
        samples: A folder or a list file of photos, their paths, or preprocessed arrays. Give 20 to 1,000 like those
            that the model will see. None takes up to 500 training images of `data`.
        calibration: For INT8, how each tensor's range is clipped: "minmax", "percentile", "mse" or "kl". "auto"
            chooses for each tensor, by the error that it measures.
        rescale: For INT8, how sums are scaled back to 8 bits. "fixed" allows any multiplier. "shift" and
            "double-shift" allow those with one or two bits set, for hardware without a wide multiplier.
        weight_bits: For INT8, the width of the weights, from 4 to 8 bits.
        keep_float: For INT8 and BF16, the names of layers to leave in float.
        integer_only: For INT8, also quantizes the layers that would stay in float for accuracy's sake, such as the
            first layers of a network that unpools and the last weights before a TopK.
        max_drop: The most that the task's main score on `data` may worsen, where 0.01 is one point of accuracy. In
            INT8 the most sensitive layers stay in float until that holds, and `card.quantization.kept_float` lists
            them. None scores nothing.
        data: A labelled data set, for `max_drop`, and for the samples if `samples` is None.
        split: The split of `data` that `max_drop` is scored on. None takes val, or else test, or else all of a data
            set that has no splits.
        engine: The engine that scores `max_drop`, named as in `compile`. An FP16 Model is always scored by "reference".
        threads: The CPU threads for scoring and for comparing the answers.
        verify: False calibrates on every sample and judges nothing but `max_drop`. It then also takes a Model that
            cannot be compiled.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A new Model in that precision.

    Raises:
        QuantizationError: The answers are too far from FP32's, or `max_drop` is missed. The error holds the Model.

    Example:
        ```python
        small = netkiln.quantize(model, "int8", "photos/")
        small.save("small.onnx")
        ```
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
