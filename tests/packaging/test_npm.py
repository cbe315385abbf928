"""The npm package, used as a JavaScript programmer would: under Node, and in Chromium."""

import json
import re
import shutil
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.packaging import npm
from netkiln.task_names import TaskName
from netkiln.tasks.results import Box, Prediction

from support import ROOT, require, toys
from support.browser import served, tab
from support.compiling import run
from support.every_task import KINDS, network_for
from support.onnx_text import onnx_model, weights
from support.packages import PERSON, PERSON_SCORE, drawing, run_bare, skier, yolo_fastest

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")

MARKUP = '<img src=x onerror="document.title=1"></script>'
# Prints the value of an expression, or its error. Typed arrays become lists.
SCRIPT = """
import { readFileSync } from "node:fs";
import { load } from %s;
const network = await load();
const image = { data: readFileSync("photo.rgba"), width: %d, height: %d };
const results = [];
for (const attempt of [%s]) results.push(await attempt().catch(String));
console.log(JSON.stringify(results, (_, value) => (ArrayBuffer.isView(value) ? Array.from(value, Number) : value)));
"""


def evaluated(folder, module, rgb, *expressions):
    """With no PATH, and so with no compiler and no netkiln."""
    cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA).tofile(folder / "photo.rgba")
    attempts = ", ".join(f"async () => {expression}" for expression in expressions)
    (folder / "main.mjs").write_text(SCRIPT % (json.dumps(module), *rgb.shape[1::-1], attempts))
    return json.loads(run_bare(shutil.which("node"), "main.mjs", cwd=folder))


def built(model, folder, **options):
    require("node")
    report = netkiln.build(model, folder, package="npm", **options)
    assert report.passed and report.package_check.passed, report.package_check
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example's folder, with Yolo-Fastest built in it, whose skis have markup for a name."""
    folder = shutil.copytree(ROOT / "examples" / "web", tmp_path_factory.mktemp("web") / "site")
    model = yolo_fastest()
    labels = tuple(MARKUP if label == "skis" else label for label in model.card.labels)
    built(model.with_card(model.card.model_copy(update={"labels": labels})), folder / "finder", name="finder")
    return folder


@pytest.mark.slow
def test_it_installs_offline_and_finds_the_skier(site, tmp_path):
    require("npm")
    offline = "--offline", "--silent", "--no-audit", "--no-update-notifier", "--cache", tmp_path / "cache"
    packed = run("npm", "pack", site / "finder", *offline, cwd=tmp_path).stdout.strip()
    (tmp_path / "package.json").write_text("{}")
    run("npm", "install", f"./{packed}", *offline, cwd=tmp_path)
    assert [path.name for path in (tmp_path / "node_modules").glob("[!.]*")] == ["finder"]

    refused = {
        "network.predict(image.data)": "an image is {data, width, height}",
        "network.predict({ ...image, width: 0 })": "cannot be 0 by 425",
        "network.predict({ ...image, data: image.data.subarray(0, 3 * 640 * 425) })": "take 1088000 bytes",
        "network.predict(image, { score: 25 })": "score is 25",
        "network.predict(image, { maxBoxes: 2 ** 30 })": "more than 2 GiB",
        "network.predict(image, { size: [64, 64] })": "built for the size [320,320]",
        "network.run([new Float64Array(3 * 320 * 320)])": "must be a Float32Array of 307200",
        "network.predict({ data: new Uint8Array(4e5), width: 1e5, height: 1 })": "an impossible size",
    }
    asked = "network.predict(image)", "network.predict(image, { maxBoxes: 1 })"
    *errors, found, best = evaluated(tmp_path, "finder", skier(), *refused, *asked)
    for error, words in zip(errors, refused.values(), strict=True):
        assert words in error
    person, *others = found["boxes"]
    assert (person["label"], person["score"]) == ("person", pytest.approx(PERSON_SCORE, abs=0.005))
    assert person["xyxy"] == pytest.approx(PERSON, abs=2) and MARKUP in [box["label"] for box in others]
    assert best["boxes"] == [person]


