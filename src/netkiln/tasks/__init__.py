"""What networks answer. Each folder holds all of one task, and names its class as `TASK`; the files are shared."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, cast, get_args
from weakref import WeakKeyDictionary

from netkiln.data.objects import Extras
from netkiln.errors import DataError, NetkilnError, UnsupportedError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.task_names import TaskName
from netkiln.tasks.advice import choices_for, without_task
from netkiln.tasks.base import Limits, Task, require_finite
from netkiln.tasks.class_scores import WrongTaskError
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction

if TYPE_CHECKING:
    from netkiln.data.datasets import Dataset
    from netkiln.tasks.scoring import Scorer

_known: WeakKeyDictionary[Model, Task] = WeakKeyDictionary()


def task_named(name: TaskName) -> type[Task]:
    return cast(type[Task], import_module(f"{__name__}.{name}").TASK)


def all_tasks() -> list[type[Task]]:
    return [task_named(name) for name in get_args(TaskName)]


def task_type(model: Model) -> type[Task]:
    """The task that the Card names, whether or not the outputs fit it."""
    return task_named(model.card.task or ("detect" if model.card.decoding else "raw"))


def task_of(model: Model) -> Task:
    """Raises a NetkilnError that says why, where the outputs do not fit the Card."""
    if model not in _known:
        if model.card.undecodable and not model.card.decoding and task_type(model).decodes:
            raise no_task(model)
        try:
            _known[model] = task_type(model).of(model)
        except WrongTaskError as error:
            as_they_are = f"{Keyword('task', 'raw')} gives its outputs undecoded."
            raise UsageError(error.message, *choices_for(model, all_tasks()), as_they_are) from None
    return _known[model]


def no_task(model: Model) -> NetkilnError:
    """The error for asking a Model whose outputs are raw for classes, a mask or boxes."""
    return without_task(model, all_tasks())


def decoded_task_of(model: Model) -> Task:
    """`task_of`, for a caller who can do nothing with raw outputs."""
    if not task_type(model).decodes:
        raise no_task(model)
    return task_of(model)


def require_task(model: Model, name: TaskName, origin: object) -> None:
    if task_type(model).name != name:
        raise UsageError(f"{origin} is not {task_named(name).noun}", "`netkiln run` takes a network of any task.")


def scorer_of(name: TaskName) -> "type[Scorer]":
    if (scorer := task_named(name).scorer) is None:
        raise UnsupportedError(f"netkiln has no score for the task {name}")
    return scorer


def labels_wanted(model: Model) -> TaskName | None:
    """The task that a data set must be labelled for. None: any."""
    task = task_type(model)
    return (task.labelled_as or task.name) if task.scorer else None


def extras_wanted(model: Model) -> Extras:
    try:
        return task_of(model).extras
    except NetkilnError:
        return Extras()  # Such as a network whose head is still to be made for the data.


def require_fitting(dataset: "Dataset", model: Model) -> None:
    if (task := labels_wanted(model)) not in (None, dataset.task):
        raise DataError(f"{dataset.path} is labelled for the task {dataset.task}, and that of {model.name} is {task}")


def limits_for(
    model: Model,
    score: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
    usual: Limits | None = None,
) -> Limits:
    """The given limits, checked, with the Model's own for the others. `usual` replaces its score and count."""
    for name, value in (("score", score), ("iou", iou)):
        if value is not None and not 0 <= value <= 1:
            raise UsageError(f"{Keyword(name, value)} is not between 0 and 1")
    if max_boxes is not None and max_boxes < 1:
        raise UsageError(f"{Keyword('max_boxes', max_boxes)} must be at least 1")
    own = task_type(model).limits_of(model)
    usual = usual or own
    return Limits(
        usual.score if score is None else score, own.iou if iou is None else iou, max_boxes or usual.max_boxes
    )


def warn_of_unused_limits(model: Model, score: float | None, iou: float | None, max_boxes: int | None) -> None:
    given, used = {"score": score, "iou": iou, "max_boxes": max_boxes}, task_of(model).limits_used
    if unused := [str(Keyword(name)) for name in given if given[name] is not None and name not in used]:
        reason = "needs no NMS" if "max_boxes" in used else "gives no boxes"
        warn(f"{model.name} {reason}, so its answers do not depend on {' or '.join(unused)}")


def warn_of_missing_task(model: Model) -> None:
    if model.size and not task_type(model).decodes and model.card.origins.get("task") == "default":
        warn(str(no_task(model)))


def decode(model: Model, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
    """`Task.decode`, for outputs that may hold NaN."""
    for name, output in zip(model.output_shapes, outputs, strict=True):
        require_finite(model, name, output)
    return task_of(model).decode(outputs, placement, limits)
