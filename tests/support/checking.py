"""Small networks for `check`, and engines that go wrong on purpose."""

import numpy as np

import netkiln
from netkiln.engines.reference import ReferenceEngine

from support.onnx_text import batch_norm, onnx_model, weights

SHAPE = (1, 3, 12, 10)


def arrays(count, seed=0, shape=SHAPE):
    return list(np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32))


def network(body, shape=SHAPE, **constants):
    return netkiln.load(onnx_model(shape, body, **constants))


def chain(first=1.0, second=1.0, last=1.0):
    """Three convolutions, with their weights times these."""
    return network(
        "[first] a = Conv<pads=[1,1,1,1]>(x, w1); [norm] n = BatchNormalization(a, g, b, m, v); [act] r = Relu(n);"
        '[second] c = Conv<pads=[1,1,1,1]>(r, w2); ["second/Relu"] s = Relu(c);'
        "[pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s); [last] y = Conv(p, w3)",
        w1=weights(8, 3, 3, 3) * first,
        w2=weights(8, 8, 3, 3) * second,
        w3=weights(4, 8, 1, 1) * last,
        **batch_norm(8),
    )


def unpooling(shape=SHAPE):
    return network(
        "[conv] a = Conv(x, w); [pool] p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a);"
        "[unpool] y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
        shape,
        w=np.eye(3).reshape(3, 3, 1, 1),
    )


def with_a_near_tie(x):
    """For `unpooling`: index 0 beats index 1 by a millionth, and the row below by far."""
    x = x.copy()
    x[0, 0, :2, :2] = [[0.9, 0.9 - 1e-6], [-0.5, -0.5]]
    return x


class Faulty(ReferenceEngine):
    """The reference, except that `change` is applied to one tensor."""

    def __init__(self, model, tensor, change):
        super().__init__(model)
        self._tensor, self._change = tensor, change

    def _run(self, inputs):
        found = dict(self._trace(inputs, {}))
        return [found[name] for name in self.model.output_shapes]

    def _compute(self, node, arrays):
        results = zip(node.outputs, super()._compute(node, arrays), strict=True)
        return [self._change(array) if value.name == self._tensor else array for value, array in results]


def first_index_set_to(index):
    def change(indices):
        indices.flat[0] = index
        return indices

    return change


def statuses(report):
    return {layer.name: layer.status for layer in report.layers}


def blamed(report):
    assert (report.passed is False) == (report.first_failure is not None)
    return report.first_failure and (report.first_failure.name, report.first_failure.cause)
