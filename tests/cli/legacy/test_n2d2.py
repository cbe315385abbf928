import gzip
import re

import numpy as np
import pytest

import netkiln

from support import shared
from support.compiling import run
from support.n2d2 import (
    COLORS,
    SMALL_NETWORK,
    sections,
    write_cifar,
    write_color_classes,
    write_gtsrb,
    write_idx,
    write_ini,
    write_numbers,
)

REPORTED = (
    "n2d2 MobileNet_v1_batchnorm.ini -seed 1 -test -w /dev/null -export DNeuro_V2 -fuse -nbbits 8 -calib -1"
    " -act-clipping-mode KL-Divergence -db-export 10 -export-parameters DNeuro1.ini"
)
EXPORTING = REPORTED.replace("/dev/null", "weights").replace("DNeuro_V2", "C")
DATABASE = sections(database="Type=DIR_Database | DataPath=photos | Learn=0.4 | Validation=0.3")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small(folder):
    write_color_classes(folder / "photos", count=20)
    return write_ini(folder, DATABASE, SMALL_NETWORK, name="MobileNet_v1_batchnorm.ini").name


def assert_both_messages(outcome):
    assert outcome.code == 2
    assert "untrained, because -w /dev/null loads nothing" in outcome.err
    assert "DNeuro is a closed FPGA format" in outcome.err and "-export C is the way" in outcome.err


@pytest.mark.slow
def test_the_reported_line_says_both_things_and_learning_cures_the_first(small, folder, cli):
    assert_both_messages(cli(*REPORTED.split()))
    assert not list(folder.glob("export_*"))

    learned = cli("n2d2", small, "-learn", 236, "-log", 100)
    assert f"+ netkiln train {small} --steps 30 " in learned.err
    assert "Final recognition rate: 100.00%" in learned.out
    for name in ("weights", "weights_validation"):
        assert len((folder / name / "conv1_weights.syntxt").read_text().split()) == 8 * 9

    exported = cli(*EXPORTING.split())
    assert exported.code == 0, exported.err
    assert "--precision int8" in exported.err and "--calibration kl" in exported.err
    assert "10 of 10 right" in run("make", "-s", "test", cwd=folder / "export_C_int8").stdout

    assert cli("n2d2", small, "-export", "ONNX", "-nbbits", -32).code == 0
    engine = netkiln.compile(netkiln.load(next(folder.glob("export_ONNX_float32/*.onnx"))), engine="reference")
    assert [engine.predict(f"photos/{name}/00.png").classes[0].label for name in COLORS] == list(COLORS)


@pytest.mark.slow
def test_cifar_10_is_learned_and_tested(folder, cli):
    root, images = folder / "cifar-10-batches-bin", [np.full((32, 32, 3), c, np.uint8) for c in COLORS.values()]
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        write_cifar(root / f"{name}.bin", [(images[label], label) for label in (2, 0, 1)])
    (root / "batches.meta.txt").write_text("\n".join(COLORS) + "\n\n")
    path = write_ini(folder, sections(database="Type=CIFAR10_Database | Validation=0.2"), SMALL_NETWORK)
    outcome = cli("n2d2", path, "-learn", 160)
    assert "Final recognition rate: 100.00%" in outcome.out, outcome.err
    assert netkiln.load(path).card.labels == ("red", "blue", "green")


@pytest.mark.slow
def test_a_network_with_qat_keys_learns_gtsrb_and_is_exported_with_their_bits(folder, cli):
    write_gtsrb(folder / "GTSRB", count=10)
    network = SMALL_NETWORK.replace("ActivationFunction=Rectifier", "ActivationFunction=Linear\n    QAct=SAT")
    keys = "QWeight=SAT\nQWeight.Range=31\nQAct.Range=15\nQAct.Alpha=2"
    path = write_ini(folder, sections(database="Type=GTSRB_DIR_Database | Validation=0.2"), network, keys)
    outcome = cli("n2d2", path, "-learn", 240, "-export", "ONNX")
    assert outcome.code == 0 and "Final recognition rate: 100.00%" in outcome.out, outcome.err
    assert "--weight-bits 5" in outcome.err and (folder / "weights/conv1_QAct_SAT_Alpha.syntxt").read_text() == "2\n"
    start = netkiln.load(path, weights="/dev/null").graph.initializers["conv1.weights"].const_value.numpy()
    learned = netkiln.load(path).graph.initializers["conv1.weights"].const_value.numpy()
    # The gradient has come through the rounding, and netkiln's own weights are not rounded as N2D2's are.
    assert np.abs(learned - start).max() > 1e-3 and len(np.unique(learned)) > 32


@pytest.mark.slow
def test_other_data_replaces_a_database_that_netkiln_lacks_and_resizes_the_head(folder, cli):
    write_color_classes(folder / "photos")
    network = SMALL_NETWORK.replace("NbOutputs=3", "NbOutputs=43")
    path = write_ini(folder, sections(database="Type=KITTI_Database"), network)
    assert re.search(r"(?s)is a KITTI_Database.*--data", cli("n2d2", path, "-learn-epoch", 1).err)
    outcome = cli("n2d2", path, "-learn-epoch", 8, "--data", "photos")
    assert outcome.code == 0, outcome.err
    assert "[fc] gets 3 outputs" in outcome.err and "Final recognition rate: 100.00%" in outcome.out


