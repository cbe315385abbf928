"""`--html`, and the `--force` that goes with it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from netkiln.cli.model_options import ModelOptions
from netkiln.cli.options import Force, Html
from netkiln.jobs import Job, require_replaceable

if TYPE_CHECKING:
    from netkiln.report.page import Page


@dataclass(frozen=True)
class PageOptions:
    html: Html = None
    force: Force = False
    job: Job = field(default=Job.of("this command"), kw_only=True)

    def about(self, source: ModelOptions | Job) -> "PageOptions":
        """For a page about this model or data set. One that may not be written is refused before the work."""
        if self.html is None:
            return self
        from netkiln.loading.sources import named_origin

        job = source if isinstance(source, Job) else named_origin(source.model, source.weights)
        require_replaceable([self.html], job, force=self.force)
        return replace(self, job=job)

    def write(self, make_page: Callable[[], "Page"]) -> None:
        """Makes the page only if it was asked for."""
        if self.html is not None:
            from netkiln.report.page import write_page

            write_page(make_page(), self.html, self.job, force=self.force)
