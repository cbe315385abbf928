"""The results of `run`, each printed as it comes."""

import json
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from netkiln.keywords import Keyword
from netkiln.report.text import error_text, printable
from netkiln.running.pipeline import Result
from netkiln.text import counted


def print_results(results: Iterable[Result], output: Path | None, *, as_json: bool) -> int:
    """Prints until the results end, or Ctrl-C ends a live stream. Returns how many inputs could not be read."""
    done = failed = dropped = next_frame = 0
    is_live = is_raw = False
    start = time.perf_counter()
    try:
        for result in results:
            is_live = result.live
            if result.error:
                failed += 1
                print(error_text(result.error), file=sys.stderr)
            else:
                done, is_raw = done + 1, bool(result.outputs)
            if as_json:
                print(json.dumps(result.to_record()), flush=True)
            elif not result.error:
                print("\n  ".join(map(printable, _lines(result))), flush=True)
            if result.frame is not None:
                dropped += max(result.frame - next_frame, 0)
            next_frame = 0 if result.frame is None else result.frame + 1
    except KeyboardInterrupt:
        # The usual way to end a camera, but a folder or a video that was cut short must not look done.
        if not is_live:
            raise
    parts = [counted(done, "image")]
    parts += [f"{done / (time.perf_counter() - start):.1f} a second"] if done > 1 else []
    parts += [f"{counted(dropped, 'stale frame')} dropped"] if dropped else []
    parts += [f"{failed:,} unreadable"] if failed else []
    kept = "the arrays" if is_raw else "pictures and JSON Lines"
    where = f"Results are in {printable(str(output))}" if output else f"Add {Keyword('output', 'DIR')} for {kept}"
    if done and (output or not as_json):
        print(f"{', '.join(parts)}. {where}.", file=sys.stderr)
    return failed


@contextmanager
def stopping_like_ctrl_c() -> Iterator[None]:
    """So that a camera's video is finished when a service manager stops it. Those of Windows send Ctrl-Break."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _lines(result: Result) -> list[str]:
    name = result.image if result.frame is None else f"{result.image} frame {result.frame}"
    first, *others = result.summary.lines
    return [f"{name}: {first}".rstrip(), *others]
