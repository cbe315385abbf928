"""`netkiln profile`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from netkiln.cli.options import CudaGraph, Images, Json, ModelOptions, PageOptions, Target, Threads
from netkiln.errors import UsageError


def profile(
    source: ModelOptions,
    page: PageOptions,
    images: Images = None,
    target: Target = "host",
    threads: Threads = 1,
    seconds: Annotated[float, Option(min=0, help="How long to time the layers for.")] = 1.0,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Also write a Chrome trace.")] = None,
    engine: Annotated[
        Literal["native", "cuda", "torch"],
        Option(help="native is the compiled C; cuda is a GPU, with and without CUDA graphs; torch times training."),
    ] = "native",
    batch: Annotated[int, Option(min=1, help="For --engine torch: the images in a batch.")] = 1,
    iterations: Annotated[int, Option(min=1, help="For --engine torch: the batches to time.")] = 10,
    cuda_graph: CudaGraph = None,
    precision: Annotated[
        Literal["fp16"] | None, Option(help="For --engine cuda: run in FP16, after repairing any overflow.")
    ] = None,
    json: Json = False,
) -> None:
    """Time each layer of a model.

    With --images it also times reading, preprocessing, decoding and drawing. It also works without weights.

    Example: netkiln profile yolov4-tiny.cfg --images photos/ --html profile.html
    """
    from netkiln.api.profile import profile as profile_model
    from netkiln.api.profile_cuda import profile_cuda
    from netkiln.jobs import require_replaceable
    from netkiln.loading.sources import named_origin
    from netkiln.profiling.cuda.views import cuda_profile_page, print_cuda_profile
    from netkiln.profiling.views import print_profile, profile_page, write_trace
    from netkiln.report.terminal import print_json, progress_bar

    # For each option: whether it was given, and the engines that it applies to.
    options = {
        "--target": (target != "host", ["native"]),
        "--trace": (trace is not None, ["native"]),
        "--threads": (threads != 1, ["native", "torch"]),
        "--seconds": (seconds != 1, ["native", "cuda"]),
        "--html": (page.html is not None, ["native", "cuda"]),
        "--batch": (batch != 1, ["torch"]),
        "--iterations": (iterations != 10, ["torch"]),
        "--cuda-graph": (cuda_graph is not None, ["cuda"]),
        "--precision": (precision is not None, ["cuda"]),
    }
    for flag, (is_given, engines) in options.items():
        if is_given and engine not in engines:
            advice = ["To time the C at another precision, quantize first."] if flag == "--precision" else []
            raise UsageError(f"{flag} is for --engine {' or '.join(engines)}, not {engine}", *advice)
    job = named_origin(source.model, source.weights)
    if trace:
        require_replaceable([trace], job, force=page.force)
    model = source.load(need_weights=False, images=images)
    if engine == "torch":
        from netkiln.profiling.training import print_training_profile, profile_training

        with progress_bar() as progress:
            passes = profile_training(model, batch=batch, iterations=iterations, threads=threads, progress=progress)
        (print_json if json else print_training_profile)(passes)
        return
    if engine == "cuda":
        with progress_bar() as progress:
            on_gpu = profile_cuda(
                model,
                images,
                fp16=precision == "fp16",
                cuda_graph=cuda_graph,
                seconds=seconds,
                seed=source.seed,
                progress=progress,
            )
        (print_json if json else print_cuda_profile)(on_gpu)
        page.write(lambda: cuda_profile_page(on_gpu))
        return
    with progress_bar() as progress:
        result = profile_model(
            model, images, target=target, threads=threads, seconds=seconds, seed=source.seed, progress=progress
        )
    (print_json if json else print_profile)(result)
    if trace:
        write_trace(result, trace, job, force=page.force)
    page.write(lambda: profile_page(result))
