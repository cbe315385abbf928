"""Photos and their overlays, small enough to be part of a page."""

import base64
import io
from collections.abc import Sequence

import cv2
from PIL import Image

from netkiln.data.masks import Color
from netkiln.model.graph import Array
from netkiln.report.page import Figure, Picture
from netkiln.tasks import task_named
from netkiln.tasks.draw import draw
from netkiln.tasks.results import Prediction

# The longer side, in pixels. Overlays are drawn at this size, so that their labels can be read whatever the photo's.
_SIDE = 420
_TEXT_SIZE = 15


def picture(
    caption: str,
    rgb: Array,
    answer: Prediction | None = None,
    labels: Sequence[str] = (),
    colors: Sequence[Color] = (),
) -> Picture:
    """A photo with the answer drawn on it, or told in its caption."""
    height, width = rgb.shape[:2]
    factor = _SIDE / max(width, height)
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    pixels = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    if answer and (words := task_named(answer.task).caption(answer)):
        caption = f"{caption}: {words}"
    elif answer:
        pixels = draw(pixels, task_named(answer.task).resized(answer, factor, size), labels, colors, _TEXT_SIZE)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=82, subsampling=0)
    return Picture(caption, f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")


def beside_truth(
    caption: str,
    rgb: Array,
    truth: Prediction | None,
    given: tuple[str, Prediction],
    labels: Sequence[str],
    colors: Sequence[Color],
    source: str = "Truth",
) -> Figure:
    """`given` is a model's name and its answer."""
    (model, answer), shown = given, picture(source, rgb, truth, labels, colors)
    if words := task_named(answer.task).caption(answer):
        return Figure(f"Taken for {words}. {caption}", [shown])
    return Figure(caption, [shown, picture(model, rgb, answer, labels, colors)])
