"""The wheel, used as a Python programmer would."""

import importlib
import json
import multiprocessing
import pickle
import re
import subprocess
import sys
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from packaging.utils import parse_wheel_filename
from PIL import ExifTags, Image, ImageOps

import netkiln
from netkiln.errors import OutputError, UsageError
from netkiln.packaging import wheel
from netkiln.packaging.wheel.selftest import selftest_files

from support import assert_close, require, toys
from support.compiling import run
from support.every_task import KINDS, network_for
from support.onnx_text import onnx_model
from support.packages import PERSON, PERSON_SCORE, drawing, run_bare, skier, yolo_fastest
from support.small_networks import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]

FIND_THE_SKIER = """
import importlib.util, json, shutil, numpy, finder
assert not importlib.util.find_spec("netkiln") and not shutil.which("cc")
print(json.dumps([(box.label, box.score, box.xyxy) for box in finder.predict(numpy.load("skier.npy")).boxes]))
"""


def wheel_in(folder):
    (path,) = folder.glob("*.whl")
    return path


def imported(model, folder, name, **options):
    assert netkiln.build(model, folder, package="wheel", name=name, **{"target": "portable"} | options).passed
    with zipfile.ZipFile(wheel_in(folder)) as archive, pytest.MonkeyPatch.context() as patch:
        archive.extractall(folder / "site")
        patch.syspath_prepend(folder / "site")
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return imported(toys.color_segmenter(), tmp_path_factory.mktemp("painter"), "wheel_painter")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """Its answer is an image, which shows what it saw."""
    folder = tmp_path_factory.mktemp("reader")
    return imported(network_for("image", folder), folder, "wheel_reader")


