"""Detection: a box, a class and a score for each object."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx_ir as ir

from netkiln.errors import UnsupportedError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Card, Decoding, Model
from netkiln.model.graph import Array, integers
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import class_names
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.detect.agreement import SameBoxes
from netkiln.tasks.detect.decode import decode_boxes, surviving
from netkiln.tasks.detect.drawing import draw_boxes, resized_boxes
from netkiln.tasks.detect.evidence import class_counts, read_axes, read_boxes
from netkiln.tasks.detect.layout import ULTRALYTICS, BoxLayout, layout_of
from netkiln.tasks.detect.scoring import BoxScorer
from netkiln.tasks.detect.tail import candidates, detections
from netkiln.tasks.placement import Placement, unmoved
from netkiln.tasks.results import Prediction
from netkiln.tasks.tail import TailBuilder

_BOX_CODING = {"decoding.boxes", "decoding.units"}
_C_CANDIDATE_BYTES = 1024 * 16


@dataclass(frozen=True)
class Detect(Task):
    name, noun, comparer, scorer = "detect", "a detector", SameBoxes, BoxScorer

    layout: BoxLayout
    limits: Limits

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        claims, layout = found.claims, found.claims.get("decoding.layout")
        is_open = layout in ULTRALYTICS and not claims.keys() >= _BOX_CODING if layout else "undecodable" not in claims
        classes = claims.get("decoding.classes", len(claims.get("labels", ())))
        if is_open and (decoding := read_boxes(model, classes, is_detector="task" in claims)):
            found.add("graph", Card(decoding=decoding).claims())
        if layout != "separate":
            return
        if "decoding.boxes" in claims and not claims.keys() >= {"decoding.axes", "decoding.units"}:
            found.add("graph", read_axes(model, is_corners=claims["decoding.boxes"] == "corners"))
        # A list of names may or may not start with the background.
        labels, first = claims.get("labels", ()), claims.get("decoding.first_class", 0)
        if len(labels) == classes + 1 and claims.get("decoding.background") == "first" and not first:
            claims["labels"] = labels[1:]
        elif labels and len(labels) == classes - first:
            claims["labels"] = ("background",) * first + tuple(labels)

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        return {model.card.decoding.classes} if model.card.decoding else set()

    @classmethod
    def possible_label_counts(cls, model: Model) -> set[int]:
        if (decoding := model.card.decoding) is None:
            return class_counts(model) - {0}
        scored = decoding.classes - (decoding.first_class or 0)
        return {decoding.classes, scored, scored + (decoding.background == "first")}

    @classmethod
    def limits_of(cls, model: Model) -> Limits:
        stated = {name: getattr(model.card.decoding, name, None) for name in vars(Limits())}
        own: dict[str, Any] = {name: value for name, value in stated.items() if value is not None}
        return Limits(**own)

    @classmethod
    def of(cls, model: Model) -> Self:
        if (decoding := model.card.decoding) is None:
            raise _not_boxes(model)
        layout = layout_of(model.name, model.output_shapes, decoding, image_size_of(model), ())
        labels = class_names(model, decoding.classes)
        return cls(labels, replace(layout, labels=labels), cls.limits_of(model))

    @property
    def counted_classes(self) -> int:
        """How many counters of candidates the C keeps."""
        return len(self.labels) if self.layout.max_class_candidates else 0

    @property
    def limits_used(self) -> Collection[str]:
        return vars(self.limits)

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        placement = placement or unmoved(self.layout.input_size)
        return Prediction("detect", boxes=decode_boxes(self.layout, outputs, placement, limits))

    def decode_in_graph(self, tail: TailBuilder, limits: Limits) -> tuple[list[ir.Value], dict[str, Any]]:
        if not self.layout.grids:
            raise UsageError(f"{tail.name} already decodes its boxes", "Convert it as it is.")
        if self.layout.nms_beta:
            warn(f"{tail.name} asks for distance-IoU NMS, which ONNX lacks; plain IoU may drop a few more close boxes")
        decoding = Decoding(layout="decoded", classes=len(self.labels), **vars(limits))
        return detections(tail, self.layout, limits), {"decoding": decoding}

    def condense(self, tail: TailBuilder) -> tuple[list[ir.Value], ir.Value | None]:
        if not self.layout.grids or self.layout.trees:
            return [], None
        parts = candidates(tail, self.layout, self.limits.score)
        corners, scores = (tail("Transpose", tail("Concat", *part, axis=1)) for part in parts)
        if not self.layout.best_class_only:
            return [corners], scores
        return [corners, tail("ArgMax", scores, axis=1, keepdims=0)], tail("ReduceMax", scores, integers(1))

    def decode_condensed(
        self, parts: list[Array], placement: Placement, limits: Limits, cut: float
    ) -> Prediction | None:
        *rows, scores, columns = (part[parts[-2] > limits.score] for part in parts)
        classes = rows[1] if self.layout.best_class_only else columns
        boxes = surviving(self.layout, rows[0], scores, classes, placement, limits)
        return None if cut > limits.score and len(boxes) < limits.max_boxes else Prediction("detect", boxes=boxes)

    def c_scratch_bytes(self, model: Model) -> int:
        if not self.layout.grids:
            raise UnsupportedError(f"{model.name} decodes its boxes inside the graph")
        return _C_CANDIDATE_BYTES + 4 * self.counted_classes

    def summarize(self, answer: Prediction) -> Readout:
        boxes = answer.boxes
        lines = (f"{box.label} {box.score:.3f} at {', '.join(str(round(side)) for side in box.xyxy)}" for box in boxes)
        records = [
            {"label": box.label, "index": box.index, "score": box.score, "xyxy": [round(side, 2) for side in box.xyxy]}
            for box in boxes
        ]
        return Readout([f"{len(boxes)} box{'' if len(boxes) == 1 else 'es'}", *lines], {"boxes": records})

    draw, resized = staticmethod(draw_boxes), staticmethod(resized_boxes)


TASK = Detect


def _not_boxes(model: Model) -> UnsupportedError:
    shapes = ", ".join("x".join(map(str, shape)) for shape in model.output_shapes.values())
    labels = f" with {len(model.card.labels)} labels" if model.card.labels else ""
    return UnsupportedError(
        f"the outputs of {model.name} ({shapes}){labels} are not recognisable as plain boxes",
        "netkiln decodes Darknet, YOLOX, YOLOv5 and YOLOv8 heads, without masks, keypoints or angles.",
        f"If it is one of these, give its `decoding` in a Card ({Keyword('card')}).",
        f"{Keyword('task', 'raw')} gives its outputs as they are.",
    )
