import base64
import io

import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.auditing.views import data_page
from netkiln.building.views import build_page
from netkiln.checking.views.page import check_page
from netkiln.evaluation.views import confusion_section, eval_page
from netkiln.inspection.views import inspect_page
from netkiln.model import Card
from netkiln.ops.builder import GraphBuilder
from netkiln.profiling.views import profile_page
from netkiln.report.page import write_page
from netkiln.tasks.scoring import Confusion

from support.browser import browse
from support.toys import UNIT, color_classifier, fixed_detector, painted, plain, save, stripes, voc_xml

HOSTILE = '"><script>x()<\\/script><img src=x onerror=x()>&amp;{{7*7}}' + "W" * 120
LABELS = (HOSTILE, "green", "</td><h1>é")


def hostile_segmenter(gain=1.0):
    """Each pixel's strongest channel. The middle layer multiplies by `gain`, and the last undoes that."""
    net = GraphBuilder(HOSTILE)
    x = net.input(HOSTILE, (1, 3, 8, 12))
    for name, factor in (("first", 2), (f"{HOSTILE}\x1b", gain), ("last", 1 / gain)):
        x = net.op("Conv", x, factor * np.eye(3).reshape(3, 3, 1, 1), name=name)
    return net.finish([x], Card(task="segment", labels=LABELS, preprocessing=UNIT))


