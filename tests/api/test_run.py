import json
import os
import sys
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

from netkiln.api.run import run
from netkiln.data.video import VideoWriter, read_video
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import NetkilnWarning, OutputError, UsageError
from netkiln.model import Card
from netkiln.model.graph import DROPOUT
from netkiln.ops.builder import GraphBuilder
from netkiln.passes.sampling import draw_masks

from support.toys import (
    UNIT,
    color_classifier,
    color_segmenter,
    fixed_detector,
    jpeg,
    noise,
    painted,
    plain,
    save,
    stripes,
)

COLORS = ["red", "green", "blue"]


def run_all(model, inputs, output=None, **options):
    return list(run(model, inputs, output, engine="reference", **options))


def answers(results):
    return [result.prediction.classes[0].label for result in results]


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def clip(path, colors):
    writer = VideoWriter(path, plain("red", 64, 48), 10)
    for color in colors:
        writer.write(plain(color, 64, 48))
    writer.close()
    return path


def test_boxes_are_printed_written_and_drawn_in_the_photos_own_pixels(tmp_path, cli):
    fixed_detector([(0, 0.75, 8, 8, 16, 24)], ("cat",)).save(tmp_path / "net.onnx")
    photo = save(tmp_path / "a.png", plain((0, 0, 0), 320, 160))
    outcome = cli("run", tmp_path / "net.onnx", photo, "-o", tmp_path / "out", "--json", "--engine", "reference")
    (record,) = json_lines(outcome.out)
    assert (outcome.code, record["image"]) == (0, str(photo))
    assert record["boxes"] == [{"label": "cat", "index": 0, "score": 0.75, "xyxy": [80, 40, 160, 120]}]
    assert json_lines((tmp_path / "out" / "results.jsonl").read_text()) == [record]
    drawn = np.array(Image.open(record["overlay"])).max(axis=2) > 100
    assert drawn.shape == (160, 320)
    assert drawn[45:115, [80, 160]].all() and drawn[25:38, 82:110].any() and not drawn[50:110, 90:150].any()


def test_a_mask_is_written_as_indices_at_the_photos_size(tmp_path):
    mask = stripes(2, 0, 1, width=48, height=32)
    (result,) = run_all(color_segmenter(), save(tmp_path / "a.png", painted(mask)), tmp_path / "out")
    np.testing.assert_array_equal(Image.open(result.to_record()["mask"]), mask)
    assert result.shares == pytest.approx(dict.fromkeys(COLORS, 1 / 3))


def test_one_bad_image_is_reported_and_the_rest_go_on(tmp_path, cli):
    color_classifier().save(tmp_path / "net.onnx")
    for name, content in (("1.png", plain("red")), ("2.png", b"?"), ("10.png", plain("blue"))):
        save(tmp_path / "in" / name, content)
    outcome = cli("run", tmp_path / "net.onnx", tmp_path / "in", "--engine", "reference")
    assert [line.split()[1] for line in outcome.out.splitlines()] == ["red", "blue"]
    assert outcome.code == 2 and "2.png is not an image" in outcome.err


def test_videos_among_a_folders_images_are_not_passed_over_in_silence(tmp_path):
    save(tmp_path / "a.png", plain("red"))
    save(tmp_path / "clip.mov", b"")
    with pytest.warns(NetkilnWarning, match=r"clip\.mov"):
        assert answers(run_all(color_classifier(), tmp_path)) == ["red"]


def test_results_never_share_a_name_or_replace_an_input(tmp_path):
    names = ("a.png", "a.bmp", "A.tif", "a.mask.png", "a-2.png", "deep/a.png")
    inputs = {save(tmp_path / name, noise(seed)): None for seed, name in enumerate(names)}
    before = [path.read_bytes() for path in inputs]
    for _ in range(2):  # The second run replaces the results of the first, and does not take them for inputs.
        results = run_all(color_segmenter(), tmp_path, tmp_path, force=True)
        written = {str(path).lower() for result in results for path in result.files.values()}
        assert len(written) == 2 * len(names) == 2 * len(results)
    assert [path.read_bytes() for path in inputs] == before
    with pytest.raises(OutputError, match="is an input"):
        run_all(color_segmenter(), tmp_path / "a.png", tmp_path / "a.png", force=True)


