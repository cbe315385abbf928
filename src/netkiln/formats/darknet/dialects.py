"""Batch norm as each fork computes it."""

import numpy as np

from netkiln.errors import UsageError, warn
from netkiln.formats.darknet.network import DarknetNetwork
from netkiln.keywords import Keyword
from netkiln.model.graph import Array, constant_of
from netkiln.text import counted

# Redmon divides by sqrt(variance) + 1e-6. Under one root that is 1e-12 as epsilon, and a cross term that joins the
# variance.
_REDMON_GUARD = 1e-6
EPSILONS = {"alexeyab": 1e-5, "redmon": _REDMON_GUARD**2, "opencv": 1e-6}
DEFAULT = "alexeyab"

# Below this, the forks' gains differ by more than 4%.
_TINY_VARIANCE = 1e-4
# A channel whose scale is a smaller share than this of its layer's largest is dead in every fork.
_LIVE_SCALE = 0.01


def choose_dialect(name: str | None, origin: str) -> str:
    dialect = (name or DEFAULT).lower()
    if dialect not in EPSILONS:
        raise UsageError(f"{origin}: Darknet has no dialect {name}", f"Choose one of {', '.join(EPSILONS)}.")
    return dialect


def dialect_of(epsilon: float) -> str | None:
    return next((name for name, own in EPSILONS.items() if np.isclose(epsilon, own, rtol=1e-3, atol=0)), None)


def variance_for_graph(stored: Array, dialect: str) -> Array:
    return stored + np.float32(2 * _REDMON_GUARD) * np.sqrt(np.maximum(stored, 0)) if dialect == "redmon" else stored


def variance_for_file(variance: Array, dialect: str) -> Array:
    if dialect != "redmon":
        return variance
    return np.asarray((np.sqrt(variance.astype(np.float64) + _REDMON_GUARD**2) - _REDMON_GUARD) ** 2)


def warn_of_tiny_variances(network: DarknetNetwork, origin: str) -> None:
    counts = {}
    for layer in network.layers:
        scale, variance = (constant_of(layer.parameters.get(role)) for role in ("scale", "variance"))
        if scale is not None and variance is not None:
            live = np.abs(scale) > _LIVE_SCALE * np.abs(scale).max()
            counts[layer.name] = int(np.count_nonzero(live & (variance < _TINY_VARIANCE)))
    if total := sum(counts.values()):
        warn(
            f"{origin} has {counted(total, 'batch-norm channel')}, mainly in {max(counts, key=counts.__getitem__)}, "
            f"with a variance below {_TINY_VARIANCE:g}, where Darknet's forks give different answers. Using AlexeyAB's "
            f"epsilon; {Keyword('dialect')} chooses among alexeyab, redmon and opencv."
        )
