"""Charts with a column for each layer or step, in the order that they run."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from netkiln.report.page import Chart, Shape, Tone
from netkiln.report.text import shortened

_MOST_TICKS = 7
_MOST_NAMES = 64
# Below this many decades under the largest value, a log scale stops.
_MOST_DECADES = 44


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Mapping[float, str]
    log: bool = False

    def place(self, value: float) -> float:
        """Percent from the top. A value beyond the scale lies at its edge, and NaN at the top."""
        value = self.high if math.isnan(value) else min(max(value, self.low), self.high)
        low, value, high = map(math.log10 if self.log else float, (self.low, value, self.high))
        return 100 * (high - value) / (high - low)


def linear_scale(largest: float, spell: Callable[[float], str] = "{:g}".format) -> Scale:
    largest = largest or 1
    step = _round_step(largest / (_MOST_TICKS - 2))
    ticks = [step * count for count in range(math.ceil(largest / step) + 1)]
    return Scale(0, ticks[-1], {tick: spell(tick) for tick in ticks})


def log_scale(values: Iterable[float], most_ticks: int = _MOST_TICKS) -> Scale:
    """Whole decades around the values that are positive and finite."""
    exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    high = math.floor(max(exponents) + 0.2) + 1
    low = max(math.ceil(min(exponents) - 0.2) - 1, high - _MOST_DECADES)
    step = math.ceil((high - low + 1) / most_ticks)
    ticks = {10.0**power: power for power in range(low, high + 1) if power % step == 0}
    names = {tick: f"{tick:,g}" if -3 <= power <= 4 else f"1e{power}" for tick, power in ticks.items()}
    return Scale(10.0**low, 10.0**high, names, log=True)


def _round_step(least: float) -> float:
    decade = 10.0 ** math.floor(math.log10(least))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)


def spell_bytes(count: float) -> str:
    return decimal(round(count)) if count else "0"


def percent(value: float) -> str:
    return f"{value:.2f}%"


def rectangle(left: float, width: float, top: float, bottom: float, style: str, tooltip: str = "") -> Shape:
    sides = {"x": left, "width": width, "y": top, "height": bottom - top}
    return Shape("rect", {"class": style, **{name: percent(side) for name, side in sides.items()}}, tooltip=tooltip)


def line(start: tuple[float, float], end: tuple[float, float], style: str = "") -> Shape:
    ends = dict(zip(("x1", "y1", "x2", "y2"), map(percent, (*start, *end)), strict=True))
    return Shape("line", {"class": style, **ends})


def text(x: float, y: float, words: str, style: str, anchor: str | None = None, raised: int = 0) -> Shape:
    """`raised` is in pixels."""
    extra = {"text-anchor": anchor, "dy": str(-raised)} if anchor else {}
    return Shape("text", {"class": style, "x": percent(x), "y": percent(y), **extra}, words)


def grid(scale: Scale) -> Iterator[Shape]:
    for tick, name in scale.ticks.items():
        yield line((0, scale.place(tick)), (100, scale.place(tick)))
        yield text(0, scale.place(tick), name, "tick")


@dataclass(frozen=True)
class Columns:
    """Makes the shapes of a chart, and then the chart."""

    names: Sequence[str]
    scale: Scale

    @property
    def width(self) -> float:
        return 100 / max(len(self.names), 1)

    def bar(self, column: int, value: float, style: str, low: float = 0) -> Shape:
        top, bottom = self.scale.place(value), self.scale.place(low)
        # A span of no height, such as that of a constant, stays visible.
        bottom = max(bottom, top + 0.8) if low else bottom
        return rectangle((column + 0.12) * self.width, 0.76 * self.width, top, bottom, style)

    def dots(self, values: Sequence[float | None], tone: Tone, *, joined: bool = False) -> Iterator[Shape]:
        points = [(self._middle(at), self.scale.place(value)) for at, value in enumerate(values) if value is not None]
        if joined:
            yield from (line(start, end, tone) for start, end in itertools.pairwise(points))
        radius = 3 if len(self.names) <= _MOST_NAMES else 1.8
        for x, y in points:
            yield Shape("circle", {"class": tone, "cx": percent(x), "cy": percent(y), "r": radius})

    def limit(self, value: float, name: str, tone: Tone) -> list[Shape]:
        y = self.scale.place(value)
        return [line((0, y), (100, y), f"limit {tone}"), text(0.5, y, name, f"label {tone}", "start", 5)]

    def mark(self, column: int, tone: Tone) -> list[Shape]:
        """Shades a column, and names it above the chart."""
        x, width = self._middle(column), max(self.width, 0.8)
        anchor = "start" if x < 30 else "end" if x > 70 else "middle"
        name = text(x, 0, shortened(self.names[column]), f"label {tone}", anchor, 6)
        return [rectangle(x - width / 2, width, 0, 100, f"shade {tone}"), name]

    def chart(
        self, description: str, shapes: Iterable[Shape], tooltips: Iterable[str], legend: Mapping[str, Tone]
    ) -> Chart:
        """Adds the axes. Columns are numbered as the rows of the page's table are."""
        count = len(self.names)
        step = max(1, int(_round_step(max(count, 1) / (_MOST_TICKS + 2))))
        numbers = [text(self._middle(column), 100, str(column), "below") for column in range(0, count, step)]
        covers = [
            rectangle(column * self.width, self.width, 0, 100, "column plain", f"{column} {name}: {tooltip}")
            for column, (name, tooltip) in enumerate(zip(self.names, tooltips, strict=True))
        ]
        names = [
            Shape("svg", {"x": percent(self._middle(column)), "y": 4}, shortened(name))
            for column, name in enumerate(self.names if count <= _MOST_NAMES else ())
        ]
        return Chart(description, [*grid(self.scale), *numbers, *shapes, *covers], legend, names)

    def _middle(self, column: int) -> float:
        return (column + 0.5) * self.width


def bar_chart(names: Sequence[str], values: Sequence[float], spell: Callable[[float], str], what: str) -> Chart:
    """The tallest bar is named."""
    columns = Columns(names, linear_scale(max(values, default=0), spell))
    shapes = columns.mark(values.index(max(values)), "main") if any(values) else []
    shapes += [columns.bar(column, value, "main") for column, value in enumerate(values) if value]
    return columns.chart(what, shapes, map(spell, values), {})
