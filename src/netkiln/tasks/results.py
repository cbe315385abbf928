"""What a network answers about a photo."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from netkiln.errors import NetkilnError
from netkiln.model.card import Task
from netkiln.model.graph import Array


@dataclass(frozen=True)
class ClassScore:
    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Box:
    label: str
    index: int
    score: float
    # Left, top, right and bottom, in the photo's pixels.
    xyxy: tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answer of one task; the other tasks' fields are empty."""

    task: Task
    # The five likeliest classes, best first, and the probability of every class.
    classes: tuple[ClassScore, ...] = ()
    probabilities: Array | None = field(default=None, repr=False)
    # A class index for each pixel of the photo: uint8, or uint16 above 255 classes. Pixels that a crop hid from the
    # network hold the type's largest value.
    mask: Array | None = field(default=None, repr=False)
    # Best first.
    boxes: tuple[Box, ...] = ()
    # The network's arrays, in the order of its outputs.
    outputs: tuple[Array, ...] = field(default=(), repr=False)


class RawPrediction(Prediction):
    """Empty classes or boxes would pass for an answer, so asking for them raises `refusal`."""

    _refusal: NetkilnError

    def __init__(self, outputs: Sequence[Array], refusal: NetkilnError) -> None:
        vars(self).update(task="raw", outputs=tuple(outputs), _refusal=refusal)

    def __getattribute__(self, name: str) -> Any:
        if name in ("classes", "probabilities", "mask", "boxes"):
            raise self._refusal
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Prediction(task='raw', outputs of shapes {[output.shape for output in self.outputs]})"
