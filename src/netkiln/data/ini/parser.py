"""From an INI file's lines to its sections, with inheritance applied and templates filled."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from netkiln import limits
from netkiln.data.ini.sections import Entry, Ini, Section
from netkiln.data.ini.templates import Line, Templates
from netkiln.errors import ModelError, warn
from netkiln.text import UNDECODED, read_text

_HEADER = re.compile(r"\[([^\]]*)\](.*)")
_BEFORE_COMMENT = re.compile(r'(?:"[^"]*"|[^;#])*+')
_BLANKS = " \t\f\v\u00a0\ufeff\u200b"


def read_ini(path: Path) -> Ini:
    return parse_ini(read_text(path, ModelError), path)


def parse_ini(text: str, path: Path) -> Ini:
    """`path` names the text in errors, and is where the files that it names are looked for."""
    parser = _Parser(path)
    parser.parse(((f"{path} line {number}", line) for number, line in enumerate(text.split("\n"), 1)), path)
    return parser.ini


class _Parser:
    def __init__(self, path: Path) -> None:
        self.ini = Ini(path)
        self._templates = Templates(path)
        self._entries = 0

    def parse(self, lines: Iterable[Line], path: Path, parent: Section | None = None, depth: int = 0) -> None:
        section, template = self.ini.top, ""
        written: set[str] = set()
        for place, text in _statements(lines):
            if header := _HEADER.fullmatch(text):
                self._include(template, section, path, depth)
                name, _, template = (part.strip() for part in header[1].partition("@"))
                section, written = self._open(name, header[2].split(), place, parent), set()
                continue
            key, equals, value = (part.strip(_BLANKS) for part in text.partition("="))
            if not key or not equals:
                raise ModelError(f"{place} is neither [section] nor Key=value")
            if key in written:
                warn(f"{place}: {key} is given again in [{section.name}]; this one counts")
            written.add(key)
            quoted = len(value) > 1 and value[0] == value[-1] == '"'
            section.entries[key] = Entry(value[1:-1] if quoted else value, place)
            self._count(1, place)
        self._include(template, section, path, depth)

    def _open(self, name: str, bases: list[str], place: str, parent: Section | None) -> Section:
        sections = self.ini.sections
        if UNDECODED.search(name):
            raise ModelError(f"{place}: the section's name is not Unicode text", "Open the file, and save as UTF-8.")
        if name in sections:
            raise ModelError(f"{place}: the section [{name}] exists already, from {sections[name].place}")
        # For ${PREV_SECTION_NAME}, the section that includes a template does not count.
        last = next(reversed(sections.values()))
        section = Section(self.ini, name, place, previous=last.previous if last is parent else last.name)
        for base in reversed(bases):
            if base not in sections:
                raise ModelError(f"{place}: [{name}] inherits from [{base}], which is not among the sections above it")
            section.entries |= sections[base].entries
            self._count(len(sections[base].entries), place)
        self._count(1, place)
        sections[name] = section
        return section

    def _include(self, written: str, section: Section, beside: Path, depth: int) -> None:
        if written:
            path = self._templates.find(written, beside, section.place)
            values = {key: section.text(key) for key in section.entries} | {"SECTION_NAME": section.name}
            lines = self._templates.fill(path, values, depth + 1)
            self.parse(((f"{place} (for [{section.name}])", text) for place, text in lines), path, section, depth + 1)

    def _count(self, entries: int, place: str) -> None:
        self._entries += entries
        limits.INI_ENTRIES.check(self._entries, place, "Inherited keys count too.")


def _statements(lines: Iterable[Line]) -> Iterator[Line]:
    """Joins continued lines, and then drops comments: as in N2D2, a comment that ends in a backslash goes on."""
    parts: list[str] = []
    start = ""
    for place, line in lines:
        start = start if parts else place
        line = line.rstrip(_BLANKS)
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield from _without_comment(start, parts)
            parts = []
    yield from _without_comment(start, parts)


def _without_comment(place: str, parts: list[str]) -> Iterator[Line]:
    match = _BEFORE_COMMENT.match("".join(parts))
    if match and (text := match[0].strip(_BLANKS)):
        yield place, text
