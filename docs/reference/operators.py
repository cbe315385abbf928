"""Rewrites the table in operators.md from the operators' records."""

import re
from pathlib import Path

from netkiln.ops.table import OPERATORS, Operator

PAGE = Path(__file__).with_suffix(".md")
_PARTIAL_FORMS = {"epilogue": "in the layer before", "table": "by table"}


def _in_int8(record: Operator) -> str:
    if set(record.int8) - set(_PARTIAL_FORMS):
        return "yes"
    return ", or ".join(_PARTIAL_FORMS[form] for form in record.int8) or "in float"


def page() -> str:
    rows: dict[tuple[str, str, str], list[str]] = {}
    for name, record in OPERATORS.items():
        if record.kind != "integer":
            kind = "mover" if record.values == "moved" and record.int8 else record.kind
            rows.setdefault((kind, _in_int8(record), record.limits), []).append(name)
    lines = [f"| {', '.join(sorted(names))} | {int8} | {limits} |\n" for (_, int8, limits), names in rows.items()]
    table = "| Operators | INT8 | Limits |\n|---|---|---|\n" + "".join(lines)
    return re.sub(r"(?<=table\.py\. -->\n).*(?=<!-- end)", f"\n{table}\n", PAGE.read_text("utf-8"), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
