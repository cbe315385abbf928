"""The C that netkiln carries: files that are copied, and those of templates/, which are filled in."""

import math
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np


def c_string(text: str) -> str:
    """A string literal of the text's UTF-8 bytes. Question marks are escaped because they can form trigraphs."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data) + '"'


def c_comment(text: str) -> str:
    """Text that cannot end a comment, open another or continue a line."""
    return re.sub(r"[^ -~]|[*\\?]", "_", text)


def c_float(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isfinite(single):
        return f"{single!s}f"
    return "NAN" if math.isnan(single) else "INFINITY" if single > 0 else "-INFINITY"


def source_text(folder: str, name: str) -> str:
    """Read as text, so that a checkout with CRLF gives the same bytes."""
    return files(__name__).joinpath(folder, name).read_text(encoding="utf-8")


def render(template: str, fields: Mapping[str, Any], package: str = __name__) -> str:
    """Fills in a template of the package's templates/."""
    return _environment(package).get_template(f"{template}.jinja").render(fields)


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("netkiln", "tasks")]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c_string": c_string, "c_comment": c_comment, "c_float": c_float}
    return environment
