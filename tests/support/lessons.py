"""Tiny networks, and data sets that they can learn in a few steps."""

import numpy as np

from netkiln.model import Card
from netkiln.model.graph import constant_of
from netkiln.ops.builder import GraphBuilder
from netkiln.passes.seed import seed_missing
from netkiln.training.results import Status
from netkiln.zoo.layers import LayerBuilder

from support.toys import PRIMARIES, UNIT, painted, save


def _speckled(rgb, random):
    return (0.6 * rgb + random.integers(0, 100, rgb.shape)).astype(np.uint8)


def mask_set(root, train=12, val=4, size=(16, 12)):
    """Blocks of red, green and blue, each of which is a class."""
    random = np.random.default_rng(0)
    save(root / "classes.txt", "\n".join(PRIMARIES))
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            mask = random.integers(0, 3, (size[1] // 4, size[0] // 4), np.uint8).repeat(4, 0).repeat(4, 1)
            save(root / split / f"{number}.png", _speckled(painted(mask), random))
            save(root / f"{split}annot" / f"{number}.png", mask)
    return root


def class_set(root, count=10):
    """A folder for each of three colours, with no splits."""
    random = np.random.default_rng(0)
    for name, color in PRIMARIES.items():
        for number in range(count):
            save(root / name / f"{number}.png", _speckled(np.full((12, 16, 3), color), random))
    return root


def _body(net, *, batch_norm=True, dropout=0.0):
    x = net.conv(net.input("image", (1, 3, 12, 16)), "first", 8, 3, bias=not batch_norm)
    x = net.op("Relu", net.batch_norm(x, "norm") if batch_norm else x, name="relu")
    return net.op("Dropout", x, dropout, name="drop") if dropout else x


def with_weights(model):
    """As if trained: it bears no mark of being seeded."""
    model = seed_missing(model)
    model.graph.metadata_props.clear()
    return model


def segmenter(classes=3, labels=(), tail=None, **body):
    """`tail` takes the builder and the logits, and gives the output."""
    net = LayerBuilder("painter")
    logits = net.conv(_body(net, **body), "head", classes, 1, bias=True)
    card = Card(task="segment", labels=labels, preprocessing=UNIT)
    return with_weights(net.finish([tail(net, logits) if tail else logits], card))


def classifier(classes=3, labels=(), tail=None, **body):
    net = LayerBuilder("sorter")
    logits = net.classifier(_body(net, **body), "head", classes)
    card = Card(task="classify", labels=labels, preprocessing=UNIT)
    return with_weights(net.finish([tail(net, logits) if tail else logits], card))


def root_of_negative():
    """A segmenter whose layer `root` gives NaN wherever an image has a white pixel."""
    builder = GraphBuilder("rooted")
    x = builder.op("Sub", 0.999, builder.input("image", (1, 3, 12, 16)), name="distance")
    x = builder.op("Sqrt", x, name="root")
    norm = (np.full(3, value, np.float32) for value in (1, 0, 0, 1))
    x = builder.op("BatchNormalization", x, *norm, name="norm")
    x = builder.op("Conv", x, np.ones((3, 3, 1, 1), np.float32), name="head")
    return builder.finish([x], Card(task="segment", preprocessing=UNIT))


def weights_of(model):
    return {name: constant_of(value) for name, value in model.graph.initializers.items()}


def logged_scalars(run):
    """TensorBoard's values, by tag and step."""
    from tensorboard.compat.proto.event_pb2 import Event

    logged = {}
    for path in sorted((run / "tensorboard").iterdir()):
        content = path.read_bytes()
        # A record is its length, a checksum, the message and another checksum.
        while size := int.from_bytes(content[:8], "little"):
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return logged


def at_step(step, action):
    """A `watch` that does something once that step is done."""
    return lambda event: action() if isinstance(event, Status) and event.step == step else None


def assert_same_weights(first, second):
    for file in ("last.onnx", "best.onnx"):
        assert (first / file).read_bytes() == (second / file).read_bytes()


def wide_segmenter(labels=tuple(PRIMARIES), size=(16, 12)):
    """Nearly all of its work is in channels that can be pruned."""
    net = LayerBuilder("wide")
    x = net.input("image", (1, 3, size[1], size[0]))
    for name, channels, kernel in (("first", 64, 1), ("second", 96, 3), ("third", 64, 1)):
        x = net.op("Relu", net.conv(x, name, channels, kernel, bias=True), name=f"{name}.relu")
    card = Card(task="segment", labels=labels, preprocessing=UNIT)
    return with_weights(net.finish([net.conv(x, "head", len(labels), 1, bias=True)], card))