@pytest.mark.parametrize("name", ["a.overlay.jpg", "a.mask.png", "b.overlay.mp4", "results.jsonl"])
def test_only_netkilns_own_files_are_replaced_without_force(tmp_path, name):
    inputs = [save(tmp_path / "a.png", plain("red")), clip(tmp_path / "b.mp4", COLORS)]
    for _ in range(2):
        run_all(color_segmenter(), inputs, tmp_path / "out")
    theirs = save(tmp_path / "out" / name, '{"image": "mine"}')
    with pytest.raises(OutputError, match="force=True"):
        run_all(color_segmenter(), inputs, tmp_path / "out")
    assert theirs.read_text() == '{"image": "mine"}'


def test_the_same_run_replaces_its_folder_with_an_empty_cache(tmp_path, monkeypatch):
    photo, out = tmp_path / "a.png", tmp_path / "out"
    for color in ("red", "blue"):
        monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / f"cache-{color}"))
        run_all(color_segmenter(), save(photo, plain(color)), out)
    assert np.unique(Image.open(out / "a.mask.png")).tolist() == [2]
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "cache"))
    with pytest.raises(OutputError, match="force=True"):
        run_all(color_classifier(), photo, out)
    save(out / "a.mask.png", plain("green"))
    with pytest.raises(OutputError, match=r"a\.mask\.png exists"):
        run_all(color_segmenter(), photo, out)


def test_every_frame_of_a_video_is_answered_and_annotated(tmp_path):
    results = run_all(color_classifier(), clip(tmp_path / "clip.mp4", COLORS * 4), tmp_path / "seen.mp4")
    assert (answers(results), [result.frame for result in results]) == (COLORS * 4, list(range(12)))
    written = [(int(rgb[-1, -1].argmax()), fps) for rgb, fps in read_video(tmp_path / "seen.mp4")]
    assert written == [(0, 10), (1, 10), (2, 10)] * 4


def test_a_run_that_is_stopped_keeps_what_it_has(tmp_path):
    results = run(color_classifier(), clip(tmp_path / "clip.mp4", COLORS * 9), tmp_path / "out", engine="reference")
    next(results), next(results)
    results.close()
    assert len(list(read_video(tmp_path / "out" / "clip.overlay.mp4"))) == 2
    assert len(json_lines((tmp_path / "out" / "results.jsonl").read_text())) == 2


class HeldEngine(ReferenceEngine):
    """Stays busy with its first frame until the source has given all the others."""

    def __init__(self, model):
        super().__init__(model)
        self.busy, self.released = threading.Event(), threading.Event()

    def _run(self, inputs):
        self.busy.set()
        assert self.released.wait(10)
        return super()._run(inputs)


def test_a_camera_drops_the_frames_that_came_while_the_network_was_busy(tmp_path, monkeypatch):
    engine = HeldEngine(color_classifier())

    class Camera:
        def __init__(self, number):
            assert number == 1
            self.colors = ["red", *["green"] * 8, "blue"]

        def read(self):
            if len(self.colors) == 9:
                engine.busy.wait(10)
            return (True, plain(self.colors.pop(0))[..., ::-1].copy()) if self.colors else (False, None)

        def release(self):
            engine.released.set()

        def isOpened(self):
            return True

        def get(self, *_):
            return 0

        set = get

    with monkeypatch.context() as patch:
        patch.setattr(cv2, "VideoCapture", Camera)
        patch.setattr("netkiln.data.video._CAMERA_PATIENCE_SECONDS", 0.01)
        *results, last = run(engine, "camera:1", tmp_path)
    assert (answers(results), [result.frame for result in results]) == (["red", "blue"], [0, 9])
    assert last.error.message == "camera:1 stopped giving frames, after 10"
    assert len(list(read_video(tmp_path / "camera1.overlay.mp4"))) == 10