def test_it_installs_with_pip_and_finds_the_skier_with_numpy_alone(tmp_path):
    report = netkiln.build(yolo_fastest(), tmp_path / "out", package="wheel", name="finder")
    assert report.passed and report.package_check.passed and report.target in ("x86-64", "arm64")

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "clean")
    python = tmp_path / "clean" / "bin" / "python"
    (site,) = (tmp_path / "clean").glob("lib/*/site-packages")
    numpy = distribution("numpy")
    for name in {path.parts[0] for path in numpy.files} - {".."}:
        (site / name).symlink_to(numpy.locate_file(name))
    run_bare(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", report.command[-1], cwd=tmp_path)

    np.save(tmp_path / "skier.npy", skier())
    (label, score, xyxy), *others = json.loads(run_bare(python, "-c", FIND_THE_SKIER, cwd=tmp_path))
    assert (label, score) == ("person", pytest.approx(PERSON_SCORE, abs=0.005))
    assert xyxy == pytest.approx(PERSON, abs=2) and "skis" in [box[0] for box in others]
    assert "PASSED" in run_bare(python, tmp_path / "out" / "selftest.py", cwd=tmp_path)


def assert_alike(found, expected):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif hasattr(expected, "__dataclass_fields__"):
        names = ("task", "outputs") if getattr(expected, "outputs", ()) else vars(expected)
        for name in ("mask" if name == "cutout" else name for name in names):
            assert_alike(getattr(found, name), getattr(expected, name))
    elif isinstance(expected, np.ndarray):
        assert (found.dtype.kind, found.shape) == (expected.dtype.kind, expected.shape)
        np.testing.assert_allclose(found, expected, atol=1 if expected.ndim == 3 and found.dtype == np.uint8 else 2e-3)
    else:
        assert found == (pytest.approx(expected, abs=2e-3) if isinstance(expected, float) else expected)
        assert type(found) is type(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_answers_as_netkiln_does(kind, tmp_path):
    model = network_for(kind, tmp_path)
    package, photo = imported(model, tmp_path / "out", f"net_{kind}"), toys.noise(3, *model.size)
    expected = netkiln.compile(model, engine="reference").predict(photo)
    assert expected.task != "detect" or expected.boxes
    assert_alike(package.predict(photo), expected)
    assert_alike(pickle.loads(pickle.dumps(package.predict(photo))), expected)
    if kind == "raw":
        with pytest.raises(AttributeError, match="without a task"):
            _ = package.predict(photo).boxes


MASK = toys.stripes(0, 1, 2)
PHOTO = toys.painted(MASK)
I420 = cv2.cvtColor(PHOTO, cv2.COLOR_RGB2YUV_I420)
Y, (U, V) = I420[:8], I420[8:].reshape(2, 4, 6)
FRAMES = {
    "rgba": (cv2.cvtColor(PHOTO, cv2.COLOR_RGB2RGBA), None),
    "reversed channels": (PHOTO[..., ::-1], "bgr"),
    "part of a wider array": (np.pad(PHOTO, ((0, 0), (3, 2), (0, 0)))[:, 3:-2], None),
    "upside down": (PHOTO[::-1], None),
    "column by column": (np.asfortranarray(PHOTO), None),
    "a palette": (Image.fromarray(PHOTO).quantize(), None),
    "yuyv": (cv2.cvtColor(PHOTO, cv2.COLOR_RGB2YUV_YUYV), "yuyv"),
    "rgb565": (cv2.cvtColor(PHOTO, cv2.COLOR_RGB2BGR565), "rgb565"),
    "i420": (I420, "i420"),
    "i420 in planes": ((Y, U, V), "i420"),
    "nv12": (np.vstack([Y, np.dstack([U, V]).reshape(4, 12)]), "nv12"),
    "nv21 in planes": ((Y, np.dstack([V, U])), "nv21"),
}


@pytest.mark.parametrize("frame", FRAMES)
def test_images_are_taken_as_programs_hold_them(frame, painter):
    image, name = FRAMES[frame]
    np.testing.assert_array_equal(painter.predict(image, format=name).mask, MASK)


def test_a_crop_and_a_turn_answer_in_the_whole_images_pixels(painter):
    frame, expected = np.zeros((20, 16, 3), np.uint8), np.full((20, 16), 255)
    frame[5:17, 8:], expected[5:17, 8:] = np.rot90(PHOTO), np.rot90(MASK)
    np.testing.assert_array_equal(painter.predict(frame, crop=(7.8, 5.2, 99, 17), turns=1).mask, expected)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_pillow_image_is_seen_upright(orientation, reader, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(toys.noise(0, 24, 16)).save(tmp_path / "photo.png", exif=exif)
    with Image.open(tmp_path / "photo.png") as image:
        upright = ImageOps.exif_transpose(image)
        expected = reader.predict(np.asarray(upright)).image
        np.testing.assert_array_equal(reader.predict(image).image, expected)
        np.testing.assert_array_equal(reader.predict(upright).image, expected)
        np.testing.assert_array_equal(reader.predict(image, turns=0).image, reader.predict(np.asarray(image)).image)


@pytest.mark.parametrize("ink", [0, 255])
def test_transparency_shows_as_in_netkiln(ink, reader):
    rgba, flat = drawing(ink)
    expected = reader.predict(flat).image
    for image in (rgba, Image.fromarray(rgba), Image.fromarray(rgba).convert("LA")):
        np.testing.assert_array_equal(reader.predict(image).image, expected)
    # A camera's fourth byte means nothing.
    np.testing.assert_array_equal(reader.predict(rgba, format="rgba").image, reader.predict(rgba[..., :3]).image)


@pytest.mark.parametrize(
    ("image", "options", "words"),
    [
        (PHOTO / 255, {}, "uint8"),
        ("photo.jpg", {}, "not str"),
        (PHOTO[None], {}, "shape"),
        (PHOTO[:0], {}, "12x0"),
        (PHOTO.transpose(2, 0, 1), {}, "not RGB"),
        (PHOTO, {"format": "rgba"}, r"shape \(8, 12, 4\)"),
        (Image.fromarray(PHOTO), {"format": "bgr"}, "its own mode"),
        (PHOTO, {"format": "jpeg"}, "one of rgb"),
        (Y, {"format": "nv12"}, "3 / 2"),
        ((Y, U[:2], V), {"format": "i420"}, "has the shape"),
        (PHOTO, {"crop": (20, 0, 30, 5)}, "within 12x8"),
        (PHOTO, {"score": 50}, "from 0 to 1"),
        (PHOTO, {"max_boxes": 0}, "max_boxes"),
    ],
)
def test_what_is_no_image_is_refused(image, options, words, painter):
    with pytest.raises((TypeError, ValueError), match=words):
        painter.predict(image, **options)


def test_threads_call_it_at_once_and_a_fork_goes_on(painter):
    model = painter.Model(threads=2)
    masks = [np.random.default_rng(seed).integers(0, 3, (8, 12)).repeat(25, 0).repeat(25, 1) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda mask: model.predict(toys.painted(mask)).mask, masks))
    np.testing.assert_array_equal(np.array(found)[:, 12::25, 12::25], np.array(masks)[:, ::25, ::25])
    child = multiprocessing.get_context("fork").Process(target=model.predict, args=(PHOTO,))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_call_releases_the_gil(painter):
    """With switching off, another thread can find this one only on a line where it lets go."""
    seen, stop, interval = threading.Event(), threading.Event(), sys.getswitchinterval()
    photo, caller = np.zeros((2000, 2000, 3), np.uint8), threading.get_ident()

    def watch():
        while not stop.wait(1e-4):
            if "entries.answer(" in traceback.extract_stack(sys._current_frames()[caller], 1)[0].line:
                seen.set()

    sys.setswitchinterval(100)
    (other := threading.Thread(target=watch)).start()
    try:
        assert any(painter.predict(photo) and seen.is_set() for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        other.join()


def test_tensors_run_in_a_batch_and_at_each_size(tmp_path):
    proto = onnx_model((1, 3, 4, 4), "y = Relu(x)")
    package = imported(netkiln.load(proto), tmp_path, "wheel_sized", batch=2, sizes=[(4, 4), (6, 2)])
    assert package.sizes == ((4, 4), (6, 2))
    given = np.random.default_rng(0).normal(size=(2, 3, 2, 6))
    assert_close(package.Model(size=(6, 2)).run(given)[0], given.clip(0))
    with pytest.raises(ValueError, match=r"shape \(2, 3, 4, 4\)"):
        package.run(given)
    with pytest.raises(TypeError, match="only tensors"):
        package.predict(PHOTO)


def test_a_type_checker_sees_its_types(painter, tmp_path):
    (tmp_path / "use.py").write_text("import wheel_painter as w\nreveal_type(w.predict([]).boxes[0].xyxy)\n")
    site = Path(painter.__file__).parents[1]
    said = run_bare(sys.executable, "-m", "mypy", "use.py", cwd=tmp_path, PYTHONPATH=site)
    assert "tuple[float, float, float, float]" in said.replace("builtins.", "")


def test_the_same_model_gives_the_same_wheel_and_other_weights_another_version(tmp_path):
    def built(seed, folder, **options):
        onnx.save(tiny(seed), source := tmp_path / f"{seed}.onnx")
        netkiln.build(netkiln.load(source), folder, package="wheel", name="Net_", target="portable", **options)
        return wheel_in(folder)

    first, second = built(0, tmp_path / "a"), built(0, tmp_path / "b")
    assert first.name == second.name and first.read_bytes() == second.read_bytes()
    with pytest.raises(OutputError, match="would be lost"):
        built(1, tmp_path / "b")
    assert parse_wheel_filename(built(1, tmp_path / "b", force=True).name)[1] != parse_wheel_filename(first.name)[1]
    # This tool holds each file to its row in RECORD.
    run(sys.executable, "-m", "wheel", "unpack", first, cwd=tmp_path)


@pytest.mark.parametrize(
    ("options", "tag", "machine"),
    [
        ({"target": "portable"}, r"manylinux_2_\d+_x86_64", "X86-64"),
        ({"platform": "linux-x86_64"}, "manylinux_2_17_x86_64", "X86-64"),
        ({"target": "neon"}, "manylinux_2_17_aarch64", "AArch64"),
    ],
)
def test_the_tag_tells_the_truth_about_glibc(options, tag, machine, tmp_path):
    require("readelf")
    report = netkiln.build(netkiln.load(tiny()), tmp_path, package="wheel", name="net", **options)
    assert report.passed is (True if machine == "X86-64" else None)
    (found,) = parse_wheel_filename(wheel_in(tmp_path).name)[3]
    assert re.fullmatch(tag, found.platform)
    with zipfile.ZipFile(wheel_in(tmp_path)) as archive:
        listing = run("readelf", "-hV", archive.extract("net/libnet.so", tmp_path)).stdout
    newest = max(17, *map(int, re.findall(r"GLIBC_2\.(\d+)", listing)))
    assert machine in listing and newest == int(found.platform.split("_")[2])


def test_a_wheel_that_answers_wrongly_fails_the_build(tmp_path, monkeypatch, cli):
    def spoilt(contents, right=wheel.python_files):
        files = right(contents)
        return files | {"_model.py": files["_model.py"].replace(b"return outputs", b"return [-outputs[0]]")}

    monkeypatch.setattr(wheel, "python_files", spoilt)
    netkiln.load(tiny()).save(tmp_path / "net.onnx")
    outcome = cli("build", tmp_path / "net.onnx", "-o", tmp_path / "out", "--package", "wheel", "--target", "portable")
    assert outcome.code == 1 and outcome.out.startswith("FAILED: the wheel differs from its stored outputs")


def test_its_selftest_settles_a_near_tie_as_the_stored_outputs_do(tmp_path, monkeypatch):
    """The stored scores are those of another build, in which the second row wins by a millionth."""
    body = "t = Tanh(x); s = Gather<axis=2>(t, zero); v, i = TopK<axis=1>(s, three); y = Gather<axis=1>(t, i)"
    model, made = netkiln.load(onnx_model((1, 8, 4), body, zero=0, three=[3])), []
    monkeypatch.setattr(wheel, "selftest_files", lambda contents: made.append(contents) or selftest_files(contents))
    imported(model, tmp_path, "wheel_ranking", batch=2)
    x = np.random.default_rng(0).normal(size=(1, 8, 4)).astype(np.float32)
    x[0, :, 0] = 0.9, 0.9 - 1e-6, 0.5, 0, 0, 0, 0, 0
    for change, verdict in ((2e-6, "PASSED"), (0, "FAILED"), (0.01, "FAILED")):
        ranked = {"s": np.tanh(x[..., 0]) + np.eye(8)[1] * change}
        size = replace(made[0].sizes[0], vector=[x, np.tanh(x[:, None, [1, 0, 2]])], ranked=ranked)
        for path, data in selftest_files(replace(made[0], sizes=[size])).items():
            toys.save(tmp_path / "site" / path, data)
        done = subprocess.run([sys.executable, tmp_path / "site" / "selftest.py"], capture_output=True, text=True)
        assert done.stdout.startswith(verdict), done.stderr


@pytest.mark.parametrize("name", ["class", "json", "numpy", "NumPy_", "pip", "PIL"])
def test_a_name_that_python_uses_is_refused(name, tmp_path):
    with pytest.raises(UsageError, match="already uses"):
        netkiln.build(netkiln.load(tiny()), tmp_path, package="wheel", name=name)
