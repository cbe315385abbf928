"""`check` and the FP16 repair on the U-Nets of a public NCSDK report, and on trained networks."""

import numpy as np
import pytest

import netkiln
from netkiln.compress.fp16 import repair_fp16, rescale
from netkiln.ops import PRODUCTS
from netkiln.passes import simplify
from netkiln.tasks.samples import open_samples
from netkiln.zoo import OfflineError

from support import shared
from support.checking import blamed
from support.rescaled import overflowing_unet, run_in_halves, tensors, unet, with_constant, with_gain_inside

pytestmark = pytest.mark.slow


def photos(model, start, count):
    return list(open_samples(shared("data/coco/images"), model)[start : start + count])


def yolo_fastest(size):
    return netkiln.load(shared("models/darknet/yolo-fastest-1.1/yolo-fastest-1.1.cfg"), size=size)


def resnet18(size):
    try:
        return netkiln.load("resnet18", size=size)
    except OfflineError:
        pytest.skip("the weights of resnet18 cannot be fetched")


def test_network_a_overflows_at_conv2d_6_and_is_repaired():
    seeded = unet("unet", 64)
    seen, unseen = photos(seeded, 0, 2), photos(seeded, 20, 3)
    model = overflowing_unet(seeded, [sample.inputs[0] for sample in seen], 1.3, same_function=True)
    report = netkiln.check(model, seen, precision="fp16", engine="reference")
    assert blamed(report) == ("conv2d_6", "overflow") and "358,967" in report.first_failure.detail

    repair = repair_fp16(model, seen)
    assert not repair.kept_in_fp32 and repair.overflowing[0] == "conv2d_6"
    engine, kept = netkiln.compile(repair.model), []
    for (x,) in (sample.inputs for sample in unseen):
        (rounded,), finite = run_in_halves(repair.model, x)
        assert finite and all(np.isfinite(array).all() for _, array in engine.trace(x))
        classes = tensors(model, x)["output"].argmax(axis=1)
        assert np.bincount(classes.ravel()).max() < classes.size / 2
        kept.append([np.mean(logits.argmax(axis=1) == classes) for logits in (rounded, *engine(x))])
    assert np.mean(kept, axis=0).min() >= 0.995


@pytest.mark.parametrize(("precision", "engine"), [("fp32", "native"), ("fp16", "reference")])
def test_network_b_passes(precision, engine):
    model = unet("unet-8-bn", 128)
    assert netkiln.check(model, photos(model, 0, 2), precision=precision, engine=engine).passed


@pytest.mark.parametrize(("network", "size"), [(resnet18, 96), (yolo_fastest, 192)])
def test_a_trained_network_that_overflows_inside_is_repaired(network, size):
    healthy = network(size)
    seen, unseen = photos(healthy, 0, 3), photos(healthy, 20, 4)
    model = with_gain_inside(healthy, 30_000)
    assert blamed(netkiln.check(model, seen[:1], precision="fp16", engine="reference"))[1] in (
        "overflow",
        "non-finite weights",
    )
    repair = repair_fp16(model, seen)
    report = netkiln.check(repair.model, unseen, reference=model, engine="reference")
    assert not repair.kept_in_fp32 and report.passed and report.agreement.value == 1

    assert not repair_fp16(healthy, seen).scaled
    for original in (healthy, model):
        before, after = (netkiln.compile(one, "reference") for one in (simplify(original), rescale(original, seen)))
        assert all(map(np.array_equal, before(*unseen[0].inputs), after(*unseen[0].inputs)))


def test_a_published_network_that_overflows_as_it_is():
    model = netkiln.load(shared("models/onnx/prismanet-portrait/prisma_nchw.onnx"), std=255)
    seen, unseen = photos(model, 0, 1), photos(model, 21, 1)
    assert blamed(netkiln.check(model, unseen, precision="fp16", engine="reference"))[1] == "overflow"
    assert (
        netkiln.check(repair_fp16(model, seen).model, unseen, reference=model, engine="reference").first_failure is None
    )


def with_one_wild_weight(model, run, random):
    """A random layer's name, and the model with one live weight there set to 10 times the layer's largest."""
    layers = [node for node in model.graph if node.op_type in PRODUCTS]
    node = layers[random.integers(len(layers))]

    def change(weights):
        x = run[node.inputs[0].name][0].reshape(-1, weights.shape[1], *node.inputs[0].shape.numpy()[2:])
        peaks = np.abs(x).reshape(*x.shape[:2], -1).max(axis=2)
        live = np.argwhere(np.repeat(peaks > 0.01 * peaks.max(), len(weights) // len(peaks), axis=0))
        place = *live[random.integers(len(live))], *random.integers(weights.shape[2:])
        weights[place] = 10 * np.abs(weights).max()

    return node.name, with_constant(model, node.name, 1, change)


def test_one_wild_weight_is_traced_to_its_layer_20_times_in_20():
    model, random = yolo_fastest(160), np.random.default_rng(0)
    samples = photos(model, 0, 1)
    run = tensors(model, *samples[0].inputs) | dict(zip(model.input_shapes, samples[0].inputs, strict=True))
    for trial in range(20):
        name, changed = with_one_wild_weight(model, run, random)
        report = netkiln.check(changed, samples, reference=model, engine="reference" if trial else "native")
        assert blamed(report) == (name, "mismatch")
        assert [layer.status for layer in report.layers].count("failed") == 1


@pytest.mark.parametrize(("dialect", "failure"), [("alexeyab", None), ("opencv", ("layer1-bn", "mismatch"))])
def test_a_conversion_with_other_names_has_the_epsilon_of_one_fork(dialect, failure):
    stem = "mobilenetv2-yolov3-nano-voc/MobileNetV2-YOLOv3-Nano-voc"
    darknet = netkiln.load(shared(f"models/darknet/{stem}.cfg"), size=96, dialect=dialect)
    caffe = netkiln.load(shared(f"models/caffe/{stem}.prototxt"), size=96)
    report = netkiln.check(caffe, photos(darknet, 0, 1), reference=darknet, engine="reference")
    assert len(report.layers) > 100 and blamed(report) == failure


def test_enet_passes_at_fp16_despite_its_near_ties():
    path = shared("models/caffe/enet-cityscapes/enet_deploy_final.prototxt")
    model = netkiln.load(path, size=(256, 128), std=1, channels="bgr")
    report = netkiln.check(
        model, open_samples(shared("data/camvid/val"), model)[:2], precision="fp16", engine="reference"
    )
    assert report.passed and sum(layer.near_ties for layer in report.layers) > 0
