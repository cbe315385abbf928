"""What every task provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from netkiln.data.objects import Extras
from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.card import Origin
from netkiln.model.graph import Array
from netkiln.task_names import LabelledTask, TaskName
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction

if TYPE_CHECKING:
    import onnx_ir as ir

    from netkiln.data.datasets import Dataset
    from netkiln.data.masks import Color
    from netkiln.tasks.agreement import Comparer
    from netkiln.tasks.scoring import Scorer
    from netkiln.tasks.tail import TailBuilder


class Runner(Protocol):
    """An engine."""

    model: Model
    remake: "Callable[[Model], Any]"

    def __call__(self, *inputs: Array) -> list[Array]: ...


# A prediction and, when sampling dropout, each pixel's variance as a mean over the classes.
Answer = tuple[Prediction, Array | None]
# Takes an engine and a photo's pixels, runs the engine as often as it needs, and gives what decodes the result.
ManyPasses = Callable[[Runner, Array], Callable[[], Answer]]
Claims = Mapping[str, Any]


@dataclass(frozen=True)
class Limits:
    # What a box, or a pixel of a one-map segmenter, must exceed.
    score: float = 0.25
    iou: float = 0.45
    max_boxes: int = 300


@dataclass(frozen=True)
class Readout:
    """An answer as `run` gives it: lines of text, the first beside the image's name; JSON fields; files, by kind."""

    # They are read once at most, so those that take long can be made on demand.
    lines: Iterable[str]
    record: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)


class Evidence:
    """What is known of a Card so far. Each source fills only the fields that those above it leave open."""

    def __init__(self) -> None:
        self.claims: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, claims: Claims) -> None:
        """Takes the claims that are still open, and that are about the task and the layout already settled."""
        if self.claims.get("task", "detect") != "detect" or self._contradicts(claims, "decoding.layout"):
            claims = {name: value for name, value in claims.items() if not name.startswith("decoding.")}
        if "labels" in self.claims and len(self.claims["labels"]) != len(claims.get("colors", ())):
            claims = {name: value for name, value in claims.items() if name != "colors"}
        for name in claims.keys() - self.claims.keys():
            self.claims[name], self.origins[name] = claims[name], origin
        if "decoding.layout" in self.claims and "task" not in self.claims:
            self.add(origin, {"task": "detect"})

    def has(self, part: str) -> bool:
        return any(name.startswith(f"{part}.") for name in self.claims)

    def scale(self) -> tuple[float, float]:
        """One mean and one deviation for all channels, for making up an input."""
        mean, std = self.claims.get("preprocessing.mean", (0,)), self.claims.get("preprocessing.std", (1,))
        return fmean(mean), fmean(std)

    def _contradicts(self, claims: Claims, name: str) -> bool:
        return name in self.claims and claims.get(name, self.claims[name]) != self.claims[name]