def assert_alike(found, expected):
    if hasattr(expected, "__dataclass_fields__"):
        names = ("task", "outputs") if getattr(expected, "outputs", ()) else vars(expected)
        for name in ("mask" if name == "cutout" else name for name in names):
            assert_alike(found.get(name), getattr(expected, name))
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray):
        array = np.reshape(found["data"], found["shape"]) if isinstance(found, dict) else np.array(found)
        np.testing.assert_allclose(array, expected.astype(float), atol=2e-3, strict=array.dtype.kind == "f")
    else:
        assert found == (pytest.approx(expected, abs=2e-3) if isinstance(expected, float) else expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_tasks_answer_as_netkiln_does(kind, tmp_path):
    model = network_for(kind, tmp_path)
    photo = toys.noise(3, *model.size)
    expected = netkiln.compile(model, engine="reference").predict(photo)
    assert expected.task != "detect" or expected.boxes
    built(model, tmp_path / "out")
    # An answer must outlast the next call.
    other = "network.predict({ data: new Uint8Array(4e6), width: 1e3, height: 1e3 })"
    (found,) = evaluated(tmp_path, "./out/node.js", photo, f"(await Promise.all([network.predict(image), {other}]))[0]")
    assert_alike(found, expected)


@pytest.mark.slow
def test_transparency_shows_as_in_netkiln_and_node_loads_a_file_by_name(tmp_path):
    folder = built(network_for("depth", tmp_path), tmp_path / "out")
    for ink, wasm in ((0, "out/model.wasm"), (255, (folder / "model.wasm").as_uri())):
        rgba, flat = drawing(ink)
        image = f"{{ ...image, data: Uint8Array.from({rgba.ravel().tolist()}) }}"
        asked = f"(await load({{ wasm: {json.dumps(wasm)} }})).predict({image})", "network.predict(image)"
        found, expected = evaluated(tmp_path, "./out/node.js", flat, *asked)
        assert found == expected and len(set(found["depth"]["data"])) > 1


@pytest.mark.slow
def test_each_size_runs_on_tensors_where_nothing_says_how_to_prepare_pixels(tmp_path):
    w = weights(2, 3, 1, 1)
    model = netkiln.load(onnx_model("float[1,3,H,W] x", "y = Conv(x, w)", w=w), size=(4, 2))
    package = json.loads((built(model, tmp_path / "out", sizes=[(4, 2), (3, 5)]) / "package.json").read_text())
    # Node has a module named net.
    assert package["name"] == "net-model"
    asked = "network.run([Float32Array.from({ length: 45 }, (_, i) => i)], { size: [3, 5] })", "network.predict(image)"
    (output,), error = evaluated(tmp_path, "./out/node.js", toys.noise(0, 4, 2), *asked)
    assert_alike(output, np.einsum("fc,nchw->nfhw", w[..., 0, 0], np.arange(45).reshape(1, 3, 5, 3)))
    assert "call run()" in error


@pytest.mark.slow
def test_build_fails_where_the_module_is_wrong_and_cannot_tell_without_node(tmp_path, monkeypatch):
    require("node")
    w, link = np.full((1, 1, 1, 1), 1.2345, np.float32), npm._module
    model = netkiln.load(onnx_model((1, 1, 2, 2), "y = Conv(x, w)", w=w))
    monkeypatch.setattr(npm, "_module", lambda contents: link(contents).replace(w.tobytes(), (-w).tobytes()))
    report = netkiln.build(model, tmp_path, package="npm")
    assert report.verification.passed and report.passed is False and "only" in report.package_check.finding

    monkeypatch.setenv("PATH", str(tmp_path))
    report = netkiln.build(model, tmp_path, package="npm")
    assert report.passed is None and "needs node" in report.package_check.finding


@pytest.mark.slow
def test_the_demo_page_and_the_example_find_the_skier_in_a_photo_and_in_the_camera(site, tmp_path):
    photo = toys.save(tmp_path / "skier.png", skier())
    video = toys.save(tmp_path / "frame.jpg", skier()[:424]).rename(tmp_path / "camera.mjpeg")
    camera = "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"
    with served(site) as address, tab(*camera, f"--use-file-for-fake-video-capture={video}") as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{address}/finder/")
        page.wait_for_selector("fieldset:enabled")
        page.set_input_files("#photo", toys.save(tmp_path / "notes.jpg", "no picture"))
        page.wait_for_selector("#status.problem:has-text('notes.jpg is not a picture')")

        page.set_input_files("#photo", photo)
        page.wait_for_selector("#status:has-text('640x425')")
        assert {"person", MARKUP} <= set(page.locator("li :first-child").all_inner_texts())
        assert page.title() == "finder" and not page.locator("img").count()
        # The left edge of the person's box has the first class's colour, and the snow beside it is untouched.
        row = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 300, 640, 1).data]")
        row, left = np.reshape(row, (-1, 4))[:, :3], PERSON[0]
        assert [255, 204, 0] in row[left - 3 : left + 4].tolist()
        np.testing.assert_array_equal(row[: left - 10], skier()[300, : left - 10])

        page.click("#camera")
        page.wait_for_selector("#status:has-text('640x424')")
        assert page.locator("li :first-child").first.inner_text() == "person"
        page.click("text=Stop the camera")

        page.goto(address)
        page.wait_for_selector("p:has-text('person')")
    assert not errors


