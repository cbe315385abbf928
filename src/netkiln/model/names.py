"""Lists of class names, for models and data sets alike: a name on each line, or an id and a name."""

import re
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path

from netkiln import limits
from netkiln.errors import NetkilnError
from netkiln.text import name_lines, unquoted

# The braces are those of a Python dictionary printed one class to a line, as ImageNet's often is.
_ID_FIRST = re.compile(r'\{?"?(?P<id>[0-9]{1,9})"?(?:\s*+[:,;=]\s*+|[.)]?\s++)(?P<name>\S.*)')
_ID_LAST = re.compile(r"(?P<name>.*[^\s:,;=])(?:\s*+[:,;=]\s*+|\s++)(?P<id>[0-9]{1,9})")
_IN_DICTIONARY = re.compile(r"""(['"])(.*)\1[,}]?""")
_HEADING = re.compile(r"(?:(?:class|label|category|id|index|name)[\W_]*+){2,4}", re.IGNORECASE)


def read_labels(path: Path, error: type[NetkilnError], count: int | None = None) -> tuple[str, ...]:
    """The name of each of a model's classes, of which it has `count` if that is known.

    The caller checks the length: a list that does not fit `count` comes back as long as it is.
    """
    names = read_class_names(path, error, count)
    # One name for each class, numbered from 1 or with gaps, as COCO's 80 are.
    if len(names) == count:
        return tuple(names[number] for number in sorted(names))
    length = max(names, default=-1) + 1
    limits.CLASSES.check(length, path, error=error)
    return tuple(names.get(number, str(number)) for number in range(length))


def read_class_names(
    path: Path, error: type[NetkilnError], count: int | None = None, used: Callable[[], Collection[int]] = tuple
) -> dict[int, str]:
    """The names by their ids. Without ids in the file, a name's id is its line, from 0.

    A blank line may hold a class's place or be stray. The `count` of classes settles which, or else the ids that the
    data has `used`. If neither does, that is an error.
    """
    lines = dict(enumerate(name_lines(path, error)))
    lines = {place: line for place, line in lines.items() if line and not line.startswith("# ")}
    if numbered := _numbered(lines, path, error):
        return numbered
    held = {place: unquoted(line) for place, line in lines.items()}
    closed = dict(enumerate(held.values()))
    if held == closed or count == len(closed):
        return closed
    if count == max(held) + 1:
        return held
    spacings = {below - above for above, below in pairwise(held)}
    if len(held) > 2 and spacings == {2} and 0 in held:
        return closed
    ids = set(used()) if count is None else set()
    if (ids <= held.keys()) != (ids <= closed.keys()):
        return held if ids <= held.keys() else closed
    blank = min(closed.keys() - held.keys())
    fit = [f"There are {count:,} classes, and it has {len(held):,} names on {max(held) + 1:,} lines."] if count else []
    raise error(
        f"{path} line {blank + 1} has no name, so {closed[blank]} may be class {blank} or {list(held)[blank]}",
        *fit,
        "Delete the line, or write a name on it if it holds the place of a class.",
    )


def _numbered(lines: dict[int, str], path: Path, error: type[NetkilnError]) -> dict[int, str]:
    """The names by the ids that the lines give them; nothing where the numbers belong to the names."""
    first = min(lines, default=0)
    rows = {place: line for place, line in lines.items() if place != first or not _HEADING.fullmatch(line)}
    for pattern in (_ID_FIRST, _ID_LAST):
        matches = {place: match for place, line in rows.items() if (match := pattern.fullmatch(line))}
        ids = [int(match["id"]) for match in matches.values()]
        # Not "1 euro" and "2 euro", "10 speed" and "50 limit", or "player 1" and "ball 2".
        is_varied = 2 * len({match["name"] for match in matches.values()}) > len(ids)
        from_one = pattern is _ID_FIRST and 1 in ids and 2 * sum(number <= len(ids) for number in ids) > len(ids) + 1
        is_counted = (0 in ids or from_one) and 2 * len(set(ids)) > len(ids)
        if not (is_varied and is_counted and 2 * len(ids) > len(rows)):
            continue
        if pattern is _ID_LAST and (len(ids) < 2 or not len(set(ids)) == len(ids) == len(rows)):
            continue
        names: dict[int, str] = {}
        for place in rows:
            if place not in matches:
                raise error(f"{path} line {place + 1} has no id, and other lines have", "Give each line one, or none.")
            number, name = int(matches[place]["id"]), matches[place]["name"]
            if number in names:
                raise error(f"{path} line {place + 1}: id {number} is {names[number]} already")
            entry = _IN_DICTIONARY.fullmatch(name) if '""' not in name else None
            names[number] = entry[2] if entry else unquoted(name)
        return dict(sorted(names.items()))
    return {}
