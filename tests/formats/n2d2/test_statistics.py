"""StimuliData sections, against numpy on the database's own files."""

import shutil

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.errors import NetkilnWarning
from netkiln.tasks.preprocess import preprocess

from support import assert_close
from support.n2d2 import sections, write_color_classes, write_idx, write_ini

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")

DIGITS = np.random.default_rng(0).integers(0, 200, (12, 28, 28), np.uint8)
LEARN, TEST = DIGITS[:8] // 2, DIGITS[8:]
STANDARDIZE = """Type=RangeAffineTransformation | FirstOperator=Minus | SecondOperator=Divides
FirstValue=[sp.StimuliData-raw]_GlobalValue.mean | SecondValue=[sp.StimuliData-raw]_GlobalValue.stdDev"""
CUT = "Type=PadCropTransformation | Width=24 | Height=24"


def digit_network(folder, apply_to="LearnOnly", above=None, size=28):
    for prefix, images in (("train", LEARN), ("t10k", TEST)):
        write_idx(folder / "mnist", prefix, images, np.arange(len(images), dtype=np.uint8))
    steps = {"sp.Transformation-1": above} if above else {}
    steps |= {"sp.StimuliData-raw": f"ApplyTo={apply_to}", "sp.Transformation-2": STANDARDIZE}
    cells = sections(
        c="Input=sp | Type=Dropout | NbOutputs=1", fc="Input=c | Type=Fc | NbOutputs=10 | ActivationFunction=Linear"
    )
    start = sections(database="Type=MNIST_IDX_Database | DataPath=mnist", sp=f"SizeX={size} | SizeY={size}", **steps)
    return write_ini(folder, start, cells)


def first_input(path, photo, **options):
    model = netkiln.load(path, outputs=["c"], **options)
    return netkiln.compile(model, engine="reference")(preprocess(photo, model.card.preprocessing, model.size)[0])[0][0]


@pytest.mark.parametrize(("apply_to", "images"), [("LearnOnly", LEARN), ("All", np.concatenate([LEARN, TEST]))])
def test_raw_statistics_are_those_of_the_named_sets(tmp_path, apply_to, images):
    actual = first_input(digit_network(tmp_path, apply_to), TEST[0])
    assert_close(actual[0], (TEST[0] - images.mean()) / images.std(), 1e-5)


def test_transformed_bytes_are_measured_from_0_to_1(tmp_path):
    measured = LEARN[:, 2:26, 2:26] / 255
    actual = first_input(digit_network(tmp_path, above=CUT, size=24), TEST[0])
    assert_close(actual[0], (TEST[0, 2:26, 2:26] - measured.mean()) / measured.std(), 1e-5)


def test_statistics_after_a_normalize_outlive_the_data(tmp_path, cli):
    path = digit_network(tmp_path, above="Type=NormalizeTransformation")
    measured = np.array([cv2.normalize(digit.astype(float), None, 0, 1, cv2.NORM_MINMAX) for digit in LEARN])
    assert cli("convert", path, "--random-weights", "-o", tmp_path / "out/net.ini").code == 0
    shutil.rmtree(tmp_path / "mnist")
    expected = (measured[0] - measured.mean()) / measured.std()
    assert_close(first_input(tmp_path / "out/net.ini", LEARN[0], weights="/dev/null")[0], expected, 1e-5)


def test_saved_weights_need_no_data_and_nothing_is_guessed_without_either(tmp_path, cli):
    path = digit_network(tmp_path)
    assert cli("convert", path, "--random-weights", "-o", tmp_path / "out/net.ini").code == 0
    shutil.rmtree(tmp_path / "mnist")
    kept = netkiln.load(path, tmp_path / "out/net_weights").card.preprocessing
    assert (*kept.mean, *kept.std) == pytest.approx((LEARN.mean(), LEARN.std()))
    with pytest.warns(NetkilnWarning, match=r"(?s)_GlobalValue.mean.*mnist, which is not found"):
        assert netkiln.load(path).card.preprocessing is None


def test_a_window_is_cut_from_images_of_the_databases_size(tmp_path):
    photo = cv2.imread(str(write_color_classes(tmp_path / "photos", 2, (30, 40)) / "red/00.png"))
    text = sections(
        database="Type=DIR_Database | DataPath=photos | Learn=1",
        sp="SizeX=24 | SizeY=24 | NbChannels=3",
        c="Input=sp | Type=Dropout | NbOutputs=3",
        **{"sp.Transformation": CUT},
    )
    actual = first_input(write_ini(tmp_path, text), photo[..., ::-1])
    assert_close(actual.transpose(1, 2, 0), photo[3:27, 8:32] / 255, 1e-6)