# Draws on a grey canvas, and gives the texts that were written and the pixels.
DRAW = """async (answer) => {
  const { draw } = await import("/finder/draw.js");
  const context = Object.assign(document.createElement("canvas"), { width: 120, height: 80 }).getContext("2d");
  context.fillStyle = "gray";
  context.fillRect(0, 0, 120, 80);
  const [texts, write] = [[], context.fillText.bind(context)];
  context.fillText = (text, ...place) => (texts.push(text), write(text, ...place));
  draw(context, { boxes: [], classes: [], ...answer });
  return [texts, [...context.getImageData(0, 0, 120, 80).data]];
}"""


@pytest.mark.slow
def test_text_depth_and_rotated_boxes_are_drawn(site):
    ramp = {"data": list(range(120)) * 80, "shape": [80, 120]}
    box = {"index": 0, "score": 0.5, "xyxy": [30, 20, 90, 70], "corners": [[60, 20], [90, 45], [60, 70], [30, 45]]}
    with served(site) as address, tab() as page:
        page.goto(f"{address}/finder/")
        drawn = [page.evaluate(DRAW, answer) for answer in ({"text": MARKUP}, {"depth": ramp}, {"boxes": [box]})]
    assert [texts for texts, _ in drawn] == [[MARKUP], [], ["person 0.50"]]
    text, depth, rotated = (np.reshape(pixels, (80, 120, 4))[..., :3] for _, pixels in drawn)
    assert (text[:60] == 128).all() and (text[-10] != 128).any(axis=-1).all()
    assert (np.diff(depth[40].sum(axis=-1)) >= 0).all() and depth[40, 0].sum() < 100 < 600 < depth[40, -1].sum()
    # The middle of a slanted side is drawn, and the corner of the upright box around it is not.
    assert (rotated[57, 75] != 128).any() and (rotated[68:72, 88:92] == 128).all()


def test_the_types_name_every_task_and_field():
    text = Path(npm.__file__).with_name("module").joinpath("index.d.ts").read_text()
    assert set(re.findall(r'"(\w+)"', re.search(r"type Task =.*", text)[0])) == set(get_args(TaskName))
    fields = {*Prediction.__dataclass_fields__, *Box.__dataclass_fields__} - {"cutout"}
    assert fields <= set(re.findall(r"(?m)^  (?:readonly )?(\w+)\??:", text))


@pytest.mark.parametrize(
    ("options", "words"), [({"batch": 2}, "one image at a time"), ({"target": "neon"}, "are wasm")]
)
def test_what_it_cannot_do_is_refused(options, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        netkiln.build(toys.color_classifier(), tmp_path, package="npm", **options)
