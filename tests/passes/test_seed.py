import json

import numpy as np
import pytest

from netkiln import zoo
from netkiln.engines.reference import ReferenceEngine
from netkiln.model.graph import MISSING, constant_of
from netkiln.ops.builder import GraphBuilder
from netkiln.passes.seed import SEEDED, seed_missing
from netkiln.tasks.samples import open_samples, seeded_samples

from support import shared

LACKS = {MISSING: "weights"}


def chain(depth=30):
    """Convolutions with placeholders, with every one an output."""
    net = GraphBuilder("chain")
    x, outputs = net.input("x", (1, 4, 16, 16)), []
    weights = np.zeros((4, 4, 3, 3))
    for index in range(depth):
        outputs.append(net.op("Conv", x, weights, np.zeros(4), name=f"conv{index}", pads=[1] * 4, metadata=LACKS))
        x = net.op("LeakyRelu", outputs[-1], name=f"act{index}", alpha=0.1)
    return net.finish(outputs)


def run(model, seed=0):
    return ReferenceEngine(model)(*seeded_samples(model, 1, seed)[0].inputs)


def test_every_layer_has_unit_variance_however_deep():
    assert [output.std() for output in run(seed_missing(chain()))] == pytest.approx([1] * 30, abs=0.1)


def test_the_copy_is_marked_as_seeded_and_the_original_is_untouched():
    model = chain(2)
    seeded = seed_missing(model, 3)
    assert not seeded.missing
    stored = {item.key: item.value for item in seeded.copy().to_proto().graph.metadata_props}
    assert json.loads(stored[SEEDED]) == {"seed": 3, "layers": 2}
    assert len(model.missing) == 2
    assert SEEDED not in model.graph.metadata_props
    assert not run(model)[-1].any()


def test_the_seed_decides_the_weights():
    first, again, other = (run(seed_missing(chain(2), seed))[-1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.1


def test_shared_weights_stay_shared_and_fit_their_first_layer():
    net = GraphBuilder("tied")
    weights = net.constant("w", np.zeros((32, 32)))
    first = net.op("MatMul", net.input("x", (1, 32)), weights, name="first", metadata=LACKS)
    second = net.op("MatMul", net.op("Mul", first, 100.0, name="gain"), weights, name="second", metadata=LACKS)
    seeded = seed_missing(net.finish([first, second]))
    assert seeded.graph.node("first").inputs[1] is seeded.graph.node("second").inputs[1]
    assert run(seeded)[0].std() == pytest.approx(1, abs=0.01)


def test_missing_statistics_are_measured_and_real_weights_are_kept():
    net = GraphBuilder("norm")
    x = net.op("Conv", net.input("x", (1, 3, 16, 16)), np.full((2, 3, 1, 1), 50.0), name="conv")
    constants = np.array([2.0, 3.0]), np.array([-1.0, 4.0]), np.zeros(2), np.ones(2)
    model = net.finish([net.op("BatchNormalization", x, *constants, name="bn", metadata={MISSING: "statistics"})])
    seeded = seed_missing(model)
    (output,) = run(seeded)
    assert output.std(axis=(0, 2, 3)) == pytest.approx([2, 3], rel=1e-3)
    assert output.mean(axis=(0, 2, 3)) == pytest.approx([-1, 4], rel=1e-3)
    assert (constant_of(seeded.graph.node("conv").inputs[1]) == 50).all()


def test_batch_norm_on_one_value_a_channel_stays_tame_on_other_inputs():
    net = GraphBuilder("dense")
    x = net.op("MatMul", net.input("x", (1, 32)), np.zeros((32, 32)), name="dense", metadata=LACKS)
    x = net.op("BatchNormalization", x, *[np.zeros(32)] * 4, name="bn", metadata=LACKS)
    x = net.op("PRelu", x, np.zeros(32), name="prelu", metadata=LACKS)
    (output,) = run(seed_missing(net.finish([x])), seed=9)
    assert 0.3 < output.std() < 3
    assert output.min() < 0


def largest_share(model, samples):
    engine = ReferenceEngine(model)
    masks = np.stack([engine(*sample.inputs)[0].argmax(axis=1) for sample in samples])
    return np.bincount(masks.ravel()).max() / masks.size


@pytest.mark.parametrize("name", ["unet-8", "unet-8-bn"])
def test_no_class_takes_half_the_pixels(name):
    model = zoo.create(name, pretrained=False)
    assert largest_share(model, seeded_samples(model, 4, seed=7)) < 0.5


@pytest.mark.parametrize("name", ["unet-8", "unet-8-bn"])
def test_no_class_takes_half_the_pixels_of_real_photos(name):
    photos = sorted(shared("data/coco/images/val2017").iterdir())[:8]
    model = zoo.create(name, pretrained=False)
    assert largest_share(model, open_samples(photos, model)) < 0.5
