"""From a Page to one HTML file, which has no scripts and loads nothing."""

from functools import cache
from pathlib import Path

import jinja2

from netkiln import __version__
from netkiln.files import StrPath
from netkiln.jobs import Job, blank_stamp, write_outputs
from netkiln.report.html.blocks import Page
from netkiln.report.text import spelled_out


def render(page: Page) -> str:
    return _environment().get_template("page.html.jinja").render(page=page, version=__version__)


def write_page(page: Page, path: StrPath, job: Job | None = None, *, force: bool = False) -> None:
    """`job` is what the page is about: by default, the folder that it lies in."""
    html = f"{render(page)}<!-- {blank_stamp()} -->\n"
    write_outputs({Path(path): html.encode(errors="backslashreplace")}, job or Job.of(Path(path).parent), force=force)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("netkiln.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # A name from a file may hold control characters, or bytes that are not UTF-8. Markup is our own.
        finalize=lambda value: spelled_out(value) if type(value) is str else value,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
