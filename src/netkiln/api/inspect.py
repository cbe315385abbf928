"""`inspect`: a network's layers, cost and health, without running it."""

from dataclasses import dataclass

from netkiln.api.compile import require_compilable
from netkiln.errors import UnsupportedError
from netkiln.formats.n2d2.counts import Counts, counts_of
from netkiln.inspection.cost import Layer, layer_costs, peak_activation_bytes, running_statistics
from netkiln.inspection.health import Finding, findings
from netkiln.model import Model
from netkiln.model.card import Task


@dataclass(frozen=True)
class Inspection:
    name: str
    task: Task | None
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
    findings: tuple[Finding, ...]
    layers: tuple[Layer, ...]
    # For a network from an INI file, its size as N2D2 counts it.
    n2d2: Counts | None = None


def inspect(model: Model) -> Inspection:
    """Describes a model as it was loaded, before any folding. Its weights may be missing."""
    layers, found = layer_costs(model), findings(model)
    return Inspection(
        name=model.name,
        task=model.card.task,
        inputs=model.input_shapes,
        outputs=model.output_shapes,
        parameters=sum(layer.parameters for layer in layers),
        running_statistics=running_statistics(model),
        flops=sum(layer.flops or 0 for layer in layers),
        weight_bytes=sum(layer.weight_bytes for layer in layers),
        peak_activation_bytes=peak_activation_bytes(model),
        healthy=all(finding.severity != "error" for finding in found),
        unsupported=_unsupported(model),
        findings=tuple(found),
        layers=tuple(layers),
        n2d2=counts_of(model),
    )


def _unsupported(model: Model) -> str | None:
    try:
        require_compilable(model)
    except UnsupportedError as error:
        return str(error)
    return None
