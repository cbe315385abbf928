"""The results of `run` as they come, for a browser or another program: a page, MJPEG and JSON Lines."""

import io
import json
from collections.abc import Generator, Iterator
from functools import partial

from PIL import Image

from netkiln.model import Model
from netkiln.report.page import render_template
from netkiln.report.text import spelled_out
from netkiln.running.pipeline import Result, following, picture_of
from netkiln.running.server import Route, Server
from netkiln.tasks import task_of
from netkiln.tasks.base import Task
from netkiln.tasks.draw import palette

# Of answers, which a program wants all of. Each holds its frame.
BACKLOG = 64
_BOUNDARY = b"--frame\r\n"


def live_routes(model: Model, *, annotate: bool) -> dict[str, Route]:
    page = render_template("live.html.jinja", subject=model.name).encode()
    return {
        "/": Route("text/html; charset=utf-8", lambda _: [page]),
        "/events": Route("text/event-stream", partial(_events, task_of(model))),
        "/video.mjpg": video_route(model, annotate=annotate),
        "/results.jsonl": Route("application/jsonl", _json_lines, BACKLOG),
    }


def video_route(model: Model, *, annotate: bool) -> Route:
    """Each viewer's own thread draws, so nothing is drawn while nobody watches."""
    task = task_of(model)
    colors = palette(len(task.labels), model.card.colors) if annotate else None

    def parts(results: Iterator[Result]) -> Iterator[bytes]:
        yield _BOUNDARY
        for result in results:
            if result.rgb is not None:
                Image.fromarray(picture_of(result, task, colors)).save(jpeg := io.BytesIO(), "JPEG", quality=85)
                head = f"Content-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n".encode()
                # A browser shows a part once the next has begun.
                yield head + jpeg.getvalue() + b"\r\n" + _BOUNDARY

    return Route("multipart/x-mixed-replace; boundary=frame", parts)


def _json_lines(results: Iterator[Result]) -> Iterator[bytes]:
    return (f"{json.dumps(result.to_record())}\n".encode() for result in results)


def _events(task: Task, results: Iterator[Result]) -> Iterator[bytes]:
    for result in results:
        # The result's own lines can be read once, and are the caller's.
        lines = task.summarize(result.prediction).lines if result.prediction else [str(result.error)]
        shown = {"source": spelled_out(result.image), "frame": result.frame, "lines": [*map(spelled_out, lines)]}
        yield f"data: {json.dumps(shown)}\n\n".encode()


def served(results: Generator[Result, None, None], server: Server) -> Generator[Result, None, None]:
    with server.serving(), following(results):
        for result in results:
            server.publish(result)
            yield result
