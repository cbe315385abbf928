"""Text: the characters of one line, by connectionist temporal classification (CTC)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netkiln.data.masks import Color
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.base import Evidence, Limits, Readout, Task
from netkiln.tasks.class_scores import holds_indices, holds_logits, misfit, require_main_output, softmax
from netkiln.tasks.draw import paste, text_tag
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.text.alphabet import Table, alphabet_in, blank_of, is_alphabet, symbols_of, tables_of
from netkiln.tasks.text.scoring import SameText, TextScorer


@dataclass(frozen=True)
class Text(Task):
    """The first output scores each class at each step along the line. Its labels are what each class writes."""

    name, noun, comparer, scorer = "text", "a text reader", SameText, TextScorer
    gives_class_scores, margin_lines = True, 1

    steps: int
    blank: int
    classes_first: bool
    logits: bool

    @classmethod
    def settle(cls, model: Model, found: Evidence) -> None:
        labels = found.claims.get("labels", ())
        if len(model.graph.outputs) > 1 and "task" not in found.claims:
            return
        if (tables := tables_of(model, len(labels))) and (is_alphabet(labels) or "task" in found.claims):
            found.add("labels", {"task": cls.name})
            if "blank" not in found.claims:
                origin, blank = blank_of(model, tables[0], labels, found)
                found.add(origin, {"blank": blank})

    @classmethod
    def labels_in(cls, model: Model, text: str) -> tuple[str, ...]:
        alphabet = () if model.card.decoding else alphabet_in(text)
        return alphabet if is_alphabet(alphabet) and tables_of(model, len(alphabet)) else ()

    @classmethod
    def of(cls, model: Model) -> Self:
        output, labels = model.graph.outputs[0], model.card.labels
        if not (every := tables_of(model)) or holds_indices(output):
            raise misfit(model, output, "a score for each character at each step")
        require_main_output(model)
        if not (tables := tables_of(model, len(labels))):
            has = f"its alphabet has {len(labels):,} characters" if labels else "no alphabet"
            raise UsageError(
                f"{model.name} has {every[0].classes:,} classes with the blank, and {has}",
                f"Give {Keyword('labels')} with its characters in order, one on each line or all on one.",
            )
        steps, classes, classes_first = tables[0]
        blank = classes - 1 if model.card.blank == "last" else 0
        return cls(symbols_of(model, classes, blank), steps, blank, classes_first, holds_logits(model, output))

    @classmethod
    def other_choices(cls, model: Model) -> list[str]:
        is_line = model.size is not None and model.size[0] >= 2 * model.size[1] and tables_of(model)
        return [f"{Keyword('task', cls.name)} with its alphabet as {Keyword('labels')}"] if is_line else []

    @property
    def longest_bytes(self) -> int:
        return self.steps * max(len(symbol.encode()) for symbol in self.labels)

    def table(self, outputs: Sequence[Array]) -> Array:
        """Steps x classes."""
        return Table(self.steps, len(self.labels), self.classes_first).read(outputs[0].astype(np.float32))

    def spelled(self, classes: Array) -> tuple[str, Array]:
        """The text of a class for each step, and the steps that write it. Only a blank parts two alike."""
        written = np.flatnonzero((classes != self.blank) & (np.diff(classes, prepend=self.blank) != 0))
        return "".join(self.labels[index] for index in classes[written].tolist()), written

    def decode(self, outputs: Sequence[Array], placement: Placement | None, limits: Limits) -> Prediction:
        table = self.table(outputs)
        text, written = self.spelled(table.argmax(axis=1))
        likelihoods = (softmax(table[written]) if self.logits else table[written]).max(axis=1)
        return Prediction("text", text=text, score=float(likelihoods.mean()) if len(written) else 0.0)

    def summarize(self, answer: Prediction) -> Readout:
        return Readout([self.caption(answer)], {"text": answer.text, "score": answer.score})

    @staticmethod
    def draw(canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int) -> None:
        if answer.text:
            tag = text_tag(" ".join(answer.text.splitlines()), (0, 0, 0), text_size)
            paste(canvas, tag, 0, len(canvas) - len(tag))

    @staticmethod
    def caption(answer: Prediction) -> str:
        return f'"{answer.text}"' + ("" if answer.score is None else f" {answer.score:.3f}")


TASK = Text
