from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from netkiln.cli.options import Json, PageOptions, Split, parse_size
from netkiln.errors import UsageError
from netkiln.jobs import Job
from netkiln.task_names import LabelledTask


def data(
    path: Annotated[Path, Argument(metavar="DATA", help="A data set's folder, or its .data, YAML, JSON or list file.")],
    page: PageOptions,
    split: Split = None,
    task: Annotated[LabelledTask | None, Option(help="Which labels to read, if there are several kinds.")] = None,
    anchors: Annotated[
        int | None, Option(min=1, max=100, metavar="N", help="Also fit N anchors to the training boxes.")
    ] = None,
    size: Annotated[str, Option(metavar="WxH", help="For --anchors: the network's input size.")] = "416x416",
    resize: Annotated[
        Literal["stretch", "letterbox"], Option(help="For --anchors: how a photo is fitted to the input.")
    ] = "stretch",
    threads: Annotated[int, Option(min=1, max=64, help="Threads that decode images.")] = 2,
    json: Json = False,
) -> None:
    """Audit a data set: its classes, image sizes and problems.

    It exits with 1 if it finds a problem.

    Example: netkiln data datasets/camvid
    """
    from netkiln.api.audit import audit
    from netkiln.auditing.views import data_page, print_audit
    from netkiln.report.terminal import print_json, progress_bar

    if anchors is None and (size, resize) != ("416x416", "stretch"):
        raise UsageError("--size and --resize describe the input that anchors are fitted for", "Add --anchors N.")
    page = page.about(Job.of(path))
    with progress_bar() as progress:
        result = audit(
            path,
            split=split,
            task=task,
            anchors=anchors,
            size=parse_size(size) or (416, 416),
            letterbox=resize == "letterbox",
            threads=threads,
            progress=progress,
        )
    (print_json if json else print_audit)(result)
    page.write(lambda: data_page(result))
    if not result.passed:
        raise Exit(1)
