import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model import Card, Preprocessing

from support.answers import demo_lines, int8_verdict, saved_photos, verdict_on
from support.heads import fixed_model, photo
from support.onnx_text import onnx_model, weights

VECTOR, TOKENS = np.float32([[3, -4, 0.5]]), np.zeros((1, 5, 3), np.float32)
CARD = Card(task="embed", preprocessing=Preprocessing())
PHOTOS = [photo(4, 4, seed).repeat(4, 0).repeat(4, 1) for seed in range(60)]


def embedder(tail="y = Identity(v)", offset=0, **options):
    body = f"c = Conv<strides=[4,4]>(x, w); r = Relu(c); f = Flatten(r); v = Gemm(f, g, b); {tail}"
    constants = {"w": weights(8, 3, 4, 4), "g": weights(128, 32), "b": np.full(32, float(offset)), "e": 1e-12, "a": [1]}
    return netkiln.load(onnx_model((1, 3, 16, 16), body, **constants), preprocess="signed", **options)


def test_the_one_vector_is_taken_from_beside_the_tokens():
    assert ReferenceEngine(fixed_model([TOKENS, VECTOR], CARD)).predict(photo(9, 9)).embedding.tolist() == [3, -4, 0.5]
    for outputs, cause in (([TOKENS], "not one vector"), ([VECTOR, VECTOR], "several vectors")):
        with pytest.raises(UsageError, match=cause):
            ReferenceEngine(fixed_model(outputs, CARD)).predict(photo(9, 9))


@pytest.mark.parametrize(
    ("tail", "task"),
    [
        ("y = LpNormalization(v)", "embed"),
        ("n = ReduceL2(v, a); m = Clip(n, e); y = Div(v, m)", "embed"),
        ("n = ReduceSum(v, a); y = Div(v, n)", "raw"),
        ("y = Identity(v)", "raw"),
    ],
)
def test_only_a_unit_length_shows_an_embedding(tail, task):
    assert embedder(tail).card.task == task


def test_run_stores_the_vector(tmp_path):
    source = saved_photos(tmp_path, PHOTOS[:1]) / "000.png"
    (result,) = netkiln.run(fixed_model([VECTOR], CARD), source, output=tmp_path / "v.npz", engine="reference")
    assert result.to_record()["embedding"] == np.load(tmp_path / "v.npz")["embedding"].tolist() == [3, -4, 0.5]


@pytest.mark.slow
def test_the_demo_prints_it(tmp_path):
    outputs = [TOKENS, VECTOR]
    assert demo_lines(tmp_path, fixed_model(outputs, CARD), outputs, photo(9, 9)) == ["3", "-4", "0.5"]


def test_a_sound_int8_model_passes_and_noisy_vectors_fail(tmp_path):
    model, random = embedder(task="embed"), np.random.default_rng(0)
    sound = int8_verdict(model, PHOTOS, tmp_path)
    assert (sound.measure, sound.further[0].name, sound.passed) == ("cosine", "neighbours", True)
    noisy = verdict_on(model, PHOTOS, lambda vector: vector + random.normal(0, 0.35 * vector.std(), vector.shape))
    assert 0.9 < noisy.value < 0.97 and noisy.passed is False


def test_vectors_that_keep_only_what_all_share_fail_on_their_neighbours():
    result = verdict_on(embedder(offset=1000, task="embed"), PHOTOS, lambda vector: np.full_like(vector, 1000))
    assert result.value > 0.999 and result.passed is False


def test_frames_of_one_scene_may_change_places():
    random = np.random.default_rng(0)
    frames = [rgb ^ random.integers(0, 2, rgb.shape, np.uint8) for rgb in PHOTOS[:4] for _ in range(12)]
    result = verdict_on(embedder(task="embed"), frames, lambda vector: vector * random.normal(1, 0.03, vector.shape))
    assert result.passed is True


def test_it_is_scored_by_the_class_of_the_nearest_image(tmp_path):
    first, second = ([rgb ^ np.uint8(level) for level in range(3)] for rgb in PHOTOS[:2])
    # One of the second kind is filed with the first, so it alone is missed.
    saved_photos(tmp_path / "a", [*first, second[0] ^ np.uint8(8)])
    saved_photos(tmp_path / "b", second)
    saved_photos(tmp_path / "alone", PHOTOS[2:3])
    result = netkiln.evaluate(embedder(task="embed"), tmp_path, engine="reference")
    assert (result.task, result.metrics["recall1"]) == ("embed", pytest.approx(6 / 7))


def test_classes_of_one_image_each_give_no_score_and_say_why(tmp_path):
    saved_photos(tmp_path / "a", PHOTOS[:1])
    saved_photos(tmp_path / "b", PHOTOS[1:2])
    with pytest.warns(netkiln.NetkilnWarning, match="no class has two images"):
        assert np.isnan(netkiln.evaluate(embedder(task="embed"), tmp_path, engine="reference").metrics["recall1"])
