"""What to tell a user whose Model has no task, or one that its outputs do not fit. Each choice is tried first."""

from collections.abc import Iterable

from netkiln.errors import NetkilnError, UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Card, Model
from netkiln.tasks.base import Evidence, Task


def without_task(model: Model, tasks: Iterable[type[Task]]) -> NetkilnError:
    if model.card.undecodable:
        return UnsupportedError(
            f"{model.name} is {model.card.undecodable}, which netkiln does not decode",
            "It can still be built, checked and timed, and its raw outputs used.",
        )
    return UsageError(f"{model.name} does not say what its task is, so its outputs are raw", *choices_for(model, tasks))


def choices_for(model: Model, tasks: Iterable[type[Task]]) -> list[str]:
    """Lines of advice, with the commoner tasks first."""
    choices = [
        f"  {choice}"
        for task in sorted(tasks, key=lambda task: bool(task.labelled_as))
        if task.decodes
        for choice in ([Keyword("task", task.name)] if _fits(model, task) else task.other_choices(model))
    ]
    lines = ["Its outputs fit these. Use the one that it was trained for:", *choices]
    if not choices:
        advice = f"A Card ({Keyword('card')}) can describe them: docs/reference/tasks.md."
        lines = [f"Its outputs fit no task as they are. {advice}"]
    if len(model.graph.outputs) > 1:
        lines.append(f"{Keyword('outputs')} chooses among {', '.join(model.output_shapes)}.")
    return lines


def _fits(model: Model, task: type[Task]) -> bool:
    found = Evidence()
    found.add("flags", {"task": task.name})
    found.add("card", {name: value for name, value in model.card.claims().items() if name != "blank"})
    try:
        task.settle(model, found)
        task.of(model.with_card(Card.from_claims(found.claims, found.origins)))
    except NetkilnError:
        return False
    return True
