"""Pairs of images, and photos with depth: reading, auditing and scoring them."""

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.auditing.views import data_page, print_audit
from netkiln.data.datasets import open_dataset
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import DataError, UsageError
from netkiln.evaluation.views import eval_page, print_evaluation
from netkiln.model import Card, DepthOutput, Preprocessing

from support.heads import fixed_model
from support.onnx_text import onnx_model
from support.pictures import network, scene, whole_pass
from support.toys import save

DEPTH = np.random.default_rng(0).uniform(1, 9, (16, 24)).astype(np.float32)


def write(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array) if path.suffix == ".npy" else cv2.imwrite(str(path), array)


def pairs(root, given, true, scale=1, count=2):
    for number in range(count):
        save(root / given.format(number), scene(number, 24, 16))
        save(root / true.format(number), scene(number, 24 * scale + scale - 1, 16 * scale))
    return root


@pytest.mark.parametrize(
    ("given", "true", "scale", "split"),
    [
        ("LR/{}.png", "HR/{}.png", 2, "all"),
        ("DIV2K_valid_LR_bicubic/X3/080{}x3.png", "DIV2K_valid_HR/080{}.png", 3, "val"),
        ("test/noisy/a {}.JPG", "test/Clean/a {}.png", 1, "test"),
        ("input/images/{}.png", "target/images/{}.bmp", 1, "all"),
        ("LR/low_{}.png", "GT/low_{}.png", 4, "all"),
        ("image_SRF_2/img_00{}_SRF_2_LR.png", "image_SRF_2/img_00{}_SRF_2_HR.png", 2, "all"),
        ("Data/0{0}/0{0}_NOISY_SRGB_010.PNG", "Data/0{0}/0{0}_GT_SRGB_010.PNG", 1, "all"),
        ("images/{}.jpg", "alpha/{}.png", 1, "all"),
    ],
)
@pytest.mark.parametrize("task", [None, "image"])
def test_pairs_are_found_under_their_usual_names(tmp_path, given, true, scale, split, task):
    dataset = open_dataset(pairs(tmp_path, given, true, scale), task=task)
    assert (dataset.task, dataset.splits, dataset.findings) == ("image", (split,), ())
    for number, sample in enumerate(dataset.samples):
        _, truth = sample.read()
        assert (sample.path, truth.scale) == (tmp_path / given.format(number), scale)
        np.testing.assert_array_equal(truth.image, scene(number, 25 * scale - 1, 16 * scale))
    assert number == 1


def test_of_several_scales_one_is_chosen_by_its_folder(tmp_path):
    for scale in (2, 4):
        pairs(tmp_path, f"DIV2K_valid_LR_bicubic/X{scale}/{{}}x{scale}.png", "DIV2K_valid_HR/{}.png", 4)
    save(tmp_path / "DIV2K_train_HR" / "7.png", scene(0, 8, 8))
    with pytest.raises(DataError, match=r"(?s)several kinds of input.*Give the folder of one kind, such as .*X2"):
        open_dataset(tmp_path, task="image")
    dataset = open_dataset(tmp_path / "DIV2K_valid_LR_bicubic" / "X4", "val", "image")
    assert ([sample.path.name for sample in dataset.samples], dataset.findings) == (["0x4.png", "1x4.png"], ())


@pytest.mark.parametrize(
    ("given", "inputs", "true"),
    [
        ("rgb", "{}.png", "depth/{}.png"),
        ("rgb/val", "{}.png", "depth/val/{}.png"),
        ("x4/LR", "{}.png", "HR/{}.png"),
        ("noisy", "street/{}.png", "clean/street/{}.png"),
        ("LR/X2", "clip/{}.png", "HR/clip/{}.png"),
    ],
)
def test_a_folder_of_inputs_finds_its_targets_beside_it(tmp_path, given, inputs, true):
    dataset = open_dataset(pairs(tmp_path, f"{given}/{inputs}", true) / given)
    assert (dataset.task, len(dataset.samples)) == ("depth" if "depth" in true else "image", 2)


