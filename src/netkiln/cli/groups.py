"""Lets verbs share a group of options, declared once as a dataclass. Typer has no such thing."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def expand_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """The verb as Typer must see it: each dataclass parameter replaced by that dataclass's fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(verb).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += _options(parameter.annotation)
        else:
            parameters.append(parameter)

    @functools.wraps(verb)
    def expanded(**values: Any) -> None:
        grouped = {
            name: group(**{option.name: values.pop(option.name) for option in _options(group)})
            for name, group in groups.items()
        }
        if "page" in grouped and "source" in grouped:
            grouped["page"] = grouped["page"].about(grouped["source"])
        verb(**grouped, **values)

    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded


def _options(group: Any) -> list[inspect.Parameter]:
    """A keyword-only field is set by the program, and is no option."""
    return [field for field in inspect.signature(group).parameters.values() if field.kind != field.KEYWORD_ONLY]
