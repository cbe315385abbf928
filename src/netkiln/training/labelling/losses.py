"""Losses over class scores. Logits are batch x classes, then a segmenter's height and width; IGNORE is no class."""

import numpy as np
import torch
from torch.nn import functional

from netkiln.auditing.audit import Audit
from netkiln.data.masks import IGNORE
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.model.recipe import Loss

# Bonnet's, inside its logarithms.
_EPSILON = 1e-10
# Bonnet's guard against a class with no pixels.
_SHARE_OFFSET = 0.001


def class_loss(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, loss: Loss) -> torch.Tensor:
    """`weights` has one value per class. A batch with nothing labelled gives 0."""
    classes = logits.shape[1]
    # With the channels last in memory, a softmax over a few classes is several times slower.
    log_p = logits.contiguous().log_softmax(1).reshape(len(logits), classes, -1)
    labels = labels.reshape(len(logits), -1)
    true = labels.clamp(min=0)
    true_weights = weights[true] * (labels != IGNORE)
    log_true = log_p.gather(1, true[:, None])[:, 0]
    if loss.kind == "dice":
        return _dice(log_p, log_true, true, true_weights > 0)
    # The floor keeps the gradient of a power below 1 finite.
    focus = 1 if loss.kind == "cross-entropy" else (1 - log_true.exp()).clamp(min=_EPSILON) ** loss.gamma
    total = -(true_weights * focus * log_true).sum()
    if loss.label_smoothing:
        spread = -((log_p * weights[:, None]).mean(1) * (true_weights > 0)).sum()
        total = total + loss.label_smoothing * (spread - total)
    if loss.kind == "two-sided-focal":
        wrong = weights[:, None] * (log_p * loss.gamma).exp() * (1 - log_p.exp() + _EPSILON).log()
        total = total - (wrong.scatter(1, true[:, None], 0).sum(1) * (true_weights > 0)).sum()
    match loss.divide_by:
        case "weights":
            total = total / true_weights.sum().clamp(min=_EPSILON)
        case "labelled":
            total = total / (labels != IGNORE).sum().clamp(min=1)
        case "pixels":
            total = total / labels.numel()
        case "images":
            total = total / len(labels)
    return total + loss.dice * _dice(log_p, log_true, true, true_weights > 0) if loss.dice else total


def _dice(log_p: torch.Tensor, log_true: torch.Tensor, true: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """1 - (2 overlap + 1) / (predicted + true + 1) over the whole batch, averaged over the classes that it shows."""
    p, counted = log_p.exp(), counted.to(log_p.dtype)
    empty, places = p.new_zeros(p.shape[1]), true.flatten()
    overlap = empty.scatter_add(0, places, (log_true.exp() * counted).flatten())
    present = empty.scatter_add(0, places, counted.flatten())
    predicted = (p * counted[:, None]).sum((0, 2))
    misses = 1 - (2 * overlap + 1) / (predicted + present + 1)
    return (misses * (present > 0)).sum() / (present > 0).sum().clamp(min=1)


def at_size(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A segmenter's logits, at the size of its masks."""
    if logits.shape[2:] == labels.shape[1:]:
        return logits
    return functional.interpolate(logits.contiguous(), labels.shape[1:], mode="bilinear")


def class_weights(loss: Loss, audit: Audit) -> Array:
    """How much each class counts in the loss."""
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