@pytest.mark.parametrize(
    ("given", "other"),
    [
        ("pets/photos", "depth-study"),
        ("low-cost-camera/photos", "clean-room"),
        ("photos", "photos_clean"),
        ("photos/train", "photos_clean/train"),
    ],
)
def test_class_folders_take_no_labels_from_their_neighbours(tmp_path, given, other):
    for name in ("cat", "dog"):
        pairs(tmp_path, f"{given}/{name}/{{}}.png", f"{other}/{name}/{{}}.png")
    assert open_dataset(tmp_path / given).classes.names == ("cat", "dog")


@pytest.mark.parametrize("given", ["photos", "noisy"])
def test_unlabelled_photos_take_no_labels_from_another_project(tmp_path, given):
    pairs(tmp_path, f"pets/{given}/{{}}.png", "clean-room/{}.png")
    with pytest.raises(DataError, match="not a labelled data set"):
        open_dataset(tmp_path / "pets" / given)


def test_classes_named_like_sides_stay_classes_for_a_classifier(tmp_path):
    assert open_dataset(pairs(tmp_path, "blurry/{}.png", "sharp/{}.png"), task="classify").classes.names == (
        "blurry",
        "sharp",
    )


@pytest.mark.parametrize(
    "names", [["rain/a", "hazy/b", "clear/c"], [*(f"cat/{number}" for number in range(6)), "dog/1", "dog/clean_1"]]
)
def test_classes_whose_files_do_not_pair_stay_classes(tmp_path, names):
    for name in names:
        save(tmp_path / f"{name}.png", scene(0, 8, 8))
    assert open_dataset(tmp_path).task == "classify"


def test_folders_of_other_names_get_advice(tmp_path):
    with pytest.raises(DataError, match="LR/ and HR/"):
        open_dataset(pairs(tmp_path, "before/{}.png", "after/{}.png"), task="image")


def test_the_audit_names_each_fault(tmp_path, capsys):
    pairs(tmp_path, "LR/{}.png", "HR/{}.png", 2, count=5)
    (tmp_path / "HR/1.png").unlink()
    (tmp_path / "HR/2.png").write_bytes(b"?")
    save(tmp_path / "HR/3.png", scene(0, 48, 30))
    audit = netkiln.audit(tmp_path)
    assert [(finding.file.name, finding.kind) for finding in audit.findings] == [
        ("1.png", "missing"),
        ("2.png", "unreadable"),
        ("3.png", "size"),
    ]
    print_audit(audit)
    assert "pairs of images, 4 images (all 4)\n" in capsys.readouterr().out
    assert "Classes" not in data_page(audit).figures


@pytest.mark.parametrize(("name", "scale", "cut"), [("enlarger", 3, 0), ("unpadded", 1, 2)])
def test_the_psnr_is_opencvs(tmp_path, name, scale, cut):
    result = netkiln.evaluate(ReferenceEngine(network(name)), pairs(tmp_path, "LR/{}.png", "HR/{}.png", scale))
    expected = []
    for number in range(2):
        made = np.rint(whole_pass(name, scene(number, 24, 16))).astype(np.uint8)
        true = scene(number, 25 * scale - 1, 16 * scale)[cut:, cut:][: made.shape[0], : made.shape[1]].copy()
        inner = np.s_[scale:-scale, scale:-scale] if scale > 1 else np.s_[:]
        lumas = (cv2.cvtColor(np.float32(side), cv2.COLOR_RGB2GRAY)[inner] * 219 / 255 for side in (made, true))
        expected.append((cv2.PSNR(made, true), cv2.PSNR(*lumas), cv2.absdiff(made, true).mean()))
    np.testing.assert_allclose(list(result.metrics.values()), np.mean(expected, axis=0), atol=0.01)
    assert result.confusion is None and eval_page(result).verdict.startswith("PSNR")


def test_the_search_finds_the_scale_that_an_image_is_read_back_with(tmp_path):
    pairs(tmp_path, "noisy/{}.png", "clean/{}.png")
    model = netkiln.load(onnx_model((1, 1, 16, 24), "y = Tanh(x)"), task="image")
    result = netkiln.evaluate(model, tmp_path, find_preprocessing=True, engine="reference")
    assert "--mean 127.5 --std 127.5" in result.preprocessing and result.metrics["psnr"] > 30


def test_pairs_for_another_scale_are_refused(tmp_path):
    with pytest.raises(DataError, match="2 times the size of their inputs, and net makes them 3 times"):
        netkiln.evaluate(ReferenceEngine(network("enlarger")), pairs(tmp_path, "LR/{}.png", "HR/{}.png", 2))


