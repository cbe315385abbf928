"""What an object may have beside its box. Its own pixels are held as outlines or runs until they are needed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln.model.graph import Array

# COCO's run-length encoding, as faster-coco-eval takes it. Runs go down each column, and the first is of zeros.
Rle = dict[str, Any]


@dataclass(frozen=True)
class Extras:
    """What a data set labels, or a network gives, for each object. It is false for plain boxes."""

    masks: bool = False
    keypoints: int = 0
    rotated: bool = False
    # The data's own tolerance for each keypoint, where it states them.
    sigmas: tuple[float, ...] = field(default=(), metadata={"json": False})

    def __bool__(self) -> bool:
        return bool(str(self))

    def __str__(self) -> str:
        parts = {"masks": self.masks, f"{self.keypoints} keypoints": self.keypoints, "rotated boxes": self.rotated}
        return " and ".join(words for words, given in parts.items() if given)


@dataclass(frozen=True, eq=False)
class Region:
    # The image's width and height.
    size: tuple[int, int]
    # Rows of x and y for each part; or, where there is none, the lengths of the runs.
    polygons: tuple[Array, ...] = ()
    runs: tuple[int, ...] = ()

    def rle(self) -> Rle:
        """Polygons are filled by COCO's own rule, on which its published scores rest."""
        width, height = self.size
        parts: list[Any] = [polygon.ravel().tolist() for polygon in self.polygons]
        parts = parts or [{"size": [height, width], "counts": list(self.runs)}]
        merged: Rle = _masks().merge(_masks().frPyObjects(parts, height, width))
        return merged

    def pixels(self) -> Array:
        return np.ascontiguousarray(_masks().decode(self.rle()), bool)


def rle_of(mask: Array) -> Rle:
    encoded: Rle = _masks().encode(np.asfortranarray(mask).view(np.uint8))
    return encoded


def rle_overlaps(first: list[Rle], second: list[Rle], crowds: list[bool]) -> Array:
    """IoU of each of the first with each of the second. With a crowd, it is the share of the first that lies in it."""
    return np.asarray(_masks().iou(first, second, list(map(int, crowds))), float).reshape(len(first), len(second))


def unpacked_runs(text: str) -> list[int]:
    """COCO's text form: five bits a character, lowest first, signed; from the fourth, less the run two before."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        if not 0 <= code < 64 or shift > 35:
            raise ValueError(text)
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _masks() -> Any:
    # Imported here because it takes a third of a second, which plain boxes need not pay.
    from faster_coco_eval.core import mask

    return mask
