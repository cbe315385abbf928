"""Judges a text reader by the characters that must change to give the truth, or another engine's line."""

import unicodedata
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from rapidfuzz.distance import Levenshtein

from netkiln.data.datasets import Truth
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparer
from netkiln.tasks.class_scores import class_distance, softmax
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import Scorer, Scores, ratio

# A class that the reference finds this likely, beside its best, is no other answer: any rounding may tip such a step.
_TIE = 0.98


class TextScorer(Scorer):
    headline, image_score, direction = "cer", "the share of wrong characters", -1
    titles: ClassVar = {"cer": "Character errors", "lines": "Lines right", "caseless": "Lines right but for case"}
    resizes, rounds = ("stretch", "letterbox"), (64, 500)
    edits = characters = lines = right = caseless = 0

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert prediction.text is not None and truth.text is not None
        # An accent may be stored with its letter or after it.
        found, true = (unicodedata.normalize("NFC", text) for text in (prediction.text, truth.text))
        edits = Levenshtein.distance(found, true)
        self.edits, self.characters, self.lines = self.edits + edits, self.characters + len(true), self.lines + 1
        self.right += not edits
        self.caseless += found.casefold() == true.casefold()
        return edits / max(len(true), 1)

    def scores(self) -> Scores:
        right, caseless = ratio(self.right, self.lines), ratio(self.caseless, self.lines)
        return Scores({"cer": ratio(self.edits, self.characters), "lines": right, "caseless": caseless})

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        return None if truth.text is None else Prediction("text", text=truth.text)


class SameText(Comparer):
    measure, words, title = "characters", "equal characters", "Equal characters"
    expected: ClassVar = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.95}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = self.answers(actual, expected, placement)
        tables = [self.task.table(side) for side in (actual, expected)]
        distance = class_distance(tables[0].T, tables[1].T, logits=self.task.logits)
        first, second = map(softmax, tables) if self.task.logits else tables
        harm = float(abs(first - second).sum(axis=1).mean()) / 2
        best = tables[0].argmax(axis=1)
        is_tie = second[np.arange(len(best)), best] >= _TIE * second.max(axis=1)
        text = self.task.spelled(np.where(is_tie, tables[1].argmax(axis=1), best))[0]
        total = max(len(text), len(theirs.text))
        return Compared((ours, theirs), total - Levenshtein.distance(text, theirs.text), total, *distance, harm)
