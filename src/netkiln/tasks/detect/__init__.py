"""Detection: a box, a class and a score for each object, and perhaps its mask, its keypoints or a turn."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from netkiln.data.objects import Extras
from netkiln.errors import NetkilnError, UnsupportedError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Decoding, Model
from netkiln.model.graph import Array, integers
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import class_names
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.detect.agreement import SameBoxes
from netkiln.tasks.detect.decode import decode_boxes, surviving
from netkiln.tasks.detect.drawing import draw_boxes, resized_boxes
from netkiln.tasks.detect.evidence import class_counts
from netkiln.tasks.detect.fitting import fitting_layouts
from netkiln.tasks.detect.grids import BoxLayout
from netkiln.tasks.detect.layout import layout_of
from netkiln.tasks.detect.scoring import BoxScorer
from netkiln.tasks.detect.settling import label_counts_for, settle_decoding, unmistakable_label_counts
from netkiln.tasks.detect.tail import candidates, detections
from netkiln.tasks.keypoints import rounded_rows
from netkiln.tasks.placement import Placement, unmoved
from netkiln.tasks.results import Box, Prediction
from netkiln.tasks.tail import TailBuilder

# What boxes.h and turned.h take. The generated file asserts that these are enough.
_C_BATCH_BYTES, _C_BYTES_PER_TURNED_BOX = 1024 * 16, 40


@dataclass(frozen=True)
class Detect(Task):
    name, noun, comparer, scorer = "detect", "a detector", SameBoxes, BoxScorer

    layout: BoxLayout
    limits: Limits
    # Whether the graph itself ends in NMS.
    is_decoded: bool = False

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        settle_decoding(model, found)

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        return {model.card.decoding.classes} - {0} if model.card.decoding else set()

    @classmethod
    def possible_label_counts(cls, model: Model) -> set[int]:
        if (decoding := model.card.decoding) is None:
            return (class_counts(model) | unmistakable_label_counts(model)) - {0}
        return label_counts_for(decoding)

    @classmethod
    def limits_of(cls, model: Model) -> Limits:
        stated = {name: getattr(model.card.decoding, name, None) for name in vars(Limits())}
        own: dict[str, Any] = {name: value for name, value in stated.items() if value is not None}
        return Limits(**own)

    @classmethod
    def of(cls, model: Model) -> Self:
        if (decoding := model.card.decoding) is None:
            raise _no_layout(model)
        layout = layout_of(model.name, model.output_shapes, decoding, image_size_of(model))
        labels = class_names(model, decoding.classes)
        return cls(labels, replace(layout, labels=labels), cls.limits_of(model), decoding.layout == "decoded")

    @classmethod
    def other_choices(cls, model: Model) -> list[str]:
        names, are_likely = fitting_layouts(model, len(model.card.labels))
        return [str(Keyword("layout", name)) for name in names if are_likely]

    @property
    def extras(self) -> Extras:
        layout = self.layout
        return Extras(bool(layout.prototypes), layout.keypoints[0] if layout.keypoints else 0, layout.rotated)

    @property
    def counted_classes(self) -> int:
        """How many counters of candidates the C keeps."""
        return len(self.labels) if self.layout.max_class_candidates else 0

    @property
    def turned_candidates(self) -> int:
        """How many rotated boxes the C holds for their NMS."""
        layout = self.layout
        each = 1 if layout.best_class_only else len(layout.grids[0].classes.picked)
        most = each * sum(len(grid.box.cells) for grid in layout.grids)
        return min(most, layout.max_candidates or most) if layout.nms == "probiou" else 0

    @property
    def limits_used(self) -> Collection[str]:
        return vars(self.limits).keys() - ({"iou"} if self.layout.nms == "none" else set())

    @property
    def ros_topics(self) -> Sequence[str]:
        return ("detections", *["instances"] * bool(self.extras.masks))

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        placement = placement or unmoved(self.layout.input_size)
        return Prediction("detect", boxes=decode_boxes(self.layout, outputs, placement, limits))

    def logits_among(self, outputs: Sequence[Array]) -> list[Array]:
        classes = (grid.classes for grid in self.layout.grids if grid.class_rule == "sigmoid")
        objectness = (grid.objectness for grid in self.layout.grids if grid.objectness and grid.logits)
        return [fields.read(outputs) for fields in (*classes, *objectness)]

    def decode_in_graph(self, tail: TailBuilder, limits: Limits) -> tuple[list[ir.Value], dict[str, Any]]:
        if self.is_decoded:
            raise UsageError(f"{tail.name} already decodes its boxes", "Convert it as it is.")
        if self.extras:
            raise UnsupportedError(
                f"{tail.name} gives {self.extras}, and decoding inside the graph gives plain boxes alone",
                "Convert it as it is: `predict` and the generated C decode them.",
            )
        if self.layout.nms_beta:
            warn(f"{tail.name} asks for distance-IoU NMS, which ONNX lacks; plain IoU may drop a few more close boxes")
        decoding = Decoding(layout="decoded", classes=len(self.labels), **vars(limits))
        decoding = decoding.replace(nms="none") if self.layout.nms == "none" else decoding
        return detections(tail, self.layout, limits), {"decoding": decoding}

    def condense(self, tail: TailBuilder) -> tuple[list[ir.Value], ir.Value | None]:
        if self.extras or self.layout.trees or self.layout.grids[0].label:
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
        _, boxes = surviving(self.layout, rows[0], scores, classes, placement, limits)
        return None if cut > limits.score and len(boxes) < limits.max_boxes else Prediction("detect", boxes=boxes)

    def c_scratch_bytes(self, model: Model) -> int:
        # A mask takes four rows of the prototypes, which is less than resizing the image does.
        return max(_C_BATCH_BYTES + 4 * self.counted_classes, _C_BYTES_PER_TURNED_BOX * self.turned_candidates)

    def summarize(self, answer: Prediction) -> Readout:
        records = list(map(_record, answer.boxes, np.round([box.xyxy for box in answer.boxes], 2).tolist()))
        count = f"{len(records)} box{'' if len(records) == 1 else 'es'}"
        return Readout(itertools.chain([count], map(_line, answer.boxes, records)), {"boxes": records})

    draw, resized = staticmethod(draw_boxes), staticmethod(resized_boxes)


TASK = Detect


def _record(box: Box, xyxy: list[float]) -> dict[str, Any]:
    record = {"label": box.label, "index": box.index, "score": box.score, "xyxy": xyxy}
    if box.cutout:
        record["mask_pixels"] = box.cutout.pixels
    if box.keypoints is not None:
        record["keypoints"] = rounded_rows(box.keypoints)
    if box.corners is not None:
        record |= {"corners": box.corners.astype(float).round(2).tolist(), "angle": box.angle}
    return record


def _line(box: Box, record: dict[str, Any]) -> str:
    words = [f"{box.label} {box.score:.3f} at {', '.join(str(round(side)) for side in box.xyxy)}"]
    words += [f"a mask of {record['mask_pixels']:,} pixels"] if box.cutout else []
    words += [] if box.keypoints is None else [f"{len(box.keypoints)} keypoints"]
    words += [] if box.angle is None else [f"turned by {math.degrees(box.angle):.0f} degrees"]
    return "; ".join(words)


def _no_layout(model: Model) -> NetkilnError:
    shapes = ", ".join("x".join(map(str, shape)) for shape in model.output_shapes.values())
    labels = f" with {len(model.card.labels)} labels" if model.card.labels else ""
    otherwise = (
        f"Describe another family as the `decoding` of a Card ({Keyword('card')}): see docs/reference/detectors.md.",
        f"{Keyword('task', 'raw')} gives its outputs as they are.",
    )
    if names := fitting_layouts(model, len(model.card.labels))[0]:
        return UsageError(
            f"the outputs of {model.name} ({shapes}) do not show which family of detectors it belongs to",
            "Add the one that it was trained as:",
            *(f"  {Keyword('layout', name)}" for name in names),
            *otherwise,
        )
    return UnsupportedError(
        f"the outputs of {model.name} ({shapes}){labels} are not recognisable as any known detector's", *otherwise
    )
