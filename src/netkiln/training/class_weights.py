"""How much each class counts in the loss."""

import numpy as np

from netkiln.auditing.audit import Audit
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.model.recipe import Loss

# Bonnet's guard against a class with no pixels.
_SHARE_OFFSET = 0.001


def class_weights(loss: Loss, audit: Audit) -> Array:
    classes, ignored = audit.classes, list(loss.ignore)
    if max(ignored, default=0) >= len(classes):
        raise UsageError(f"the recipe ignores class {max(ignored)}, and {audit.data} has {len(classes)} classes")
    match loss.class_weights:
        case "none":
            weights = np.ones(len(classes))
        case "log":
            weights = np.array([row.log_weight for row in classes])
        case "median-frequency":
            weights = np.array([row.median_frequency_weight for row in classes])
        case "median-share":
            shares = np.array([row.train_share for row in classes])
            ranked = shares.copy()
            ranked[ignored] = np.inf
            weights = min(float(np.median(ranked)), 1) / (shares + _SHARE_OFFSET)
        case given:
            if len(given) != len(classes):
                raise UsageError(
                    f"the recipe has {len(given)} class weights, and {audit.data} has {len(classes)} classes",
                    f"Give one for each class, or let netkiln work them out with "
                    f"{Keyword('loss.class_weights', 'median-frequency')}.",
                )
            weights = np.array(given, float)
    weights[ignored] = 0
    if not weights.any():
        raise UsageError("every class weighs 0 in the recipe's loss, so nothing would be learned")
    return weights.astype(np.float32)
