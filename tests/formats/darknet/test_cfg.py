import pytest
from formats.darknet.darknet_files import CONV, DETECTOR, read, write_cfg

from netkiln.data.paths import locate
from netkiln.errors import ModelError, NetkilnWarning
from netkiln.formats.darknet import read_cfg, read_data

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("=", " =\t").replace(",", ",  ").replace("\n", " \n\n  ").encode(),
        lambda text: ("# caf\xe9\n; note\n" + text.rstrip()).encode("cp1252"),
        lambda text: text.replace("]", "] # a layer").replace("1,2\n", "1,2 ### P5, P6\n").encode(),
        lambda text: text.replace("[net]", "[network]").replace("convolutional", "conv").encode(),
        lambda text: text.replace("5,6", "5,6, 7,8,").replace("filters=8", "filters=8.0").encode(),
    ],
)
def test_a_cfg_as_people_save_it_loads_like_a_clean_one(save, tmp_path):
    cfg = write_cfg(tmp_path, DETECTOR)
    clean = read(cfg)
    cfg.write_bytes(save(cfg.read_text()))
    model = read(cfg)
    assert (model.card, model.output_shapes) == (clean.card, {"conv_1": (1, 14, 8, 12)})


@pytest.mark.parametrize(
    ("lines", "warning", "last_operator"),
    [
        ("filters=2 filters=3", "line 7: filters=3 repeats filters=2", "Sigmoid"),
        ("filters=2.7", "line 6: filters=2.7: 2.7 is read as 2", "Sigmoid"),
        ("filters=2 batch_normalise=1", r"line 7: batch_normalise=1 .*\(is it batch_normalize\?\)", "Sigmoid"),
        ("filters=2 leaky", "line 7: leaky is not key=value", "Sigmoid"),
        ("filters=2 activation=Leaky", "line 7: activation=Leaky is not a Darknet activation", "Relu"),
    ],
)
def test_a_slip_is_read_as_darknet_reads_it_with_a_warning(lines, warning, last_operator, tmp_path):
    with pytest.warns(NetkilnWarning, match=warning):
        model = read(write_cfg(tmp_path, f"[convolutional] {lines}"))
    assert list(model.output_shapes.values()) == [(1, 2, 8, 12)]
    assert [node.op_type for node in model.graph] == ["Conv", last_operator]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "net.cfg does not start with"),
        ("[metadata] name=x", "not a Darknet cfg"),
        ("<html>", "net.cfg line 1: a Darknet cfg starts with"),
        ("[net] width=1", "has no layers"),
        ("[net] [conv", "line 2: .* closing bracket"),
        ("[net] height=4 channels=3 [conv]", r"\[net\] .* has no width="),
        ("[net] Width=4 [conv]", "has no width=\n  Write Width in lower case"),
        ("[net] width=four height=4 channels=3 [conv]", "line 2: width=four is not a usable number"),
    ],
)
def test_a_broken_cfg_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(write_cfg(tmp_path, text, net=""))


def test_a_network_may_take_a_vector(tmp_path):
    model = read(write_cfg(tmp_path, "[connected] output=2 [softmax]", net="[net] inputs=5"))
    assert (model.input_shapes, model.card.preprocessing) == ({"input": (1, 5)}, None)


def test_training_settings_can_be_read(tmp_path):
    net = read_cfg(write_cfg(tmp_path, CONV, net="[net] learning_rate=1e-3 steps=-1,400 scales=.1,10 policy=steps"))[0]
    assert (net.number("learning_rate", 1), net.text("policy"), net.integer("batch", 1)) == (0.001, "steps", 1)
    assert (net.integers("steps"), net.numbers("scales")) == ([-1, 400], [0.1, 10])


@pytest.mark.parametrize(
    "written",
    ["my data/train.txt", '"my data/train.txt" # mine', "C:\\darknet\\my data\\train.txt", "/home/a/my data/train.txt"],
)
def test_a_data_file_finds_what_it_names(written, tmp_path):
    for folder in ("cfg", "my data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "my data/train.txt").touch()
    (tmp_path / "cfg/a.data").write_text(f"classes= 3\r\n#valid = x\r\ntrain  = {written}\r\n")
    data = read_data(tmp_path / "cfg/a.data")
    assert (data.integer("classes"), "valid" in data) == (3, False)
    assert locate(data.text("train"), tmp_path / "cfg/a.data") == tmp_path / "my data/train.txt"
    assert locate("my data/absent.txt", tmp_path / "cfg/a.data") is None
