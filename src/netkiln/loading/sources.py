"""Which source a Model has, as far as replacing its outputs goes."""

import os
from pathlib import Path

from netkiln import formats, zoo
from netkiln.files import StrPath
from netkiln.jobs import Job
from netkiln.model import Model


def origin_of(source: object, weights: StrPath | None, loaded: Model) -> Job:
    """For the arguments of `load`, and what they gave."""
    if isinstance(source, str | os.PathLike):
        return named_origin(source, weights)
    return source.job if isinstance(source, Model) else Job.of(f"{loaded.name} of {len(loaded.graph)} layers")


def named_origin(source: StrPath, weights: StrPath | None) -> Job:
    """For a file or a zoo name. Nothing is read, so a command can ask before it starts."""
    path = Path(source).expanduser()
    network = source if isinstance(source, str) and not path.is_file() and zoo.is_known(source) else path
    # Naming the weights that would be found anyway makes no other job.
    if weights is None or Path(weights).expanduser() in formats.files_of(path):
        return Job.of(network)
    return Job.of(network, Path(weights).expanduser())
