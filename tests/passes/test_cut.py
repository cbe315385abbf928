import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.model import Card, Model, Preprocessing, Source
from netkiln.passes.cut import cut

from support.onnx_text import assert_same, onnx_model

IMAGE = (1, 3, 4, 4)
BODY = "[relu] a = Relu(x); b = Neg(a); c = Add(a, b); [pool] d = GlobalMaxPool(c); y = Softmax<axis=1>(d)"
CARD = Card(task="classify", labels=("a", "b", "c"), preprocessing=Preprocessing(std=(255,)))


@pytest.fixture
def model():
    return Model(netkiln.load(onnx_model(IMAGE, BODY)).graph, CARD, Source("caffe", ""))


def test_a_cut_takes_names_of_layers_or_tensors(model):
    part = cut(model, ["relu"], ["c", "b"])
    assert_same(part, onnx_model("float[1, 3, 4, 4] a", "b = Neg(a); c = Add(a, b)", outputs="c, b"))
    assert (list(part.input_shapes), part.card, part.source, len(model.graph)) == (["a"], Card(), None, 5)


def test_the_card_keeps_what_is_still_true(model):
    assert cut(model, outputs=["pool"]).card == CARD
    assert cut(model, outputs=["c"]).card == Card(preprocessing=CARD.preprocessing)
    assert cut(model, inputs=["c"]).card == CARD.replace(preprocessing=None)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([], ["poool"], "Similar names: pool"),
        ([], ["x"], "is an input"),
        (["b"], [], "also depend on x"),
        (["a", "c"], [], r"depends on `inputs=\['a'\]`"),
    ],
)
def test_a_cut_that_cannot_be_made_says_why(model, inputs, outputs, message):
    with pytest.raises(UsageError, match=message):
        cut(model, inputs, outputs)
