"""Embedding: a vector that lies near those of like images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from netkiln.data.masks import Color
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, name_of
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import holds_indices, length, misfit, vector_length
from netkiln.tasks.embed.scoring import NeighbourScorer, SameEmbedding
from netkiln.tasks.origins import origins
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction

_NUMBERS_SHOWN = 4
# What may stand between a vector's length and the division by it, to keep that from being zero.
_GUARDS = ("Clip", "Max", "Add", "Expand", "Sqrt")


@dataclass(frozen=True)
class Embed(Task):
    name, noun, comparer, scorer = "embed", "an embedding network", SameEmbedding, NeighbourScorer
    labelled_as, draws = "classify", False

    # Which output is the vector, and how many numbers it has.
    output: int
    numbers: int

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        if len(vectors := _vectors(model)) == 1 and _has_unit_length(model.graph.outputs[vectors[0]]):
            found.add("graph", {"task": cls.name})

    @classmethod
    def of(cls, model: Model) -> Self:
        outputs, vectors = model.graph.outputs, _vectors(model)
        if not vectors:
            raise misfit(model, outputs[0], "one vector")
        if len(vectors) > 1:
            names = [name_of(outputs[index]) for index in vectors]
            raise UsageError(
                f"{model.name} gives several vectors ({', '.join(names)}), and does not say which is the embedding",
                f"Choose one, as in {Keyword('outputs', names[:1])}.",
            )
        return cls((), vectors[0], vector_length(outputs[vectors[0]]) or 0)

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        return Prediction("embed", embedding=outputs[self.output].reshape(-1).astype(np.float32))

    def summarize(self, answer: Prediction) -> Readout:
        assert answer.embedding is not None
        start = ", ".join(f"{value:.4g}" for value in answer.embedding[:_NUMBERS_SHOWN].tolist())
        more = ", ..." if self.numbers > _NUMBERS_SHOWN else ""
        line = f"{self.numbers:,} numbers, of length {length(answer.embedding):.4g}: {start}{more}"
        record = {"embedding": answer.embedding.tolist(), "npz": None}
        return Readout([line], record, {"npz": {"embedding": answer.embedding}})

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        """A vector has no place in the photo."""


TASK = Embed


def _vectors(model: Model) -> list[int]:
    """The outputs that could be it. A transformer often gives its tokens beside it."""
    outputs = enumerate(model.graph.outputs)
    return [index for index, output in outputs if (vector_length(output) or 0) > 1 and not holds_indices(output)]


def _has_unit_length(output: ir.Value) -> bool:
    """Whether the graph ends by dividing the vector by its length, which no classifier does."""
    nodes = origins(output)
    if len(nodes) != 1 or nodes[0].op_type != "Div":
        return [node.op_type for node in nodes] == ["LpNormalization"]
    vector, divisor = nodes[0].inputs
    while divisor is not None and (node := divisor.producer()) is not None:
        if node.op_type not in _GUARDS:
            return node.op_type in ("ReduceL2", "ReduceSumSquare") and node.inputs[0] is vector
        divisor = node.inputs[0]
    return False
