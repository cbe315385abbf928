import json

import pytest

from netkiln.profiling.cuda import CudaProfile, CudaTimes
from netkiln.profiling.cuda.views import explanation, table

from support import toys
from support.detectors import small_detector


def test_eager_and_replay_are_timed_side_by_side(any_gpu, cli, tmp_path):
    image = toys.save(tmp_path / "photo.png", toys.noise(0, 40, 30))
    command = "profile", small_detector(tmp_path), "--engine", "cuda", "--seconds", 0
    result = json.loads(cli(*command, "--images", image, "--precision", "fp16", "--json").out)
    assert result["precision"] == "fp16"
    assert result["total_ms"] == result["replay"]["network_ms"]
    assert len(result["layers"]) > 4
    for way in (result["eager"], result["replay"]):
        assert list(way["stages"]) == ["read", "launch", "gpu", "finish", "draw"]
        assert way["end_to_end_ms"] == pytest.approx(sum(way["stages"].values()))
        assert way["peak_bytes"] > 0

    outcome = cli(*command, "--no-cuda-graph", "--html", tmp_path / "page.html")
    for text in (outcome.out, (tmp_path / "page.html").read_text()):
        assert "There is no replay: CUDA graphs are turned off" in text
        assert "Replay ms" not in text


def test_the_table_shows_why_a_fifth_of_the_network_is_a_hundredth_of_the_whole():
    stages = {"read": 80.0, "launch": 4.5, "gpu": 0.5, "finish": 5.0, "draw": 10.0}
    eager = CudaTimes(5.0, 4.5, stages, 100.0, 10**6)
    replay = CudaTimes(4.0, 0.1, stages | {"launch": 0.1, "gpu": 3.9}, 99.0, 10**6)
    result = CudaProfile("net", "a GPU", "fp32", False, 4.0, eager, replay, None, 1, ())
    rows = {row[0]: row[1:] for row in table(result)[1]}
    assert rows["Network alone"] == ["5.000", "4.000", "20%"]
    assert rows["End to end"] == ["100.000", "99.000", "1%"]
    assert "saves 1%, because 95% of an image's time goes to stages that no graph" in explanation(result)[-1]
    assert explanation(result)[-1].endswith("most to read.")
