"""Darknet's `detector demo`: a video or a camera."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TextIO

from netkiln.api.run import run
from netkiln.cli.legacy.darknet.printing import finish, frame_json, print_boxes, report_fault, shown
from netkiln.cli.legacy.darknet.project import MOST_BOXES, NMS, Project
from netkiln.cli.legacy.flags import Arguments, note
from netkiln.errors import DataError
from netkiln.jobs import Job, replacing, require_replaceable
from netkiln.loading.sources import named_origin
from netkiln.running.files import keep_unfinished
from netkiln.running.live import BACKLOG, served, video_route
from netkiln.running.pipeline import Result, following
from netkiln.running.server import Address, Route, Server
from netkiln.running.views import stopping_like_ctrl_c


def demo(given: Arguments) -> None:
    project, source = Project.of(given), [*given.positional[3:], f"camera:{given.get('-c', 0)}"][0]
    output = given.get("-out_filename")
    if output and output.suffix.lower() != ".mp4":
        note(f"netkiln writes video as MP4, so {output} becomes {(output := output.with_suffix('.mp4'))}")
    options = {"score": given.get("-thresh", 0.25), "iou": NMS, "max_boxes": MOST_BOXES, "force": "--force" in given}
    ports = {flag: Address.of(given[flag]) for flag in ("-mjpeg_port", "-json_port") if flag in given}
    engine = project.engine(project.command("run", source, output=output, **options), "detect")
    annotate = "-dontdraw_bbox" not in given
    results = run(engine, source, output, annotate=annotate, **options)
    routes = {
        "-mjpeg_port": video_route(engine.model, annotate=annotate),
        "-json_port": Route("application/json", _json_stream, BACKLOG),
    }
    for flag, address in ports.items():
        results = served(results, Server(address, {"*": routes[flag]}))
        note(f"{flag}: {address.notice}")
    with _json_file(project, source) as record, stopping_like_ctrl_c(), following(results):
        faults = _print_frames(results, given, record)
    if "-benchmark" in given:
        note(f"for the time of each stage and layer: {project.command('profile', images='PHOTOS')}")
    finish(project, faults)


def _print_frames(results: Iterator[Result], given: Arguments, record: Callable[[Result], None]) -> list[str]:
    """Until the frames end, the time is up, or Ctrl-C ends a live stream. Returns the faults."""
    start = previous = time.perf_counter()
    faults, is_live = list[str](), False
    try:
        for count, result in enumerate(results, start=1):
            is_live = result.live
            if result.prediction is None:
                report_fault(result.error or DataError(f"{result.image} cannot be read"), faults)
                continue
            record(result)
            if "-benchmark" not in given and "-dontdraw_bbox" not in given:
                print("\nObjects:\n")
                print_boxes(shown(result.prediction), extended="-ext_output" in given)
            now = time.perf_counter()
            print(f"\nFPS:{1 / max(now - previous, 1e-6):.1f} \t AVG_FPS:{count / (now - start):.1f}", flush=True)
            if 0 < given.get("-time_limit_sec", 0) < now - start:
                break
            previous = now
    except KeyboardInterrupt:
        if not is_live:
            raise
    return faults


def _video_json(result: Result) -> str:
    """`frame_id` counts dropped frames too, so it keeps step with the video of -out_filename."""
    assert result.prediction is not None and result.rgb is not None
    return frame_json((result.frame or 0) + 1, None, shown(result.prediction), result.rgb)


def _json_stream(results: Iterator[Result]) -> Iterator[bytes]:
    """One array, which ends with the run."""
    yield b"[\n"
    for count, result in enumerate(result for result in results if result.prediction):
        yield (", \n" * bool(count) + _video_json(result)).encode()
    yield b"\n]"


@contextmanager
def _json_file(project: Project, source: str) -> Iterator[Callable[[Result], None]]:
    """Gives what adds a frame to the file of -json_file_output. Without a frame there is no file."""
    if (path := project.given.get("-json_file_output")) is None:
        yield lambda _: None
        return
    # A camera never gives the same frames twice, so no later run counts as the same job.
    frames = Path(source) if Path(source).is_file() else f"a camera at {datetime.now()}"
    job, force = Job.of(named_origin(project.cfg, project.weights), frames), "--force" in project.given
    require_replaceable([path], job, force=force)
    with ExitStack() as stack:
        file: TextIO | None = None

        def record(result: Result) -> None:
            nonlocal file
            separator = ", \n" if file else ""
            file = file or stack.enter_context(_growing_array(path, job, force=force))
            file.write(separator + _video_json(result))

        yield record


@contextmanager
def _growing_array(path: Path, job: Job, *, force: bool) -> Iterator[TextIO]:
    with replacing(path, job, force=force) as partial:
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write("[\n")
                try:
                    yield file
                finally:
                    file.write("\n]")
        except BaseException:
            keep_unfinished(partial, path, job)
            raise
