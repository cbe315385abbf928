"""`netkiln quantize`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from netkiln.cli.options import Data, EngineName, Force, Images, Json, ModelOptions, PrecisionOptions, Split, Threads


def quantize(
    source: ModelOptions,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    how: PrecisionOptions,
    precision: Annotated[Literal["int8", "fp16", "bf16"], Option(help="What to quantize to.")] = "int8",
    images: Images = None,
    data: Data = None,
    split: Split = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="X", help="The most that the main score, such as top-1, may fall on --data; 0.01 is one point."),
    ] = None,
    engine: EngineName = "native",
    threads: Threads = 1,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Make an INT8, FP16 or BF16 model, and check its answers.

    INT8 and FP16 are calibrated on --images or --data, and every fifth image is kept back for the check. BF16 needs no
    calibration. With --max-drop, INT8 leaves the most sensitive layers in float. It exits with 1 if the check fails.

    Example: netkiln quantize model.onnx -o small.onnx --images photos/
    """
    from netkiln.loading.sources import named_origin
    from netkiln.model.model import reducing, require_savable
    from netkiln.quantizing import AccuracyGoal, quantize_and_judge
    from netkiln.quantizing.views import print_quantized, quantized_as_json
    from netkiln.report.terminal import print_json, progress_bar

    require_savable(output, reducing(named_origin(source.model, source.weights)), force=force)
    goal = AccuracyGoal(data, split, max_drop, engine, threads)
    model = source.load(images=images)
    with progress_bar() as progress:
        report = quantize_and_judge(model, precision, images, goal, progress=progress, **how.keywords)
    report.model.save(output, force=force)
    print_json(quantized_as_json(report, output)) if as_json else print_quantized(report, output)
    raise Exit(1 if report.passed is False else 0)
