"""What a network answers about a photo."""

from dataclasses import dataclass, field

from netkiln.model.graph import Array
from netkiln.task_names import TaskName
from netkiln.tasks.cutout import Cutout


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
    # Where the network gives them. The object's own pixels, which `mask` spells out.
    cutout: Cutout | None = field(default=None, repr=False, compare=False)
    # A row of x, y and score for each keypoint.
    keypoints: Array | None = field(default=None, repr=False, compare=False)
    # Of a rotated box, which `xyxy` encloses: four rows of x and y, and its clockwise turn in radians.
    corners: Array | None = field(default=None, repr=False, compare=False)
    angle: float | None = None

    @property
    def mask(self) -> Array | None:
        """Bool, the photo's size. It is drawn afresh each time."""
        return self.cutout.whole() if self.cutout else None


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
    # Of one subject: a row of x, y and score for each keypoint.
    keypoints: Array | None = field(default=None, repr=False)
    # float32, the photo's size, in the network's own units.
    depth: Array | None = field(default=None, repr=False)
    # uint8, RGB or grey.
    image: Array | None = field(default=None, repr=False)
    embedding: Array | None = field(default=None, repr=False)
    # A line of text, and the mean probability of its characters.
    text: str | None = None
    score: float | None = None
    # The network's arrays, in the order of its outputs.
    outputs: tuple[Array, ...] = field(default=(), repr=False)
