import os
import sys
from types import SimpleNamespace

import pytest
import typer.core

from netkiln.cli import main

from support import toys


def test_wildcards_are_expanded_on_windows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    toys.color_classifier().save("m.onnx")
    for name in ("a.jpg", "b.jpg"):
        toys.save(tmp_path / name, toys.noise(0))
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["netkiln", "run", "m.onnx", "*.jpg", "--engine", "reference", "--debug"])
    with pytest.raises(SystemExit) as stop:
        main()
    out = capsys.readouterr().out
    assert not stop.value.code and "a.jpg" in out and "b.jpg" in out
