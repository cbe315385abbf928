"""What a network answers about a photo."""

from dataclasses import dataclass, field

from netkiln.model.graph import Array
from netkiln.task_names import TaskName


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

    task: TaskName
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
