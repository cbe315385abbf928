"""`evaluate`: a model's accuracy on a labelled data set."""

from functools import partial

from netkiln.data.datasets import Dataset
from netkiln.engines.base import Engine
from netkiln.engines.choose import as_run_by, engine_for, model_of
from netkiln.errors import UsageError
from netkiln.evaluation import as_ultralytics_scores, evaluation_by, set_up_scoring
from netkiln.evaluation.scoring import Evaluation
from netkiln.files import StrPath
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.progress import Progress, no_progress


def evaluate(
    model: Model | Engine,
    data: StrPath | Dataset,
    *,
    split: str | None = None,
    limit: int | None = None,
    score: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
    ultralytics: bool = False,
    find_preprocessing: bool = False,
    engine: str = "native",
    threads: int = 1,
    cuda_graph: bool | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Scores a Model on a labelled data set.

    An image with a fault that would corrupt the score is skipped, and the report has a finding about it.

    Args:
        model: The Model to score, or a ready Engine, which keeps its own `engine`, `threads` and `cuda_graph`.
        data: The data set's folder, or the file that describes it.
        split: The split to score, or "all". None takes val, or else test, or else all of a data set that has no splits.
        limit: Scores only this many images, evenly spaced. None scores them all.
        score: The score, from 0 to 1, that a box or a pixel of a one-map segmenter must exceed. None is 0.005 for a
            box and 0.5 for a pixel.
        iou: The overlap, from 0 to 1, above which one box suppresses another. None takes the Card's, or else 0.45.
        max_boxes: The most boxes for one image. None is 100.
        ultralytics: Keeps a detector's boxes as Ultralytics' `val` does. Each class of a box counts, and `score`,
            `iou` and `max_boxes` default to 0.001, 0.7 and 300.
        find_preprocessing: Tries the usual channel orders, scalings and ways of resizing, and scores the best one.
            The report's `preprocessing` says which it was.
        engine: The engine that runs the model, named as in `compile`.
        threads: The CPU threads that the network runs on.
        cuda_graph: For the "cuda" engine, whether to replay CUDA graphs, as in `compile`.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with the scores by name in `metrics`, where shares are fractions of 1. `headline` names the task's
            main score. It also has the scores of the `classes`, their `confusion`, the `worst` images, and `findings`
            about the data.

    Raises:
        DataError: The data set cannot be read, or lacks the split.

    Example:
        ```python
        report = netkiln.evaluate(model, "labelled/", limit=500)
        print(report.headline, report.metrics[report.headline])
        ```
    """
    if limit is not None and limit < 1:
        raise UsageError(f"{Keyword('limit', limit)} must be at least 1")
    model = as_run_by(model, engine)
    make_engine = partial(engine_for, model, engine, threads, cuda_graph)
    subject, limits = model_of(model, "evaluate"), (score, iou, max_boxes)
    if ultralytics:
        subject, limits = as_ultralytics_scores(subject, *limits)
    setup = set_up_scoring(subject, make_engine, data, split, progress, limits)
    return evaluation_by(setup, limit, find_preprocessing=find_preprocessing)
