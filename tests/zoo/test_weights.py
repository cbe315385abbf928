import json

import huggingface_hub.constants
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from netkiln import zoo
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, NetkilnWarning
from netkiln.formats import ReadOptions
from netkiln.tasks.samples import prepare_image
from netkiln.zoo.weights import imagenet_labels

from support import assert_close, shared
from support.lessons import weights_of


@pytest.fixture(scope="module")
def tensors():
    return weights_of(zoo.create("unet-2-bn", ReadOptions(seed=5), pretrained=False))


@pytest.fixture
def create(tmp_path):
    def create(tensors):
        save_file(tensors, tmp_path / "mine.safetensors")
        return zoo.create("unet-2-bn", ReadOptions(weights=tmp_path / "mine.safetensors"))

    return create


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_local_file_loads_as_training_saved_it(tensors, create, dtype):
    saved = {f"module.{name}": array.astype(dtype) for name, array in tensors.items()}
    model = create(saved | {"module.batch_normalization.num_batches_tracked": np.array(7)})
    assert not model.missing
    for name, array in weights_of(model).items():
        assert array.dtype == np.float32
        np.testing.assert_array_equal(array, saved[f"module.{name}"].astype(np.float32))


def test_the_head_in_the_file_sets_the_classes(tensors, create):
    head = {"output.weight": np.ones((5, 2, 1, 1), np.float32), "output.bias": np.ones(5, np.float32)}
    assert create(tensors | head).output_shapes == {"output": (1, 5, 128, 128)}


def test_a_layer_that_the_file_lacks_is_missing(tensors, create):
    backbone = {name: array for name, array in tensors.items() if not name.startswith("output.")}
    assert create(backbone).missing == {"output": "weights"}


@pytest.mark.parametrize("name", ["conv2d_18.weight", "conv2d_3.weight"])
def test_another_networks_weights_are_refused(tensors, create, name):
    with pytest.raises(ModelError, match=rf"mine\.safetensors.*{name}"):
        create(tensors | {name: np.ones(3, np.float32)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a safetensors file"),
        (b"PK\3\4" + bytes(60), "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\xff" + bytes(7) + b'{"conv', "cut short"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ModelError, match=f"bad .*{cause}"):
        zoo.create("resnet18", ReadOptions(weights=tmp_path / "bad"))


def test_without_a_network_the_error_says_what_to_do(offline):
    with pytest.raises(zoo.OfflineError, match=r"(?s)timm/resnet18.*`weights`"):
        zoo.create("resnet18")


def test_class_names_are_optional(offline):
    with pytest.warns(NetkilnWarning, match="class names"):
        assert imagenet_labels() == ()


def test_a_cached_file_needs_no_network(offline):
    repository = offline / "models--microsoft--resnet-50"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc").mkdir(parents=True)
    names = {index: f"class {index}, synonym" for index in range(1000)}
    (repository / "snapshots/abc/config.json").write_text(json.dumps({"id2label": names}, sort_keys=True))
    assert imagenet_labels() == tuple(f"class {index}" for index in range(1000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_trained_resnets_recognise_photos(name):
    synsets = [line.split()[0] for line in shared("data/imagenet/synset_words.txt").read_text().splitlines()]
    photos = sorted(shared("data/imagenet/images").glob("*/*"))[::10]
    model = zoo.create(name)
    engine = ReferenceEngine(model)
    right = [synsets[engine(prepare_image(photo, model)[0])[0].argmax()] == photo.parent.name for photo in photos]
    assert np.mean(right) >= 0.7
    assert model.card.labels[1] == "goldfish"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "timms"),
    [
        ("mobilenetv3-small", [-0.95037, -0.8975, -2.12477, -1.05408, -2.23526]),
        ("mobilenetv4-small", [-28.8232, -28.89406, -28.4837, -26.50735, -30.84631]),
        ("efficientnet-b0", [-0.22294, -0.23107, 0.1325, 0.38196, -0.4906]),
    ],
)
def test_trained_networks_give_timms_logits(name, timms):
    """Every 200th, as timm 1.0.32 gives them."""
    noise = np.sin(np.arange(3 * 224 * 224) ** 2 % 1009).reshape(1, 3, 224, 224).astype(np.float32)
    model = zoo.create(name)
    assert_close(ReferenceEngine(model)(noise)[0][0, ::200], np.array(timms), 1e-4)
    assert model.card.labels[1] == "goldfish"
