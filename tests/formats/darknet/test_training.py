"""A cfg's training settings, against Darknet's formulas."""

import math

import pytest

import netkiln
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import ReadOptions
from netkiln.formats.darknet import read_cfg, read_training
from netkiln.formats.darknet.training import recipe_of
from netkiln.formats.training import TrainingRequest
from netkiln.model.anchored import trained_heads
from netkiln.model.recipe import Augmentation
from netkiln.training.schedule import Time, rate_factor

from support import shared
from support.detectors import small_detector


def recipe(folder, **keys):
    return recipe_of(read_cfg(small_detector(folder, **keys)))


def sgdr(i):
    start, cycle = (0, 100) if i < 100 else (100, 200) if i < 300 else (300, 400) if i < 700 else (700, 800)
    return 0.01 + 0.99 * (1 + math.cos(math.pi * (i - start) / cycle)) / 2


@pytest.mark.parametrize(
    ("keys", "formula"),
    [
        ("", lambda i: 1),
        ("policy=steps steps=100,800 scales=10,.1,.5", lambda i: 10 if 100 <= i < 800 else 1),
        ("policy=step step=300 scale=.5", lambda i: 0.5 ** (i // 300)),
        ("policy=exp gamma=.99", lambda i: 0.99**i),
        ("policy=poly", lambda i: (1 - i / 1000) ** 4),
        ("policy=sigmoid gamma=.01 step=400", lambda i: 1 / (1 + math.exp(0.01 * (i - 400)))),
        ("policy=sgdr sgdr_cycle=100", sgdr),
    ],
)
def test_the_rate_follows_darknets_policies(tmp_path, keys, formula):
    schedule = recipe(tmp_path, net=f"max_batches=1000 burn_in=20 {keys}").schedule
    for i in (1, 19, 20, 99, 150, 301, 799, 800, 999):
        expected = (i / 20) ** 4 if i < 20 else formula(i)
        assert rate_factor(schedule, *[Time(i, 0, 0, i / 1000)] * 2) == pytest.approx(expected)


def test_the_net_and_the_last_head_give_the_recipe(tmp_path):
    net = "batch=66 subdivisions=4 momentum=.949 decay=.0005 hue=.1 exposure=.5 flip=0 mosaic=1 ema_alpha=.99"
    found = recipe(tmp_path, net=net, head="jitter=.3 resize=1.5 random=1 max=90")
    assert (found.batch, found.passes, found.order, found.average) == (64, 4, "drawn", 0.99)
    assert (found.optimizer.kind, found.optimizer.momentum, found.optimizer.decay) == ("sgd", 0.949, 0.0005)
    assert found.augment == Augmentation(
        hue=0.1, exposure=2, mosaic=0.5, jitter=0.3, zoom=(1 / 1.5, 1.5), size_range=1.4, most_boxes=90
    )
    assert [found.changed({"batch": batch}).passes for batch in (8, 32, 128)] == [1, 2, 8]


def test_stopbackward_freezes_or_holds_the_layers_up_to_it(tmp_path):
    stem = ("conv_0", "conv_0_bn", "conv_1", "conv_1_bn")
    frozen, held = recipe(tmp_path, stem="stopbackward=1"), recipe(tmp_path, stem="stopbackward=800")
    assert (frozen.freeze, frozen.hold) == (stem, ())
    assert (held.freeze, held.hold, held.hold_steps) == ((), stem, 800)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"net": "policy=cosine"}, "line 2: policy=cosine is not a policy"),
        ({"net": "policy=steps steps=1,2 scales=.1"}, "line 4: scales=.1 needs a number for each of the 2 steps"),
        ({"net": "batch=4 subdivisions=8"}, "subdivisions=8 is more than batch=4"),
        ({"net": "saturation=0"}, "saturation=0 must be above 0"),
        ({"head": "iou_loss=siou"}, "iou_loss=siou must be one of mse, iou"),
        ({"head": "counters_per_class=1,2,3"}, "for each of the 2 classes"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        recipe(tmp_path, **keys)
        trained_heads(netkiln.load(tmp_path / "small.cfg"))


def test_keys_that_are_passed_over_are_named(tmp_path):
    cfg = small_detector(tmp_path, net="adversarial_lr=1 cutmix=0 mosaic=1")
    (notice,) = read_training(TrainingRequest(cfg, ReadOptions())).notices
    assert "sets adversarial_lr, which" in notice


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_every_published_cfg_gives_a_recipe():
    recipes = {path.stem: recipe_of(read_cfg(path)) for path in shared("formats", "darknet").glob("*.cfg")}
    assert len(recipes) > 70
    assert (recipes["yolov4-csp"].passes, recipes["yolov4-custom"].hold_steps) == (8, 800)
    assert recipes["darknet19"].augment.zoom == (1, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_published_heads_have_their_own_settings():
    first, second, _ = trained_heads(netkiln.load(shared("formats", "darknet", "yolov4-csp.cfg"), size=64))
    assert (first.obj_normalizer, first.objectness_smooth, second.objectness_smooth) == (4, False, True)
    assert (second.iou_loss, second.new_coords, second.mask, second.max_delta) == ("ciou", True, (3, 4, 5), 5)
    with pytest.raises(UnsupportedError, match="can be run, but not trained"):
        trained_heads(netkiln.load(shared("formats", "darknet", "t1.test.cfg")))
