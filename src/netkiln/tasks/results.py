"""What a network answers about a photo."""

from dataclasses import dataclass, field

from netkiln.model.graph import Array
from netkiln.task_names import TaskName
from netkiln.tasks.cutout import Cutout


@dataclass(frozen=True)
class ClassScore:
    """One of a classifier's likeliest classes.

    Attributes:
        label: The class's name.
        index: The class's number, from 0.
        score: Its probability, from 0 to 1.
    """

    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Box:
    """An object that a detector found. Its keypoints, corners and angle are None unless the network gives them.

    Attributes:
        label: The name of its class.
        index: The number of its class, from 0.
        score: The detector's confidence, from 0 to 1.
        xyxy: Left, top, right and bottom, in the photo's pixels. For a rotated box, they enclose its corners.
        keypoints: A row of x, y and score for each keypoint.
        corners: A rotated box's corners, as four rows of x and y.
        angle: A rotated box's clockwise turn, in radians.
    """

    label: str
    index: int
    score: float
    xyxy: tuple[float, float, float, float]
    # The object's own pixels, which `mask` spells out.
    cutout: Cutout | None = field(default=None, repr=False, compare=False)
    keypoints: Array | None = field(default=None, repr=False, compare=False)
    corners: Array | None = field(default=None, repr=False, compare=False)
    angle: float | None = None

    @property
    def mask(self) -> Array | None:
        """The object's pixels, as bools at the photo's size, or None without masks. Each read draws it afresh."""
        return self.cutout.whole() if self.cutout else None


@dataclass(frozen=True, eq=False)
class Prediction:
    """A network's answer for one photo, in that photo's own pixels.

    Only the fields of its task are filled, and the others are empty or None. If the task is "raw", reading another
    task's field raises an error that says how to set the task.

    Attributes:
        task: The task that gave the answer.
        classes: For "classify", the five likeliest classes, best first.
        probabilities: For "classify", the probability of every class.
        mask: For "segment", a class index for each pixel: uint8, or uint16 above 255 classes. Pixels that a crop hid
            from the network hold the type's largest value.
        boxes: For "detect", the objects, best first.
        keypoints: For "pose", a row of x, y and score for each keypoint of the one subject.
        depth: For "depth", float32 at the photo's size, in the network's own units.
        image: For "image", the picture that the network made: uint8, RGB or grey.
        embedding: For "embed", the network's vector, as it gives it.
        text: For "text", the line that was read.
        score: For "text", the mean probability of its characters.
        outputs: For "raw", the network's arrays, in the order of its outputs.
    """

    task: TaskName
    classes: tuple[ClassScore, ...] = ()
    probabilities: Array | None = field(default=None, repr=False)
    mask: Array | None = field(default=None, repr=False)
    boxes: tuple[Box, ...] = ()
    keypoints: Array | None = field(default=None, repr=False)
    depth: Array | None = field(default=None, repr=False)
    image: Array | None = field(default=None, repr=False)
    embedding: Array | None = field(default=None, repr=False)
    text: str | None = None
    score: float | None = None
    outputs: tuple[Array, ...] = field(default=(), repr=False)
