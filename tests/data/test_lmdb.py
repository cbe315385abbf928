import pickle

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.data.datasets import open_dataset
from netkiln.data.datasets.caffe_lmdb import first_shape
from netkiln.errors import DataError
from netkiln.quantizing.calibration import calibration_samples

from support.caffe import datum, field, write_lmdb
from support.onnx_text import onnx_model
from support.toys import noise, save

BGR = noise(0, 6, 6)[:4]
PLANES = np.ascontiguousarray(BGR.transpose(2, 0, 1))


def test_raw_float_and_encoded_records_give_the_same_photo(tmp_path):
    encoded = field(4, cv2.imencode(".png", BGR)[1].tobytes()) + field(5, 0) + field(7, 1)
    write_lmdb(tmp_path / "pets_train_lmdb", [datum(PLANES, 2), datum(PLANES.astype(float), 1)])
    write_lmdb(tmp_path / "pets_val_lmdb", [encoded])
    assert len(open_dataset(tmp_path / "pets_train_lmdb/data.mdb").classes) == 3
    save(tmp_path / "labels.txt", "cat\ndog\nfish")
    dataset = open_dataset(tmp_path)
    assert dataset.classes.names == ("cat", "dog", "fish")
    for sample, wanted in zip(dataset.samples, [("train", 2), ("train", 1), ("val", 0)], strict=True):
        rgb, truth = pickle.loads(pickle.dumps(sample)).read()
        assert np.array_equal(rgb, BGR[..., ::-1]) and (sample.split, truth.label) == wanted


def test_calibration_gets_the_stored_floats(tmp_path):
    planes = np.random.default_rng(0).normal(0, 400, (3, 4, 6)).astype(np.float32)
    write_lmdb(tmp_path / "train", [datum(planes.astype(float), 1)])
    model = netkiln.load(onnx_model((1, 3, 4, 6), "y = Relu(x)"), preprocess="raw", channels="bgr", white_level="keep")
    (sample,) = calibration_samples(model, None, open_dataset(tmp_path / "train"))
    np.testing.assert_allclose(sample.inputs[0][0], planes)


def test_an_encoded_grey_record_has_one_channel_and_can_be_a_mask(tmp_path):
    mask = np.array([[0, 1, 2, 2, 0, 0]] * 4, np.uint8)
    write_lmdb(tmp_path / "data", [datum(PLANES)])
    write_lmdb(tmp_path / "labels", [field(4, cv2.imencode(".png", mask)[1].tobytes()) + field(7, 1)])
    assert first_shape(tmp_path / "labels") == (1, 4, 6)
    assert np.array_equal(open_dataset(tmp_path).samples[0].read()[1].mask, mask)


def test_masks_are_in_a_second_database(tmp_path):
    mask = np.array([[0, 1, 2, 255, 0, 0]] * 4)
    write_lmdb(tmp_path / "data", [datum(PLANES)] * 3)
    write_lmdb(tmp_path / "labels", [datum(one[None].astype(float)) for one in (mask, mask.T, mask.clip(0.5, 1))])
    dataset = open_dataset(tmp_path)
    good, turned, blurred = (sample.read()[1] for sample in dataset.samples)
    assert len(dataset.classes) == 3 and good.mask[0].tolist() == [0, 1, 2, -1, 0, 0]
    assert "record 1 (00000001) is 4x6x1" in str(*turned.findings) and "no class: 0.5" in str(*blurred.findings)
    assert "has no label" in str(*open_dataset(tmp_path / "data").samples[0].read()[1].findings)
    write_lmdb(tmp_path / "data", [datum(PLANES)] * 4)
    with pytest.raises(DataError, match=r"4 images, and .* 3 masks"):
        open_dataset(tmp_path)


def test_faults_name_their_record_or_database(tmp_path):
    records = [b"\xff\xff", datum(PLANES, 0)[:6] + field(4, b"abc"), datum(np.zeros((5, 90, 90), np.uint8), 0)]
    file = write_lmdb(tmp_path / "db", records) / "data.mdb"
    problems = [str(*sample.read()[1].findings) for sample in open_dataset(file).samples]
    for problem, words in zip(problems, ("not one of Caffe's", "3 values for an image", "5 channels"), strict=True):
        assert words in problem
    for content, words in ((file.read_bytes()[:-8192], "is truncated"), (bytes(9000), "cannot be read as LMDB")):
        file.write_bytes(content)
        with pytest.raises(DataError, match=words):
            open_dataset(file)
