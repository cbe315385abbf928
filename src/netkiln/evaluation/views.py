"""An Evaluation in the terminal, and the words that its page shares."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.evaluation.scoring import Evaluation
from netkiln.report.terminal import print_table, say
from netkiln.task_names import TaskName
from netkiln.tasks import scorer_of
from netkiln.tasks.draw import short_label
from netkiln.tasks.scoring import ClassResult, Confusion

NAMES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "miou": "Mean IoU",
    "iou": "IoU",
    "accuracy": "Accuracy",
    "pixel_accuracy": "Pixel accuracy",
    "class_accuracy": "Class accuracy",
    "ap50": "AP50",
    "ap": "AP",
    "ap75": "AP75",
    "ap_small": "AP, small boxes",
    "ap_medium": "AP, medium boxes",
    "ap_large": "AP, large boxes",
    "darknet_ap": "Darknet AP",
    "darknet_map": "Darknet mAP",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
}
_MOST_CLASS_ROWS = 100
_LARGEST_MATRIX = 13
_MOST_CONFUSIONS = 8


def print_evaluation(result: Evaluation) -> None:
    """The details first, so that the figures are what stays on the screen."""
    print_class_scores(result.classes, result.task)
    _print_confusion(result.confusion, scorer_of(result.task).counted)
    if result.trials:
        print_table(*trial_table(result))
        say()
    say(description(result), "bold")
    print_metrics(result.metrics, scorer_of(result.task).headline)
    if result.trials:
        say(f"Best preprocessing: {result.preprocessing}", "bold")


def description(result: Evaluation) -> str:
    skipped = f", {result.skipped:,} skipped" if result.skipped else ""
    images = f"{result.samples:,} image{'s' if result.samples > 1 else ''}"
    return f"{result.model} on {result.data} ({', '.join(result.splits)}): {images}{skipped}"


def class_table(classes: Sequence[ClassResult], task: TaskName) -> tuple[list[str], list[list[str]]]:
    rows = [[row.name, f"{row.count:,}", *map(fraction, row.metrics.values())] for row in classes]
    return ["Class", f">{scorer_of(task).counted}", *(f">{NAMES[key]}" for key in classes[0].metrics)], rows


def print_class_scores(classes: Sequence[ClassResult], task: TaskName) -> None:
    if 0 < len(classes) <= _MOST_CLASS_ROWS:
        print_table(*class_table(classes, task))
        say()


def print_metrics(metrics: Mapping[str, float], headline: str) -> None:
    for key, value in metrics.items():
        say(f"  {NAMES[key]:<17}{fraction(value):>6}", "bold" if key == headline else None)


def trial_table(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    rows = [[trial.flags, f"{trial.samples:,}", fraction(trial.score)] for trial in result.trials]
    return ["Preprocessing", ">Images", f">{NAMES[scorer_of(result.task).headline]}"], rows


def commonest_mistakes(confusion: Confusion, most: int) -> list[list[str]]:
    """Rows of the true class, the class that it was taken for, and how often."""
    labels, matrix = confusion.labels, confusion.matrix
    mistakes = [(row, column) for row, column in np.argwhere(matrix).tolist() if row != column]
    mistakes.sort(key=lambda cell: -matrix[cell])
    return [
        [short_label(labels[row]), short_label(labels[column]), f"{matrix[row, column]:,}"]
        for row, column in mistakes[:most]
    ]


def fraction(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def _print_confusion(confusion: Confusion, counted: str) -> None:
    labels, matrix = confusion.labels, confusion.matrix
    if 0 < len(labels) <= _LARGEST_MATRIX:
        shares = 100 * matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        rows = (
            [f"{number:>2} {label}", *(f"{share:.0f}" if share >= 0.5 else "." for share in shares[number])]
            for number, label in enumerate(labels)
        )
        # Columns are numbered like the rows, so that the table fits a terminal.
        print_table(["% taken for", *(f">{number}" for number in range(len(labels)))], rows)
        say()
    elif mistakes := commonest_mistakes(confusion, _MOST_CONFUSIONS):
        print_table(["Most confused", "Taken for", f">{counted}"], mistakes)
        say()
