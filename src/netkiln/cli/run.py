import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from netkiln.cli.options import (
    CudaGraph,
    EngineName,
    Force,
    Iou,
    MaxBoxes,
    ModelOptions,
    Score,
    StatisticsImages,
    Threads,
)


def run(
    source: ModelOptions,
    media: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Images, .npy files, folders, lists, videos, camera:N, URLs, or - for MJPEG on stdin.",
        ),
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", help="A folder for the results, or one .jpg, .png, .mp4, .npz or .jsonl.")
    ] = None,
    score: Score = None,
    iou: Iou = None,
    max_boxes: MaxBoxes = None,
    tile: Annotated[bool, Option("--tile", help="Run at full resolution, in overlapping tiles.")] = False,
    samples: Annotated[
        int | None, Option(metavar="N", help="Run a segmenter N times with dropout on, to show its uncertainty.")
    ] = None,
    max_frames: Annotated[int | None, Option(min=1, metavar="N", help="Stop each stream after N frames.")] = None,
    keep_frames: Annotated[
        bool, Option("--keep-frames", help="Run every frame of a live source, even when it falls behind.")
    ] = False,
    serve: Annotated[
        str | None,
        Option(metavar="[ADDRESS:]PORT", help="Show the results in a browser; by default only on this machine."),
    ] = None,
    images: StatisticsImages = None,
    engine: EngineName = "native",
    threads: Threads = 1,
    cuda_graph: CudaGraph = None,
    force: Force = False,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each image or frame.")] = False,
) -> None:
    """Run a model on images, video, a camera or a stream.

    An image that cannot be read is reported and skipped, and the exit code is then 2.

    Example: netkiln run yolov4-tiny.cfg photos/ clip.mp4 -o results
    """
    from netkiln.api.run import run as run_model
    from netkiln.report.terminal import progress_bar, waiting
    from netkiln.running.pipeline import following
    from netkiln.running.server import Address
    from netkiln.running.views import print_results, stopping_like_ctrl_c
    from netkiln.tasks import warn_of_missing_task

    model = source.load(images=images)
    warn_of_missing_task(model)
    # On a terminal the answers show the progress themselves, and a bar would be drawn over them.
    shows_answers = sys.stdout.isatty()
    with progress_bar(wanted=not shows_answers) as progress, stopping_like_ctrl_c():
        with waiting("Compiling") if shows_answers else nullcontext():
            results = run_model(
                model,
                media,
                output,
                score=score,
                iou=iou,
                max_boxes=max_boxes,
                tile=tile,
                samples=samples,
                seed=source.seed,
                max_frames=max_frames,
                keep_frames=keep_frames,
                serve=serve,
                force=force,
                engine=engine,
                threads=threads,
                cuda_graph=cuda_graph,
                progress=progress,
            )
        if serve:
            print(Address.of(serve).notice, file=sys.stderr, flush=True)
        with following(results):
            failed = print_results(results, output, as_json=json)
    raise Exit(2 if failed else 0)
