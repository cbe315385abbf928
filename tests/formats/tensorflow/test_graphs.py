"""Frozen graphs and checkpoints that the tests make, against TensorFlow's own answers."""

import numpy as np
import pytest

import netkiln
from netkiln.errors import ModelError, NetkilnWarning, UnsupportedError, UsageError

from support.tensorflow import assert_computes, layers, pixels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")]


def kernel(*shape):
    return np.random.default_rng(sum(shape)).normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)


def conv(tf, x, channels, name=None, stride=1, size=3):
    return tf.nn.conv2d(x, kernel(size, size, x.shape[3], channels), stride, "SAME", name=name)


@pytest.fixture
def frozen(tf, tmp_path):
    """Saves the graph that `network` makes of a placeholder. Gives its path, and a function that runs it."""

    def save(network, shape=(None, 12, 10, 3)):
        with tf.Graph().as_default() as graph:
            image = tf.compat.v1.placeholder(tf.float32, shape, "image")
            output = network(image)
        (path := tmp_path / "net.pb").write_bytes(graph.as_graph_def().SerializeToString())
        return path, lambda x, fetch=output: tf.compat.v1.Session(graph=graph).run(fetch, {image: x})

    return save


def shuffle(tf, x):
    _, height, width, channels = x.shape
    split = tf.reshape(x, [-1, height, width, 2, channels // 2])
    return tf.reshape(tf.transpose(split, [0, 1, 2, 4, 3]), [-1, height, width, channels])


def excite(tf, x):
    gate = tf.sigmoid(tf.matmul(tf.reduce_mean(x, [1, 2]), kernel(8, 8)))
    return x * tf.reshape(gate, [-1, 1, 1, 8])


def upsample(tf, x, size, stride, padding, output):
    return tf.nn.conv2d_transpose(x, kernel(size, size, 4, 8), [1, *output, 4], stride, padding)


BLOCKS = {
    "squeeze and excite": excite,
    "channel shuffle": shuffle,
    "split and join": lambda tf, x: tf.concat(tf.split(x, 2, axis=3)[::-1], -1),
    "slice and pad": lambda tf, x: tf.pad(x[:, 1:-2, ::2, 2:7], [[0, 0], [2, 1], [0, 3], [1, 0]], "REFLECT"),
    "attention by pixel": lambda tf, x: x * tf.nn.softmax(x) + tf.reduce_max(x, 3, keepdims=True) * kernel(1, 8)[0],
    "repeat": lambda tf, x: tf.repeat(tf.repeat(x, 2, 1), 3, 2),
    "resize": lambda tf, x: tf.compat.v1.image.resize_bilinear(tf.image.resize(x, [7, 9]), tf.shape(x)[1:3]),
    "depth to space": lambda tf, x: tf.nn.depth_to_space(x, 2),
    "dilation": lambda tf, x: tf.nn.atrous_conv2d(x, kernel(3, 3, 8, 4), 2, "SAME"),
    "pools": lambda tf, x: tf.nn.avg_pool2d(tf.nn.max_pool2d(x, 3, 2, "SAME"), 2, 2, "SAME"),
    "depthwise": lambda tf, x: tf.nn.depthwise_conv2d(x, kernel(3, 3, 8, 2), [1, 2, 2, 1], "SAME"),
    "transposed, odd": lambda tf, x: upsample(tf, x, 3, 2, "SAME", (23, 20)),
    "transposed, surplus": lambda tf, x: upsample(tf, x, 2, 4, "VALID", (48, 41)),
    "leaky by maximum": lambda tf, x: tf.maximum(0.1 * x, x),
    "one channel picked": lambda tf, x: tf.stack([x[..., 1], x[..., 5]], -1),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_between_convolutions_needs_no_change_of_layout(tf, frozen, name):
    path, run = frozen(lambda image: conv(tf, BLOCKS[name](tf, conv(tf, image, 8)), 5, "out"))
    model, x = netkiln.load(path), pixels(1, 12, 10, 3)
    assert model.input_shapes == {"image": (1, 3, 12, 10)}
    assert_computes(model, x, run(x))
    # One gives the output its layout back, and a shuffle is itself a transpose.
    assert len(layers(model, "Transpose")) == 1 + (name == "channel shuffle")


def test_a_dense_layer_takes_the_flattened_map_as_it_is_stored(tf, frozen):
    path, run = frozen(lambda image: tf.matmul(tf.reshape(conv(tf, image, 4), [-1, 480]), kernel(480, 7)) + 1)
    model, x = netkiln.load(path), pixels(1, 12, 10, 3)
    assert_computes(model, x, run(x))
    assert not layers(model, "Transpose")


def test_same_padding_follows_a_new_size(tf, frozen):
    path, run = frozen(lambda image: tf.nn.max_pool2d(conv(tf, image, 4, stride=2), 3, 2, "SAME"), (1, None, None, 3))
    with pytest.raises(UsageError, match="`size="):
        netkiln.load(path)
    x = pixels(1, 13, 9, 3)
    assert_computes(netkiln.load(netkiln.load(path, size=(16, 12)), size=(9, 13)), x, run(x))


def test_a_fixed_batch_becomes_one(tf, frozen):
    path, run = frozen(lambda image: tf.reshape(conv(tf, image, 4), [6, -1, 2]), (6, 12, 10, 3))
    model, x = netkiln.load(path), pixels(6, 12, 10, 3)
    assert list(model.output_shapes.values()) == [(1, 240, 2)]
    assert_computes(model, x, run(x))


def test_the_graph_is_cut_at_tensorflow_names(tf, frozen):
    path, run = frozen(lambda image: conv(tf, tf.nn.relu(conv(tf, conv(tf, image, 8, "a"), 6, "b"), "b/Relu"), 5, "c"))
    x = pixels(1, 12, 10, 3)
    part = netkiln.load(path, inputs=["a"], outputs=["b/Relu:0"])
    assert (part.input_shapes, part.output_shapes) == ({"a": (1, 8, 12, 10)}, {"b/Relu": (1, 12, 10, 6)})
    assert_computes(part, run(x, "a:0"), run(x, "b/Relu:0"))
    assert list(netkiln.load(path, outputs=["c.transpose"]).output_shapes.values()) == [(1, 12, 10, 5)]
    with pytest.raises(UsageError, match="Similar names: b/Relu"):
        netkiln.load(path, outputs=["b/relu"])


def test_an_operator_that_touches_files_is_refused_and_never_run(tf, frozen, tmp_path):
    def network(image):
        features = conv(tf, image, 4, "features")
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "written"), "x")]):
            return features * tf.strings.to_number(tf.io.read_file(str(tmp_path / "written")))

    path, _ = frozen(network)
    with pytest.raises(UnsupportedError, match=r"(?s)ReadFile.*`outputs=\['features'\]`"):
        netkiln.load(path)
    assert layers(netkiln.load(path, outputs=["features"]), "Conv") == ["features"]
    assert not (tmp_path / "written").exists()


