"""A kill or a full disk leaves every result whole: the earlier one, or the new one."""

import io
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from netkiln.cli import main
from netkiln.data.video import VideoWriter, read_video
from netkiln.running.files import ResultFiles

from support.projects import DARKNET, write_darknet, write_segmenter
from support.toys import jpeg, noise, save

resource = pytest.importorskip("resource")

RUN = "run net.onnx masks/images -o out --engine reference"
VIDEO = "run net.onnx clip.mp4 -o out --engine reference"
LINES = (
    RUN,
    VIDEO,
    "run net.onnx masks/images -o out.jsonl --engine reference",
    "convert net.onnx -o out.onnx",
    "convert net.cfg -o out.cfg",
    "quantize net.onnx --images masks/images -o out.onnx",
    "check net.onnx --images masks/images --engine reference --dump out",
    "inspect net.onnx --html out.html",
    "profile net.onnx --seconds 0 --trace out.json",
    "mvNCCompile net.onnx -o out",
    "bonnet use -p net.onnx -i masks/images/a0.png -l out --probs",
    f"darknet detector test {DARKNET} obj/a0.png -out out.json",
    f"darknet detector valid {DARKNET}",
    "darknet detector calc_anchors obj.data -num_of_clusters 1 -width 32 -height 32",
)
_watchers = []


def _audit(event, arguments):
    if _watchers and event in ("open", "os.rename"):
        _watchers[0](event, arguments)


sys.addaudithook(_audit)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("netkiln.jobs.cache_folder", lambda: tmp_path / "cache")
    write_segmenter()
    write_darknet()
    writer = VideoWriter(Path("clip.mp4"), noise(0, 64, 48), 10)
    for seed in range(3):
        writer.write(noise(seed, 64, 48))
    writer.close()


def files():
    """All but `run`'s list of checksums, which grows with each file that is finished."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".netkiln-results"}


def results(found):
    return {path: content for path, content in found.items() if ".unfinished." not in path.name}


@contextmanager
def watching(watch):
    _watchers.append(watch)
    try:
        yield
    finally:
        _watchers.clear()


@contextmanager
def full_disk(room):
    """Once a result is begun, no file can grow beyond `room` bytes. Writes then fail part-way, in C libraries too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(event, arguments):
        is_result = event == "open" and isinstance(arguments[0], str | Path) and "w" in (arguments[1] or "")
        if is_result and Path(arguments[0]).absolute().is_relative_to(Path.cwd()):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))

    try:
        with watching(fill):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code or 0


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_no_result_is_ever_open_under_its_own_name(line):
    """So a kill can cut short only a hidden file."""
    given, opened, renamed = files(), [], []

    def watch(event, arguments):
        if event == "os.rename":
            renamed.append(Path(arguments[1]).absolute())
        elif not isinstance(arguments[0], int) and set(arguments[1] or "") & set("wax+"):
            opened.append(Path(arguments[0]).absolute())

    with watching(watch):
        assert run(line) == 0
    written = {path.absolute() for path in files().keys() - given.keys()}
    assert written and written <= set(renamed) and written.isdisjoint(opened)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_a_full_disk_is_named_and_harms_no_earlier_result(line, capsys):
    given = files()
    assert run(line) == 0
    before = files()
    largest = max(len(before[path]) for path in before.keys() - given.keys())
    with full_disk(largest // 2):
        code = run(line)
    assert code == 2 and "cannot be written" in capsys.readouterr().err
    assert results(files()) == before


def stop_at_second(monkeypatch, stop):
    write, calls = ResultFiles.write, []

    def stopping(self, frame, result):
        calls.append(frame)
        if len(calls) == 2:
            stop()
        return write(self, frame, result)

    monkeypatch.setattr(ResultFiles, "write", stopping)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise MemoryError


@pytest.mark.parametrize("line", [RUN, VIDEO])
@pytest.mark.parametrize(("stop", "code"), [(terminate, 130), (fail, 2)])
def test_a_run_that_is_cut_short_does_not_look_whole(monkeypatch, line, stop, code):
    assert run(line) == 0
    before = files()
    stop_at_second(monkeypatch, stop)
    assert run(line) == code
    assert results(files()) == before
    assert len(Path("out/results.unfinished.jsonl").read_text().splitlines()) == 1
    if line == VIDEO:
        assert len(list(read_video(Path("out/clip.overlay.unfinished.mp4")))) == 1


def test_nor_does_one_that_is_stopped_while_it_prints(monkeypatch):
    monkeypatch.setattr("netkiln.running.views._lines", lambda result: terminate())
    assert run(RUN) == 130
    assert [path.name for path in Path("out").glob("*.jsonl")] == ["results.unfinished.jsonl"]


def test_stopping_is_the_proper_end_of_a_live_stream(monkeypatch):
    save(Path("camera.mjpeg"), jpeg(noise(0)) * 3)
    monkeypatch.setattr(Path, "is_fifo", lambda path: True)
    stop_at_second(monkeypatch, terminate)
    assert run("run net.onnx camera.mjpeg -o out.jsonl --keep-frames --engine reference") == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 1


def test_darknets_json_is_not_replaced_by_part_of_a_list(monkeypatch):
    class Interrupted(io.BytesIO):
        def readline(self):
            return super().readline() or signal.raise_signal(signal.SIGINT)

    line = f"darknet detector test {DARKNET} -out out.json"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("list.txt").read_bytes())))
    assert run(line) == 0
    before = Path("out.json").read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Interrupted(b"obj/a0.png\n")))
    assert (run(line), Path("out.json").read_bytes()) == (130, before)
