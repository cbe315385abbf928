import numpy as np
import pytest

import netkiln
from netkiln.data.datasets import open_dataset
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model import Card, Preprocessing

from support.answers import demo_lines, int8_verdict, saved_photos, verdict_on
from support.heads import fixed_model, photo
from support.onnx_text import onnx_model

ALPHABET = 'a"é #7'


def scores_for(path, blank=0):
    """Steps x classes. Each step's own class has a probability of 0.7, and - is the blank."""
    classes = f"{ALPHABET}-" if blank else f"-{ALPHABET}"
    return np.float32([[0.7 if symbol == step else 0.05 for symbol in classes] for step in path])


def read(output, **options):
    model = netkiln.load(fixed_model([output]), preprocess="unit", **{"labels": list(ALPHABET)} | options)
    return ReferenceEngine(model).predict(photo(9, 9))


@pytest.mark.parametrize("shaped", [lambda t: t[None], lambda t: t[:, None], lambda t: t.T[None]])
def test_repeats_merge_unless_a_blank_parts_them(shaped):
    found = read(np.log(shaped(scores_for('-aa-a"éé #-7---'))))
    assert (found.task, found.text, found.score) == ("text", 'aa"é #7', pytest.approx(0.7))


def test_a_blank_that_comes_last_is_seen_in_the_network_or_in_the_alphabet():
    assert read(scores_for("----a7--------", blank=-1)[None]).text == "a7"
    assert read(scores_for("a7a7a7a7a7a7", blank=-1)[None], labels=[*ALPHABET, "<blank>"]).text == "a7" * 6


@pytest.mark.parametrize(
    "content",
    [
        'a"é #7\n',
        '\ufeffa\r\n"\r\né\r\n \r\n#\r\n7',
        'a\n"\né\n\n#\n7\n\n',
        'blank\na\n"\né\n \n#\n7\n',
    ],
)
def test_an_alphabet_keeps_its_spaces_quotes_and_hashes(content, tmp_path):
    (tmp_path / "keys.txt").write_bytes(content.encode())
    assert read(scores_for('--------# é"7')[None], labels=tmp_path / "keys.txt").text == '# é"7'


def test_paddles_alphabet_lacks_its_last_space():
    assert read(scores_for("--------a7a--")[None], labels=list("abcde")).text == "a a"


@pytest.mark.parametrize(("labels", "cause"), [(None, "no alphabet"), (list("abc"), "alphabet has 3")])
def test_an_alphabet_that_does_not_fit_is_refused(labels, cause):
    with pytest.raises(UsageError, match=f"7 classes with the blank, and .*{cause}"):
        read(scores_for("-" * 12)[None], labels=labels, task="text")


@pytest.mark.slow
def test_the_demo_prints_the_line(tmp_path):
    output = np.log(scores_for('-aa-a"éé #-7---').T[None])
    model = fixed_model([output], Card(task="text", labels=tuple(ALPHABET), preprocessing=Preprocessing()))
    assert demo_lines(tmp_path, model, [output], photo(9, 9)) == ['"aa"é #7" 0.700']


def colour_reader():
    """Reads bars of red, green and blue as r, g and b. White is the blank."""
    weights = np.array([np.ones(3) * 0.6, *(2 * np.eye(3) - 1)])[..., None, None] * np.ones((4, 4))
    body = "c = Conv<strides=[4,4]>(x, w); s = Reshape(c, shape); y = Transpose<perm=[0,2,1]>(s)"
    proto = onnx_model((1, 3, 4, 64), body, w=weights, shape=[1, 4, 16])
    return netkiln.load(proto, labels=list("rgb"), preprocess="unit")


def bars(word):
    colours = [colour for letter in word for colour in (255 * np.eye(3)["rgb".index(letter)], [255] * 3)]
    return np.uint8(colours).repeat(4, axis=0)[None].repeat(4, axis=0)


WORDS = ["".join(np.random.default_rng(seed).choice(list("rgb"), 8)) for seed in range(24)]


def test_a_sound_int8_model_passes_and_one_lost_character_a_line_fails(tmp_path):
    model, photos = colour_reader(), [bars(word) for word in WORDS]
    sound = int8_verdict(model, photos, tmp_path)
    assert (sound.measure, sound.value, sound.passed) == ("characters", 1, True)

    def lose_the_first(scores):
        scores[0, 0, 0] = scores[0, 0].max() + 0.1
        return scores

    spoilt = verdict_on(model, photos, lose_the_first)
    assert (spoilt.value, spoilt.passed) == (7 / 8, False) and spoilt.scores_db > spoilt.scores_threshold


@pytest.mark.parametrize(("second", "share"), [(0.449, 1), (0.4, 0.5)])
def test_only_a_step_where_the_reference_ties_may_tip(second, share):
    output = scores_for("--a--7------")
    output[2, 1:3] = 0.45, second
    model = netkiln.load(fixed_model([np.log(output[None])]), preprocess="unit", labels=list(ALPHABET))
    tipped = verdict_on(model, [photo(9, 9)], lambda scores: scores + 0.2 * (np.arange(7) == 2), "fp16")
    assert tipped.value == share


def test_it_is_scored_by_edits(tmp_path):
    saved_photos(tmp_path, [bars(word) for word in WORDS[:3]])
    truths = [WORDS[0], WORDS[1].upper(), WORDS[2][1:]]
    (tmp_path / "gt.txt").write_text("".join(f"{index:03}.png\t{text}\n" for index, text in enumerate(truths)))
    result = netkiln.evaluate(colour_reader(), tmp_path, engine="reference")
    assert result.metrics == pytest.approx({"cer": (8 + 1) / 23, "lines": 1 / 3, "caseless": 2 / 3})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rec_gt_test.txt", '000.png\t"007", #1\r\n\r\n001.png\t12\r\n'),
        ("gt.txt", '\ufeff000.png, "\\"007\\", #1"\n001.png, "12"\n'),
        ("labels.csv", 'filename,words\n000.png,"""007"", #1"\n001.png,12\n'),
        ("labels.csv", 'Plates\n\nText;File;Seen\n"""007"", #1";000.png;yes\n;;\n12;001.png;no\n'),
        ("val.txt", '000.png "007", #1\n001.png 12'),
    ],
)
def test_text_lists_keep_their_punctuation(name, content, tmp_path):
    (saved_photos(tmp_path, [photo(8, 8)] * 2) / name).write_bytes(content.encode())
    dataset = open_dataset(tmp_path, task="text")
    assert [sample.read()[1].text for sample in dataset.samples] == ['"007", #1', "12"] and not dataset.findings


def test_an_unquoted_comma_in_a_table_keeps_the_space_after_it(tmp_path):
    saved_photos(tmp_path, [photo(8, 8)] * 2)
    (tmp_path / "labels.csv").write_text("filename,words\n000.png,Paris, France\n001.png, 1,000\n")
    texts = [sample.read()[1].text for sample in open_dataset(tmp_path, task="text").samples]
    assert texts == ["Paris, France", "1,000"]


def test_the_audit_names_a_line_with_no_text_and_a_missing_image(tmp_path):
    saved_photos(tmp_path, [photo(8, 8, seed) for seed in range(3)])
    (tmp_path / "gt.txt").write_text("000.png\tone\n001.png\n002.png\ttwo\nlost.png\tthree\n")
    found = netkiln.audit(tmp_path).findings
    assert {(finding.file.name, finding.line) for finding in found} == {("gt.txt", 2), ("lost.png", None)}
