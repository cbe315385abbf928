"""Pose: the keypoints of one subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from netkiln.data.masks import Color
from netkiln.data.objects import Extras
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import class_names
from netkiln.tasks.draw import SEEN, draw_keypoints, palette
from netkiln.tasks.keypoints import COCO_POINTS, rounded_rows
from netkiln.tasks.placement import Placement, unmoved
from netkiln.tasks.pose.evidence import read_coordinates
from netkiln.tasks.pose.layout import PointLayout, layout_of
from netkiln.tasks.pose.scoring import PoseScorer, SamePose
from netkiln.tasks.results import Prediction


@dataclass(frozen=True)
class Pose(Task):
    """Its labels name the keypoints."""

    name, noun, comparer, scorer = "pose", "a pose network", SamePose, PoseScorer
    labelled_as = "detect"

    layout: PointLayout

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        if not found.claims.keys() >= {"pose.fields", "pose.units"} and (claims := read_coordinates(model, found)):
            found.add("graph", {"task": cls.name, **claims})

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        return {layout_of(model).points} if model.card.task == cls.name else set()

    @classmethod
    def of(cls, model: Model) -> Self:
        layout = layout_of(model)
        is_person = layout.points == len(COCO_POINTS) and not model.card.labels
        return cls(COCO_POINTS if is_person else class_names(model, layout.points), layout)

    @property
    def extras(self) -> Extras:
        return Extras(keypoints=self.layout.points)

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        return Prediction("pose", keypoints=self.layout.decode(outputs, placement or unmoved(self.layout.input_size)))

    def logits_among(self, outputs: Sequence[Array]) -> list[Array]:
        return self.layout.scores_among(outputs) if self.layout.logits else []

    def summarize(self, answer: Prediction) -> Readout:
        assert answer.keypoints is not None
        rows = answer.keypoints.tolist()
        named = zip(self.labels, rows, strict=True)
        lines = [f"{name} {score:.3f} at {x:.0f}, {y:.0f}" for name, (x, y, score) in named if score >= SEEN]
        record = {"keypoints": rounded_rows(answer.keypoints)}
        return Readout([f"{len(lines)} of {len(rows)} keypoints seen", *lines], record)

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        assert answer.keypoints is not None
        draw_keypoints(canvas, answer.keypoints, palette(1, colors)[0], text_size)

    @staticmethod
    def resized(answer: Prediction, factor: float, size: tuple[int, int]) -> Prediction:
        assert answer.keypoints is not None
        return replace(answer, keypoints=answer.keypoints * (factor, factor, 1))


TASK = Pose
