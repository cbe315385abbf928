"""Whole files: their syntax, phases, inputs, weights and companions."""

import cv2
import numpy as np
import pytest
from PIL import Image

from netkiln.api.load import load
from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.formats import caffe
from netkiln.model import Preprocessing
from netkiln.model.graph import DROPOUT, layer_names
from netkiln.tasks.preprocess import preprocess

from support import assert_close
from support.caffe import blob, caffemodel, conv, data, field, layer, noise, opencv, read, run, save, varint

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")

BODY = conv("conv", "data") + layer("ReLU", "relu", "conv", tops="conv") + conv("score", "conv", 2)
NET = data(10, 3, 6, 8) + BODY
WEIGHTS = {"conv": [noise(4, 3, 3, 3), noise(4)], "score": [noise(2, 4, 3, 3), noise(2)]}
X = noise(1, 3, 6, 8)
V1 = """
input: "data" input_dim: 10 input_dim: 3 input_dim: 6 input_dim: 8
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1 blobs_lr: 2 weight_decay: 1
         convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layers { name: "relu" type: RELU bottom: "conv" top: "conv" }
layers { name: "fc" type: INNER_PRODUCT bottom: "conv" top: "fc" inner_product_param { num_output: 5 } }
layers { name: "prob" type: SOFTMAX bottom: "fc" top: "prob" }
"""


def source(kind, settings):
    return layer(kind, "images", "", settings, "data label")


def test_v1_files_match_opencv(tmp_path):
    path = save(tmp_path, V1)
    weights = {"conv": WEIGHTS["conv"], "fc": [noise(5, 192) / 30, noise(5)]}
    path.with_suffix(".caffemodel").write_bytes(caffemodel(weights, v1=True))
    expected = opencv(path, X, weights=save(tmp_path, "", weights, "current").with_suffix(".caffemodel"))
    assert_close(run(read(path), X)[0], expected[0])


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("# r\xe9seau { layer\n" + text).encode("cp1252"),
        lambda text: text.replace(" ", "\u00a0").encode(),
        lambda text: text.replace('"', "'").replace(" {", ": {").replace("}", "};").encode(),
        lambda text: text.replace("dim: 10 dim: 3 dim: 6 dim: 8", "dim: [10, 3, 6, 8]").encode(),
    ],
)
def test_text_as_people_save_it_gives_the_same_network(tmp_path, encode):
    path = save(tmp_path, NET, WEIGHTS)
    expected = opencv(path, X)[0]
    path.write_bytes(encode(NET))
    assert_close(run(read(path), X)[0], expected)


def test_unknown_fields_warn_with_their_lines(tmp_path):
    text = NET.replace("pad: 1", "pad: 1 cudnn_algo: 1") + "future { deep { a: -1.5 b: [1, 2] } }"
    with pytest.warns() as caught:
        assert read(save(tmp_path, text)).output_shapes == {"score": (1, 2, 6, 8)}
    assert [str(item.message).partition("net.prototxt ")[2] for item in caught] == [
        "lines 2, 4: the unknown field convolution_param.cudnn_algo is ignored",
        "line 5: the unknown field future is ignored",
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (NET[:-4], "line 4.*\n.*not closed"),
        (NET.replace("num_output: 2", "num_output: two"), "line 4.*two"),
        (NET + "}", "line 5"),
        (NET + conv("again", "data").replace('top: "again"', 'top: "score"'), "line 5.*writes score"),
        ("# nothing\n", "no layers"),
        (data(1, 3, 4, 4), "no layer that computes"),
        ('layers { layer { name: "a" type: "conv" } }', "V0"),
        ('net: "/gone/train.prototxt"\nbase_lr: 0.1', "is a solver.*\n.*/gone/train.prototxt"),
    ],
)
def test_faulty_text_names_the_place(tmp_path, text, problem):
    with pytest.raises((ModelError, UnsupportedError), match=f"net.prototxt.*{problem}"):
        read(save(tmp_path, text))


def test_a_solver_leads_to_its_net(tmp_path):
    save(tmp_path, NET, WEIGHTS)
    model = read(save(tmp_path, 'net: "/another/machine/net.prototxt"\nsolver_mode: GPU', name="solver"))
    assert (model.name, model.missing) == ("net", {})


def test_a_train_file_loses_its_labels_losses_and_side_heads(tmp_path):
    text = (
        source("Data", "include { phase: TRAIN } transform_param { crop_size: 9 mean_value: [1, 2, 3] }")
        + source("Data", "include { phase: TEST } transform_param { crop_size: 7 mean_value: [4, 5, 6] scale: 0.017 }")
        + layer("Python", "augment", "data", "exclude { phase: TEST }", "data")
        + layer("Python", "staged", "data", 'include { stage: "debug" }', "data")
        + BODY
        + layer("Flatten", "flat_label", "label")
        + conv("side", "conv", 2)
        + layer("SoftmaxWithLoss", "side_loss", "side flat_label", "loss_weight: 0.3")
        + layer("SoftmaxWithLoss", "loss", "score flat_label")
        + layer("Accuracy", "accuracy", "score label")
    )
    model = read(save(tmp_path, text))
    assert [node.name for node in model.graph] == ["conv", "relu", "score"]
    assert model.input_shapes == {"data": (1, 3, 7, 7)}
    assert model.card.preprocessing == Preprocessing(channels="bgr", mean=(4, 5, 6), std=(58.82353,), resize="crop")


