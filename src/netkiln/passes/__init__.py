"""Graph rewrites, one per file. `simplify` runs those that prepare a Model for inference."""

from netkiln.model import Model
from netkiln.passes.constants import fold_constants
from netkiln.passes.editor import remove_dead
from netkiln.passes.identities import remove_identities
from netkiln.passes.padding import fold_padding
from netkiln.passes.scales import fold_scales
from netkiln.passes.transposes import cancel_transposes

__all__ = ["simplify"]


def simplify(model: Model) -> Model:
    """A copy that computes the same outputs with fewer layers, and is still standard ONNX."""
    model = model.copy()
    remove_dead(model.graph)
    for rewrite in (fold_constants, remove_identities, cancel_transposes, fold_padding, fold_scales):
        rewrite(model.graph)
        remove_dead(model.graph)
    return model
