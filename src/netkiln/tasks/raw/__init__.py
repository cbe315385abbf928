"""No task: the answer is the network's own arrays."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any, Self

import onnx_ir as ir

from netkiln.data.masks import Color
from netkiln.errors import NetkilnError
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks import all_tasks, no_task
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.tail import TailBuilder

_ANSWERS = {field.name for field in fields(Prediction)} - {"task", "outputs"}


class RawPrediction(Prediction):
    """Empty classes or boxes would pass for an answer, so asking for them raises what `refusal` gives."""

    _refusal: Callable[[], NetkilnError]

    def __init__(self, outputs: Sequence[Array], refusal: Callable[[], NetkilnError]) -> None:
        vars(self).update(task="raw", outputs=tuple(outputs), _refusal=refusal)

    def __getattribute__(self, name: str) -> Any:
        if name in _ANSWERS:
            raise copy(self._refusal())  # A raised one would keep its traceback's frames alive.
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the Model."""
        return RawPrediction, (self.outputs, partial(copy, self._refusal()))

    def __repr__(self) -> str:
        return f"Prediction(task='raw', outputs of shapes {[output.shape for output in self.outputs]})"


@dataclass(frozen=True)
class Raw(Task):
    # Its agreement is that of the outputs, which every task falls back on where it has no answers to compare.
    name, noun, comparer, scorer = "raw", "a network with raw outputs", None, None
    decodes = draws = False

    outputs: tuple[str, ...]
    # Made on demand, since its advice may run the network.
    refusal: Callable[[], NetkilnError]

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        if "undecodable" in found.claims and "decoding.layout" not in found.claims:
            found.add(found.origins["undecodable"], {"task": cls.name})

    @classmethod
    def label_counts(cls, model: Model) -> set[int]:
        """Unless the outputs are meant to stay raw, labels that name no task's classes are the wrong ones."""
        if model.card.origins.get("task") != "default" or len(model.graph.outputs) > 1:
            return set()
        return {count for task in all_tasks() if task.decodes for count in task.label_counts(model)}

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls((), tuple(model.output_shapes), cache(partial(no_task, replace(model))))

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        return RawPrediction(outputs, self.refusal)

    def decode_in_graph(self, tail: TailBuilder, limits: Limits) -> tuple[list[ir.Value], dict[str, Any]]:
        raise copy(self.refusal())

    def summarize(self, answer: Prediction) -> Readout:
        arrays = dict(zip(self.outputs, answer.outputs, strict=True))
        record = {"outputs": {name: list(array.shape) for name, array in arrays.items()}, "npz": None}
        return Readout(["", *(f"{name} {_summary(array)}" for name, array in arrays.items())], record, {"npz": arrays})

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        """Arrays have no picture."""


TASK = Raw


def _summary(array: Array) -> str:
    shape = "x".join(map(str, array.shape)) or "scalar"
    return f"{shape}, from {float(array.min()):.6g} to {float(array.max()):.6g}" if array.size else shape
