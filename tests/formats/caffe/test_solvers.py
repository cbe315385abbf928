"""Training from a solver and its train prototxt."""

import math
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import netkiln
from netkiln import zoo
from netkiln.data.masks import IGNORE
from netkiln.formats import ReadOptions
from netkiln.formats.caffe import read_training
from netkiln.formats.caffe.caffemodel import read_caffemodel
from netkiln.formats.training import TrainingRequest
from netkiln.training.schedule import Time, rate_factor

from support import assert_close, shared
from support.caffe import caffemodel, conv, layer, noise, run
from support.lessons import weights_of

FILLED = 'kernel_size: 3 pad: 1 weight_filler { type: "msra" } bias_filler { value: 0.5 }'
LOSS = "loss_param { ignore_label: 2 weight_by_label_freqs: true class_weighting: 0.5 class_weighting: 3 }"
NET = (
    layer(
        "DenseImageData",
        "data",
        "",
        'dense_image_data_param { source: "/Net/set/train.txt" batch_size: 2 }',
        "data label",
    )
    + conv("conv", "data", 4, FILLED)[:-2]
    + "param { lr_mult: 0.5 } param { lr_mult: 2 decay_mult: 0 } }\n"
    + layer("BN", "bn", "conv", "bn_param { scale_filler { value: 1 } shift_filler { value: 0.001 } }", "conv")
    + layer("Pooling", "pool", "conv", "pooling_param { kernel_size: 2 stride: 2 }", "pool mask")
    + layer("Upsample", "up", "pool mask")
    + conv("head", "up", 2, FILLED)
    + layer("SoftmaxWithLoss", "loss", "head label", LOSS)
)
SOLVER = """net: "/Net/net.prototxt" base_lr: 0.1 momentum: 0.9 weight_decay: 0.05 max_iter: 3 iter_size: 2 snapshot: 2
lr_policy: "step" stepsize: 2 gamma: 0.5 snapshot_prefix: "/Net/Training/tiny" clip_gradients: 0.9
"""


@pytest.fixture
def folder(tmp_path):
    """Four training images and one for testing, whose label 2 is void."""
    (tmp_path / "set").mkdir()
    random = np.random.default_rng(0)
    for number in range(5):
        Image.fromarray(random.integers(0, 256, (7, 10, 3), np.uint8)).save(tmp_path / "set" / f"{number}.png")
        Image.fromarray(random.integers(0, 3, (7, 10), np.uint8)).save(tmp_path / "set" / f"mask{number}.png")
    for name, numbers in {"train": range(4), "test": [4]}.items():
        (tmp_path / "set" / f"{name}.txt").write_text(
            "".join(f"/Net/set/{n}.png /Net/set/mask{n}.png\n" for n in numbers)
        )
    return tmp_path


def files(folder, net=NET, solver=SOLVER):
    (folder / "net.prototxt").write_text(net)
    (folder / "solver.prototxt").write_text(solver)
    return folder / "solver.prototxt"


def setup_of(solver, weights=None, size=None, **request):
    return read_training(TrainingRequest(solver, ReadOptions(weights, size), **request))


def caffes_sgd(folder, start):
    """Three iterations, as Caffe's solver and layers define them."""
    multipliers = {"conv.weight": (0.5, 1), "conv.bias": (2, 0)}
    names = [*multipliers, "bn.scale", "bn.shift", "head.weight", "head.bias"]
    w = {name: torch.tensor(start[name], requires_grad=True) for name in names}
    history = {name: torch.zeros_like(tensor) for name, tensor in w.items()}
    images, labels = (
        np.stack([Image.open(folder / "set" / f"{kind}{n}.png") for n in range(4)]) for kind in ("", "mask")
    )
    images, labels = torch.tensor(images).flip(3).permute(0, 3, 1, 2).float(), torch.tensor(labels).long()
    for rate in (0.1, 0.1, 0.05):
        total = 0
        for x, y in zip(images.split(2), labels.split(2), strict=True):
            x = functional.conv2d(x, w["conv.weight"], w["conv.bias"], padding=1)
            x = functional.batch_norm(x, None, None, w["bn.scale"], w["bn.shift"], True, eps=1e-9)
            x = functional.max_unpool2d(
                *functional.max_pool2d(x, 2, ceil_mode=True, return_indices=True), 2, output_size=(7, 10)
            )
            x = functional.conv2d(x, w["head.weight"], w["head.bias"], padding=1)
            total += (
                functional.cross_entropy(x, y, torch.tensor([0.5, 3]), ignore_index=2, reduction="sum") / (y != 2).sum()
            )
        gradients = torch.autograd.grad(total, list(w.values()))
        clip = min(1, 0.9 / math.sqrt(sum(g.square().sum() for g in gradients)))
        for name, gradient in zip(w, gradients, strict=True):
            lr_mult, decay_mult = multipliers.get(name, (1, 1))
            gradient = gradient * clip / 2 + 0.05 * decay_mult * w[name].data
            history[name] = 0.9 * history[name] + rate * lr_mult * gradient
            w[name].data -= history[name]
    return [tensor.detach().numpy() for tensor in w.values()]


