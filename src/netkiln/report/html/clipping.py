"""The histogram of an INT8 tensor's values, with the range that was chosen for it."""

import math

from netkiln.checking.results import Clipping
from netkiln.report.html.blocks import Chart
from netkiln.report.html.charts import grid, line, log_scale, rectangle, text
from netkiln.report.text import shortened


def clipping_chart(name: str, clipping: Clipping) -> Chart:
    """Counts are on a log scale, because the rare large values are what decides the clipping."""
    histogram = clipping.histogram
    low, high = min(histogram.low, clipping.low), max(histogram.high, clipping.high)
    scale = log_scale([1, *histogram.counts], most_ticks=4)

    def across(value: float) -> float:
        return 100 * (value - low) / (high - low) if 0 < high - low < math.inf else 50

    shapes = list(grid(scale))
    step = (histogram.high - histogram.low) / len(histogram.counts)
    for number, count in enumerate(histogram.counts):
        start = histogram.low + number * step
        if count:
            tone = "bad" if start >= clipping.high or start + step <= clipping.low else "main"
            width = max(across(start + step) - across(start), 0.3)
            shapes.append(rectangle(across(start), width, scale.place(count), 100, f"bin {tone}"))
    for bound, anchor in ((clipping.low, "start"), (clipping.high, "end")):
        shapes.append(line((across(bound), 0), (across(bound), 100), "limit second"))
        # Each number lies inside the range, unless the range is too narrow to hold both.
        narrow = across(clipping.high) - across(clipping.low) < 35
        side = {"start": "end", "end": "start"}[anchor] if narrow else anchor
        shapes.append(text(across(bound), 0, f"{bound:.3g}", "label second", side, 4))
    shapes += [text(0, 100, f"{low:.3g}", "below"), text(100, 100, f"{high:.3g}", "below")]
    share = f"{100 * clipping.clipped:.2g}% clipped" if clipping.clipped else "nothing clipped"
    return Chart(f"The values of {name}", shapes, caption=f"{shortened(name)}: {share}")
