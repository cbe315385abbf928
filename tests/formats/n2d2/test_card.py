"""The Card against N2D2's transformations, done step by step with OpenCV."""

import warnings

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.errors import NetkilnWarning
from netkiln.tasks.preprocess import preprocess

from support import assert_close
from support.n2d2 import SMALL_NETWORK, sections, write_color_classes, write_ini

PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8), (96, 64))
BGR = PHOTO[..., ::-1]
RESCALE = "Type=RescaleTransformation | Width=16 | Height=16"
AFFINE = "Type=RangeAffineTransformation | FirstOperator=Minus | FirstValue=10 20 30"
AFFINE += " | SecondOperator=Divides | SecondValue=2 4 8"
RGB = "Type=ColorSpaceTransformation | ColorSpace=RGB"


def network_input(folder, steps, photo=PHOTO, size=16, channels=3, **others):
    """What the first cell gets, as height x width x channels."""
    steps = steps if isinstance(steps, dict) else {f"sp.Transformation{-at}": step for at, step in enumerate(steps)}
    cell, image = (
        f"Input=sp | Type=Dropout | NbOutputs={channels}",
        f"SizeX={size} | SizeY={size} | NbChannels={channels}",
    )
    model = netkiln.load(write_ini(folder, sections(sp=image, c=cell, **steps, **others)))
    tensor, _ = preprocess(photo, model.card.preprocessing, model.size)
    return netkiln.compile(model, engine="reference")(tensor)[0][0].transpose(1, 2, 0)


SMALL = cv2.resize(BGR, (16, 16)).astype(np.float32)
SHIFTED = (SMALL - (10, 20, 30)) / (2, 4, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([RESCALE], SMALL / 255),
        ([RESCALE, AFFINE], SHIFTED),
        ([RESCALE, AFFINE, RGB], SHIFTED[..., ::-1]),
        ([RESCALE, RGB, AFFINE], (SMALL[..., ::-1] - (10, 20, 30)) / (2, 4, 8)),
        ([RESCALE, f"{AFFINE} | ApplyTo=LearnOnly", "Type=FlipTransformation | RandomHorizontalFlip=1"], SMALL / 255),
        (
            {"sp.OnTheFlyTransformation": RGB, "sp.Transformation": RESCALE, "sp.Transformation-2": AFFINE},
            SHIFTED[..., ::-1],
        ),
        (
            [RESCALE, "Type=NormalizeTransformation | NormMin=-1 | NormMax=3", AFFINE],
            (cv2.normalize(SMALL, None, -1, 3, cv2.NORM_MINMAX) - (10, 20, 30)) / (2, 4, 8),
        ),
        (
            [RESCALE, "Type=NormalizeTransformation | PerChannel=1"],
            cv2.merge([cv2.normalize(plane, None, 0, 1, cv2.NORM_MINMAX) for plane in cv2.split(SMALL)]),
        ),
    ],
)
def test_values(tmp_path, steps, expected):
    assert_close(network_input(tmp_path, steps), expected, 1e-5)


@pytest.mark.filterwarnings("error")
def test_cover_then_the_middle(tmp_path):
    steps = [
        "Type=RescaleTransformation | Width=32 | Height=32 | KeepAspectRatio=1 | ResizeToFit=0",
        "Type=PadCropTransformation | Width=32 | Height=32",
        "Type=SliceExtractionTransformation | Width=16 | Height=16 | OffsetX=8 | OffsetY=8 | ApplyTo=NoLearn",
    ]
    assert_close(network_input(tmp_path, steps), cv2.resize(BGR, (48, 32))[8:24, 16:32] / 255, 1e-5)


@pytest.mark.filterwarnings("error")
def test_fit_and_pad(tmp_path):
    steps = [
        "Type=RescaleTransformation | Width=24 | Height=24 | KeepAspectRatio=1",
        "Type=PadCropTransformation | Width=24 | Height=24 | BorderType=ConstantBorder",
    ]
    expected = np.pad(cv2.resize(BGR, (24, 16)), ((4, 4), (0, 0), (0, 0))) / 255
    assert_close(network_input(tmp_path, steps, size=24), expected, 1e-5)


@pytest.mark.filterwarnings("error")
def test_mnist_digits_are_cut_without_scaling(tmp_path):
    digit = np.random.default_rng(0).integers(0, 256, (28, 28, 1), np.uint8)
    steps = ["Type=PadCropTransformation | Width=24 | Height=24"]
    actual = network_input(tmp_path, steps, digit, size=24, channels=1, database="Type=MNIST_IDX_Database")
    assert_close(actual, digit[2:26, 2:26] / 255, 1e-6)


