"""What pruning is asked for, and what it gives."""

import math
from dataclasses import dataclass
from typing import Literal

from netkiln.checking.agreement import Precision
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.training.results import Training

# What a run folder holds besides those of any run: the Model that training starts from, and the Thinning.
THINNED_MODEL, RECORD = "thinned.onnx", "pruning.json"


@dataclass(frozen=True)
class Budget:
    """As the arguments of `prune`. The target is a named one, never host."""

    speedup: float | None
    flash: int | None
    ram: int | None
    target: str
    precision: Precision

    def __post_init__(self) -> None:
        if (self.speedup, self.flash, self.ram) == (None, None, None):
            raise UsageError(
                "pruning needs a budget", f"Add {Keyword('speedup', 2)}, or {Keyword('flash')} or {Keyword('ram')}."
            )
        if self.speedup is not None and not 1 < self.speedup < math.inf:
            raise UsageError(f"{Keyword('speedup', self.speedup)} is not above 1", "Twice as fast is 2.")
        for name, count in (("flash", self.flash), ("ram", self.ram)):
            if count is not None and not count > 0:
                raise UsageError(f"{Keyword(name, count)} is not a number of bytes")
        if self.precision not in ("fp32", "fp16", "bf16", "int8"):
            raise UsageError(f"{self.precision} is not a precision", "Choose fp32, fp16, bf16 or int8.")

    def __str__(self) -> str:
        return " ".join(str(Keyword(name, value)) for name, value in vars(self).items() if value is not None)


@dataclass(frozen=True)
class Figures:
    """Of a Model's C, for the Budget's target and precision."""

    parameters: int
    # Over the original, on one thread. Without milliseconds, it is the compiler's estimate.
    speedup: float
    milliseconds: float | None
    # The least budgets that `build` takes, in bytes. None where the Budget has no such limit.
    flash: int | None
    ram: int | None


@dataclass(frozen=True)
class Width:
    layer: str
    before: int
    after: int
    # Why none of its channels could go.
    left_alone: str | None


@dataclass(frozen=True)
class Thinning:
    """All that is settled before training. A run folder keeps it as JSON."""

    budget: Budget
    # A fingerprint of the original's weights.
    original: str
    before: Figures
    after: Figures
    widths: tuple[Width, ...]
    # On the validation images: of the original, and of the thinned Model before any training.
    metrics_before: dict[str, float]
    metrics_thinned: dict[str, float]
    seconds: float
    version: Literal[1] = 1


@dataclass(frozen=True, kw_only=True)
class Pruning(Training):
    thinning: Thinning
