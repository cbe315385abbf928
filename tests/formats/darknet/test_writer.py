import numpy as np
import onnx_ir as ir
import pytest
from formats.darknet.darknet_files import CONV, DETECTOR, image, opencv_outputs, outputs, read, write_cfg, write_weights

import netkiln
from netkiln.errors import OutputError, UnsupportedError, UsageError
from netkiln.formats import darknet
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import add_constant, constant_of
from netkiln.passes import simplify

from support import assert_close

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")


@pytest.fixture
def model(tmp_path):
    write_weights(tmp_path / "net.weights", 374)
    (tmp_path / "net.names").write_text("cat\ndog\n")
    return read(write_cfg(tmp_path, DETECTOR), size=(16, 20))


def retrained(model, name):
    model = model.copy()
    node = model.graph.node(name)
    node.replace_input_with(1, add_constant(model.graph, "new", -2 * constant_of(node.inputs[1])))
    return model


def test_the_current_weights_size_and_labels_are_written(model, tmp_path):
    changed = retrained(model, "conv_0")
    paths = darknet.write(changed, tmp_path / "out/v1.1.cfg")
    assert [path.name for path in paths] == ["v1.1.cfg", "v1.1.weights", "v1.1.names"]
    again = read(paths[0])
    assert (again.size, again.card) == ((16, 20), model.card)
    assert np.array_equal(outputs(again)[0], outputs(changed)[0])
    assert not np.allclose(outputs(again)[0], outputs(model)[0])


@pytest.mark.parametrize(("prepare", "floats"), [(Model.copy, 374), (simplify, 374 - 24)])
def test_a_model_comes_back_from_onnx(prepare, floats, model, tmp_path):
    prepare(model).save(tmp_path / "a.onnx")
    cfg, weights, _ = darknet.write(netkiln.load(tmp_path / "a.onnx"), tmp_path / "a.cfg")
    assert weights.stat().st_size == 20 + 4 * floats
    assert_close(outputs(read(cfg))[0], outputs(model)[0], 1e-6)


def test_layers_that_no_longer_share_their_weights_each_get_their_own(tmp_path):
    write_weights(tmp_path / "net.weights", 224 + 584)
    changed = retrained(read(write_cfg(tmp_path, f"{CONV} {CONV} {CONV} share_index=1")), "conv_2")
    assert np.array_equal(outputs(read(darknet.write(changed, tmp_path / "a.cfg")[0]))[0], outputs(changed)[0])


def test_opencv_reads_a_folded_file_alike_where_its_parser_differs(tmp_path):
    layers = "[conv] filters=8 size=3 pad=1 batch_normalize=1 [max] size=2 [upsample] [route] layers=-1#note "
    layers += "[conv] filters=14 activation=linear [yolo] classes=2 num=3 mask=1,2 anchors=1,2,3,4,5,6,7,8"
    write_weights(tmp_path / "net.weights", np.linspace(1, -1, 374))
    model = read(write_cfg(tmp_path, layers))
    cfg, weights = darknet.write(model, tmp_path / "folded.cfg", fold=True)
    assert "batch_normalize" not in cfg.read_text()
    assert_close(opencv_outputs(cfg, weights, image(), model)[0], outputs(model)[0])


def test_only_unchanged_files_of_our_own_are_replaced(model, tmp_path):
    cfg, weights, _ = darknet.write(model, tmp_path / "out/a.cfg")
    darknet.write(model, cfg, fold=True)
    assert weights.stat().st_size == 20 + 4 * (374 - 24)

    write_weights(weights, 350)
    before = {path: path.read_bytes() for path in cfg.parent.iterdir()}
    with pytest.raises(OutputError, match=r"a\.weights exists"):
        darknet.write(model, cfg)
    assert {path: path.read_bytes() for path in cfg.parent.iterdir()} == before
    with pytest.raises(OutputError, match=r"net\.cfg exists"):
        darknet.write(model, tmp_path / "net.cfg")
    darknet.write(model, cfg, force=True)
    assert weights.stat().st_size == 20 + 4 * 374


def test_a_model_that_its_cfg_does_not_describe_is_refused(model, tmp_path):
    with pytest.raises(UnsupportedError, match="only a model that came from Darknet"):
        darknet.write(Model(model.graph), tmp_path / "a.cfg")
    model.graph.append(ir.node("Relu", [model.graph.outputs[0]], name="extra"))
    with pytest.raises(UnsupportedError, match="differs from its cfg at extra"):
        darknet.write(model, tmp_path / "a.cfg")
    assert not list(tmp_path.glob("a.*"))


def test_placeholders_are_never_written_as_weights(tmp_path):
    with pytest.raises(UsageError, match="no weights to write"):
        darknet.write(read(write_cfg(tmp_path, DETECTOR)), tmp_path / "a.cfg")


@pytest.mark.parametrize(
    "change",
    [
        *({"std": (1.0,)}, {"mean": (104.0, 117.0, 123.0)}, {"channels": "bgr"}),
        *({"resize": "crop"}, {"resize": "stretch-crop", "crop_fraction": 0.875}),
        *({"resize": "letterbox", "pad_value": 114}, {"resize": "letterbox", "pad_anchor": "top-left"}),
    ],
)
def test_preprocessing_that_a_cfg_cannot_hold_is_refused(model, tmp_path, change):
    preprocessing = Preprocessing(**model.card.preprocessing.model_dump() | change)
    with pytest.raises(UnsupportedError, match="cannot hold this model's preprocessing"):
        darknet.write(model.with_card(model.card.replace(preprocessing=preprocessing)), tmp_path / "a.cfg")
    assert not list(tmp_path.glob("a.*"))


def test_a_classifier_that_crops_closer_than_darknet_is_refused(tmp_path):
    write_weights(tmp_path / "net.weights", 2 + 2 * 3)
    model = read(write_cfg(tmp_path, "[avgpool] [connected] output=2 activation=linear [softmax]"))
    model = model.with_card(model.card.replace(preprocessing=model.card.preprocessing.replace(crop_fraction=0.875)))
    with pytest.raises(UnsupportedError, match=r"crop_fraction is 0\.875"):
        darknet.write(model, tmp_path / "a.cfg")


def test_a_letterbox_is_written_into_the_cfg(model, tmp_path):
    preprocessing = Preprocessing(std=(255.0, 255.0, 255.0), resize="letterbox", interpolation="darknet")
    darknet.write(model.with_card(model.card.replace(preprocessing=preprocessing)), tmp_path / "a.cfg")
    assert "\nletter_box=1\n" in (tmp_path / "a.cfg").read_text()
    assert read(tmp_path / "a.cfg").card.preprocessing.resize == "letterbox"
