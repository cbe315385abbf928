"""An Audit in the terminal and as a page, with the parts that the pages of `eval` and `train` share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from netkiln.auditing.audit import Audit, ClassStatistics
from netkiln.data.datasets import Dataset, Finding
from netkiln.data.datasets.splits import spread
from netkiln.report.page import Bar, Bars, Block, Figure, Gallery, Page, Section, Table, Tone
from netkiln.report.pictures import picture
from netkiln.report.terminal import print_table, say
from netkiln.tasks import scorer_of, task_named
from netkiln.tasks.draw import palette, short_label
from netkiln.text import counted

_MOST_CLASS_ROWS = 100
_MOST_EMPTY_CLASSES = 20
_SIZES_SHOWN = 3
Item = TypeVar("Item")

_MOST_BARS = 24
_MOST_FINDINGS = 2000
_EXAMPLES = 8


def print_audit(audit: Audit) -> None:
    say(description(audit), "bold")
    sizes = ", ".join(f"{size.width}x{size.height} ({size.images:,})" for size in audit.sizes[:_SIZES_SHOWN])
    more = f" and {audit.distinct_sizes - _SIZES_SHOWN:,} more" if audit.distinct_sizes > _SIZES_SHOWN else ""
    say(f"Sizes: {sizes or 'none could be read'}{more}")
    if task_named(audit.task).per_pixel:
        say(f"Pixels of no class: {audit.ignored_share:.1%}")
    say()
    if audit.classes:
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
        say(f"... and {len(empty) - _MOST_EMPTY_CLASSES:,} more empty classes, which the JSON lists", "yellow")
    say(verdict(audit), "bold")


def description(audit: Audit) -> str:
    splits = ", ".join(f"{name} {count:,}" for name, count in audit.splits.items())
    classes = f", {counted(len(audit.classes), 'class', 'classes')}" if audit.classes else ""
    extras = f" with {audit.extras}" if audit.extras else ""
    return f"{audit.data}: {audit.layout}{extras}, {counted(audit.samples, 'image')} ({splits}){classes}"


def verdict(audit: Audit) -> str:
    return "No problems found." if audit.passed else f"{counted(len(audit.findings), 'problem')} found."


def _print_classes(audit: Audit) -> None:
    classes = list(audit.classes)
    if len(classes) > _MOST_CLASS_ROWS:
        present = sorted((row for row in classes if row.count), key=lambda row: -row.count)
        classes = present if len(present) <= 10 else present[:5] + present[-5:]
        say("The commonest and the rarest classes; the JSON has them all.")
    print_table(*class_table(audit, classes))


def class_table(audit: Audit, classes: Sequence[ClassStatistics]) -> tuple[list[str], list[list[str]]]:
    units = list({f">{scorer_of(audit.task).counted}"} - {">Images"})
    rows = [
        [
            "" if row.id is None else str(row.id),
            row.name,
            f"{row.images:,}",
            *(f"{row.count:,}" for _ in units),
            f"{row.share:.2%}",
            f"{row.log_weight:.3f}",
            f"{row.median_frequency_weight:.3f}",
        ]
        for row in classes
    ]
    return [">Id", "Class", ">Images", *units, ">Share", ">Log weight", ">Median-frequency weight"], rows


def data_page(audit: Audit) -> Page:
    kinds = Counter(finding.kind for finding in audit.findings)
    details = [", ".join(f"{kind}: {count:,}" for kind, count in kinds.most_common())] if kinds else []
    unit, total = scorer_of(audit.task).counted, sum(row.count for row in audit.classes)
    figures = {"Images": f"{audit.samples:,}"} | ({"Classes": f"{len(audit.classes):,}"} if audit.classes else {})
    if task_named(audit.task).per_pixel:
        figures["Pixels of no class"] = f"{audit.ignored_share:.1%}"
    else:
        figures.setdefault(unit, f"{total:,}")
    commonest = sorted(audit.classes, key=lambda row: -row.count)
    shares = [
        Bar(short_label(row.name), row.share, f"{row.count:,} ({row.share:.1%})") for row in at_both_ends(commonest)
    ]
    which = ", for the commonest and the rarest classes" if len(shares) < len(commonest) else ""
    sizes = [Bar(f"{size.width}x{size.height}", size.images, f"{size.images:,}", "plain") for size in audit.sizes]
    more_sizes = f"The commonest of {audit.distinct_sizes:,}." if audit.distinct_sizes > len(sizes) else ""
    examples = list(_examples(audit.dataset))
    return Page(
        verb="data",
        subject=str(audit.data),
        verdict=verdict(audit),
        tone="good" if audit.passed else "bad" if any(finding.fatal for finding in audit.findings) else "warn",
        details=[*details, description(audit)],
        figures=figures | {"Problems": f"{len(audit.findings):,}"},
        sections=[
            findings_section("Problems", audit.findings),
            Section(
                "Share by class",
                [Bars(shares)] if shares else [],
                f"{unit}, and their share{which}.",
            ),
            Section("Examples", [Gallery(examples)] if examples else [], "Evenly spaced, with their labels as read."),
            Section("Image sizes", [Bars(sizes)] if sizes else [], more_sizes),
            Section("Classes and their weights", [Table(*class_table(audit, audit.classes))] if audit.classes else []),
        ],
    )


def at_both_ends(ranked: Sequence[Item]) -> list[Item]:
    """As many as fit a chart: the first and the last."""
    half = _MOST_BARS // 2
    return list(ranked) if len(ranked) <= _MOST_BARS else [*ranked[:half], *ranked[-half:]]


def findings_section(title: str, findings: Sequence[Finding]) -> Section:
    # Empty classes can be hundreds, and must not push the rest out of sight.
    shown = sorted(findings, key=lambda finding: (not finding.fatal, finding.kind == "empty-class"))[:_MOST_FINDINGS]
    rows = [(str(finding.file), str(finding.line or ""), finding.kind, finding.problem) for finding in shown]
    tones: dict[int, Tone] = {row: "bad" for row, finding in enumerate(shown) if finding.fatal}
    blocks: list[Block] = [Table(["File", ">Line", "Kind", "Problem"], rows, tones, wraps=True)] if rows else []
    notes = ["A red one keeps its image out of scoring and training."] if tones else []
    notes += [f"These are the first {len(shown):,}; the JSON has them all."] if len(shown) < len(findings) else []
    return Section(title, blocks, " ".join(notes))


def _examples(dataset: Dataset) -> Iterator[Figure]:
    names, colors = dataset.classes.names, palette(len(dataset.classes), dataset.classes.colors)
    for sample in spread(dataset.samples, _EXAMPLES):
        rgb, truth = sample.read()
        if rgb is not None:
            answer = scorer_of(dataset.task).as_answer(truth, names)
            yield Figure(sample.short_name, [picture(sample.split, rgb, answer, names, colors)])
