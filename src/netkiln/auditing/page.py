"""The page of `data`, and what the page of `eval` shares with it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from netkiln.auditing.audit import Audit
from netkiln.auditing.views import class_table, description, verdict
from netkiln.data.datasets import Dataset, Finding
from netkiln.data.datasets.splits import spread
from netkiln.report.html.blocks import Bar, Bars, Block, Figure, Gallery, Page, Section, Table, Tone
from netkiln.report.html.pictures import picture
from netkiln.tasks import scorer_of, task_named
from netkiln.tasks.draw import palette, short_label

Item = TypeVar("Item")

_MOST_BARS = 24
_MOST_FINDINGS = 2000
_EXAMPLES = 8


def data_page(audit: Audit) -> Page:
    kinds = Counter(finding.kind for finding in audit.findings)
    details = [", ".join(f"{kind}: {count:,}" for kind, count in kinds.most_common())] if kinds else []
    counted, total = scorer_of(audit.task).counted, sum(row.count for row in audit.classes)
    figures = {"Images": f"{audit.samples:,}", "Classes": f"{len(audit.classes):,}"}
    if task_named(audit.task).per_pixel:
        figures["Pixels of no class"] = f"{audit.ignored_share:.1%}"
    else:
        figures.setdefault(counted, f"{total:,}")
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
                f"{counted}, and their share{which}.",
            ),
            Section("Examples", [Gallery(examples)] if examples else [], "Evenly spaced, with their labels as read."),
            Section("Image sizes", [Bars(sizes)] if sizes else [], more_sizes),
            Section("Classes and their weights", [Table(*class_table(audit, audit.classes))]),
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
    notes += [f"These are the first {len(shown):,}; --json has them all."] if len(shown) < len(findings) else []
    return Section(title, blocks, " ".join(notes))


def _examples(dataset: Dataset) -> Iterator[Figure]:
    names, colors = dataset.classes.names, palette(len(dataset.classes), dataset.classes.colors)
    for sample in spread(dataset.samples, _EXAMPLES):
        rgb, truth = sample.read()
        if rgb is not None:
            answer = scorer_of(dataset.task).as_answer(truth, names)
            yield Figure(sample.short_name, [picture(sample.split, rgb, answer, names, colors)])