def depth_set(root, truths, given="rgb/{}.jpg", true="depth/{}.png"):
    for number, truth in enumerate(truths):
        save(root / given.format(number), scene(number, 24, 16))
        write(root / true.format(number), truth)
    return root


def scored(output, data, **meaning):
    card = Card(task="depth", depth=DepthOutput(**meaning), preprocessing=Preprocessing())
    return netkiln.evaluate(ReferenceEngine(fixed_model([np.float32(output[None])], card)), data)


@pytest.mark.parametrize(
    ("given", "true", "dtype", "scale"),
    [
        ("rgb/{}.jpg", "depth/{}.png", np.uint16, 1000),
        ("kitchen/rgb_0{}.jpg", "kitchen/sync_depth_0{}.png", np.uint16, 5000),
        ("{}.png", "{}_depth.npy", np.float64, None),
        ("input/{}.png", "gt/{}.tif", np.float32, None),
    ],
)
def test_metric_depth_is_scored_where_it_was_measured(tmp_path, given, true, dtype, scale):
    stored, factors = (DEPTH * (scale or 1)).astype(dtype), np.repeat([1.1, 1.5], 12)
    stored[:2], stored[2] = 0, 65535 if scale else np.nan
    result = scored(DEPTH * factors, depth_set(tmp_path, [stored], given, true), kind="metric", truth_scale=scale)
    rmse = np.sqrt(np.mean((DEPTH * (factors - 1))[3:] ** 2))
    assert result.metrics == pytest.approx({"abs_rel": 0.3, "rmse": rmse, "delta1": 0.5}, abs=1e-3)
    # The page draws it beside the stored depth.
    assert result.worst[0].answer.depth == pytest.approx(DEPTH * factors * (scale or 1), 1e-3)


@pytest.mark.parametrize(("kind", "output"), [("inverse", 7 / DEPTH + 2), ("relative", DEPTH / 3 - 1)])
def test_relative_depth_is_aligned_and_the_worst_image_comes_first(tmp_path, capsys, kind, output):
    result = scored(output, depth_set(tmp_path, [np.uint16(1000 * DEPTH), np.uint16(1000 * DEPTH[::-1])]), kind=kind)
    assert [image.sample.short_name for image in result.worst] == ["1.jpg", "0.jpg"]
    assert result.worst[1].score < 1e-3 < 0.3 < result.worst[0].score
    assert scored(-output, tmp_path, kind=kind).worst[1].score > 0.3
    print_evaluation(result)
    assert "AbsRel" in capsys.readouterr().out and eval_page(result).verdict.startswith("AbsRel")


@pytest.mark.parametrize(("meaning", "advice"), [({}, "kind: inverse"), ({"kind": "metric"}, "truth_scale: 1000")])
def test_the_meaning_and_the_unit_of_depth_are_not_guessed(tmp_path, meaning, advice):
    with pytest.raises(UsageError, match=advice):
        scored(DEPTH, depth_set(tmp_path, [np.uint16(DEPTH)]), **meaning)


def test_the_audit_names_each_fault_of_depth(tmp_path):
    truths = [np.uint16(DEPTH), np.uint8(DEPTH), np.uint16(DEPTH[1:]), np.uint16(DEPTH * 0)]
    found = netkiln.audit(depth_set(tmp_path, truths)).findings
    assert [finding.kind for finding in found] == ["unreadable", "size", "missing"]
    assert "picture of depth" in found[0].problem


@pytest.mark.parametrize(("start", "path"), [("", "photos"), ("photos", "."), ("photos/red", "..")])
def test_class_folders_open_by_a_relative_path_whose_name_could_be_a_side(tmp_path, monkeypatch, start, path):
    pairs(tmp_path / "set", "photos/red/a{}.png", "photos/blue/b{}.png")
    monkeypatch.chdir(tmp_path / "set" / start)
    dataset = open_dataset(path)
    assert (dataset.task, len(dataset.samples)) == ("classify", 4)


def test_the_current_folder_is_known_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(pairs(tmp_path / "set", "LR/{}.png", "HR/{}.png", 2) / "LR")
    assert open_dataset(".").task == "image"
