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
    """Scores a Model (compiled with `engine` and `threads`) or a ready Engine.

    `split` defaults to val, else test, else everything. `limit` scores that many images, evenly spaced. An image with
    a fault that would corrupt the score is skipped, with a finding. `ultralytics` keeps a detector's boxes as that
    tool's `val` does: each class of a box counts, and `score`, `iou` and `max_boxes` default to 0.001, 0.7 and 300.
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