def test_a_deploy_file_says_nothing_of_preprocessing(tmp_path):
    assert read(save(tmp_path, NET)).card.preprocessing is None


def test_the_size_comes_from_the_lists_first_image_or_is_asked_for(tmp_path):
    (tmp_path / "Models").mkdir()
    settings = 'include { phase: TRAIN } dense_image_data_param { source: "/SegNet/CamVid/train.txt" }'
    path = save(tmp_path / "Models", source("DenseImageData", settings) + BODY)
    with pytest.raises(UsageError, match=r"(?s)line 1.*/SegNet/CamVid/train.txt.*`size"):
        read(path)
    assert read(path, size=(5, 4)).size == (5, 4)
    (tmp_path / "CamVid").mkdir()
    Image.new("RGB", (11, 7)).save(tmp_path / "CamVid" / "a.png")
    (tmp_path / "CamVid" / "train.txt").write_text("/SegNet/CamVid/a.png /SegNet/CamVid/a_mask.png\n")
    assert read(path).size == (11, 7)
    assert read(path).card.preprocessing == Preprocessing(channels="bgr")


def test_a_database_takes_its_channels_from_the_weights(tmp_path):
    text = source("Data", "transform_param { scale: 0.00390625 }") + conv("conv", "data")
    path = save(tmp_path, text, {"conv": [noise(4, 1, 3, 3), noise(4)]})
    with pytest.raises(UsageError, match="`size"):
        read(path)
    assert read(path, size=(8, 8)).card.preprocessing == Preprocessing(channels="gray", std=(256,))


def test_a_mean_image_is_subtracted_whole_and_never_guessed(tmp_path):
    settings = 'transform_param { crop_size: 6 scale: 0.5 mean_file: "data/mean.binaryproto" }'
    path = save(tmp_path, source("Data", settings) + BODY, WEIGHTS)
    with pytest.warns(match="preprocessing is unknown"):
        assert read(path).card.preprocessing is None
    mean = 100 + 30 * noise(1, 3, 8, 8)
    (tmp_path / "mean.binaryproto").write_bytes(blob(mean, legacy=True))
    photo = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    stored = cv2.resize(photo, (8, 8))[..., ::-1].transpose(2, 0, 1)
    (expected,) = opencv(path, ((stored - mean) * 0.5)[..., 1:7, 1:7], text=data(1, 3, 6, 6) + BODY)
    model = read(path)
    for each in (model, read(caffe.write(model, tmp_path / "deploy.prototxt", fold=True)[0])):
        assert_close(run(each, preprocess(photo, each.card.preprocessing, each.size)[0])[0], expected)


def test_an_unknown_setting_of_a_layer_that_computes_is_refused(tmp_path):
    path = save(tmp_path, NET.replace("num_output: 2", "num_output: 2 hole: 2"))
    with pytest.raises(UnsupportedError, match=r"layer score .* line 4\) has the unknown field convolution_param.hole"):
        read(path)
    with pytest.warns(match="hole is ignored"):
        assert read(path, outputs=("conv",)).output_shapes == {"conv": (1, 4, 6, 8)}


def test_bytes_of_another_encoding_may_stand_in_a_comment_alone(tmp_path):
    path = save(tmp_path, NET)
    path.write_bytes(b"# r\xe9seau\n" + NET.encode())
    assert read(path).size == (8, 6)
    path.write_bytes(NET.encode().replace(b'"relu"', b'"r\xe9"'))
    with pytest.raises(ModelError, match="line 3 is not Unicode"):
        read(path)


@pytest.mark.parametrize(("phase", "mode", "is_snapshot"), [(0, 0, True), (1, 0, False), (0, 1, False)])
def test_a_segnet_snapshot_is_known_by_the_phase_that_it_was_saved_in(tmp_path, phase, mode, is_snapshot):
    marks = field(2, b"BN") + field(10, phase) + field(45, field(3, mode))
    norm = field(100, field(1, b"bn") + marks + 2 * field(7, blob([1, 2])))
    (tmp_path / "net.caffemodel").write_bytes(caffemodel(WEIGHTS) + norm)
    path = save(tmp_path, NET + layer("BN", "bn", "score", "bn_param { bn_mode: INFERENCE }"))
    if is_snapshot:
        with pytest.raises(ModelError, match=r"(?s)is a training snapshot.*train prototxt"):
            read(path)
    else:
        assert not read(path).missing


def test_a_reshape_to_the_files_batch_works_on_one_sample(tmp_path):
    text = NET + layer("Reshape", "flat", "score", "reshape_param { shape { dim: 10 dim: -1 } }")
    assert read(save(tmp_path, text)).output_shapes == {"flat": (1, 96)}