def test_an_input_pipeline_is_left_out_by_the_flag_that_the_error_gives(tf, tmp_path):
    with tf.Graph().as_default() as graph:
        photo = tf.io.decode_jpeg(tf.compat.v1.placeholder(tf.string, []), 3)
        conv(tf, tf.multiply(tf.cast(photo, tf.float32)[None], 0.5, "scaled"), 4, "out")
    (path := tmp_path / "net.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(UnsupportedError, match=r"`inputs=\['scaled'\]`"):
        netkiln.load(path)
    assert netkiln.load(path, inputs=["scaled"], size=8).input_shapes == {"scaled": (1, 3, 8, 8)}


def save_training_graph(tf, folder, *, heads=1, switch=True, seed=0):
    """Batch norm and dropout behind switches, a loss and an optimiser. Gives the scores for `pixels`."""
    v1 = tf.compat.v1
    random = np.random.default_rng(seed)
    with tf.Graph().as_default(), v1.Session() as session:
        image, labels = (
            v1.placeholder(tf.float32, (None, 8, 8, 3), "image"),
            v1.placeholder(tf.float32, (None, 8, 8, 2)),
        )
        training, keep = v1.placeholder(tf.bool, name="phase"), v1.placeholder(tf.float32)
        x = tf.nn.conv2d(image, v1.Variable(kernel(3, 3, 3, 4)), 1, "SAME")
        scale, offset, mean, variance = (v1.Variable(random.uniform(0.5, 2, 4).astype("f")) for _ in range(4))
        inferred = (
            v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0] if not switch else None
        )
        if switch:
            x = expected = v1.cond(
                training,
                lambda: v1.nn.fused_batch_norm(x, scale, offset)[0],
                lambda: v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0],
            )
        else:
            x, *statistics = v1.nn.fused_batch_norm(x, scale, offset)
            for moving, seen in zip((mean, variance), statistics, strict=True):
                v1.assign_sub(moving, (moving - seen) * 0.01)
            expected = inferred
        weights, loss = [v1.Variable(kernel(1, 1, 4, 2) + index) for index in range(heads)], 0
        for index, weight in enumerate(weights):
            scores = tf.nn.softmax(
                tf.nn.conv2d(v1.nn.dropout(x, keep_prob=keep), weight, 1, "SAME"), name=f"head{index}"
            )
            loss -= tf.reduce_mean(labels * tf.math.log(scores + 1e-9))
        v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "model.ckpt"))
        scores = tf.nn.softmax(tf.nn.conv2d(expected, weights[0], 1, "SAME"))
        return session.run(scores, {image: pixels(1, 8, 8, 3), training: False})


