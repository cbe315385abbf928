"""`inspect`: a network's layers, cost and health, without running it."""

from netkiln.engines.choose import require_compilable
from netkiln.errors import UnsupportedError
from netkiln.formats.n2d2.counts import counts_of
from netkiln.inspection.cost import layer_costs, peak_activation_bytes, running_statistics
from netkiln.inspection.health import findings
from netkiln.inspection.results import Inspection
from netkiln.model import Model


def inspect(model: Model) -> Inspection:
    """Describes a Model's layers, their cost and the health of its weights, without running it.

    Args:
        model: The Model, which is described as it was loaded, before any layers are folded. It may lack weights.

    Returns:
        A report with the `layers`, and their `parameters`, `flops` and `weight_bytes` in all. `findings` lists what is
            wrong with the weights, and `healthy` is True if no finding is an error. `unsupported` says why the model
            cannot be compiled to C, and is None if it can.

    Example:
        ```python
        report = netkiln.inspect(model)
        print(report.flops, report.healthy, report.unsupported)
        ```
    """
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
