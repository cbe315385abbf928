"""Times a call, or the stages of a job."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def median_ms(call: Callable[[], object], seconds: float = 0.7) -> float:
    """The median of warm runs: at least three, and as many more, up to 300, as fit in `seconds`."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or (time.perf_counter() < end and len(times) < 300):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


class Clock:
    """`with clock(name):` times a block. One that raises is not counted."""

    def __init__(self) -> None:
        self._times: dict[str, list[float]] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times.setdefault(name, []).append(time.perf_counter() - start)

    def medians_ms(self) -> dict[str, float]:
        return {name: statistics.median(runs) * 1e3 for name, runs in self._times.items()}
