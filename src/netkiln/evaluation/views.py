"""An Evaluation in the terminal and as a page, with the parts that the views of `train` share."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from netkiln.auditing.views import at_both_ends, findings_section
from netkiln.evaluation.scoring import Evaluation
from netkiln.report.page import Bar, Bars, Figure, Gallery, Matrix, MatrixCell, Page, Section, Table
from netkiln.report.pictures import beside_truth
from netkiln.report.terminal import print_table, say
from netkiln.task_names import TaskName
from netkiln.tasks import all_tasks, scorer_of
from netkiln.tasks.draw import palette, short_label
from netkiln.tasks.scoring import ClassResult, Confusion
from netkiln.text import some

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
} | {key: title for task in all_tasks() if task.scorer for key, title in task.scorer.titles.items()}
_MOST_CLASS_ROWS = 100
_LARGEST_MATRIX = 13
_MOST_CONFUSIONS = 8
_LARGEST_MATRIX_ON_PAGE = 24
_MOST_MISTAKES = 10
_MATRIX_NOTE = "Each row is a true class. Its cells give the percentage that was predicted as each column's class."


def print_evaluation(result: Evaluation) -> None:
    """The details first, so that the figures are what stays on the screen."""
    print_class_scores(result.classes, result.task)
    if result.confusion:
        _print_confusion(result.confusion, scorer_of(result.task).counted)
    if result.trials:
        print_table(*trial_table(result))
        say()
    say(description(result), "bold")
    print_metrics(result.metrics, result.headline)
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
    width = max([16, *(len(NAMES.get(key, key)) for key in metrics)])
    for key, value in metrics.items():
        say(f"  {NAMES.get(key, key):<{width}} {fraction(value):>6}", "bold" if key == headline else None)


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
        print_table(["% predicted as", *(f">{number}" for number in range(len(labels)))], rows)
        say()
    elif mistakes := commonest_mistakes(confusion, _MOST_CONFUSIONS):
        print_table(["Most confused", "Predicted as", f">{counted}"], mistakes)
        say()


def eval_page(result: Evaluation) -> Page:
    scorer = scorer_of(result.task)
    details = [description(result), f"{'Best preprocessing' if result.trials else 'With'} {result.preprocessing}"]
    if result.unscored_classes:
        details.append(f"Not scored, because the model lacks them: {some(result.unscored_classes)}.")
    worst = list(_worst(result))
    return Page(
        verb="eval",
        subject=result.model,
        verdict=f"{NAMES[result.headline]} {fraction(result.metrics[result.headline])}",
        tone="warn" if result.skipped else "main",
        details=details,
        figures={NAMES[key]: fraction(value) for key, value in result.metrics.items()},
        sections=[
            Section("Preprocessing that was tried", [Table(*trial_table(result))] if result.trials else []),
            *([by_class_section(result.classes)] if result.classes else []),
            *([confusion_section(result.confusion, scorer.counted)] if result.confusion else []),
            Section("Worst images", [Gallery(worst)] if worst else [], f"By {scorer.image_score}."),
            findings_section("Problems in the data", result.findings),
            Section("Classes", [Table(*class_table(result.classes, result.task))] if result.classes else []),
        ],
    )


def by_class_section(classes: Sequence[ClassResult]) -> Section:
    key = next(iter(classes[0].metrics))
    scores = [(row.name, row.metrics[key]) for row in classes if not math.isnan(row.metrics[key])]
    scores.sort(key=lambda item: -item[1])
    bars = [Bar(short_label(name), score, fraction(score)) for name, score in at_both_ends(scores)]
    note = f"The best and the worst of {len(scores):,}." if len(bars) < len(scores) else ""
    return Section(f"{NAMES[key]} by class", [Bars(bars, full=1)] if bars else [], note)


def _worst(result: Evaluation) -> Iterator[Figure]:
    classes = result.data_classes
    colors = palette(len(classes), classes.colors)
    for image in result.worst:
        rgb, truth = image.sample.read()
        if rgb is None:
            continue
        caption = f"{image.sample.short_name} ({image.score:.3f})"
        true = scorer_of(result.task).as_answer(truth, classes.names)
        yield beside_truth(caption, rgb, true, (result.model, image.answer), classes.names, colors)


def confusion_section(confusion: Confusion, counted: str = "Count") -> Section:
    """Of a large matrix, the part with the most mistakes. `counted` is what the cells count, such as pixels."""
    counts, classes = confusion.matrix, len(confusion.labels)
    if classes <= _LARGEST_MATRIX_ON_PAGE:
        return Section("Confusion matrix", [_matrix(confusion, range(classes))] if counts.any() else [], _MATRIX_NOTE)
    # The classes of the largest mistakes, taken in pairs so that each mistake has its cell.
    cells = np.argwhere(counts - np.diag(counts.diagonal()))
    ranked = cells[np.argsort(-counts[cells[:, 0], cells[:, 1]], kind="stable")].ravel().tolist()
    shown = sorted(list(dict.fromkeys([*ranked, *range(classes)]))[:_LARGEST_MATRIX_ON_PAGE])
    mistakes = Table(["Most confused", "Predicted as", f">{counted}"], commonest_mistakes(confusion, _MOST_MISTAKES))
    note = f"{_MATRIX_NOTE} These are the {len(shown)} most confused of {classes:,}; the JSON has them all."
    return Section("Confusion matrix", [_matrix(confusion, shown), *([mistakes] if ranked else [])], note)


def _matrix(confusion: Confusion, shown: Sequence[int]) -> Matrix:
    names = {index: short_label(confusion.labels[index]) for index in shown}
    rows = []
    for row, truth in names.items():
        if total := int(confusion.matrix[row].sum()):
            cells = [
                MatrixCell(
                    share=count / total,
                    text=f"{100 * count / total:.0f}" if count / total > 0.005 else "",
                    tooltip=f"{truth} predicted as {names[column]}: {count:,}",
                    tone="good" if row == column else "bad",
                )
                for column, count in zip(shown, confusion.matrix[row, list(shown)].tolist(), strict=True)
            ]
            rows.append((truth, cells))
    return Matrix("", list(names.values()), rows)
