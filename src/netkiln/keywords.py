"""The options that advice names, apart from how a front end spells them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Keyword:
    """An option by its Python name. In a message it reads `size=(640, 480)`, or on the command line `--size 640x480`.

    It is spelled when the message is made, so it must not be formatted into a constant.
    """

    name: str
    # None: the option itself is meant, with whatever value.
    value: object = None

    def __str__(self) -> str:
        return _spellings[-1](self)


def _in_python(keyword: Keyword) -> str:
    return f"`{keyword.name}`" if keyword.value is None else f"`{keyword.name}={keyword.value!r}`"


# Not a context variable, since the threads that load data must spell as the main one does.
_spellings: list[Callable[[Keyword], str]] = [_in_python]


@contextmanager
def spelled_by(spell: Callable[[Keyword], str]) -> Iterator[None]:
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()