def test_layers_keep_their_names_and_outputs_take_their_blobs(tmp_path):
    text = (
        NET
        + layer("BatchNorm", "bn", "score", tops="score")
        + layer("Scale", "scale", "score", tops="score")
        + layer("Dropout", "drop", "score", "dropout_param { sample_weights_test: true }", "result")
    )
    path = save(tmp_path, text)
    model = read(path)
    assert [layer_names(node) for node in model.graph] == [["conv"], ["relu"], ["score"], ["bn", "scale"], ["drop"]]
    assert model.graph[-1].metadata_props[DROPOUT] == "sampled"
    assert list(model.output_shapes) == ["result"]
    for name in ("bn", "scale", "drop", "result"):
        assert list(load(path, outputs=[name]).output_shapes) == [name]


def test_outputs_leave_an_unsupported_layer_out(tmp_path):
    path = save(tmp_path, NET + layer("Proposal", "boxes", "score"), WEIGHTS)
    with pytest.raises(UnsupportedError, match=r"(?s)boxes \(Proposal, .* line 5.*`outputs"):
        read(path)
    assert load(path, outputs=["score"]).output_shapes == {"score": (1, 2, 6, 8)}


def test_absent_and_unmeasured_layers_are_marked(tmp_path):
    text = NET + layer("BN", "bn", "score")
    weights = {"conv": WEIGHTS["conv"], "bn": [noise(1, 2, 1, 1)] * 2, "unused": [noise(3)]}
    assert read(save(tmp_path, text, weights)).missing == {"score": "weights", "bn": "statistics"}


def test_a_layer_may_share_its_name_with_one_that_has_weights(tmp_path):
    expected = opencv(save(tmp_path, NET, WEIGHTS), X)[0]
    assert_close(run(read(save(tmp_path, NET.replace('"relu"', '"score"'))), X)[0], expected)


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        ([noise(7, 4, 3, 3), noise(7)], "needs weight 2x4x3x3, bias 2; the file has 7x4x3x3, 7"),
        ([noise(4, 2, 3, 3), noise(2)], "the file has 4x2x3x3"),
        ([noise(2, 4, 3, 3)], "bias_term"),
    ],
)
def test_weights_of_the_wrong_shape_name_the_layer(tmp_path, arrays, problem):
    with pytest.raises(ModelError, match=rf"(?s)layer score .* line 4.*net.caffemodel.*{problem}"):
        read(save(tmp_path, NET, WEIGHTS | {"score": arrays}))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (caffemodel(WEIGHTS)[:-9], "cut short"),
        (b"", "no weights"),
        (b"<!DOCTYPE html><html>", "not a caffemodel"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (caffemodel({"other": [noise(3)]}), "no layer of"),
    ],
)
def test_a_file_that_is_not_the_weights_is_refused(tmp_path, content, problem):
    (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(ModelError, match=f"w.bin.*{problem}"):
        read(save(tmp_path, NET), weights=tmp_path / "w.bin")


@pytest.mark.parametrize(
    "values",
    [
        field(8, np.array([2, 3, 4], "<f8").tobytes()),
        b"".join(varint(5 << 3 | 5) + np.float32(value).tobytes() for value in (2, 3, 4)),
        field(5, np.float32([2]).tobytes()) + field(5, np.float32([3, 4]).tobytes()),
    ],
)
def test_doubles_unpacked_floats_and_colliding_fields_are_read(tmp_path, values):
    path = save(tmp_path, data(1, 3, 6, 8) + layer("Scale", "y", "data"))
    saved = field(1, b"y") + field(7, field(7, field(1, 3)) + values) + field(137, b"\xff\xff")
    path.with_suffix(".caffemodel").write_bytes(field(100, saved))
    assert_close(run(read(path), X)[0], X * np.reshape([2, 3, 4], (3, 1, 1)))


def test_weights_and_labels_are_found_only_where_obvious(tmp_path):
    path = save(tmp_path, NET)
    (tmp_path / "labels.txt").write_text("road\r\nsky")
    save(tmp_path, NET, WEIGHTS, name="folded")
    assert read(path).missing
    (tmp_path / "iter_1.CAFFEMODEL").write_bytes(caffemodel(WEIGHTS))
    assert not read(path).missing
    assert read(path).card.labels == ("road", "sky")
    assert not read(path, outputs=("conv",)).card.labels
    (tmp_path / "iter_2.caffemodel").write_bytes(caffemodel(WEIGHTS))
    with pytest.warns(match="`weights"):
        assert read(path).missing


def test_weights_and_a_prototxt_of_which_only_one_is_folded_are_refused(tmp_path):
    def saved_with(scale, text):
        batch_norm = field(100, field(1, b"score_bn") + field(2, b"BN") + 2 * field(7, blob(scale)))
        (tmp_path / "net.caffemodel").write_bytes(caffemodel(WEIGHTS) + batch_norm)
        return save(tmp_path, text)

    with pytest.raises(ModelError, match=r"(?s)score_bn.*folded"):
        read(saved_with([1, 2], NET))
    with pytest.raises(ModelError, match="merged prototxt"):
        read(saved_with([0, 0], NET + layer("BN", "score_bn", "score")))
    assert not read(saved_with([0, 0], NET)).missing
