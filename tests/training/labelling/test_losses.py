import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from netkiln.api.audit import audit
from netkiln.errors import UsageError
from netkiln.model.recipe import Loss
from netkiln.training.labelling.losses import class_loss, class_weights

from support.toys import painted, save, stripes

LOGITS = torch.randn(2, 3, 2, 2, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[[0, 1], [2, -1]], [[1, 1], [-1, 0]]])
WEIGHTS = torch.tensor([0.5, 2.0, 3.0])
# (probabilities, true class) of each labelled pixel.
PIXELS = [
    (p.tolist(), int(true))
    for p, true in zip(LOGITS.softmax(1).movedim(1, -1).reshape(-1, 3), LABELS.flatten(), strict=True)
    if true >= 0
]


def loss(**fields):
    return class_loss(LOGITS, LABELS, WEIGHTS, Loss(**fields)).item()


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_is_pytorchs(smoothing):
    expected = functional.cross_entropy(LOGITS, LABELS, WEIGHTS, ignore_index=-1, label_smoothing=smoothing)
    assert loss(label_smoothing=smoothing) == pytest.approx(expected.item())


@pytest.mark.parametrize(("divide_by", "divisor"), [("labelled", 6), ("pixels", 8), ("images", 2)])
def test_focal_loss_and_its_divisors(divide_by, divisor):
    total = sum(-WEIGHTS[t].item() * (1 - p[t]) ** 2 * math.log(p[t]) for p, t in PIXELS)
    assert loss(kind="focal", divide_by=divide_by) == pytest.approx(total / divisor, rel=1e-5)


@pytest.mark.parametrize("gamma", [0, 2])
def test_two_sided_focal_loss(gamma):
    right = [[p[c] if c == t else 1 - p[c] for c in range(3)] for p, t in PIXELS]
    total = sum(-WEIGHTS[c].item() * (1 - q[c]) ** gamma * math.log(q[c]) for q in right for c in range(3))
    assert loss(kind="two-sided-focal", gamma=gamma, divide_by="pixels") == pytest.approx(total / 8, rel=1e-5)


def test_dice_alone_and_added():
    def dice(c):
        overlap = sum(p[c] for p, t in PIXELS if t == c)
        return 1 - (2 * overlap + 1) / (sum(p[c] + (t == c) for p, t in PIXELS) + 1)

    expected = sum(map(dice, range(3))) / 3
    assert loss(kind="dice") == pytest.approx(expected, rel=1e-5)
    assert loss(dice=0.5) == pytest.approx(loss() + expected / 2, rel=1e-5)


@pytest.mark.parametrize("kind", ["cross-entropy", "focal", "two-sided-focal", "dice"])
@pytest.mark.parametrize("labels", [LABELS, torch.full_like(LABELS, -1)], ids=["sure", "unlabelled"])
def test_gradients_stay_finite(kind, labels):
    logits = (1000 * LOGITS).requires_grad_()
    value = class_loss(logits, labels, WEIGHTS, Loss(kind=kind, gamma=0.5, dice=1))
    value.backward()
    assert value.isfinite() and logits.grad.isfinite().all()


def test_class_weights_come_from_the_training_masks(tmp_path):
    masks = {"train/a": stripes(0, 0, 0, 1), "train/b": stripes(0, 0, 2, 2), "val/c": stripes(1, 1, 1, 2)}
    for name, mask in masks.items():
        save(tmp_path / "images" / f"{name}.png", painted(mask))
        save(tmp_path / "masks" / f"{name}.png", mask)
    found, shares = audit(tmp_path), np.array([5, 1, 2]) / 8
    for fields, expected in [
        ({"class_weights": "log"}, 1 / np.log(shares + 1.02)),
        ({"class_weights": "median-frequency"}, 0.5 / np.array([5 / 8, 1 / 4, 1 / 2])),
        ({"class_weights": "median-share"}, 0.25 / (shares + 0.001)),
        ({"class_weights": "median-share", "ignore": (1,)}, 0.625 / (shares + 0.001) * [1, 0, 1]),
    ]:
        np.testing.assert_allclose(class_weights(Loss(**fields), found), expected, rtol=1e-6)
    with pytest.raises(UsageError, match="2 class weights"):
        class_weights(Loss(class_weights=(1, 2)), found)
