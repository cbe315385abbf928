"""An Audit in the terminal, and the words that its page shares."""

from collections.abc import Sequence

from netkiln.auditing.audit import Audit, ClassStatistics
from netkiln.report.terminal import print_table, say
from netkiln.tasks import scorer_of, task_named

_MOST_CLASS_ROWS = 100
_MOST_EMPTY_CLASSES = 20
_SIZES_SHOWN = 3


def print_audit(audit: Audit) -> None:
    say(description(audit), "bold")
    sizes = ", ".join(f"{size.width}x{size.height} ({size.images:,})" for size in audit.sizes[:_SIZES_SHOWN])
    more = f" and {audit.distinct_sizes - _SIZES_SHOWN:,} more" if audit.distinct_sizes > _SIZES_SHOWN else ""
    say(f"Sizes: {sizes or 'none could be read'}{more}")
    if task_named(audit.task).per_pixel:
        say(f"Pixels of no class: {audit.ignored_share:.1%}")
    say()
    _print_classes(audit)
    say()
    if fit := audit.anchors:
        say(f"For {fit.size[0]}x{fit.size[1]}, with a mean IoU of {fit.mean_iou:.2f} over {fit.boxes:,} boxes:")
        say(fit.line, "bold")
        say()
    empty = [finding for finding in audit.findings if finding.kind == "empty-class"]
    for finding in [
        *(finding for finding in audit.findings if finding.kind != "empty-class"),
        *empty[:_MOST_EMPTY_CLASSES],
    ]:
        say(str(finding), "red" if finding.fatal else "yellow")
    if len(empty) > _MOST_EMPTY_CLASSES:
        say(f"... and {len(empty) - _MOST_EMPTY_CLASSES:,} more empty classes, which --json lists", "yellow")
    say(verdict(audit), "bold")


def description(audit: Audit) -> str:
    splits = ", ".join(f"{name} {count:,}" for name, count in audit.splits.items())
    return f"{audit.data}: {audit.layout}, {audit.samples:,} images ({splits}), {len(audit.classes):,} classes"


def verdict(audit: Audit) -> str:
    count = len(audit.findings)
    return "No problems found." if audit.passed else f"{count:,} problem{'s' if count > 1 else ''} found."


def _print_classes(audit: Audit) -> None:
    classes = list(audit.classes)
    if len(classes) > _MOST_CLASS_ROWS:
        present = sorted((row for row in classes if row.count), key=lambda row: -row.count)
        classes = present if len(present) <= 10 else present[:5] + present[-5:]
        say("The commonest and the rarest classes; --json has them all.")
    print_table(*class_table(audit, classes))


def class_table(audit: Audit, classes: Sequence[ClassStatistics]) -> tuple[list[str], list[list[str]]]:
    counted = list({f">{scorer_of(audit.task).counted}"} - {">Images"})
    rows = [
        [
            "" if row.id is None else str(row.id),
            row.name,
            f"{row.images:,}",
            *(f"{row.count:,}" for _ in counted),
            f"{row.share:.2%}",
            f"{row.log_weight:.3f}",
            f"{row.median_frequency_weight:.3f}",
        ]
        for row in classes
    ]
    return [">Id", "Class", ">Images", *counted, ">Share", ">Log weight", ">Median-frequency weight"], rows
