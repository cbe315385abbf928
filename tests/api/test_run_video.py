"""Damaged videos, cameras that stumble, and a second run into the same place."""

import struct

import cv2
import pytest

import netkiln
from netkiln.errors import OutputError

from support.toys import color_classifier, color_segmenter, plain, save

COLORS = ["red", "green", "blue"]
pytestmark = pytest.mark.filterwarnings("error")


def run_all(model, inputs, output=None, **options):
    return list(netkiln.run(model, inputs, output, engine="reference", **options))


def clip(path, count, fps=25, codec="MJPG"):
    path.parent.mkdir(exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, (32, 16))
    for index in range(count):
        writer.write(plain(COLORS[index % 3], 32, 16)[..., ::-1].copy())
    writer.release()
    return path


def damage(path, frames):
    """Zeroes whole JPEGs."""
    content = bytearray(path.read_bytes())
    starts = [place for place in range(len(content)) if content.startswith(b"\xff\xd8\xff", place)]
    for frame in frames:
        end = content.index(b"\xff\xd9", starts[frame]) + 2
        content[starts[frame] : end] = bytes(end - starts[frame])
    return save(path, bytes(content))


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mov"])
@pytest.mark.parametrize("lost", [[0], [3], [10, 11, 12], [28]])
def test_a_damaged_frame_is_reported_and_the_others_keep_their_numbers(tmp_path, suffix, lost):
    results = run_all(color_classifier(), damage(clip(tmp_path / f"a.{suffix}", 30), lost))
    assert [result.frame for result in results if result.error] == lost
    answers = {result.frame: result.prediction.classes[0].label for result in results if not result.error}
    assert answers == {index: COLORS[index % 3] for index in range(30) if index not in lost}


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mov"])
def test_a_damaged_last_frame_is_reported(tmp_path, suffix):
    *answered, last = run_all(color_classifier(), damage(clip(tmp_path / f"a.{suffix}", 30), [29]))
    assert len(answered) == 29 and "1 of its 30 frames" in last.error.message


@pytest.mark.parametrize(("suffix", "codec"), [("avi", "MJPG"), ("mkv", "MJPG"), ("flv", "FLV1"), ("wmv", "WMV2")])
def test_a_truncated_video_is_an_error_and_a_whole_one_is_not(tmp_path, suffix, codec):
    path = clip(tmp_path / f"a.{suffix}", 90, codec=codec)
    assert [result.error for result in run_all(color_classifier(), path)] == [None] * 90
    save(path, path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert "truncated" in run_all(color_classifier(), path)[-1].error.message


def test_an_mkv_that_lasts_longer_than_its_pictures_is_sound(tmp_path):
    """As one does whose sound goes on, or whose rate varies."""
    content, duration = clip(tmp_path / "a.mkv", 25).read_bytes(), struct.pack(">d", 1000)
    assert duration in content
    path = save(tmp_path / "a.mkv", content.replace(duration, struct.pack(">d", 3000)))
    assert [result.error for result in run_all(color_classifier(), path)] == [None] * 25


def test_an_mp4_that_was_trimmed_without_encoding_is_sound(tmp_path):
    content = bytearray(clip(tmp_path / "a.mp4", 25, codec="mp4v").read_bytes())
    for box, offset in ((b"tkhd", 24), (b"elst", 12)):
        struct.pack_into(">I", content, content.rindex(box) + offset, 600)
    results = run_all(color_classifier(), save(tmp_path / "a.mp4", bytes(content)))
    assert [result.error for result in results] == [None] * 15


@pytest.mark.parametrize("fps", [66.667, 120.001, 29.97])
def test_any_frame_rate_can_be_written(tmp_path, fps):
    run_all(color_classifier(), clip(tmp_path / "a.avi", 3, fps), tmp_path / "seen.mp4")
    assert cv2.VideoCapture(str(tmp_path / "seen.mp4")).get(cv2.CAP_PROP_FPS) == pytest.approx(fps, rel=1e-4)


@pytest.fixture
def camera(monkeypatch):
    """Every other read fails."""

    class Camera:
        def __init__(self, number):
            self.reads = 0

        def read(self):
            self.reads += 1
            return (True, plain("blue")) if self.reads % 2 else (False, None)

        def get(self, *_):
            return 0

        def isOpened(self):
            return True

        set = release = get

    monkeypatch.setattr(cv2, "VideoCapture", Camera)


def test_a_camera_goes_on_after_a_failed_read(camera):
    results = run_all(color_classifier(), "camera:0", max_frames=3, keep_frames=True)
    assert [(result.frame, result.error) for result in results] == [(0, None), (1, None), (2, None)]


def test_a_recording_is_never_the_same_job_again(tmp_path, camera):
    run_all(color_classifier(), "camera:0", tmp_path / "seen.mp4", max_frames=1)
    with pytest.raises(OutputError, match="force=True"):
        run_all(color_classifier(), "camera:0", tmp_path / "seen.mp4", max_frames=1)


def test_a_shorter_clip_leaves_no_masks_of_the_longer_one(tmp_path):
    run_all(color_segmenter(), clip(tmp_path / "a.avi", 6), tmp_path / "out")
    save(tmp_path / "out" / "a.mask" / "notes.txt", "mine")
    run_all(color_segmenter(), clip(tmp_path / "a.avi", 2), tmp_path / "out")
    names = sorted(path.name for path in (tmp_path / "out" / "a.mask").iterdir())
    assert names == ["000000.png", "000001.png", "notes.txt"]


@pytest.mark.parametrize("output", ["out", "out.jsonl", "out.mp4"])
@pytest.mark.parametrize(("model", "folder"), [(color_segmenter, "other"), (color_classifier, "first")])
def test_another_input_or_model_replaces_nothing_without_force(tmp_path, output, model, folder):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    clip(tmp_path / "other" / "a.avi", 2)
    run_all(color_segmenter(), clip(tmp_path / "first" / "a.avi", 4), tmp_path / output)
    before = files()
    with pytest.raises(OutputError, match="force=True"):
        run_all(model(), tmp_path / folder / "a.avi", tmp_path / output)
    assert files() == before
    results = run_all(model(), tmp_path / folder / "a.avi", tmp_path / output, force=True)
    assert set(tmp_path.rglob("*.png")) == {result.files["mask"] for result in results if "mask" in result.files}
