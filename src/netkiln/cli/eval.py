from pathlib import Path
from typing import Annotated

from typer import Option

from netkiln.cli.options import (
    CudaGraph,
    EngineName,
    Iou,
    Json,
    MaxBoxes,
    ModelOptions,
    PageOptions,
    Score,
    Split,
    StatisticsImages,
    Threads,
)


def eval(
    source: ModelOptions,
    page: PageOptions,
    data: Annotated[Path, Option("--data", help="A labelled data set.")],
    split: Split = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Score only N images, evenly spaced.")] = None,
    find_preprocessing: Annotated[
        bool,
        Option("--find-preprocessing", help="Try the usual kinds of preprocessing, and print the flags of the best."),
    ] = False,
    score: Score = None,
    iou: Iou = None,
    max_boxes: MaxBoxes = None,
    ultralytics: Annotated[
        bool,
        Option(
            "--ultralytics",
            help="Score as Ultralytics' val does: a box may have several classes, and the defaults are "
            "--score 0.001 --iou 0.7 --max-boxes 300.",
        ),
    ] = False,
    images: StatisticsImages = None,
    engine: EngineName = "native",
    threads: Threads = 1,
    cuda_graph: CudaGraph = None,
    json: Json = False,
) -> None:
    """Score a model on a labelled data set.

    The default split is val, else test, else all the data. For boxes, the defaults are --score 0.005 --max-boxes 100.

    Example: netkiln eval yolov4-tiny.cfg --data coco.data
    """
    from netkiln.api.evaluate import evaluate
    from netkiln.evaluation.views import eval_page, print_evaluation
    from netkiln.report.terminal import print_json, progress_bar

    model = source.load(images=images)
    with progress_bar() as progress:
        result = evaluate(
            model,
            data,
            split=split,
            limit=limit,
            score=score,
            iou=iou,
            max_boxes=max_boxes,
            ultralytics=ultralytics,
            find_preprocessing=find_preprocessing,
            engine=engine,
            threads=threads,
            cuda_graph=cuda_graph,
            progress=progress,
        )
    (print_json if json else print_evaluation)(result)
    page.write(lambda: eval_page(result))
