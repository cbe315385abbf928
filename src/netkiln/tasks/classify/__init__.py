"""Classification: the likeliest classes of the whole image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from netkiln.data.masks import Color
from netkiln.model import Model
from netkiln.model.graph import Array, integers
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import (
    class_names,
    holds_indices,
    holds_logits,
    label_counts_for,
    main_output,
    misfit,
    names_all,
    require_main_output,
    sigmoid,
    softmax,
    softmax_choices,
    vector_length,
)
from netkiln.tasks.classify.scoring import ClassScorer, SameClass
from netkiln.tasks.draw import paste, scored_label, short_label, text_tag
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import ClassScore, Prediction
from netkiln.tasks.tail import TailBuilder

# Scores of unknown kind that are not negative and sum to 1 this closely are probabilities already.
_SUM_TOLERANCE = 1e-4
_IMAGENET_CLASSES = 1000
_CLASSES_NAMED, _LEAST_SHOWN = 3, 0.01
_DARK = (32, 32, 32)


@dataclass(frozen=True)
class Classify(Task):
    """The first output holds `scores` numbers: one for each class, or one for the second of two classes."""

    name, noun, comparer, scorer = "classify", "a classifier", SameClass, ClassScorer
    gives_class_scores = True
    top = 5

    scores: int
    # None: the graph does not show which they are, so they count as logits unless they sum to 1.
    logits: bool | None

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        output, labels = main_output(model), found.claims.get("labels", ())
        if output is None or (scores := vector_length(output)) is None:
            return
        # TensorFlow's ImageNet classifiers have a class of their own before the 1,000.
        if scores > 1 and scores in {*softmax_choices(output), _IMAGENET_CLASSES, _IMAGENET_CLASSES + 1}:
            found.add("graph", {"task": cls.name})
        elif names_all(len(labels), scores):
            found.add("labels", {"task": cls.name})
        if (len(labels), scores) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
            found.claims["labels"] = ("background", *labels)

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        return label_counts_for(scores) if (scores := vector_length(model.graph.outputs[0])) else set()

    @classmethod
    def of(cls, model: Model) -> Self:
        output = model.graph.outputs[0]
        if (count := vector_length(output)) is None or holds_indices(output):
            raise misfit(model, output, "a score for each class")
        require_main_output(model)
        logits = holds_logits(model, output) and (None if model.card.scores is None and count > 1 else True)
        return cls(class_names(model, count, negative="other"), count, logits)

    @property
    def ros_topics(self) -> Sequence[str]:
        return ("classes",)

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        scores = outputs[0].reshape(-1).astype(np.float32)
        logits = self.logits
        if logits is None:
            logits = bool(scores.min() < 0 or abs(scores.sum(dtype=float) - 1) > _SUM_TOLERANCE)
        if self.scores == 1:
            positive = sigmoid(scores) if logits else scores
            scores = probabilities = np.concatenate([1 - positive, positive])
        else:
            probabilities = softmax(scores) if logits else scores
        best = np.argsort(-scores, kind="stable")[: self.top].tolist()
        classes = tuple(ClassScore(self.labels[index], index, float(probabilities[index])) for index in best)
        return Prediction("classify", classes=classes, probabilities=probabilities)

    def logits_among(self, outputs: Sequence[Array]) -> list[Array]:
        return [outputs[0]] if self.scores == 1 and self.logits else []

    def decode_in_graph(self, tail: TailBuilder, limits: Limits) -> tuple[list[ir.Value], dict[str, Any]]:
        scores = tail("Reshape", tail.floats(0), integers(1, -1))
        if self.logits is None:
            is_off = tail("Greater", tail("Abs", tail("Sub", tail("ReduceSum", scores), 1.0)), _SUM_TOLERANCE)
            are_logits = tail("Or", is_off, tail("Less", tail("ReduceMin", scores), 0.0))
            output = tail("Where", are_logits, tail("Softmax", scores), scores, name="probabilities")
        else:
            op_type = "Identity" if not self.logits else "Sigmoid" if self.scores == 1 else "Softmax"
            output = tail(op_type, scores, name="probabilities")
        return [output], {"scores": "probabilities"}

    def summarize(self, answer: Prediction) -> Readout:
        line = ", ".join(f"{short_label(found.label)} {found.score:.3f}" for found in answer.classes)
        return Readout([line], {"classes": [vars(found) for found in answer.classes]})

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        top = 0
        for rank, found in enumerate(answer.classes):
            tag = text_tag(scored_label(found), _DARK if rank else colors[found.index], text_size)
            if rank and (found.score < _LEAST_SHOWN or top + len(tag) > len(canvas) / 2):
                break
            paste(canvas, tag, 0, top)
            top += len(tag)

    @staticmethod
    def caption(answer: Prediction) -> str:
        best, *others = answer.classes[:_CLASSES_NAMED]
        return ", ".join(map(scored_label, [best, *(found for found in others if found.score >= _LEAST_SHOWN)]))


TASK = Classify
