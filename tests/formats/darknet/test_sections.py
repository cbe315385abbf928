import numpy as np
import pytest
import torch
from formats.darknet import torch_darknet
from formats.darknet.darknet_files import CONV, image, opencv_outputs, outputs, read, write_cfg

import netkiln
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import darknet
from netkiln.formats.darknet.activations import ACTIVATIONS
from netkiln.passes.size import set_size

from support import assert_close

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")

NORMALIZED = f"{CONV} batch_normalize=1"
NETWORKS = {
    "defaults": "[convolutional]",
    "batch norm": NORMALIZED,
    "grouped": f"{CONV} {CONV} groups=4 stride=2",
    "even kernel": "[convolutional] filters=5 size=2 pad=1 stride=2",
    "own padding": "[convolutional] filters=5 size=3 padding=2 stride_x=3 stride_y=2",
    "dilated": f"{CONV} dilation=3 stride=2",
    "blurred": f"{NORMALIZED} stride=2 antialiasing=1",
    "blurred by a mean": f"{CONV} stride=2 antialiasing=2",
    "shared": f"{CONV} {NORMALIZED} {NORMALIZED} share_index=1 dilation=2 {NORMALIZED} share_index=-1",
    "maxpool": f"{CONV} [maxpool] size=2 stride=1 [maxpool] stride=3 [maxpool] size=5",
    "maxpool with own padding": f"{CONV} [maxpool] size=3 stride=2 padding=0 [maxpool] size=2 stride=2 padding=1",
    "blurred maxpool": f"{CONV} [maxpool] stride=2 antialiasing=1",
    "local average": f"{CONV} [local_avgpool] size=4 stride=3",
    "route": f"{CONV} {CONV} [route] layers=0 groups=2 group_id=1 [route] layers=-1,0,-2 groups=4 group_id=2",
    "shortcut": f"{CONV} {CONV} {CONV} [shortcut] from=-2,0 activation=leaky",
    "shortcut from fewer channels": f"[convolutional] filters=3 {CONV} [shortcut] from=0",
    "shortcut from more channels": f"{CONV} [convolutional] filters=3 [shortcut] from=0",
    "shortcut from a larger map": f"[convolutional] filters=3 {CONV} stride=2 [shortcut] from=0",
    **{
        f"shortcut {kind} {how}": f"[convolutional] filters=3 {CONV} {CONV} [shortcut] from=0,1 "
        f"weights_type={kind} weights_normalization={how}"
        for kind in ("per_feature", "per_channel")
        for how in ("none", "relu", "softmax")
    },
    "squeeze and excite": f"{CONV} [avgpool] [connected] output=8 [scale_channels] from=0 activation=tanh",
    "spatial gate": f"{CONV} [convolutional] [scale_channels] from=0 scale_wh=1",
    "sam": f"{CONV} {CONV} [sam] from=-2",
    "upsample": f"{CONV} [upsample] [upsample] stride=3 scale=0.5",
    "reorg": f"{CONV} [reorg] stride=2",
    "reorg3d": f"{CONV} [reorg3d] stride=2",
    "classifier": f"{CONV} [connected] output=7 batch_normalize=1 [dropout] [connected] output=5 [softmax] [cost]",
    "convolution after connected": f"[connected] output=6 {CONV}",
    "softmax": f"{CONV} [softmax] groups=4 temperature=0.5",
    "crop": f"[crop] crop_width=7 crop_height=5 {CONV} [crop] crop_width=4 crop_height=5 noadjust=1",
    "batchnorm": f"{CONV} [batchnorm]",
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_section_matches_pytorch_before_and_after_writing(name, tmp_path):
    cfg = write_cfg(tmp_path, NETWORKS[name])
    (expected,) = torch_darknet.run(cfg.read_text(), image(), cfg.with_suffix(".weights"))
    model = read(cfg)
    assert not model.missing
    assert_close(outputs(model)[0], expected, 1e-5)

    assert darknet.write(model, tmp_path / "same.cfg")[1].read_bytes() == cfg.with_suffix(".weights").read_bytes()
    folded = read(darknet.write(model, tmp_path / "folded.cfg", fold=True)[0])
    assert_close(outputs(folded)[0], expected, 1e-5)
    assert name == "batchnorm" or "BatchNormalization" not in {node.op_type for node in folded.graph}


@pytest.mark.parametrize("name", ["reorg", "maxpool with own padding", "shortcut from fewer channels", "sam"])
def test_a_section_matches_opencv(name, tmp_path):
    cfg = write_cfg(tmp_path, f"{NETWORKS[name]} [convolutional] filters=4 activation=linear")
    torch_darknet.run(cfg.read_text(), image(), cfg.with_suffix(".weights"))
    model = read(cfg)
    files = darknet.write(model, tmp_path / "plain.cfg")
    assert_close(outputs(model)[0], opencv_outputs(*files, image(), model)[0])


@pytest.mark.parametrize("name", ["reorg", "upsample", "shortcut from a larger map", "softmax"])
def test_the_nodes_hold_at_another_size(name, tmp_path):
    cfg = write_cfg(tmp_path, NETWORKS[name])
    assert np.array_equal(outputs(set_size(read(cfg), (20, 28)))[0], outputs(read(cfg, size=(20, 28)))[0])


def test_a_crop_is_never_left_off_centre(tmp_path):
    with pytest.raises(ModelError, match="fixed at 12x8"):
        set_size(read(write_cfg(tmp_path, NETWORKS["crop"])), (20, 28))


@pytest.mark.parametrize("name", sorted({*ACTIVATIONS, *torch_darknet.ACTIVATIONS}))
def test_an_activation_matches_its_formula(name, tmp_path):
    x = np.random.default_rng(0).permutation(np.linspace(-9, 9, 288, dtype=np.float32)).reshape(1, 3, 8, 12)
    model = read(write_cfg(tmp_path, f"[activation] activation={name}"))
    assert_close(outputs(model, x)[0], torch_darknet.ACTIVATIONS[name](torch.from_numpy(x)).numpy(), 1e-6)


def test_dilation_does_not_change_the_output_size(tmp_path):
    model = read(write_cfg(tmp_path, "[convolutional] size=3 dilation=2"))
    assert list(model.output_shapes.values()) == [(1, 1, 6, 10)]


def test_layers_are_named_by_their_index_and_keep_batch_norm_and_dropout(tmp_path):
    model = read(write_cfg(tmp_path, f"{NORMALIZED} [max] [route] layers=0,1 [dropout] [conv] activation=mish"))
    names = ["conv_0", "conv_0_bn", "conv_0_leaky", "maxpool_1", "route_2", "dropout_3", "conv_4", "conv_4_mish"]
    assert [node.name for node in model.graph] == names


@pytest.mark.parametrize("kind", ["rnn", "crnn", "gru", "lstm", "conv_lstm", "local", "contrastive", "convolution"])
def test_a_refusal_names_the_section(kind, tmp_path):
    with pytest.raises(UnsupportedError, match=rf"layer 1 \({kind}, .*net.cfg line 10\): \[{kind}\] is not"):
        read(write_cfg(tmp_path, f"{CONV} [{kind}]"))


@pytest.mark.parametrize(
    ("kind", "key"),
    [("convolutional", "xnor=1"), ("maxpool", "maxpool_depth=1"), ("reorg", "reverse=1"), ("softmax", "tree=a")],
)
def test_a_key_that_would_change_the_answers_is_refused(kind, key, tmp_path):
    with pytest.raises(UnsupportedError, match=rf"\[{kind}\] with {key} is not supported"):
        read(write_cfg(tmp_path, f"[{kind}] {key}"))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[convolutional] filters=0", "line 6: filters=0 must be at least 1"),
        ("[convolutional] filters=4 groups=2", "groups=2 must divide the 3 input channels"),
        ("[convolutional] size=11", r"layer 0 \(convolutional, .* line 5\) does not fit its input"),
        ("[convolutional] filters=999999999 size=9", "weights in one network"),
        (f"{CONV} [route]", "line 10.* has no layers="),
        (f"{CONV} [route] layers=1", "layers=1 names a layer that does not come before"),
        (f"{CONV} [shortcut] from=-2", "from=-2 names a layer that does not come before"),
        (f"{CONV} [route] layers=0 groups=3", "groups=3 must divide the 8 channels"),
        (f"{CONV} [upsample] [shortcut] from=0", "cannot join 24x16x8"),
        (f"{CONV} [convolutional] [sam] from=0", "cannot join 12x8x8 .* and 12x8x1"),
        (f"{CONV} {CONV} share_index=0", "share_index=0 names layer 0 .* do not fit"),
        ("[reorg3d] stride=5", "does not divide its input of 12x8"),
        ("[crop] crop_width=13 crop_height=8", "cannot crop 13x8 out of 12x8"),
    ],
)
def test_a_layer_that_cannot_be_built_is_named(layers, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(write_cfg(tmp_path, layers))


def test_a_layer_past_the_limit_on_weights_names_its_file_once(tmp_path):
    cfg = write_cfg(tmp_path, "[convolutional] filters=999999999 size=9")
    with pytest.raises(ModelError, match="weights in one network") as raised:
        netkiln.load(cfg)
    assert raised.value.message.count(cfg.name) == 1


def test_a_size_that_breaks_a_route_gets_the_multiple_that_works(tmp_path):
    cfg = write_cfg(tmp_path, f"{CONV} stride=2 {CONV} stride=2 [upsample] [route] layers=-1,0")
    assert read(cfg, size=(32, 20)).output_shapes == {"route_3": (1, 16, 10, 16)}
    with pytest.raises(ModelError, match="The input is 30x20; this network needs multiples of 4"):
        read(cfg, size=(30, 20))


def test_nothing_may_read_a_decoded_head(tmp_path):
    with pytest.raises(UnsupportedError, match=r"reads the output of layer 1, a \[yolo\] head"):
        read(write_cfg(tmp_path, f"{CONV} [yolo] classes=3 {CONV}"))
