import numpy as np
import pytest

from netkiln.errors import DataError, ModelError
from netkiln.inspection import statistics
from netkiln.inspection.statistics import measure_statistics
from netkiln.model.graph import constant_of
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.caffe import conv, data, layer, noise, read, save
from support.caffe_torch import TorchCaffe

TEXT = (
    data(1, 3, 8, 10)
    + conv("a", "data")
    + layer("BN", "first", "a")
    + layer("ReLU", "relu", "first")
    + conv("b", "relu")
    + layer("Eltwise", "sum", "a b")
    + layer("BN", "second", "sum")
)
# Images differ in brightness, so the spread between them counts.
IMAGES = noise(10, 3, 8, 10) + 3 * noise(10, 1, 1, 1, seed=1)


@pytest.fixture
def oracle():
    oracle = TorchCaffe(TEXT)
    oracle(IMAGES)
    return oracle


@pytest.fixture
def snapshot(tmp_path, oracle):
    return read(save(tmp_path, TEXT, oracle.weights))


def measured(model, images):
    model = measure_statistics(model, open_samples(images, model))
    assert not model.missing
    return {node.name: [constant_of(value) for value in node.inputs[3:]] for node in model.graph}


def test_statistics_are_those_of_a_training_batch(oracle, snapshot):
    found = measured(snapshot, IMAGES)
    for name in ("first", "second"):
        assert_close(found[name], oracle.statistics[name], 1e-5)
    assert snapshot.missing == {"first": "statistics", "second": "statistics"}


def test_small_batches_still_count_the_spread_between_them(oracle, snapshot, monkeypatch):
    monkeypatch.setattr(statistics, "_BATCH_BYTES", 0)
    assert_close(measured(snapshot, IMAGES)["first"], oracle.statistics["first"], 1e-5)


def test_no_statistics_come_from_nothing_or_from_nan(snapshot):
    with pytest.raises(DataError, match="no images"):
        measure_statistics(snapshot, [])
    with pytest.raises(ModelError, match=r"layer first .* not finite"):
        measured(snapshot, np.full_like(IMAGES, 3e38))
