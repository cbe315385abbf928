"""The file that keeps which kernel tuning found fastest for each convolution."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from netkiln.compiler import Goal
from netkiln.compiler.families import Family
from netkiln.compiler.targets import Target
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.text import read_text

TUNING_FILE = "tuning.json"
_VERSION = 1


def tuning_bytes(choices: Mapping[str, str], target: Target) -> bytes:
    return json.dumps(
        {"version": _VERSION, "target": target.name, "choices": choices}, indent=1, sort_keys=True
    ).encode()


def with_tuning(goal: Goal, path: Path, target: Target) -> Goal:
    """A family takes the file of any of its members."""
    try:
        fields = json.loads(read_text(path, UsageError))
        version, tuned_for, choices = fields["version"], fields["target"], dict(fields["choices"])
    except (ValueError, KeyError, TypeError, RecursionError) as cause:
        advice = f"A build with {Keyword('tune', True)} writes one as {TUNING_FILE}."
        raise UsageError(f"{path} is not a tuning file", advice) from cause
    if version != _VERSION:
        raise UsageError(f"{path} has version {version}, and this netkiln reads version {_VERSION}", "Upgrade netkiln.")
    members = target.members if isinstance(target, Family) else ()
    member = next((member for member, _ in members if member.name == tuned_for), None)
    if not member and tuned_for not in (target.name, target.extends):
        advice = f"Add {Keyword('target', tuned_for)}, or tune again."
        raise UsageError(f"{path} was tuned for {tuned_for}, not {target.name}", advice)
    return replace(goal, choices=choices, tuned_for=member)
