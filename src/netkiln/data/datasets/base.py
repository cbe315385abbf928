"""What every layout's reader gives: samples that are read on demand, and the faults seen on the way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from netkiln.data.images import read_photo
from netkiln.data.masks import Color
from netkiln.data.objects import Extras, Region
from netkiln.data.paths import exists
from netkiln.data.photo import Photo
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.task_names import TaskName

Size = tuple[int, int]  # width, height
Kind = Literal[
    "unreadable", "missing", "size", "class", "empty-box", "outside-box", "units", "shape", "empty-class", "duplicate"
]

# The one split of a data set that has none.
UNSPLIT = "all"


@dataclass(frozen=True)
class Finding:
    file: Path
    kind: Kind
    problem: str
    line: int | None = None
    # True: the sample cannot be used. False: it was mended (a box dropped or clipped), or it concerns no one sample.
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.file}{f' line {self.line}' if self.line else ''}: {self.problem}"


@dataclass(frozen=True)
class TrueBox:
    index: int
    # In the upright image's pixels.
    xyxy: tuple[float, float, float, float]
    # Neither is a miss when it is not found. A crowd may be found many times.
    difficult: bool = False
    crowd: bool = False
    # COCO's area of the object itself, which sorts it as small, medium or large.
    area: float | None = None
    # Those of `Dataset.extras`, where this object has them.
    mask: Region | None = field(default=None, repr=False, compare=False)
    # A row of x, y and visibility for each: 0 has no label, 1 is hidden and 2 is seen.
    keypoints: Array | None = field(default=None, repr=False, compare=False)
    # Of a rotated box, which `xyxy` encloses: four rows of x and y, in order round it.
    corners: Array | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Truth:
    """One image's labels. Classes are indices into `Dataset.classes`."""

    label: int | None = None
    # int16, the size of the image, with `masks.IGNORE` where no class counts.
    mask: Array | None = None
    boxes: tuple[TrueBox, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The image that a network should make of this one, as RGB uint8, and how many times as wide it is.
    image: Array | None = None
    scale: int = 1
    # As stored, at the size of the image. Only values above 0 were measured.
    depth: Array | None = None
    text: str | None = None

    @property
    def fault(self) -> Finding | None:
        """The first finding that makes the sample unusable."""
        return next((finding for finding in self.findings if finding.fatal), None)


@dataclass(frozen=True, slots=True)
class Sample:
    """Can be pickled, so that worker processes can read it."""

    path: Path
    split: str
    # Takes the image's size. A fault in the labels comes back as a finding; it is never raised.
    read_truth: Callable[[Size], Truth]
    # Where one file holds many images: this one's place in it, and its pixels or what reads them.
    row: int | None = None
    pixels: Array | Callable[[], Photo] | None = None

    @property
    def name(self) -> str:
        return str(self.path) if self.row is None else f"{self.path}#{self.row}"

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    def photo(self) -> Photo:
        if self.pixels is None:
            return read_photo(self.path)
        return self.pixels() if callable(self.pixels) else Photo.of(self.pixels, self.name)

    def read_photo(self) -> tuple[Photo | None, Truth]:
        """The image at its own depth, and its labels. An image that cannot be read is None, with a finding."""
        try:
            photo = self.photo()
        except DataError as error:
            return None, Truth(findings=(unreadable(self.path, error),))
        return photo, self.read_truth(photo.size)

    def read(self) -> tuple[Array | None, Truth]:
        """As `read_photo`, with RGB uint8 to look at."""
        photo, truth = self.read_photo()
        return None if photo is None else photo.viewable(), truth


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    # The number that the data gives each class. None where it has names alone, and their order means nothing.
    ids: tuple[int, ...] | None
    # The file that lists them.
    source: Path | None = None
    # False where the data has only numbers, and `names` merely spells those.
    named: bool = True
    colors: tuple[Color, ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def listed(cls, names: tuple[str, ...], source: Path | None = None) -> "Classes":
        return cls(names, tuple(range(len(names))), source)

    @classmethod
    def numbered(cls, count: int) -> "Classes":
        return cls(tuple(map(str, range(count))), tuple(range(count)), named=False)


# For data such as depth maps or lines of text.
NO_CLASSES = Classes((), ())


@dataclass(frozen=True)
class Dataset:
    path: Path
    layout: str
    task: TaskName
    classes: Classes
    samples: tuple[Sample, ...]
    # Faults that belong to no sample, such as a file without its partner.
    findings: tuple[Finding, ...] = ()
    # The splits that it should have and that are missing, in whole or in part, each with the cause.
    absent: Mapping[str, str] = field(default_factory=dict)
    # What is read beside each box.
    extras: Extras = field(default_factory=Extras)

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(sample.split for sample in self.samples))


def unreadable(path: Path, error: DataError) -> Finding:
    problem = error.message.removeprefix(str(path)).lstrip(": ")
    return Finding(path, "unreadable" if exists(path) else "missing", problem)


def given_label(label: int, size: Size) -> Truth:
    return Truth(label=label)


def faulty(finding: Finding, size: Size) -> Truth:
    return Truth(findings=(finding,))