def test_mjpeg_on_a_pipe_goes_on_past_a_broken_frame(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, jpeg(plain("red")) + jpeg(noise(0))[:-60] + jpeg(plain("blue")))
    os.close(writing)
    with open(reading) as pipe:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", pipe)
        first, broken, last = run_all(color_classifier(), "-", keep_frames=True)
    assert answers([first, last]) == ["red", "blue"]
    assert broken.to_record() == {"image": "stdin", "frame": 1, "error": "stdin frame 1 is truncated"}


@pytest.mark.parametrize(("width", "height"), [(203, 150), (64, 48), (65, 97)])
def test_tiles_give_the_mask_of_one_pass_over_the_whole_image(tmp_path, width, height):
    photo = save(tmp_path / "large.png", noise(0, width, height))
    (whole,) = run_all(color_segmenter(size=(width, height), blur=9), photo)
    (tiled,) = run_all(color_segmenter(size=(64, 48), blur=9), photo, tile=True)
    assert min(whole.shares.values()) > 0.1
    # Exact ties between red and blue may fall either way. Tiles laid edge to edge would differ in a tenth.
    assert (tiled.prediction.mask != whole.prediction.mask).mean() < 0.001


def test_an_image_smaller_than_a_tile_keeps_its_size(tmp_path):
    mask = stripes(0, 1, 2, width=90, height=5)
    (result,) = run_all(color_segmenter(size=(64, 48)), save(tmp_path / "a.png", painted(mask)), tile=True)
    np.testing.assert_array_equal(result.prediction.mask, mask)


@pytest.mark.parametrize("tile", [False, True])
def test_samples_give_the_mean_softmaxs_mask_and_the_variance(tmp_path, tile):
    builder = GraphBuilder("bayes")
    image = builder.input("image", (1, 3, 12, 16))
    scores = builder.op("Dropout", image, 0.5, name="drop", metadata={DROPOUT: "sampled"})
    model = builder.finish([scores], Card(task="segment", preprocessing=UNIT))
    (result,) = run_all(model, save(tmp_path / "a.png", noise(0)), tmp_path, samples=7, seed=3, tile=tile)
    powers = np.exp([noise(0).transpose(2, 0, 1) / 255 * draw_masks(model, 3, index)[0][0] for index in range(7)])
    probabilities = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(result.prediction.mask, probabilities.mean(axis=0).argmax(axis=0))
    stored = np.array(Image.open(result.files["uncertainty"])) / 65535 * 2 / 9
    np.testing.assert_allclose(stored, probabilities.var(axis=0).mean(axis=0), atol=1e-5)


def test_a_ready_engine_samples_on_its_own_kind_of_engine(tmp_path):
    runs = []

    class Counting(ReferenceEngine):
        def _run(self, inputs):
            runs.append(inputs)
            return super()._run(inputs)

    builder = GraphBuilder("bayes")
    image = builder.input("image", (1, 3, 12, 16))
    scores = builder.op("Dropout", image, 0.5, name="drop", metadata={DROPOUT: "sampled"})
    engine = Counting(builder.finish([scores], Card(task="segment", preprocessing=UNIT)))
    list(run(engine, save(tmp_path / "a.png", noise(0)), samples=3))
    assert len(runs) == 3


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [(color_classifier, {"tile": True}, "is for segmenters"), (color_segmenter, {"samples": 5}, "no dropout")],
)
def test_options_that_do_not_fit_the_model_are_refused(tmp_path, model, options, cause):
    with pytest.raises(UsageError, match=cause):
        run(model(), save(tmp_path / "a.png", plain("red")), **options)
