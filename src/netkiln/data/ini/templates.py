"""N2D2's templates: `{{KEY}}`, and `{% %}` with if, else, set, for, block and include."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from netkiln import limits
from netkiln.data.paths import locate
from netkiln.errors import ModelError
from netkiln.text import read_text

# Where a line comes from, and its text.
Line = tuple[str, str]

_TAG = re.compile(r"(\{\{[^{}\n]*\}\}|\{%[^{}\n]*%\}|\n)")
_BLOCKS = ("if", "set", "for", "block")
_RANGE = re.compile(r"(\w+) in range\(([^()]*)\)")


@dataclass
class _Piece:
    place: str
    # "text", "value" for {{...}}, or a tag's first word.
    kind: str
    text: str
    body: list["_Piece"] = field(default_factory=list)
    otherwise: list["_Piece"] = field(default_factory=list)


class Templates:
    """Fills the templates of one INI file. The limits hold for all of them together."""

    def __init__(self, ini: Path) -> None:
        self._ini = ini
        self._parsed: dict[Path, list[_Piece]] = {}
        self._steps = self._characters = 0

    def find(self, written: str, beside: Path, place: str) -> Path:
        """A template's file. Its text ends up in saved Models, so it may not come from just anywhere."""
        path = locate(os.path.expandvars(written), beside)
        if path is None or not path.is_file():
            raise ModelError(
                f"{place}: the template {written} is not found", "Put it beside the INI file, or set N2D2_MODELS."
            )
        homes = [self._ini.parent, self._ini.resolve().parent, Path(os.environ.get("N2D2_MODELS") or self._ini.parent)]
        if not any(path.resolve().is_relative_to(home.resolve()) for home in homes):
            raise ModelError(
                f"{place}: the template {written} lies outside the folder of {self._ini.name}",
                "Move it there, or set N2D2_MODELS to a folder that holds it.",
            )
        return path

    def fill(self, path: Path, values: dict[str, str], depth: int) -> Iterator[Line]:
        """The template's lines. `depth` counts the templates and blocks that it is inside."""
        parts: list[str] = []
        place = str(path)
        for place, text in self._render(self._pieces(path), path, values, depth):
            if text == "\n":
                yield place, "".join(parts)
                parts = []
            else:
                parts.append(text)
        yield place, "".join(parts)

    def _pieces(self, path: Path) -> list[_Piece]:
        if path not in self._parsed:
            self._parsed[path] = _parse(path)
        return self._parsed[path]

    def _render(self, pieces: list[_Piece], path: Path, values: dict[str, str], depth: int) -> Iterator[Line]:
        for piece in pieces:
            limits.NESTING.check(depth, piece.place, "Does a template include itself?")
            self._spend(piece)
            if piece.kind in ("text", "value"):
                text = piece.text if piece.kind == "text" else _value(piece, piece.text, values)
                self._spend(piece, len(text))
                yield piece.place, text
            elif piece.kind == "set":
                values[piece.text] = "".join(text for _, text in self._render(piece.body, path, values, depth + 1))
            elif piece.kind == "for":
                name, numbers = _loop(piece, values)
                for number in numbers:
                    self._spend(piece)
                    values[name] = str(number)
                    yield from self._render(piece.body, path, values, depth + 1)
            elif piece.kind == "include":
                other = self.find(piece.text, path, piece.place)
                yield from self._render(self._pieces(other), other, values, depth + 1)
            else:
                chosen = piece.body if piece.kind == "block" or _holds(piece, values) else piece.otherwise
                yield from self._render(chosen, path, values, depth + 1)

    def _spend(self, piece: _Piece, characters: int = 0) -> None:
        self._steps += not characters
        self._characters += characters
        limits.TEMPLATE_STEPS.check(self._steps, piece.place)
        limits.EXPANDED_CHARACTERS.check(self._characters, piece.place)


def _parse(path: Path) -> list[_Piece]:
    top: list[_Piece] = []
    opened: list[tuple[_Piece, list[_Piece]]] = []
    current, line = top, 1
    for index, token in enumerate(_TAG.split(read_text(path, ModelError))):
        place = f"{path} line {line}"
        line += token == "\n"
        if index % 2 == 0 or token == "\n":
            if "{{" in token or "{%" in token:
                raise ModelError(f"{place}: a template tag is not closed")
            current += [_Piece(place, "text", token)] if token else []
            continue
        kind, _, text = " ".join(token[2:-2].split()).partition(" ")
        inside = opened[-1][0].kind if opened else None
        if token.startswith("{{"):
            current.append(_Piece(place, "value", token[2:-2].strip()))
        elif kind in (*_BLOCKS, "include"):
            current.append(piece := _Piece(place, kind, text))
            if kind != "include":
                opened.append((piece, current))
                current = piece.body
        elif kind == "else" and inside == "if":
            current = opened[-1][0].otherwise
        elif kind == f"end{inside}":
            current = opened.pop()[1]
        else:
            raise ModelError(f"{place}: the tag {token} is unknown or out of place")
    if opened:
        raise ModelError(f"{opened[-1][0].place}: this {opened[-1][0].kind} has no end{opened[-1][0].kind}")
    return top


def _value(piece: _Piece, name: str, values: dict[str, str]) -> str:
    if name not in values:
        raise ModelError(
            f"{piece.place}: {name} has no value", f"Add {name}= to [{values['SECTION_NAME']}], which includes it."
        )
    return values[name]


def _holds(piece: _Piece, values: dict[str, str]) -> bool:
    match piece.text.split(" ", 2):
        case [name, "exists" | "not_exists" as test]:
            return (name in values) == (test == "exists")
        case [name, "==" | "!=" as test, other]:
            return (_value(piece, name, values) == other.strip('"')) == (test == "==")
        case [name]:
            return _value(piece, name, values) not in ("", "0")
    raise ModelError(f"{piece.place}: the condition is not NAME, NAME exists, NAME not_exists or NAME == VALUE")


def _loop(piece: _Piece, values: dict[str, str]) -> tuple[str, range]:
    if match := _RANGE.fullmatch(piece.text):
        try:
            return match[1], range(*(int(values.get(word.strip(), word)) for word in match[2].split(",")))
        except (TypeError, ValueError):
            pass
    raise ModelError(f"{piece.place}: the loop is not NAME in range(...) over whole numbers or keys that hold them")
