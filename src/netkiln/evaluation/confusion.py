"""The confusion matrix; where it has too many classes to be read, the part with the most mistakes."""

from collections.abc import Sequence

import numpy as np

from netkiln.evaluation.views import commonest_mistakes
from netkiln.report.html.blocks import Cell, Matrix, Section, Table
from netkiln.tasks.draw import short_label
from netkiln.tasks.scoring import Confusion

_LARGEST_MATRIX = 24
_MOST_MISTAKES = 10
_NOTE = "Each row is a true class. Its cells give the percentage that was taken for each column's class."


def confusion_section(confusion: Confusion, counted: str = "Count") -> Section:
    """`counted` is the heading for what the cells count: images, pixels or boxes."""
    counts, classes = confusion.matrix, len(confusion.labels)
    if classes <= _LARGEST_MATRIX:
        return Section("Confusion matrix", [_matrix(confusion, range(classes))] if counts.any() else [], _NOTE)
    # The classes of the largest mistakes, taken in pairs so that each mistake has its cell.
    cells = np.argwhere(counts - np.diag(counts.diagonal()))
    ranked = cells[np.argsort(-counts[cells[:, 0], cells[:, 1]], kind="stable")].ravel().tolist()
    shown = sorted(list(dict.fromkeys([*ranked, *range(classes)]))[:_LARGEST_MATRIX])
    mistakes = Table(["Most confused", "Taken for", f">{counted}"], commonest_mistakes(confusion, _MOST_MISTAKES))
    note = f"{_NOTE} These are the {len(shown)} most confused of {classes:,}; --json has them all."
    return Section("Confusion matrix", [_matrix(confusion, shown), *([mistakes] if ranked else [])], note)


def _matrix(confusion: Confusion, shown: Sequence[int]) -> Matrix:
    names = {index: short_label(confusion.labels[index]) for index in shown}
    rows = []
    for row, truth in names.items():
        if total := int(confusion.matrix[row].sum()):
            cells = [
                Cell(
                    share=count / total,
                    text=f"{100 * count / total:.0f}" if count / total > 0.005 else "",
                    tooltip=f"{truth} taken for {names[column]}: {count:,}",
                    tone="good" if row == column else "bad",
                )
                for column, count in zip(shown, confusion.matrix[row, list(shown)].tolist(), strict=True)
            ]
            rows.append((truth, cells))
    return Matrix("", list(names.values()), rows)
