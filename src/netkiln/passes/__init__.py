"""Graph rewrites, one per file. `simplify` runs those that prepare a Model for inference."""

from netkiln.model import Model
from netkiln.passes.constants import fold_constants
from netkiln.passes.editor import remove_dead
from netkiln.passes.gelu import join_gelus
from netkiln.passes.identities import remove_identities
from netkiln.passes.layer_norms import join_layer_norms
from netkiln.passes.padding import fold_padding
from netkiln.passes.scales import fold_scales
from netkiln.passes.transposes import cancel_transposes

__all__ = ["simplify"]

_REWRITES = (
    fold_constants,
    remove_identities,
    join_gelus,
    join_layer_norms,
    cancel_transposes,
    fold_padding,
    fold_scales,
)


def simplify(model: Model) -> Model:
    """A copy that computes the same outputs with fewer layers, and is still standard ONNX."""
    model = model.copy()
    remove_dead(model.graph)
    for rewrite in _REWRITES:
        rewrite(model.graph)
        remove_dead(model.graph)
    return model
