"""The page of `eval`."""

import math
from collections.abc import Iterator, Sequence

from netkiln.auditing.page import at_both_ends, findings_section
from netkiln.evaluation.confusion import confusion_section
from netkiln.evaluation.scoring import Evaluation
from netkiln.evaluation.views import NAMES, class_table, description, fraction, trial_table
from netkiln.report.html.blocks import Bar, Bars, Figure, Gallery, Page, Section, Table
from netkiln.report.html.pictures import beside_truth
from netkiln.tasks import scorer_of
from netkiln.tasks.draw import palette, short_label
from netkiln.tasks.scoring import ClassResult
from netkiln.text import some


def eval_page(result: Evaluation) -> Page:
    scorer = scorer_of(result.task)
    details = [description(result), f"{'Best preprocessing' if result.trials else 'With'} {result.preprocessing}"]
    if result.unscored_classes:
        details.append(f"Not scored, because the model lacks them: {some(result.unscored_classes)}.")
    worst = list(_worst(result))
    return Page(
        verb="eval",
        subject=result.model,
        verdict=f"{NAMES[scorer.headline]} {fraction(result.metrics[scorer.headline])}",
        tone="warn" if result.skipped else "main",
        details=details,
        figures={NAMES[key]: fraction(value) for key, value in result.metrics.items()},
        sections=[
            Section("Preprocessing that was tried", [Table(*trial_table(result))] if result.trials else []),
            by_class_section(result.classes),
            confusion_section(result.confusion, scorer.counted),
            Section("Worst images", [Gallery(worst)] if worst else [], f"By {scorer.image_score}."),
            findings_section("Problems in the data", result.findings),
            Section("Classes", [Table(*class_table(result.classes, result.task))]),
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