def results(root):
    masks, boxes, classes = root / "masks<b>", root / "boxes", root / "classes"
    save(masks / "classes.txt", "\n".join(LABELS))
    save(masks / "images" / "<i>a.png", painted(stripes(0, 0, 1, 2)))
    save(masks / "masks" / "<i>a.png", stripes(0, 1, 1, 2))
    save(masks / "images" / "<u>lone.png", plain("red"))
    save(boxes / "a.png", plain("red", 32, 32))
    save(boxes / "a.xml", voc_xml(("cat", 0, 0, 8, 8), ("cat", 9, 9, 9, 9), size=(32, 32)))
    save(classes / "red" / "a.png", plain("blue", 1, 900))
    save(classes / "blue" / "a.png", plain("blue"))
    model, detector = hostile_segmenter(), fixed_detector([(0, 0.9, 0, 0, 8, 8)], ("cat",))
    yield "inspect", inspect_page(netkiln.inspect(hostile_segmenter(1e5)))
    yield "inspect nan", inspect_page(netkiln.inspect(hostile_segmenter(np.nan)))
    overflowing, photos = hostile_segmenter(5e4), masks / "images"
    yield "check fp16", check_page(netkiln.check(overflowing, photos, precision="fp16"), overflowing)
    yield "check seeded", check_page(netkiln.check(model, engine="reference"), model)
    small = netkiln.quantize(
        model, "int8", [np.linspace(0, 0.5, 288, dtype=np.float32).reshape(1, 3, 8, 12)] * 8, verify=False
    )
    yield "check int8", check_page(netkiln.check(small, photos, reference=model, engine="reference"), small)
    yield "build", build_page(netkiln.build(model, root / "<b>folder", name="net"))
    yield "profile", profile_page(netkiln.profile(model, masks / "images", seconds=0))
    for name, network, data in (
        ("masks", model, masks),
        ("boxes", detector, boxes),
        ("classes", color_classifier(), classes),
    ):
        yield f"data {name}", data_page(netkiln.audit(data))
        yield f"eval {name}", eval_page(netkiln.evaluate(network, data, engine="reference"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    with pytest.warns(netkiln.NetkilnWarning):
        pages = dict(results(root))
    for name, page in pages.items():
        write_page(page, root / f"{name}.html")
    return {name: root / f"{name}.html" for name in pages}


@pytest.fixture(scope="module")
def seen(files):
    return dict(zip(files, browse(*files.values()), strict=True))


def shapes(page, chart, style):
    return [shape for shape in page["charts"][chart] if shape["style"] == style]


@pytest.mark.slow
def test_names_stay_text_and_nothing_is_loaded(seen):
    for page in seen.values():
        assert not {"script", "link", "a", "b", "i", "u", "iframe"} & set(page["tags"])
        assert not [name for name in page["attributes"] if name.startswith("on") or "href" in name]
        assert all(image["loaded"] and image["source"].startswith("data:") for image in page["pictures"])
    assert f"{HOSTILE}\\x1b" in seen["inspect"]["text"]
    assert HOSTILE in seen["eval masks"]["text"]
    assert "<u>lone.png" in seen["data masks"]["text"]


@pytest.mark.slow
def test_no_page_is_wider_than_a_screen_or_a_phone(files, seen):
    on_phone = dict(zip(files, browse(*files.values(), width=380), strict=True))
    assert [name for name in files if seen[name]["overflow"] or on_phone[name]["overflow"]] == []


def test_the_verdict_comes_first(seen):
    assert seen["eval masks"]["verdict"] == "Mean IoU 0.667"
    assert seen["data boxes"]["verdict"] == "1 problem found."
    assert seen["build"]["verdict"].startswith("PASSED")
    assert "NaN or infinite" in seen["inspect nan"]["verdict"]


def test_weights_are_drawn_on_a_log_scale_against_the_fp16_limit(seen):
    (limit,) = shapes(seen["inspect"], "Largest weight by layer", "line limit bad")
    (past,) = shapes(seen["inspect"], "Largest weight by layer", "rect warn")
    two = shapes(seen["inspect"], "Largest weight by layer", "rect main")[0]
    assert (two["y"] - limit["y"]) / (two["y"] - past["y"]) == pytest.approx(np.log(65504 / 2) / np.log(1e5 / 2), 0.01)


def test_the_layer_that_overflows_leads_and_stands_above_the_limit(seen):
    page = seen["check fp16"]
    assert "overflow" in page["verdict"]
    assert HOSTILE in page["verdict"]
    (limit,), (past,) = (shapes(page, "Range by layer", style) for style in ("line limit bad", "rect bad"))
    assert past["y"] < limit["y"] < min(bar["y"] for bar in shapes(page, "Range by layer", "rect main"))
    assert [bar["x"] for bar in shapes(page, "Error by layer", "rect bad")] == [past["x"]]


def test_errors_are_not_charted_where_there_are_none(seen):
    assert list(seen["check seeded"]["charts"]) == ["Range by layer"]


def test_values_beyond_the_int8_range_are_drawn_beyond_its_line(seen):
    # Calibration saw pixels up to 0.5, and the photos reach 1.
    _, upper = shapes(seen["check int8"], "The values of first", "line limit second")
    clipped, kept = (shapes(seen["check int8"], "The values of first", f"rect bin {tone}") for tone in ("bad", "main"))
    assert max(bar["x"] for bar in kept) < upper["x"] < min(bar["x"] for bar in clipped)


def test_the_confusion_matrix_gives_shares_of_each_true_class(seen):
    assert [row[1:] for row in seen["eval masks"]["tables"][0][1:]] == [
        ["100", "", ""],
        ["50", "50", ""],
        ["", "", "100"],
    ]


def test_a_large_confusion_matrix_keeps_its_worst_mistake():
    counts = 5 * np.eye(100, dtype=int)
    counts[70, 90] = 15
    matrix = confusion_section(Confusion(tuple(map(str, range(100))), counts)).blocks[0]
    assert dict(matrix.rows)["70"][matrix.columns.index("90")].text == "75"


def test_the_worst_image_has_its_truth_and_its_answer_side_by_side(seen):
    left, right = seen["eval masks"]["pictures"]
    assert left["y"] == right["y"]
    truth, answer = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(side["source"].partition(",")[2]))), int)[20]
        for side in (left, right)
    )
    # Only the second of the four stripes is wrong.
    assert [np.abs(truth - answer)[column].max() > 30 for column in (50, 155, 260, 365)] == [False, True, False, False]


def test_a_page_replaces_an_earlier_one_and_leaves_the_json_alone(cli, tmp_path):
    color_classifier().save(tmp_path / "model.onnx")
    command = "inspect", tmp_path / "model.onnx", "--json"
    outcomes = [cli(*command, "--html", tmp_path / "new" / "page.html") for _ in range(2)]
    assert [(outcome.code, outcome.out) for outcome in outcomes] == [(0, cli(*command).out)] * 2
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["page.html"]
