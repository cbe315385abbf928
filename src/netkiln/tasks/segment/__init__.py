"""Semantic segmentation: a class for each pixel of the photo."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
import onnx_ir as ir

from netkiln.data.masks import Color
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, integers, shape_of
from netkiln.tasks.base import Evidence, Limits, ManyPasses, Readout, Task
from netkiln.tasks.class_scores import (
    class_names,
    holds_indices,
    holds_logits,
    label_counts_for,
    logit,
    main_output,
    misfit,
    names_all,
    require_main_output,
    softmax_choices,
    vector_length,
)
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.draw import paste, short_label, starts_with_background, text_tag
from netkiln.tasks.maps import readings
from netkiln.tasks.origins import comes_from, origins
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.segment.decode import MapLayout, Passes
from netkiln.tasks.segment.scoring import MaskScorer, SamePixels
from netkiln.tasks.tail import INT64, TailBuilder

# The classes of an index map whose graph and Card do not count them: all that a byte holds beside "unseen".
_UNCOUNTED_CLASSES = 255
# What mask.h holds, and needs for scratch.
_CLASSES_IN_C, _C_BYTES_PER_COLUMN, _C_BYTES_PER_SCORE = 255, 8, 4
_SHARES_SHOWN, _SMALLEST_SHARE = 6, 0.001


@dataclass(frozen=True)
class Segment(Task):
    name, noun, comparer, scorer = "segment", "a segmenter", SamePixels, MaskScorer
    limits = Limits(score=0.5)
    per_pixel = gives_class_scores = True
    # Clipping spoils the few pixels where it happens, however large it is, while rounding touches them all.
    clipping_weight = 0.3

    layout: MapLayout

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        output = main_output(model)
        if output is None or vector_length(output) or model.size is None or len(shape_of(output)) <= 2:
            return
        # A table with a row for each candidate or character is no map.
        counts = [one.maps for one in readings(shape_of(output), model.size) if min(one.height, one.width) > 1]
        if comes_from(output, "ArgMax"):
            found.add("graph", {"task": cls.name} if 1 in counts else {})
        elif (softmax_choices(output) - {1}).intersection(counts):
            found.add("graph", {"task": cls.name})
        elif any(names_all(len(found.claims.get("labels", ())), maps) for maps in counts):
            found.add("labels", {"task": cls.name})

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        if vector_length(output := model.graph.outputs[0]):
            return set()
        if holds_indices(output):
            return label_counts_for(_index_count(model, output))
        return label_counts_for(*(one.maps for one in readings(shape_of(output), model.size))) if model.size else set()

    @classmethod
    def of(cls, model: Model) -> Self:
        output, size = model.graph.outputs[0], image_size_of(model)
        indices = holds_indices(output)
        fitting = [one for one in readings(shape_of(output), size) if one.maps == 1 or not indices]
        if not fitting:
            raise misfit(model, output, f"a mask for an input of {size[0]}x{size[1]}")
        require_main_output(model)
        best = max(fitting, key=lambda one: one.maps == len(model.card.labels))
        labels = class_names(model, _index_count(model, output) if indices else best.maps, negative="background")
        meaning = indices, holds_logits(model, output), len(labels), size
        return cls(labels, MapLayout(best.maps, best.height, best.width, best.channels_last, *meaning))

    @property
    def limits_used(self) -> Collection[str]:
        return ("score",) if self.layout.maps == 1 and not self.layout.indices else ()

    @property
    def ros_topics(self) -> Sequence[str]:
        return ("mask", "color_mask", "alpha_blend")

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        return self.layout.decode(outputs[0], placement, limits.score)

    def logits_among(self, outputs: Sequence[Array]) -> list[Array]:
        return [outputs[0]] if self.layout.maps == 1 and self.layout.logits and not self.layout.indices else []

    def decode_in_graph(self, tail: TailBuilder, limits: Limits) -> tuple[list[ir.Value], dict[str, Any]]:
        layout, extent = self.layout, (self.layout.height, self.layout.width)
        if layout.maps > 1:
            shape = (1, *extent, layout.maps) if layout.channels_last else (1, layout.maps, *extent)
            maps = tail("Reshape", tail.floats(0), integers(*shape))
            return [tail("ArgMax", maps, axis=3 if layout.channels_last else 1, keepdims=0, name="mask")], {}
        single = tail("Reshape", tail.floats(0), integers(1, *extent))
        if not layout.indices:
            single = tail("Greater", single, logit(limits.score) if layout.logits else float(limits.score))
        return [tail("Cast", single, to=INT64, name="mask")], {}

    def condense(self, tail: TailBuilder) -> tuple[list[ir.Value], ir.Value | None]:
        if self.layout.maps == 1 or self.layout.is_coarse:
            return [], None
        (mask,), _ = self.decode_in_graph(tail, self.limits)
        return [tail("Cast", mask, to=ir.DataType.UINT8 if self.layout.dtype == np.uint8 else ir.DataType.INT32)], None

    def decode_condensed(
        self, parts: list[Array], placement: Placement, limits: Limits, cut: float
    ) -> Prediction | None:
        return replace(self.layout, maps=1, indices=True).decode(parts[0], placement, limits.score)

    def many_passes(
        self, model: Model, limits: Limits, *, tile: bool = False, samples: int | None = None, seed: int = 0
    ) -> ManyPasses | None:
        if not (tile or samples):
            return None
        return lambda engine, pixels: Passes(engine, model, self.layout, limits.score, samples, seed).run(
            pixels, tile=tile
        )

    def c_scratch_bytes(self, model: Model) -> int:
        if (count := len(self.labels)) > _CLASSES_IN_C:
            raise UnsupportedError(f"{model.name} has {count} classes, and a mask in C holds {_CLASSES_IN_C}")
        return self.layout.width * (_C_BYTES_PER_COLUMN + _C_BYTES_PER_SCORE * self.layout.maps * self.layout.is_coarse)

    def summarize(self, answer: Prediction) -> Readout:
        totals: dict[str, float] = defaultdict(float)
        for label, share in zip(self.labels, _class_shares(answer, len(self.labels)).tolist(), strict=True):
            totals[label] += share
        ranked = sorted((item for item in totals.items() if item[1]), key=lambda item: -item[1])
        line = ", ".join(f"{label} {share:.1%}" for label, share in ranked[:_SHARES_SHOWN])
        return Readout([line], {"mask": None, "shares": dict(ranked)}, {"mask": answer.mask})

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        mask = answer.mask
        assert mask is not None
        has_background = starts_with_background(labels)
        tinted = cv2.addWeighted(canvas, 0.45, np.array(colors, np.uint8).take(mask, axis=0, mode="clip"), 0.55, 0)
        cv2.copyTo(tinted, ((mask < len(labels)) & (mask >= has_background)).view(np.uint8), canvas)

        # The legend runs along the bottom, largest class first, and covers at most a quarter of the picture.
        shares = _class_shares(answer, len(labels))
        height, width = mask.shape
        left, row = 0, 1
        for index in np.argsort(-shares).tolist():
            if shares[index] < _SMALLEST_SHARE or (has_background and index == 0):
                continue
            tag = text_tag(short_label(labels[index]), colors[index], text_size)
            if left and left + tag.shape[1] > width:
                left, row = 0, row + 1
            if row * len(tag) > height / 4:
                break
            paste(canvas, tag, left, height - row * len(tag))
            left += tag.shape[1]

    @staticmethod
    def resized(answer: Prediction, factor: float, size: tuple[int, int]) -> Prediction:
        assert answer.mask is not None
        return replace(answer, mask=cv2.resize(answer.mask, size, interpolation=cv2.INTER_NEAREST_EXACT))

    @staticmethod
    def differing_pixels(answer: Prediction, other: Prediction) -> Array | None:
        return np.asarray(answer.mask != other.mask)


TASK = Segment


def _index_count(model: Model, output: ir.Value) -> int:
    for node in origins(output):
        if node.op_type == "ArgMax":
            return shape_of(node.inputs[0])[int(attribute(node, "axis", 0))]
    return len(model.card.labels) or _UNCOUNTED_CLASSES


def _class_shares(answer: Prediction, classes: int) -> Array:
    """The share of the photo that each class covers."""
    mask = answer.mask
    assert mask is not None
    rows = max(1, (1 << 20) // mask.shape[1])  # bincount widens its input to 64 bits
    parts = (mask[top : top + rows].ravel() for top in range(0, len(mask), rows))
    return np.asarray(sum(np.bincount(part, minlength=classes)[:classes] for part in parts) / mask.size)