@dataclass(frozen=True)
class Task(ABC):
    """An instance says what one Model's outputs mean. Its C is entry.jinja and the headers in its folder."""

    name: ClassVar[TaskName]
    # For such a network, with its article.
    noun: ClassVar[str]
    comparer: ClassVar["type[Comparer] | None"]
    scorer: ClassVar["type[Scorer] | None"]
    # The task whose data sets it is scored on, where that is another. It then takes all their classes alike.
    labelled_as: ClassVar[LabelledTask | None] = None
    # Whether its answer is more than the outputs themselves.
    decodes: ClassVar[bool] = True
    # Whether its C may give the network a picture that lies in the task's own scratch space.
    feeds_from_scratch: ClassVar[bool] = False
    # Whether `draw` shows the answer. If not, `run` writes no overlay, and its one file is the arrays.
    draws: ClassVar[bool] = True
    # The kind of file that shows it: the photo with `draw` on it, or else one of the Readout's.
    picture: ClassVar[str] = "overlay"
    # The lines of text that its picture gets below the photo.
    margin_lines: ClassVar[int] = 0
    limits = Limits()
    # Whether answers and labels are given for each pixel.
    per_pixel: ClassVar[bool] = False
    # Whether the first output holds class scores alone, all on one scale.
    gives_class_scores: ClassVar[bool] = False
    # For INT8: what a squared error of clipping counts for, beside one of rounding. Most answers rest on the
    # strongest features, so clipping them costs more than its size says.
    clipping_weight: ClassVar[float] = 4.0
    # For INT8: whether the outputs are themselves the answer, so that steps of 8 bits, or a range that ends where
    # calibration did, would show in it.
    needs_fine_outputs: ClassVar[bool] = False

    # Empty where it has no classes.
    labels: tuple[str, ...]

    @classmethod
    @abstractmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        """Adds what the graph and the labels show of this task. It is asked while no other task is settled."""

    @classmethod
    def labels_in(cls, model: Model, text: str) -> tuple[str, ...]:
        """The labels in a file that is written in this task's own way, if they fit the Model."""
        return ()

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        """The numbers of labels that would name each class. Empty where the outputs do not tell."""
        return set()

    @classmethod
    def possible_label_counts(cls, model: Model) -> set[int]:
        """`label_counts`, before the Card is settled."""
        return cls.label_counts(model)

    @classmethod
    @abstractmethod
    def of(cls, model: Model) -> Self:
        """Raises a NetkilnError where the outputs do not fit."""

    @classmethod
    def other_choices(cls, model: Model) -> list[str]:
        """For advice: the options that would make the Model this task's, where its name alone does not."""
        return []

    @classmethod
    def keeps_resolution(cls, model: Model) -> bool:
        """Whether photos are cut to the input and not resized, so that the answer does not depend on its size."""
        return False

    @classmethod
    def limits_of(cls, model: Model) -> Limits:
        """The `limits` of its instance for this Model, whether or not the outputs fit."""
        return cls.limits

    @property
    def extras(self) -> Extras:
        """What it gives for each object, and so wants from a data set."""
        return Extras()

    @property
    def ros_topics(self) -> Sequence[str]:
        """What its ROS 2 node publishes, the answer first. Empty where ROS has no standard message for that."""
        return ()

    @property
    def limits_used(self) -> Collection[str]:
        """The fields of Limits that the answers depend on."""
        return ()

    @abstractmethod
    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        """One photo's answer, in its own pixels; without a `placement`, in the input's."""

    def logits_among(self, outputs: Sequence[Array]) -> list[Array]:
        """Views of the numbers that `decode` turns into scores by a sigmoid. INT8 leaves them room for any score."""
        return []

    def decode_in_graph(self, tail: "TailBuilder", limits: Limits) -> "tuple[list[ir.Value], dict[str, Any]]":
        """The outputs that hold the answer, and the fields of the Card that change with them."""
        raise UnsupportedError(f"{tail.name} is {self.noun}, whose decoding netkiln does not put into the graph")

    def condense(self, tail: "TailBuilder") -> "tuple[list[ir.Value], ir.Value | None]":
        """The part of decoding that has fixed shapes and no limits, so that a GPU sends less back. Empty: none.

        With a second result, of candidates x scores, the first hold a row for each candidate. Only the rows of the
        best scores come back, followed by those scores and their columns.
        """
        return [], None

    def decode_condensed(
        self, parts: list[Array], placement: Placement, limits: Limits, cut: float
    ) -> Prediction | None:
        """Finishes `condense`. Scores up to `cut` may have been left behind: None where those could count."""
        return self.decode(parts, placement, limits)

    def many_passes(
        self, model: Model, limits: Limits, *, tile: bool = False, samples: int | None = None, seed: int = 0
    ) -> ManyPasses | None:
        """For an answer from tiles, or from samples of the network's dropout. None: `decode` gives it from one pass."""
        if tile or samples:
            takers = "segmenters" if samples else "segmenters and image-to-image networks"
            raise UsageError(
                f"{Keyword('samples' if samples else 'tile')} is for {takers}, and {model.name} is not one"
            )
        return None

    def new_scorer(self, dataset: "Dataset", to_data: Array) -> "Scorer":
        assert self.scorer
        return self.scorer.for_data(dataset, to_data)

    def c_scratch_bytes(self, model: Model) -> int:
        """What its C decodes in. Raises UnsupportedError where the C cannot decode this Model."""
        return 0

    @abstractmethod
    def summarize(self, answer: Prediction) -> Readout: ...

    @staticmethod
    @abstractmethod
    def draw(
        canvas: Array, answer: Prediction, labels: Sequence[str], colors: "Sequence[Color]", text_size: int
    ) -> None: ...

    @staticmethod
    def caption(answer: Prediction) -> str:
        """The words that a page shows in place of a drawing, for an answer that has no place in the photo."""
        return ""

    @staticmethod
    def resized(answer: Prediction, factor: float, size: tuple[int, int]) -> Prediction:
        """For the photo at `factor` times its sides, which makes `size`."""
        return answer

    @staticmethod
    def differing_pixels(answer: Prediction, other: Prediction) -> Array | None:
        return None


def require_finite(model: Model, name: str, output: Array) -> None:
    """Minus infinity is let through: it is a fair way to rule a class out."""
    largest = output.max()
    if not largest < math.inf:
        fault = "NaN" if math.isnan(largest) else "infinity"
        raise ModelError(f"output {name} of {model.name} holds {fault}", "`netkiln check` finds the layer at fault.")
