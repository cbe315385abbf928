import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model.graph import DROPOUT
from netkiln.ops.builder import GraphBuilder
from netkiln.passes.sampling import draw_masks, with_dropout_masks

SHAPE = (1, 4, 50, 50)


def dropouts(*sampled):
    builder = GraphBuilder("bayes")
    x = builder.input("data", SHAPE)
    for index, live in enumerate(sampled):
        x = builder.op("Dropout", x, 0.2, name=f"drop{index}", metadata={DROPOUT: "sampled"} if live else {})
    return builder.finish([x])


def test_only_sampled_dropouts_take_masks():
    model = dropouts(True, False, True)
    masked = with_dropout_masks(model)
    x = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    first, second = draw_masks(masked, seed=1)
    np.testing.assert_array_equal(ReferenceEngine(masked)(x, first, second)[0], x * first * second)
    np.testing.assert_array_equal(ReferenceEngine(model)(x)[0], x)


def test_masks_drop_the_ratio_and_keep_the_mean():
    (mask,) = draw_masks(dropouts(True), seed=0)
    assert mask.dtype == np.float32
    assert np.unique(mask) == pytest.approx([0, 1.25])
    assert np.mean(mask == 0) == pytest.approx(0.2, abs=0.015)


def test_masks_depend_on_seed_sample_and_layer_alone():
    model = dropouts(True, True)
    first, second = draw_masks(model, 3, 1)
    np.testing.assert_array_equal(draw_masks(with_dropout_masks(model), 3, 1), [first, second])
    for other in (second, draw_masks(model, 3, 2)[0], draw_masks(model, 4, 1)[0]):
        assert not np.array_equal(first, other)


def test_a_model_with_nothing_to_sample_is_refused():
    with pytest.raises(UsageError, match="sample_weights_test"):
        with_dropout_masks(dropouts(False))