def test_a_training_graph_is_set_to_inference(tf, tmp_path):
    for seed in (0, 1):  # The second has the same graph and other weights, which the cache must notice.
        expected = save_training_graph(tf, tmp_path, seed=seed)
        with pytest.warns(NetkilnWarning, match="head0 is taken as its output"):
            model = netkiln.load(tmp_path / "model.ckpt.meta")
        assert_computes(model, pixels(1, 8, 8, 3), expected)
        assert len(layers(model, "BatchNormalization")) == 1


def test_batch_norm_saved_in_training_mode_uses_its_moving_statistics(tf, tmp_path):
    expected = save_training_graph(tf, tmp_path, switch=False)
    with pytest.warns(NetkilnWarning, match="use their moving statistics"):
        model = netkiln.load(tmp_path / "model.ckpt.meta", outputs=["head0"])
    assert_computes(model, pixels(1, 8, 8, 3), expected)


def test_dequantized_weights_of_almost_no_range_are_zero(tf, frozen):
    def network(image):
        bias = tf.raw_ops.Dequantize(
            input=tf.constant(np.array([0, 255], np.uint8), tf.quint8),
            min_range=0.0,
            max_range=1.2e-38,
            mode="MIN_FIRST",
        )
        return conv(tf, image, 2, "plain") + bias

    path, run = frozen(network)
    assert_computes(netkiln.load(path), pixels(1, 12, 10, 3), run(pixels(1, 12, 10, 3), "plain:0"))


def test_a_frozen_batch_norm_in_training_mode_uses_the_images_statistics(tf, frozen):
    parameters = [1.0, 2], [3.0, 4], [5.0, 6], [7.0, 8]
    path, run = frozen(lambda image: tf.compat.v1.nn.fused_batch_norm(conv(tf, image, 2), *parameters)[0])
    with pytest.warns(NetkilnWarning, match="each image's own statistics"):
        model = netkiln.load(path)
    assert_computes(model, pixels(1, 12, 10, 3), run(pixels(1, 12, 10, 3)))


def test_ambiguous_outputs_are_listed(tf, tmp_path):
    save_training_graph(tf, tmp_path, heads=2)
    with pytest.raises(UsageError, match="could be any of head0, head1"):
        netkiln.load(tmp_path / "model.ckpt.meta")


def test_damaged_files_are_named(tf, tmp_path):
    save_training_graph(tf, tmp_path)
    meta, data = tmp_path / "model.ckpt.meta", tmp_path / "model.ckpt.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:40])
    with pytest.raises(ModelError, match=r"model\.ckpt is damaged"):
        netkiln.load(meta)
    (tmp_path / "model.ckpt.index").unlink()
    with pytest.raises(ModelError, match="has no weights for its variables"):
        netkiln.load(meta)
    meta.write_bytes(meta.read_bytes()[:999])
    with pytest.raises(ModelError, match="is not a TensorFlow MetaGraphDef"):
        netkiln.load(meta)
