"""YAML and JSON, parsed within the limits on nesting and expansion."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import from_json

from netkiln import limits
from netkiln.errors import NetkilnError, warn
from netkiln.text import UNDECODED, read_text, require_unicode

# PyYAML lets these out for an impossible date, an escape beyond Unicode, or a value that does not fit its !!tag.
_MISFITS = (ValueError, OverflowError, LookupError, AttributeError, TypeError)


def parse_json(text: str, origin: str, error: type[NetkilnError]) -> Any:
    try:
        return from_json(require_unicode(text, origin, error))
    except ValueError as cause:
        if str(cause).startswith("recursion limit"):
            raise error(f"{origin} passes {limits.JSON_NESTING}") from cause
        raise error(f"{origin} is not valid JSON: {cause}") from cause


def read_yaml(path: Path, error: type[NetkilnError], *, as_text: bool = False) -> Any:
    """With `as_text`, every scalar is left as text, so that classes named no, on or 1.10 stay as written."""
    # Editors and web pages indent with tabs and no-break spaces, which YAML forbids or takes for part of a key.
    text = read_text(path, error).expandtabs(2).replace("\xa0", " ")
    # PyYAML refuses bytes of another encoding even in a comment.
    parsable = UNDECODED.sub("\ufffd", text)
    try:
        _survey(yaml.parse(parsable, yaml.BaseLoader), text, path, error)
        return yaml.load(parsable, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.MarkedYAMLError as cause:
        place = f"{path} line {cause.problem_mark.line + 1}" if cause.problem_mark else path
        raise error(f"{place} is not valid YAML: {', '.join(filter(None, (cause.context, cause.problem)))}") from cause
    except (yaml.YAMLError, *_MISFITS) as cause:
        raise error(f"{path} is not valid YAML", *str(cause)[:200].splitlines()) from cause


@dataclass
class _Extent:
    """A value as it would be with its aliases written out."""

    anchor: str | None = None
    characters: int = 1
    depth: int = 0
    items: int = 0
    # Those of a mapping.
    keys: set[str] | None = field(default=None, repr=False)


def _survey(events: Iterable[Any], text: str, path: Path, error: type[NetkilnError]) -> None:
    """Holds an unbuilt document to the limits, refuses values that are not Unicode, and warns of repeated keys."""
    anchors: dict[str | None, _Extent] = {}
    opened = [_Extent()]
    for event in events:
        line, written = event.start_mark.line + 1, text[event.start_mark.index : event.end_mark.index]
        place = f"{path} line {line}"
        if isinstance(event, yaml.CollectionStartEvent):
            limits.NESTING.check(len(opened), place, error=error)
            opened.append(_Extent(event.anchor, keys=set() if isinstance(event, yaml.MappingStartEvent) else None))
            # An alias inside its own anchor has no end.
            anchors[event.anchor] = _Extent(depth=limits.NESTING.most + 1)
            continue
        if isinstance(event, yaml.AliasEvent):
            value = anchors.get(event.anchor, _Extent())
        elif isinstance(event, yaml.ScalarEvent):
            require_unicode(written, path, error, line)
            value = anchors[event.anchor] = _Extent(characters=len(event.value) + 1)
            if (keys := opened[-1].keys) is not None and opened[-1].items % 2 == 0:
                if event.value in keys:
                    warn(f"{place}: {event.value} is given again; this one counts")
                keys.add(event.value)
        elif isinstance(event, yaml.CollectionEndEvent):
            value = opened.pop()
            anchors[value.anchor] = value
        else:
            continue
        parent = opened[-1]
        parent.items += 1
        parent.characters += value.characters
        parent.depth = max(parent.depth, value.depth + 1)
        limits.NESTING.check(len(opened) + value.depth - 1, place, error=error)
        limits.EXPANDED_CHARACTERS.check(parent.characters, place, error=error)