@pytest.mark.parametrize(
    "step",
    [
        "Type=EqualizeTransformation",
        "Type=PadCropTransformation | Width=2 | Height=2 | AdditiveWH=1",
        "Type=ColorSpaceTransformation | ColorSpace=HSV",
        "Type=FlipTransformation | VerticalFlip=1",
        "Type=SliceExtractionTransformation | Width=8 | Height=8",
        "Type=RangeAffineTransformation | FirstOperator=Minus | FirstValue=[sp]_GlobalValue.mean",
    ],
)
def test_what_a_card_cannot_say_is_not_guessed(tmp_path, step):
    with pytest.warns(NetkilnWarning, match=r"(?s)\[sp.Transformation-2\].*give `channels"):
        model = netkiln.load(write_ini(tmp_path, SMALL_NETWORK, sections(**{"sp.Transformation-2": step})))
    assert model.card.preprocessing is None


@pytest.mark.filterwarnings("error")
def test_flags_are_asked_for_until_all_are_given(tmp_path):
    ini = write_ini(tmp_path, SMALL_NETWORK, sections(**{"sp.Transformation-2": "Type=EqualizeTransformation"}))
    with pytest.warns(NetkilnWarning, match="give `channels"):
        netkiln.load(ini, mean=0, std=255)
    model = netkiln.load(ini, mean=0, std=255, channels="bgr", resize="letterbox")
    assert (model.card.preprocessing.channels, model.card.preprocessing.resize) == ("bgr", "letterbox")


@pytest.mark.filterwarnings("error")
def test_stretch_then_the_middle(tmp_path):
    steps = ["Type=RescaleTransformation | Width=32 | Height=32", "Type=PadCropTransformation | Width=16 | Height=16"]
    assert_close(network_input(tmp_path, steps), cv2.resize(BGR, (32, 32))[8:24, 8:24] / 255, 1e-5)


FIT = "Type=RescaleTransformation | Width=24 | Height=24 | KeepAspectRatio=1"
PAD = "Type=PadCropTransformation | Width=24 | Height=24"


@pytest.mark.filterwarnings("error")
def test_padding_after_a_range_affine_is_in_its_units(tmp_path):
    steps = [FIT, "Type=RangeAffineTransformation | FirstOperator=Minus | FirstValue=100"]
    expected = np.pad(cv2.resize(BGR, (24, 16)) - 100.0, ((4, 4), (0, 0), (0, 0)))
    assert_close(network_input(tmp_path, [*steps, f"{PAD} | BorderType=ConstantBorder"], size=24), expected, 1e-5)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ({"sp.Transformation": FIT, "sp.Transformation-2": PAD}, "pads with a MinusOneReflectBorder"),
        ({"sp.Transformation": PAD}, "cuts or pads unscaled pixels"),
        ({"sp.Transformation": RESCALE}, "gets images of 16x16"),
        ({"sp.Transformation": "Type=NormalizeTransformation", "sp.Transformation-2": FIT}, "after a Normalize"),
        ({"sp.ChannelsTransformation": AFFINE}, "a channel of its own"),
    ],
)
def test_no_other_picture_stands_in_for_n2d2s(tmp_path, steps, cause):
    text = sections(sp="SizeX=24 | SizeY=24 | NbChannels=3", c="Input=sp | Type=Dropout | NbOutputs=3", **steps)
    with pytest.warns(NetkilnWarning, match=cause):
        assert netkiln.load(write_ini(tmp_path, text)).card.preprocessing is None


def test_signed_mapping(tmp_path):
    text = SMALL_NETWORK.replace("BatchSize=8", "ConfigSection=signed")
    preprocessing = netkiln.load(write_ini(tmp_path, text, "[signed]\nDataSignedMapping=1")).card.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((128,), (128,))


def test_weights_keep_the_preprocessing_that_they_were_saved_with(tmp_path, cli):
    cli("convert", write_ini(tmp_path, SMALL_NETWORK), "--random-weights", "--std", 64, "-o", tmp_path / "out/a.ini")
    with pytest.warns(NetkilnWarning, match="netkiln-card.json is followed"):
        assert netkiln.load(tmp_path / "out/a.ini").card.preprocessing.std == (64,)


def test_labels_come_from_the_database_and_its_absence_is_no_fault(tmp_path):
    path = write_ini(tmp_path, SMALL_NETWORK, sections(database="Type=DIR_Database | DataPath=photos | Learn=1"))
    with warnings.catch_warnings(action="error"):
        assert netkiln.load(path).card.labels == ()
    write_color_classes(tmp_path / "photos", count=1)
    card = netkiln.load(path).card
    assert (card.task, card.labels) == ("classify", ("blue", "green", "red"))
