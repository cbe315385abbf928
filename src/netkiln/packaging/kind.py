"""What every kind of package provides, and what it is given."""

import math
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netkiln.checking.rounding import relative_error
from netkiln.compiler.emit import Artifact
from netkiln.compiler.families import FAMILIES, find_family_or_target
from netkiln.compiler.targets import TARGETS, Target
from netkiln.errors import UsageError
from netkiln.files import Files, StrPath
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.task_names import TaskName


@dataclass(frozen=True)
class Order:
    """What was asked for, before anything is compiled."""

    package: str
    name: str
    # At the first size.
    model: Model
    target: Target
    # The system that binaries are for; None unless the user chose one.
    platform: str | None
    threads: int
    batch: int


@dataclass(frozen=True)
class Labelled:
    """Photos with their truth, for `make test` to score. accuracy.h.jinja has the types."""

    task: TaskName
    # The data's class for each of the model's, and how many the data has.
    to_data: Sequence[int]
    classes: int
    # RGB images, each with a class, a mask, or rows of class and corners.
    samples: Sequence[tuple[Array, Array]]


@dataclass(frozen=True)
class CompiledSize:
    """The library as one of its sizes sees it, and a sample that it must get right."""

    model: Model
    artifact: Artifact
    # One sample's inputs, and then the outputs that it must give, within this share of each one's largest value.
    vector: Sequence[Array]
    tolerance: float
    # The scores that each TopK reads on that sample, and the file for each tensor that `layers --dump` writes.
    ranked: Mapping[str, Array]
    dump_names: Mapping[str, str]
    # In a family, the same for each variant. The above is for this machine's, or on one of another kind the baseline.
    variants: Sequence["CompiledSize"] = ()

    @property
    def inputs(self) -> Sequence[Array]:
        return self.vector[: len(self.artifact.plan.inputs)]

    def error_of(self, outputs: Sequence[Array]) -> float:
        """To hold against `tolerance`. The outputs may be flat."""
        pairs = zip(outputs, self.vector[len(self.inputs) :], strict=True)
        return max(relative_error(found.reshape(-1), expected.reshape(-1)) for found, expected in pairs)


@dataclass(frozen=True)
class Contents:
    order: Order
    sizes: Sequence[CompiledSize]
    labelled: Labelled | None = None

    @property
    def artifact(self) -> Artifact:
        """The first size's. Its files are the whole library."""
        return self.sizes[0].artifact


@dataclass(frozen=True)
class PackageCheck:
    """How the packaged thing itself fared."""

    # None where this machine cannot run it.
    passed: bool | None
    # A clause that says what was run and how close it came, or why nothing was run.
    finding: str
    # The largest difference, as a share of an output's largest value. Infinite where none was measured.
    error: float = field(default=math.inf, repr=False, metadata={"json": False})

    @staticmethod
    def worst(checks: Sequence["PackageCheck"]) -> "PackageCheck":
        """The one that speaks for all sizes."""
        return max(checks, key=lambda check: (check.passed is False, check.passed is None, check.error))

    @classmethod
    def of(cls, subject: str, contents: Contents, outputs: Sequence[Sequence[Array]]) -> "PackageCheck":
        """From what `subject`, such as "the wheel", gave for each size's inputs."""
        errors = [(size.error_of(found), size.tolerance) for size, found in zip(contents.sizes, outputs, strict=True)]
        error, limit = max(errors, key=lambda pair: (pair[0] > pair[1], pair[0]))
        closeness = f"to {error:.1e} of the largest (limit {limit:.0e})" if error else "bit for bit"
        return cls(error <= limit, f"{subject} gives the stored outputs {'only ' * (error > limit)}{closeness}", error)

    @classmethod
    def of_selftest(
        cls, subject: str, command: Sequence[StrPath], folder: StrPath, environment: Mapping[str, str] | None = None
    ) -> "PackageCheck":
        """Runs a program that prints, for each size, the verdict of selftest.c."""
        options: dict[str, Any] = {"cwd": folder, "env": {**os.environ, **(environment or {})}, "errors": "replace"}
        try:
            done = subprocess.run(command, capture_output=True, check=False, **options)
        except OSError as cause:
            return cls(None, f"the test of {subject} cannot be started: {cause.strerror}")
        checks = []
        for word, finding in re.findall(r"(?m)^(PASSED|FAILED): \w+ (.*)", done.stdout):
            error = float(figure[1]) if (figure := re.search(r" by (\d\.\de[-+]\d+) ", finding)) else math.inf
            clause = finding if error else "gives its stored outputs bit for bit"
            checks.append(cls(word == "PASSED", f"{subject} {clause}", error))
        if checks and (worst := cls.worst(checks)).passed == (done.returncode == 0):
            return worst
        return cls(False, f"{subject} stopped with {done.returncode}: {''.join(done.stderr.splitlines()[-1:])}")


@dataclass(frozen=True)
class Kind:
    write: Callable[[Contents], Files]
    # Runs what was written into this folder, and leaves nothing in it. None: it is the very C that was verified.
    check: Callable[[Contents, Path], PackageCheck] | None
    # A command for the user to try next, on this folder.
    command: Callable[[Contents, Path], Sequence[str | Path]]
    # Some of the files to come, so that a folder that cannot take them is refused before the slow work.
    names: Callable[[Order], Sequence[str]] = lambda order: ["README.md"]
    # For the platform that the user chose, if any.
    default_target: Callable[[str | None], str] = lambda platform: "host"
    accepts: Callable[[Target], bool] = lambda target: True
    # Raises a NetkilnError for anything else that it cannot do.
    require: Callable[[Order], None] = lambda order: None
    # Whether it holds binaries for an operating system.
    takes_platform: bool = False
    # Whether its users' toolchains need the weights as C text.
    c_arrays: bool = False
    # Whether it has a program that scores labelled photos.
    scores_photos: bool = False

    def target_for(self, package: str, target: str | None, platform: str | None) -> Target:
        if platform is not None and not self.takes_platform:
            raise UsageError(
                f"{Keyword('package', package)} is not built for an operating system",
                f"Leave out {Keyword('platform', platform)}, or choose {Keyword('package', 'shared')}.",
            )
        found = find_family_or_target(target or self.default_target(platform))
        if not self.accepts(found):
            names = ", ".join(name for name, other in (TARGETS | FAMILIES).items() if self.accepts(other))
            raise UsageError(
                f"{Keyword('package', package)} cannot be built for {Keyword('target', found.name)}",
                f"Its targets are {names}.",
            )
        return found