def test_n2d2s_own_weights_are_not_replaced(small, folder, cli):
    write_numbers(folder / "weights_validation", fc_biases=[1, 2, 3])
    outcome = cli("n2d2", small, "-learn", 100)
    assert outcome.code == 2 and "netkiln did not write it" in outcome.err
    assert not (folder / "runs").exists()


@pytest.mark.slow
def test_nan_in_the_starting_weights_is_named(small, folder, cli):
    assert cli("n2d2", small, "-learn", 8).code == 0
    write_numbers(folder / "weights", fc_biases=[0, np.nan, 0])
    outcome = cli("n2d2", small, "-learn", 8, "-w", "weights")
    assert outcome.code == 2 and "NaN" in outcome.err and "fc" in outcome.err, outcome.err


@pytest.mark.slow
def test_an_edited_ini_applies_on_resuming_and_is_named(small, folder, cli):
    assert cli("n2d2", small, "-learn", 16).code == 0
    (folder / small).write_text((folder / small).read_text().replace("BatchSize=8", "BatchSize=4"))
    outcome = cli("n2d2", small, "-learn", 32, "--resume")
    assert "8 steps, batch 4," in outcome.err and "batch from 8 to 4" in outcome.err
    assert not list(folder.glob("*.old1"))
    write_numbers(folder / "weights", fc_biases=[1, 2, 3])
    assert cli("n2d2", small, "-learn", 36, "--resume").code == 0
    assert [path.name for path in folder.glob("*.old1")] == ["weights.old1"]


@pytest.mark.slow
def test_another_run_does_not_replace_the_weights_of_the_first(small, folder, cli):
    assert cli("n2d2", small, "-learn", 16).code == 0
    first = (folder / "weights/conv1_weights.syntxt").read_bytes()
    refused = cli("n2d2", small, "-learn", 8)
    assert refused.code == 2 and "add -w weights" in refused.err
    assert cli("n2d2", small, "-learn", 8, "-w", "weights").code == 0
    assert (folder / "weights.old1/conv1_weights.syntxt").read_bytes() == first
    assert (folder / "weights/conv1_weights.syntxt").read_bytes() != first


def test_without_a_flag_it_gives_the_counts(small, cli):
    assert f"{4 * 25 + 3 + 3} neurons" in cli("n2d2", small).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-test", "untrained, because there is no weights folder"),
        ("-learn 10 -export CPP_TensorRT", "Use -export ONNX"),
        ("-learn 10 -export C -nbbits 16", "-nbbits 16 cannot be honoured"),
        ("-export C -act-clipping-mode Best", "It is one of None, MSE"),
        ("-learn-stdp 100", "Spiking networks"),
    ],
)
def test_refusals_come_before_any_work(small, folder, cli, flags, message):
    outcome = cli("n2d2", small, *flags.split())
    assert outcome.code == 2 and message in outcome.err
    assert not (folder / "runs").exists()


def test_the_reported_line_on_n2d2s_own_file(folder, cli):
    (folder / "MobileNet_v1_batchnorm.ini").write_bytes(
        shared("formats", "n2d2", "MobileNet_v1_batchnorm.ini").read_bytes()
    )
    assert_both_messages(cli(*REPORTED.split()))


@pytest.mark.slow
def test_mnist_trains_to_97_percent_and_keeps_it_as_int8_c(folder, monkeypatch, cli):
    images, labels = (
        np.frombuffer(
            gzip.decompress(shared("data", "mnist", f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=at
        )
        for name, at in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for prefix, part in (("train", slice(8000)), ("t10k", slice(8000, None))):
        write_idx(folder / "mnist", prefix, images.reshape(-1, 28, 28)[part], labels[part])
    monkeypatch.setenv("N2D2_DATA", str(folder))
    path = shared("formats", "n2d2", "mnist24_16c4s2_24c5s2_150_10.ini")
    outcome = cli("n2d2", path, "-seed", 1, "-learn", 80_000, "-export", "C", "-db-export", 2000)
    rate = float(re.search(r"Final recognition rate: ([\d.]+)%", outcome.out)[1])
    right = int(re.search(r"(\d+) of 2000 right", run("make", "-s", "test", cwd=folder / "export_C_int8").stdout)[1])
    assert rate >= 97 and right / 20 >= rate - 0.5


@pytest.mark.slow
def test_the_advice_on_preprocessing_is_flags_that_it_takes(folder, cli):
    write_color_classes(folder / "photos", count=4)
    step = sections(**{"sp.Transformation-2": "Type=EqualizeTransformation"})
    ini = write_ini(folder, DATABASE, SMALL_NETWORK, step).name
    assert "give --channels, --mean, --std and --resize." in cli("n2d2", ini).err
    learned = cli(*f"n2d2 {ini} -learn 8 --channels rgb --mean 0 --std 255 --resize stretch".split())
    assert learned.code == 0 and "Final recognition rate" in learned.out, learned.err