def test_a_run_takes_caffes_steps_and_leaves_caffes_files(folder):
    solver, out = files(folder), folder / "run"
    result = netkiln.train(solver, out=out, threads=1, precision="fp32")
    assert sorted(path.name for path in out.glob("tiny*")) == ["tiny_iter_2.caffemodel", "tiny_iter_3.caffemodel"]
    saved = [blob for saved in read_caffemodel(out / "tiny_iter_3.caffemodel") for blob in saved.blobs]
    for actual, expected in zip(saved, caffes_sgd(folder, weights_of(setup_of(solver).model)), strict=True):
        assert_close(actual.reshape(expected.shape), expected, 1e-3)

    assert "INFERENCE" in (out / "inference.prototxt").read_text()
    with warnings.catch_warnings():
        warnings.simplefilter("error", netkiln.NetkilnWarning)
        inference = netkiln.load(out / "inference.prototxt")
    x = 128 + 60 * noise(1, 3, 7, 10)
    assert_close(run(inference, x)[0], run(netkiln.load(result.best), x)[0])
    with pytest.raises(netkiln.NetkilnError, match=r"tiny_iter_3\.caffemodel is a training snapshot"):
        netkiln.load(out / "inference.prototxt", out / "tiny_iter_3.caffemodel")


def test_the_lists_give_the_data_and_the_size(folder):
    setup = setup_of(files(folder))
    assert ([sample.split for sample in setup.data.samples], setup.model.size) == (["train"] * 4 + ["test"], (10, 7))
    stored = np.array(Image.open(folder / "set" / "mask0.png")).astype(int)
    np.testing.assert_array_equal(setup.data.samples[0].read()[1].mask, np.where(stored == 2, IGNORE, stored))


def test_a_root_folder_goes_before_both_paths(folder):
    (folder / "list.txt").write_text("0.png mask0.png\n")
    net = NET.replace('"/Net/set/train.txt"', '"list.txt" root_folder: "set/"')
    assert setup_of(files(folder, net)).data.samples[0].read()[1].mask.shape == (7, 10)


