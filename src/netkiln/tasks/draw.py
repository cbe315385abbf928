"""Draws a prediction over its photo, with labels that can be read."""

import itertools
import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from netkiln.data.masks import Color
from netkiln.model.graph import Array
from netkiln.tasks import task_named
from netkiln.tasks.results import Box, ClassScore, Prediction

_FIRST_COLOR = (255, 204, 0)
_SMALLEST_TEXT = 11
_LONGEST_LABEL = 28


def palette(count: int, given: Sequence[Color] = ()) -> tuple[Color, ...]:
    """A colour for each class: those given, then distinct ones."""
    distinct = _distinct_colors()
    return (*given[:count], *(distinct[index % len(distinct)] for index in range(len(given), count)))


@cache
def _distinct_colors() -> list[Color]:
    """Each is the one that looks least like any before it. Dark and greyish ones, which tint poorly, are left out."""
    grid = itertools.product(range(0, 256, 51), repeat=3)
    candidates = [rgb for rgb in grid if max(rgb) > 150 and max(rgb) - min(rgb) > 100]
    looks = cv2.cvtColor(np.array([candidates], np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    chosen, distances = [candidates.index(_FIRST_COLOR)], np.full(len(candidates), np.inf)
    while len(chosen) < len(candidates):
        distances = np.minimum(distances, np.linalg.norm(looks - looks[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return [(red, green, blue) for red, green, blue in (candidates[index] for index in chosen)]


def draw(
    rgb: Array, prediction: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int | None = None
) -> Array:
    """A copy of the photo, of the same size, with the prediction on it. A score of NaN is left out."""
    height, width = rgb.shape[:2]
    text_size = text_size or max(_SMALLEST_TEXT, round((width * height) ** 0.5 / 38))
    canvas = rgb.copy()
    task_named(prediction.task).draw(canvas, prediction, labels, colors, text_size)
    return canvas


def short_label(label: str) -> str:
    """An ImageNet label without its WordNet id and other names."""
    name = " ".join(re.sub(r"^n\d{8}\s+", "", label).partition(",")[0].split()) or label
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."


def scored_label(found: Box | ClassScore) -> str:
    return short_label(found.label) + ("" if math.isnan(found.score) else f" {found.score:.2f}")


def paste(canvas: Array, tag: Array, left: int, top: int) -> None:
    area = canvas[top : top + tag.shape[0], left : left + tag.shape[1]]
    area[:] = tag[: area.shape[0], : area.shape[1]]


@lru_cache(maxsize=256)
def text_tag(text: str, color: Color, size: int) -> Array:
    """Black or white text, whichever stands out, on a plate of the class's colour."""
    font, margin = _font(size), size // 4 + 1
    plate = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, size + 2 * margin), color)
    is_light = 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2] > 135
    ImageDraw.Draw(plate).text((margin, plate.height / 2), text, "black" if is_light else "white", font, anchor="lm")
    return np.asarray(plate)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    # Pillow's own font has little beyond ASCII, so a system font comes first.
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
