import sys

import pytest

from support.projects import DARKNET, enter_project


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "stages"),
    [
        ("build net.onnx", "Loading Compiling Checking"),
        ("inspect net.onnx", "Loading"),
        ("check net.onnx --engine reference", "Loading Checking"),
        ("profile net.onnx --seconds 0", "Loading compiling timing"),
        ("quantize net.onnx --images masks/images -o small.onnx", "Loading Comparing"),
        ("convert net.onnx -o out.onnx", "Loading Converting"),
        ("run net.onnx masks/images --engine reference", "Loading Compiling Running 3/3"),
        ("eval net.onnx --data masks --engine reference", "Loading Compiling Scoring 3/3"),
        ("data masks", "Auditing 3/3"),
        (f"darknet detector map {DARKNET}", "Loading Compiling Scoring"),
    ],
)
def test_a_terminal_is_shown_each_long_stage_on_stderr(cli, monkeypatch, line, stages):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    outcome = cli(*line.split())
    assert outcome.code == 0, outcome.err
    assert [stage for stage in stages.split() if stage not in outcome.err] == []
    assert "Loading" not in outcome.out


def test_a_pipe_gets_no_bar(cli):
    assert not sys.stderr.isatty()
    assert cli("eval", "net.onnx", "--data", "masks", "--engine", "reference").err == ""
