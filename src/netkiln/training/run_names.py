"""Where a run goes when the user names no folder."""

import re
from pathlib import Path

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.training.processes import process_count

_HOME = Path("runs")


def default_folder(model: str, *, resume: bool) -> Path:
    """runs/MODEL-N: the next N, or to resume, the latest."""
    if process_count() > 1:
        raise UsageError("several processes must be told their run's folder", f"Add {Keyword('out', 'RUN')}.")
    latest = max(_numbers(model), default=0)
    return _HOME / f"{_name(model)}-{latest if resume and latest else latest + 1}"


def earlier_folders(model: str) -> list[Path]:
    """Those that `default_folder` has given for this model, the latest first."""
    return [_HOME / f"{_name(model)}-{number}" for number in sorted(_numbers(model), reverse=True)]


def _name(model: str) -> str:
    return Path(model).stem if Path(model).is_file() else Path(model).name


def _numbers(model: str) -> list[int]:
    matches = (re.fullmatch(rf"{re.escape(_name(model))}-([0-9]+)", path.name) for path in _HOME.glob("*"))
    return [int(match[1]) for match in matches if match]
