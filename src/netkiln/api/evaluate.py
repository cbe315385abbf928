"""`evaluate`: a model's accuracy on a labelled data set."""

from netkiln.data.datasets import HELD_OUT, Dataset, open_dataset
from netkiln.data.datasets.splits import held_out, select, spread
from netkiln.engines.base import Engine
from netkiln.engines.choose import engine_for, model_of
from netkiln.errors import UsageError, warn
from netkiln.evaluation.scoring import Evaluation, Exam, take_exam
from netkiln.evaluation.search import search_preprocessing
from netkiln.files import StrPath
from netkiln.formats.evidence import settle
from netkiln.model import Model
from netkiln.progress import Progress, no_progress
from netkiln.tasks import (
    labels_wanted,
    limits_for,
    require_fitting,
    scorer_of,
    task_of,
    task_type,
    warn_of_unused_limits,
)
from netkiln.tasks.base import no_task
from netkiln.tasks.conventions import as_flags, preprocessing_of
from netkiln.tasks.matching import match_classes
from netkiln.text import some


def evaluate(
    model: Model | Engine,
    data: StrPath | Dataset,
    *,
    split: str | None = None,
    limit: int | None = None,
    score: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
    find_preprocessing: bool = False,
    engine: str = "native",
    threads: int = 1,
    cuda_graph: bool | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Scores a Model (compiled with `engine` and `threads`) or a ready Engine.

    `split` defaults to val, else test, else everything. `limit` scores that many images, evenly spaced. An image with
    a fault that would corrupt the score is skipped, with a finding.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"--limit {limit} must be at least 1")
    subject = model_of(model, "evaluate")
    dataset = data if isinstance(data, Dataset) else open_dataset(data, split or HELD_OUT, labels_wanted(subject))
    dataset = select(dataset, split or held_out(dataset))
    if not task_type(subject).decodes:
        # Labelled data is evidence of the task, unless the outputs are known to be something else.
        if subject.card.origins.get("task", "default") != "default":
            raise no_task(subject)
        subject = settle(subject, [("labels", {"task": dataset.task})])
    require_fitting(dataset, subject)
    to_data = match_classes(subject.name, task_of(subject).labels, dataset, named=bool(subject.card.labels))
    warn_of_unused_limits(subject, score, iou, max_boxes)
    limits = limits_for(subject, score, iou, max_boxes, scorer_of(dataset.task).limits)
    progress("Compiling", 0, None)
    exam = Exam(engine_for(model, engine, threads, cuda_graph), subject, dataset, to_data, limits, progress)

    samples = spread(dataset.samples, limit)
    preprocessing, trials = (
        search_preprocessing(exam, samples) if find_preprocessing else (preprocessing_of(subject), ())
    )
    (tally,) = take_exam(exam, samples, [preprocessing], "Scoring")
    scores = tally.scorer.scores()

    findings = (*dataset.findings, *tally.findings)
    if findings:
        first = next((finding for finding in tally.findings if finding.fatal), findings[0])
        warn(f"{first}\n  Problems in the data: {len(findings):,}; `netkiln data` lists them.")
    unscored = [name for name, shared in zip(dataset.classes.names, tally.scorer.shared, strict=True) if not shared]
    if unscored:
        warn(f"{subject.name} lacks {len(unscored):,} of the data's classes, which are not scored: {some(unscored)}")
    return Evaluation(
        model=subject.name,
        data=dataset.path,
        splits=dataset.splits,
        task=dataset.task,
        samples=tally.scored,
        skipped=tally.skipped,
        metrics=scores.metrics,
        classes=scores.classes,
        unscored_classes=tuple(unscored),
        confusion=scores.confusion,
        worst=tuple(tally.worst),
        findings=findings,
        preprocessing=as_flags(preprocessing),
        trials=trials,
        data_classes=dataset.classes,
    )
