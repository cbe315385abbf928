"""Scores a model on labelled data."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from netkiln.data.datasets import HELD_OUT, Dataset, open_dataset
from netkiln.data.datasets.splits import held_out, select, spread
from netkiln.data.objects import Extras
from netkiln.engines.base import Engine
from netkiln.errors import DataError, UsageError, warn
from netkiln.evaluation.scoring import Evaluation, ScoringSetup, score_samples
from netkiln.evaluation.search import best_preprocessing
from netkiln.files import StrPath
from netkiln.formats.evidence import settle
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.progress import Progress
from netkiln.tasks import (
    extras_wanted,
    labels_wanted,
    limits_for,
    no_task,
    require_fitting,
    scorer_of,
    task_of,
    task_type,
    warn_of_unused_limits,
)
from netkiln.tasks.conventions import as_flags, preprocessing_of
from netkiln.tasks.matching import match_classes
from netkiln.text import some


def set_up_scoring(
    subject: Model,
    make_engine: Callable[[], Engine],
    data: StrPath | Dataset,
    split: str | None,
    progress: Progress,
    given: tuple[float | None, float | None, int | None] = (None, None, None),
) -> ScoringSetup:
    """Finds every fault that it can before the engine is made. `given` are the user's score, iou and max_boxes."""
    dataset = (
        data
        if isinstance(data, Dataset)
        else open_dataset(data, split or HELD_OUT, labels_wanted(subject), extras_wanted(subject))
    )
    dataset = select(dataset, split or held_out(dataset))
    if not task_type(subject).decodes:
        # Labelled data is evidence of the task, unless the outputs are known to be something else.
        if subject.card.origins.get("task", "default") != "default":
            raise no_task(subject)
        subject = settle(subject, [("labels", {"task": dataset.task})])
    require_fitting(dataset, subject)
    dataset = _with_shared_extras(dataset, subject)
    task = task_of(subject)
    if task.labelled_as:
        to_data = np.arange(len(dataset.classes))
    else:
        to_data = match_classes(subject.name, task.labels, dataset, named=bool(subject.card.labels))
    warn_of_unused_limits(subject, *given)
    limits = limits_for(subject, *given, scorer_of(task.name).limits)
    task.new_scorer(dataset, to_data)  # Raises if the Card lacks what the score depends on.
    progress("Compiling", 0, None)
    return ScoringSetup(make_engine(), subject, dataset, to_data, limits, progress)


def as_ultralytics_scores(
    model: Model, score: float | None, iou: float | None, max_boxes: int | None
) -> tuple[Model, tuple[float | None, float | None, int | None]]:
    """The Model and the limits of Ultralytics' `val`, but for those that are given."""
    if (decoding := model.card.decoding) is None:
        raise UsageError(f"{Keyword('ultralytics')} is for detectors, and {model.name} is not one")
    # An end-to-end network needs no NMS, and gets none there either.
    usual_iou = 0.7 if "iou" in task_of(model).limits_used else None
    limits = (
        0.001 if score is None else score,
        usual_iou if iou is None else iou,
        300 if max_boxes is None else max_boxes,
    )
    return model.with_card(model.card.replace(decoding=decoding.replace(best_class_only=False))), limits


def _with_shared_extras(dataset: Dataset, model: Model) -> Dataset:
    given, labelled = task_of(model).extras, dataset.extras
    if given.keypoints and labelled.keypoints not in (0, given.keypoints):
        raise DataError(f"{dataset.path} has {labelled.keypoints} keypoints, and {model.name} gives {given.keypoints}")
    keypoints = min(given.keypoints, labelled.keypoints)
    shared = Extras(given.masks and labelled.masks, keypoints, given.rotated and labelled.rotated, labelled.sigmas)
    if lacking := Extras(given.masks != shared.masks, given.keypoints - keypoints, given.rotated != shared.rotated):
        warn(f"{model.name} gives {lacking}, which are not scored: {dataset.path} has none")
    return replace(dataset, extras=shared)


def evaluation_by(setup: ScoringSetup, limit: int | None = None, *, find_preprocessing: bool = False) -> Evaluation:
    subject, dataset = setup.model, setup.dataset
    samples = spread(dataset.samples, limit)
    preprocessing, trials = (
        best_preprocessing(setup, samples) if find_preprocessing else (preprocessing_of(subject), ())
    )
    (tally,) = score_samples(setup, samples, [preprocessing], "Scoring")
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
        task=setup.task,
        samples=tally.scored,
        skipped=tally.skipped,
        metrics=scores.metrics,
        headline=scores.headline or tally.scorer.headline,
        classes=scores.classes,
        unscored_classes=tuple(unscored),
        confusion=scores.confusion,
        worst=tuple(tally.worst),
        findings=findings,
        preprocessing=as_flags(preprocessing),
        trials=trials,
        data_classes=dataset.classes,
    )
