"""`netkiln check`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from netkiln.cli.options import EngineName, Images, Json, ModelOptions, PageOptions, Precision, Target, Threads
from netkiln.errors import UsageError
from netkiln.report.text import shell_line

if TYPE_CHECKING:
    from netkiln.checking.results import CheckReport
    from netkiln.model import Model


def check(
    source: ModelOptions,
    page: PageOptions,
    images: Images = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Check only N images, evenly spaced.")] = None,
    precision: Precision = None,
    accumulate: Annotated[Literal["fp32", "fp16"], Option(help="With FP16: the type that sums are kept in.")] = "fp32",
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Another model to compare with, such as the FP32 original.")
    ] = None,
    against_weights: Annotated[Path | None, Option(metavar="FILE", help="The weights of --against.")] = None,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write each layer's output as a .npy file.")] = None,
    against_dump: Annotated[
        Path | None, Option(metavar="DIR", help="Check the layer outputs that a device wrote as .npy files.")
    ] = None,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Run each image N times, to see if results vary.")] = 1,
    engine: EngineName = "native",
    target: Target = "host",
    threads: Threads = 1,
    ncsdk: Annotated[bool, Option("--ncsdk", help="Print NCSDK's five error figures for every layer.")] = False,
    json: Json = False,
) -> None:
    """Find the first layer that gives wrong results, and why.

    Every layer is compared with the FP32 reference. It exits with 1 if one is at fault.

    --precision fp16 shows what a plain FP16 device would do with the model. `netkiln quantize` repairs overflow.

    Example: netkiln check model.onnx --precision fp16 --images photos/
    """
    from netkiln.api.check import check as check_model
    from netkiln.checking.sides import precision_of
    from netkiln.checking.views.terminal import print_check
    from netkiln.report.terminal import print_json, progress_bar

    if against_weights and not against:
        raise UsageError("--against-weights needs --against", "Name the reference's model file too.")
    other = dataclasses.replace(source, model=against, weights=against_weights, dialect=None) if against else None
    model = source.load(images=images)
    reference = _load_reference(other, model, images) if other else None
    with progress_bar() as progress:
        report = check_model(
            model,
            images,
            reference=reference,
            precision=precision,
            accumulate=accumulate,
            engine=None if engine == "native" else engine,
            target=target,
            threads=threads,
            limit=limit,
            repeat=repeat,
            dump=dump,
            against_dump=against_dump,
            seed=source.seed,
            force=page.force,
            progress=progress,
        )
    report = _with_real_command(report, other if other and precision_of(model) != "fp32" else source, images)
    print_json(report) if json else print_check(report, ncsdk=ncsdk)
    if page.html:
        from netkiln.checking.views.page import check_page

        page.write(lambda: check_page(report, model))
    raise Exit(1 if report.passed is False else 0)


def _load_reference(options: ModelOptions, subject: "Model", images: Path | None) -> "Model":
    """At the subject's size: a quantized file is fixed at the size that it was made at."""
    if options.size is None and subject.size:
        options = dataclasses.replace(options, size="{}x{}".format(*subject.size))
    return options.load(images=images)


def _with_real_command(report: "CheckReport", original: ModelOptions, images: Path | None) -> "CheckReport":
    """Puts the user's own files and options into the cure, so that it can be run as it is printed."""
    if not (failure := report.first_failure) or not (cure := failure.cure):
        return report
    words = ["netkiln", "quantize" if cure.precision else "inspect", *_arguments(original)]
    if cure.precision:
        output = f"{Path(original.model).stem}-{cure.precision}.onnx"
        words += ["--precision", cure.precision, "--images", str(images or "PHOTOS"), "-o", output]
    if cure.max_drop:
        words += ["--data", "LABELLED", "--max-drop", str(cure.max_drop)]
    command = shell_line(*words)
    return dataclasses.replace(report, first_failure=dataclasses.replace(failure, command=command))


def _arguments(options: ModelOptions) -> list[str]:
    arguments = [options.model]
    for field in dataclasses.fields(options)[1:]:
        flag, value = f"--{field.name.replace('_', '-')}", getattr(options, field.name)
        if value is True:
            arguments.append(flag)
        elif value and value != field.default:
            arguments += [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return arguments
