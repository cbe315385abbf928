import numpy as np
import pytest
import yaml

import netkiln
from netkiln import Recipe, zoo
from netkiln.errors import UsageError
from netkiln.model.graph import MISSING

from support import shared
from support.detectors import block_photos, small_detector
from support.lessons import class_set, classifier, mask_set, segmenter, weights_of


def planned(model, data, **options):
    plan = netkiln.train(model, data, dry_run=True, **options).plan
    return plan, Recipe().changed(yaml.safe_load(plan.recipe))


def test_a_trained_layer_moves_in_proportion_to_its_weights(masks):
    model = segmenter(5)
    _, recipe = planned(model, masks)
    (rule,) = recipe.layers
    size = np.sqrt(np.square(weights_of(model)["first.weight"]).mean())
    assert rule.match == "first" and rule.rate * recipe.optimizer.rate == pytest.approx(
        min(0.005 * size, 0.006), rel=0.3
    )
    assert (recipe.steps, recipe.freeze) == (500, ())


def test_sgd_gets_a_rate_and_decay_of_its_own(masks):
    _, recipe = planned(segmenter(), masks, optimizer={"kind": "sgd"})
    assert (recipe.optimizer.rate, recipe.optimizer.decay, recipe.layers) == (0.01, 1e-4, ())


def test_tiny_images_are_not_mirrored(tmp_path):
    assert planned(classifier(), class_set(tmp_path))[1].augment.flip == 0


def test_windows_are_used_only_where_the_network_runs_at_their_size(tmp_path):
    data = mask_set(tmp_path, 1, 1)
    assert planned(netkiln.load(segmenter(), size=(480, 200)), data)[0].crop == (224, 200)
    large = np.array([1, 3, 200, 480])
    fixed = segmenter(tail=lambda net, x: net.op("Resize", x, None, None, large, name="up"))
    with pytest.warns(netkiln.NetkilnWarning, match="fixed size"):
        fixed = netkiln.load(fixed, size=(480, 200))
    assert planned(fixed, data)[0].crop == (480, 200)


def test_a_misspelled_field_or_metric_is_named(masks):
    with pytest.raises(UsageError, match="epoch:"):
        planned(segmenter(), masks, epoch=3)
    with pytest.raises(UsageError, match="miou"):
        planned(segmenter(), masks, metric="iou")


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_a_detectors_metric_must_be_one_that_is_scored(tmp_path):
    cfg, data = small_detector(tmp_path), block_photos(tmp_path / "data", 2)
    assert planned(cfg, data, metric="darknet_map")[0].metric == "darknet_map"
    with pytest.raises(UsageError, match=r"(?s)map is not a metric.*ap50"):
        planned(cfg, data, metric="map")


def test_only_a_segmenter_can_leave_classes_unscored(tmp_path):
    with pytest.raises(UsageError, match="unscored"):
        planned(classifier(), class_set(tmp_path), unscored=[0])


@pytest.mark.slow
def test_resnet18_seg_starts_from_the_trained_encoder():
    try:
        model, encoder = netkiln.load("resnet18-seg"), weights_of(netkiln.load("resnet18"))
    except zoo.OfflineError as error:
        pytest.skip(error.message)
    assert all(name.startswith(("decoder.", "head")) for name in model.missing)
    assert all((weights_of(model)[name] == array).all() for name, array in encoder.items() if "fc" not in name)
    plan, recipe = planned("resnet18-seg", shared("data", "camvid"), minutes=15)
    assert (plan.size, len(plan.labels), recipe.freeze[0], recipe.freeze[-1]) == (
        (480, 352),
        11,
        "conv1",
        "layer1.1.bn2",
    )


def test_only_a_network_with_no_trained_layer_may_leave_its_preprocessing_open(masks, run):
    model = segmenter()
    model = model.with_card(model.card.replace(preprocessing=None))
    with pytest.raises(UsageError, match=r"preprocess=.unit"):
        netkiln.train(model, masks, run, steps=1)
    for name in ("first", "norm", "head"):
        model.graph.node(name).metadata_props[MISSING] = "weights"
    preprocessing = netkiln.load(netkiln.train(model, masks, run, steps=1).best).card.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0,), (255,))
