"""Spells the options that advice names as the flags of the command at hand."""

import shlex

from netkiln.keywords import Keyword


def as_flag(keyword: Keyword) -> str:
    flag, value = f"--{keyword.name.replace('_', '-')}", keyword.value
    if value is None or value is True:
        return flag
    parts = value if isinstance(value, tuple | list) else [value]
    text = ("x" if keyword.name == "size" else ",").join(f"{x:g}" if isinstance(x, float) else str(x) for x in parts)
    return f"{flag} {shlex.quote(text)}"
