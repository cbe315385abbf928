"""What `inspect` finds."""

from dataclasses import dataclass

from netkiln.formats.n2d2.counts import Counts
from netkiln.inspection.cost import LayerCost
from netkiln.inspection.health import WeightFinding
from netkiln.task_names import TaskName


@dataclass(frozen=True)
class Inspection:
    name: str
    task: TaskName | None
    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]
    # Every learned value; `running_statistics` of them are batch-norm means and variances.
    parameters: int
    running_statistics: int
    # Of the layers whose cost is known.
    flops: int
    weight_bytes: int
    # With nothing fused. `build` gives the size of the real arena.
    peak_activation_bytes: int
    # No finding is an error.
    healthy: bool
    # None if it can be compiled to C. Otherwise the compiler's error, which names every layer that it cannot take.
    unsupported: str | None
    findings: tuple[WeightFinding, ...]
    layers: tuple[LayerCost, ...]
    # For a network from an INI file, its size as N2D2 counts it.
    n2d2: Counts | None = None