def test_ignore_label_also_holds_for_other_data(folder):
    data = setup_of(files(folder), data=folder / "set").data
    assert (len(data.classes), set(data.samples[0].read()[1].mask.flat)) == (2, {IGNORE, 0, 1})


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ('"fixed"', 1),
        ('"step" stepsize: 3 gamma: 0.5', 0.25),
        ('"multistep" stepvalue: 2 stepvalue: 7 stepvalue: 8 gamma: 0.1', 0.01),
        ('"exp" gamma: 0.9', 0.9**7),
        ('"inv" gamma: 0.1 power: 0.75', 1.7**-0.75),
        ('"poly" power: 2', 0.3**2),
        ('"sigmoid" gamma: -0.5 stepsize: 5', 1 / (1 + math.e)),
    ],
)
def test_rate_policies_at_iteration_seven(folder, policy, expected):
    recipe = setup_of(files(folder, solver=f'net: "net.prototxt" base_lr: 1 max_iter: 10 lr_policy: {policy}')).recipe
    assert rate_factor(recipe.schedule, Time(7, 14, 3.5, 0.7), Time(8, 16, 4, 0.8)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "msra"', 0, math.sqrt(2 / 27)),
        ('type: "xavier" variance_norm: FAN_OUT', 0, math.sqrt(1 / 3600)),
        ('type: "gaussian" mean: 1 std: 0.01', 1, 0.01),
        ('type: "uniform" min: 2 max: 5', 3.5, math.sqrt(9 / 12)),
    ],
)
def test_fillers_give_the_first_weights(folder, filler, mean, deviation):
    model = setup_of(
        files(folder, NET.replace('type: "msra"', filler).replace("num_output: 4", "num_output: 400"))
    ).model
    kernel = weights_of(model)["conv.weight"]
    assert (kernel.mean(), kernel.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
    assert (weights_of(model)["conv.bias"][0], model.missing) == (0.5, {})


def test_fine_tuning_loads_by_name_and_says_what_it_skipped(folder):
    saved = {"conv": [noise(4, 3, 3, 3), noise(4)], "head": [noise(9, 4, 3, 3), noise(9)], "fc8": [noise(2, 2)]}
    (folder / "old.caffemodel").write_bytes(caffemodel(saved, v1=True))
    assert setup_of(files(folder)).notices == ()  # A solver starts from no file that merely lies there.
    setup = setup_of(files(folder), folder / "old.caffemodel")
    np.testing.assert_array_equal(weights_of(setup.model)["conv.weight"], saved["conv"][0])
    assert [notice.partition(": ")[2] for notice in setup.notices[1:]] == [
        "head. Their shapes differ.",
        "bn. It lacks them.",
    ]


@pytest.mark.parametrize(
    ("net", "solver", "message"),
    [
        (NET, SOLVER.replace('"step"', '"cosine"'), r"solver\.prototxt: 'cosine' is not an lr_policy"),
        (NET, SOLVER.replace("max_iter: 3", ""), r"solver\.prototxt needs a max_iter"),
        (
            NET.replace("set/train", "gone/list"),
            SOLVER,
            r"(?s)net\.prototxt line 1.*list\.txt, which was not found.*`data`",
        ),
        (NET.replace("SoftmaxWithLoss", "EuclideanLoss"), SOLVER, "layer loss is a EuclideanLoss"),
    ],
    ids=["policy", "length", "list", "loss"],
)
def test_a_fault_is_named_with_its_file(folder, net, solver, message):
    with pytest.raises(netkiln.NetkilnError, match=message):
        setup_of(files(folder, net, solver))


@pytest.mark.parametrize("name", ["segnet_basic", pytest.param("segnet", marks=pytest.mark.slow)])
def test_segnets_own_files_match_the_zoo_and_their_settings(name):
    setup = setup_of(
        shared("formats", "caffe", f"{name}_solver.prototxt"), size=(40, 36), data=shared("data", "camvid")
    )
    recipe, ours = setup.recipe, zoo.segnet(name.replace("_", "-"), ReadOptions(size=(40, 36)))
    assert (recipe.batch, recipe.optimizer.decay, recipe.loss.class_weights[2]) == (4, 0.0005, 4.564)
    theirs = [(node.name, node.op_type, node.outputs[0].shape) for node in setup.model.graph]
    assert [(node.name, node.op_type, node.outputs[0].shape) for node in ours.graph] == theirs


@pytest.mark.slow
def test_the_full_segnet_takes_steps_from_a_vgg_shaped_caffemodel(tmp_path):
    saved, before = {"fc6": [noise(8, 8), noise(8)]}, 3
    for level, (channels, count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for number in range(1, count + 1):
            saved[f"conv{level}_{number}"] = [noise(channels, before, 3, 3) / math.sqrt(9 * before), noise(channels)]
            before = channels
    (tmp_path / "vgg.caffemodel").write_bytes(caffemodel(saved, v1=True))
    solver, options = shared("formats", "caffe", "segnet_solver.prototxt"), {"size": (48, 36)}
    result = netkiln.train(
        solver,
        shared("data", "camvid"),
        tmp_path / "run",
        weights=tmp_path / "vgg.caffemodel",
        steps=2,
        load_options=options,
    )
    assert (result.steps, result.skipped_steps) == (2, 0)
    assert any(notice.startswith("Loaded 13 layers") for notice in result.plan.notices)
    kernel = weights_of(netkiln.load(tmp_path / "run" / "last.onnx"))["conv3_1.weight"]
    assert 0 < np.abs(kernel - saved["conv3_1"][0]).max() < 0.1 * np.abs(kernel).max()


def test_a_classifier_trains_from_image_lists_with_its_statistics_held(folder):
    (folder / "a.txt").write_text("set/0.png 0\nset/1.png 1\nset/2.png 0\nset/3.png 1\n")
    (folder / "b.txt").write_text("set/4.png 1\n")
    reading = "include {{ phase: {} }} transform_param {{ crop_size: 6 mirror: true }} image_data_param {{ {} }}"
    sizes = "batch_size: 2 new_width: 8 new_height: 7"
    net = (
        layer("ImageData", "data", "", reading.format("TRAIN", f'source: "a.txt" {sizes}'), "data label")
        + layer("ImageData", "data", "", reading.format("TEST", f'source: "b.txt" {sizes}'), "data label")
        + layer("BatchNorm", "norm", "data", "batch_norm_param { use_global_stats: true }")
        + layer("Scale", "scale", "norm")
        + layer("InnerProduct", "fc", "scale", 'inner_product_param { num_output: 2 weight_filler { type: "xavier" } }')
        + layer("SoftmaxWithLoss", "loss", "fc label")
    )
    statistics = [np.full(3, 100), np.full(3, 900), np.ones(1)]
    (folder / "old.caffemodel").write_bytes(caffemodel({"norm": statistics}))
    solver = files(folder, net, SOLVER + 'type: "Adam" weights: "old.caffemodel"')
    recipe = setup_of(solver).recipe
    assert (recipe.optimizer.kind, recipe.augment.canvas, recipe.augment.flip) == ("adam", (8, 7), 0.5)
    plan = netkiln.train(solver, out=folder / "run", threads=1).plan
    assert (plan.size, plan.train_images, plan.validation_images) == ((6, 6), 4, 1)
    norm, scale, _ = read_caffemodel(folder / "run" / "tiny_iter_3.caffemodel")
    assert [blob.tolist() for blob in norm.blobs] == [array.tolist() for array in statistics]
    assert (scale.blobs[0] != 1).all()
