"""The options that advice names, apart from how a front end spells them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Keyword:
    """An option by its Python name. In a message it reads `size=(640, 480)`, or on the command line `--size 640x480`.

    It is spelled when the message is made, so it must not be formatted into a constant.
    """

    # A field of a Recipe's section is named as in optimizer.rate.
    name: str
    # None: the option itself is meant, with whatever value.
    value: object = None

    def __str__(self) -> str:
        return _spellings[-1](self)

    def in_python(self) -> str:
        name, _, field = self.name.partition(".")
        if field:
            return f"`{name}={{{field!r}: {'...' if self.value is None else repr(self.value)}}}`"
        return f"`{name}`" if self.value is None else f"`{name}={self.value!r}`"


# Not a context variable, since the threads that load data must spell as the main one does.
_spellings: list[Callable[[Keyword], str]] = [Keyword.in_python]


@contextmanager
def spelled_by(spell: Callable[[Keyword], str]) -> Iterator[None]:
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()


def unspelled(keyword: Keyword) -> str:
    """The spelling for a message that goes to another process, which then calls `spelled`."""
    return f"\ufdd0{json.dumps([keyword.name, keyword.value])}\ufdd1"


def spelled(message: str) -> str:
    # Unicode keeps these two code points for a program's inner use.
    return re.sub("\ufdd0(.*?)\ufdd1", lambda match: str(Keyword(*json.loads(match[1]))), message)
