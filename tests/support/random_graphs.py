"""Seeded random graphs, for the faults that only arise where operators meet.

Each function in `_LAYERS` adds a few layers that read a given tensor. ONNX Runtime says what shape they give.
"""

import math

import numpy as np

from support.onnx_text import onnx_model, run_onnx

_MOST_ELEMENTS = 12_000
_CHANNELS = (1, 2, 3, 4, 5, 6, 8, 12, 13, 16, 17, 24, 33)
_FUNCTIONS = (
    *("Relu", "Relu", "Relu", "LeakyRelu<alpha=0.1>", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Mish", "Elu"),
    *("Gelu", "Softplus", "Abs", "Neg", "Identity"),
)


class _Misfit(Exception):
    """These layers cannot read that tensor."""


class Graph:
    """`proto` is the ONNX model, and `str` gives its text."""

    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.lines, self.constants, self.read = [], {}, set()
        # Tensors that no later layer may choose to read.
        self.hidden = set()
        self.inputs = {
            name: (1, self.pick(_CHANNELS), self.between(1, 13), self.between(5, 13))
            for name in ("x", "z")[: 1 + self.chance(0.15)]
        }
        self.shapes = dict(self.inputs)
        for name in self.inputs:
            self._grow(name, (_conv, _matmul) if self.chance(0.7) else _LAYERS)
        for _ in range(self.between(2, 6)):
            names = [name for name in self.shapes if name not in self.hidden]
            self._grow(names[-1] if self.chance(0.65) else self.pick(names), _LAYERS)
        if not any("Conv" in line or "MatMul" in line for line in self.lines) or self.chance(0.5):
            self._grow(list(self.shapes)[-1], (_conv, _matmul))
        computed = [name for name in self.shapes if name not in self.inputs]
        self.outputs = [name for name in computed if name not in self.read or self.chance(0.08)]
        self.outputs = [name for name in self.outputs if name not in self.hidden]
        self.proto = _model(self.inputs, self.lines, self.outputs, self.constants)

    def __str__(self):
        shown = {name: a.tolist() if a.size <= 8 else f"float{list(a.shape)}" for name, a in self.constants.items()}
        return "\n".join([f"graph {self.seed}: {self.inputs} => {self.outputs}", *self.lines, str(shown)])

    def samples(self, count):
        """Seeded inputs. Their channels differ in size, as a photo's features do."""
        random = np.random.default_rng([self.seed, 1])
        sizes = [(shape, random.uniform(0.5, 2, (shape[1], 1, 1))) for shape in self.inputs.values()]
        return [[(size * random.uniform(-1, 1, shape)).astype("f4") for shape, size in sizes] for _ in range(count)]

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def chance(self, share):
        return bool(self.random.random() < share)

    def axis(self, x):
        """Any axis, counted from either end."""
        rank = len(self.shapes[x])
        return self.between(int(rank > 1 and self.chance(0.85)), rank - 1) - rank * self.chance(0.3)

    def shape(self, x, *ranks):
        if len(self.shapes[x]) not in ranks:
            raise _Misfit
        return self.shapes[x]

    def weights(self, *shape, terms=3):
        """A sum of so many `terms` keeps its inputs' size."""
        return self.random.uniform(-1, 1, shape) * math.sqrt(3 / terms)

    def factors(self, *shape):
        """Of either sign, and far from zero."""
        return self.random.uniform(0.5, 1.5, shape) * self.random.choice([1, 1, -1], shape)

    def other(self, x, fits):
        """An earlier tensor whose shape fits, or None. `x` itself is seldom taken."""
        names = [name for name, shape in self.shapes.items() if name not in self.hidden and fits(shape)]
        names = [name for name in names if name != x or self.chance(0.1)]
        return self.pick(names) if names else None

    def add(self, operator, *operands, outputs=1, **attributes):
        """Operands are tensors' names, constants, or None for one that is left out."""
        constants, names = {}, []
        for operand in operands:
            if operand is not None and not isinstance(operand, str):
                array, operand = np.asarray(operand), f"c{len(self.constants) + len(constants)}"
                constants[operand] = array.astype("f4") if array.dtype.kind == "f" else array
            names.append(operand or "")
        made = [f"t{len(self.shapes) + index}" for index in range(outputs)]
        settings = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in attributes.items())
        line = f"{', '.join(made)} = {operator}{f'<{settings}>' if settings else ''}({', '.join(names)})"
        inputs = {name: self.shapes[name] for name in names if name in self.shapes}
        zeros = (np.zeros(shape, "f4") for shape in inputs.values())
        results = run_onnx(_model(inputs, [line], made, constants), *zeros)
        if not all(array.ndim and 0 < array.size <= _MOST_ELEMENTS for array in results):
            raise _Misfit
        self.lines.append(f"{line}  # {' '.join(str(array.shape) for array in results)}")
        self.constants |= constants
        self.shapes |= {name: array.shape for name, array in zip(made, results, strict=True)}
        self.read |= inputs.keys()
        return self.pick(made)

    def _grow(self, x, layers):
        while True:
            before = self.lines.copy(), self.constants.copy(), self.shapes.copy(), self.read.copy()
            try:
                self.pick(layers)(self, x)
            except _Misfit:
                self.lines, self.constants, self.shapes, self.read = before
                x = x if self.chance(0.9) else self.pick(list(self.inputs))
            else:
                return


def _model(inputs, lines, outputs, constants):
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    return onnx_model(declared, "\n".join(lines) + "\n", outputs=", ".join(outputs), **constants)


def _window(graph, sizes, dilates=True):
    """Attributes of a window that fits, with uneven padding."""
    kernel = [graph.pick((1, 2, 3, 3, 3, 5))] * len(sizes)
    kernel = [graph.pick((1, 2, 3, 4)) if graph.chance(0.25) else size for size in kernel]
    pads = [graph.between(0, size - 1) if graph.chance(0.3) else size // 2 for size in kernel * 2]
    dilations = [1 + (dilates and graph.chance(0.15)) for _ in kernel]
    for axis, size in enumerate(sizes):
        if (kernel[axis] - 1) * dilations[axis] >= size + sum(pads[axis :: len(sizes)]):
            raise _Misfit
    strides = [graph.pick((1, 1, 1, 2, 2, 3)) for _ in kernel]
    return {"kernel_shape": kernel, "pads": pads, "strides": strides, **({"dilations": dilations} if dilates else {})}


def _filters(graph, channels):
    """Groups, and filters in each."""
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    groups = graph.pick((1, 1, 1, channels, graph.pick(divisors)))
    return groups, graph.pick(_CHANNELS if groups == 1 else (1, 1, 2, 3, channels // groups))


def _conv(graph, x, gain=1):
    _, channels, *sizes = graph.shape(x, 3, 4)
    (groups, filters), window = _filters(graph, channels), _window(graph, sizes)
    shape = channels // groups, *window["kernel_shape"]
    weights = graph.weights(groups * filters, *shape, terms=math.prod(shape))
    bias = [graph.weights(groups * filters) / 2 * max(gain, 1)] * graph.chance(0.7)
    x = graph.add("Conv", x, gain * weights, *bias, group=groups, **window)
    return _finish(graph, x) if gain <= 1 else x


def _overflow(graph, x):
    """Values too large for FP16, between a convolution that makes them and one that shrinks them again."""
    before, gain = set(graph.shapes), 10 ** graph.random.uniform(4.5, 6)
    x = _conv(graph, x, gain)
    for _ in range(graph.between(0, 3)):
        kind = graph.pick((_pool, _slice, _transpose, _resize, _pad, _shuffle, _split, "Relu", "Add", "Concat"))
        if kind in ("Add", "Concat"):
            x = graph.add(kind, x, _alike(graph, x), **({"axis": graph.axis(x)} if kind == "Concat" else {}))
        else:
            x = graph.add(kind, x) if kind == "Relu" else kind(graph, x)
    large = graph.shapes.keys() - before
    x = _conv(graph, x, 1 / gain)
    graph.hidden |= large
    return x


def _transposed(graph, x):
    _, channels, *sizes = graph.shape(x, 3, 4)
    (groups, filters), window = _filters(graph, channels), _window(graph, sizes)
    window["pads"] = np.minimum(window["pads"], (np.tile(window["kernel_shape"], 2) - 1) // 2).tolist()
    weights = graph.weights(channels, filters, *window["kernel_shape"], terms=2 * channels // groups)
    extra = [graph.between(0, stride - 1) for stride in window["strides"]]
    bias = [graph.weights(groups * filters) / 2] * graph.chance(0.7)
    return _finish(graph, graph.add("ConvTranspose", x, weights, *bias, group=groups, output_padding=extra, **window))


def _alike(graph, x):
    """A new tensor of the same shape."""
    shape = graph.shapes[x]
    if len(shape) == 4 and shape[1] < 64 and graph.chance(0.7):
        side, groups = graph.pick((1, 3)), graph.pick((1, shape[1]))
        weights = graph.weights(shape[1], shape[1] // groups, side, side, terms=shape[1] // groups * side**2)
        return _finish(graph, graph.add("Conv", x, weights, group=groups, pads=[side // 2] * 4))
    return graph.pick((_function, _with_constant, _batch_norm))(graph, x)


def _finish(graph, x):
    """What usually follows a layer with weights."""
    for layer, share in ((_batch_norm, 0.15), (_function, 0.5), (_batch_norm, 0.08)):
        x = layer(graph, x) if len(graph.shapes[x]) > 1 and graph.chance(share) else x
    return x


def _matmul(graph, x, columns=None):
    depth, columns = graph.shapes[x][-1], columns or graph.pick(_CHANNELS)
    if depth > 500:
        raise _Misfit
    x = graph.add("MatMul", x, graph.weights(depth, columns, terms=depth))
    return _finish(graph, graph.add("Add", x, graph.weights(columns)) if graph.chance(0.4) else x)


def _gemm(graph, x):
    x = graph.add("Flatten", x, axis=graph.between(1, len(graph.shapes[x])))
    depth, columns, turned = graph.shapes[x][1], graph.pick(_CHANNELS), graph.chance(0.5)
    weights = graph.weights(*(depth, columns)[:: -1 if turned else 1], terms=depth)
    scales = {"alpha": 0.5, "beta": 2.0} if graph.chance(0.2) else {}
    return _finish(graph, graph.add("Gemm", x, weights, graph.weights(columns), transB=int(turned), **scales))


def _attention(graph, x):
    """Products of two computed tensors."""
    shape = graph.shape(x, 2, 3, 4)
    keys = graph.add("Transpose", _alike(graph, x), perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
    scores = graph.add("Mul", graph.add("MatMul", x, keys), 1 / shape[-1])
    return graph.add("MatMul", graph.add("Softmax", scores), x) if graph.chance(0.5) else scores


def _function(graph, x):
    kind = graph.pick(("plain",) * 6 + ("silu", "clip", "prelu"))
    if kind == "silu":
        return graph.add("Mul", x, graph.add("Sigmoid", x))
    if kind == "clip":
        return graph.add("Clip", x, *graph.pick(((0.0, 6.0), (0.0, 1.0), (-0.5, 0.75), (None, 0.5))))
    if kind == "prelu":
        return graph.add("PRelu", x, graph.factors(*_along(graph, x, 1)) / 4)
    return graph.add(graph.pick(_FUNCTIONS), x)


def _along(graph, x, axis):
    """The shape of a constant that varies along one axis."""
    shape = graph.shapes[x]
    return shape[axis % len(shape)], *[1] * (len(shape) - 1 - axis % len(shape))


def _batch_norm(graph, x):
    channels = graph.shape(x, 2, 3, 4, 5)[1]
    scale, variance = graph.factors(channels), np.abs(graph.factors(channels))
    return graph.add("BatchNormalization", x, scale, graph.weights(channels) / 2, graph.weights(channels) / 2, variance)


def _with_constant(graph, x):
    shape = graph.pick(((), _along(graph, x, 1), _along(graph, x, graph.axis(x)), graph.shapes[x]))
    operator, constant = graph.pick(("Add", "Sub", "Mul", "Div", "Max", "Min")), graph.factors(*shape)
    constant = constant / 4 if operator in ("Max", "Min") else constant
    return graph.add(operator, *(x, constant)[:: -1 if operator != "Div" and graph.chance(0.3) else 1])


def _join(graph, x):
    """A residual sum, a gate or the like, which may broadcast."""
    shape = graph.shapes[x]

    def fits(other):
        sizes = zip(other[::-1], shape[::-1], strict=False)
        return len(other) <= len(shape) and all(a == b or 1 in (a, b) for a, b in sizes)

    other = (graph.chance(0.6) and graph.other(x, fits)) or _alike(graph, x)
    operator = graph.pick(("Add", "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "Sum", "Mean"))
    third = [_alike(graph, x)] if operator in ("Sum", "Mean") and graph.chance(0.5) else []
    x = graph.add(operator, *(x, other)[:: graph.pick((1, -1))], *third)
    return _function(graph, x) if graph.chance(0.4) else x


def _excite(graph, x):
    graph.shape(x, 3, 4)
    gate = graph.add("Sigmoid", _alike(graph, graph.add("GlobalAveragePool", x)))
    return graph.add("Mul", *(x, gate)[:: graph.pick((1, -1))])


def _concat(graph, x):
    axis, shape = graph.axis(x), graph.shapes[x]

    def fits(other):
        return len(other) == len(shape) and np.array_equal(np.delete(other, axis), np.delete(shape, axis))

    if graph.chance(0.2):
        columns = graph.pick(_CHANNELS)
        parts = [_matmul(graph, x, columns) for _ in range(2)]
    else:
        more = graph.pick((1, 1, 2, 3))
        parts = [x, *((graph.chance(0.5) and graph.other(x, fits)) or _alike(graph, x) for _ in range(more))]
        parts += [graph.weights(*shape)] * graph.chance(0.05)
    return graph.add("Concat", *(parts[index] for index in graph.random.permutation(len(parts))), axis=axis)


def _slice(graph, x):
    axis, step = graph.axis(x), graph.pick((1, 1, 2, 3, -1, -2))
    first, last = sorted(graph.between(0, graph.shapes[x][axis]) for _ in range(2))
    start, end = (first, last + 1) if step > 0 else (last, first - 1 if first else -(2**31))
    return graph.add("Slice", x, [start], [end], [axis], [step])


def _split(graph, x):
    size = graph.shapes[x][axis := graph.axis(x)]
    if size == 1:
        raise _Misfit
    first = graph.between(1, size - 1)
    return graph.add("Split", x, [first, size - first], axis=axis, outputs=2)


def _gather(graph, x):
    size = graph.shapes[x][axis := graph.axis(x)]
    return graph.add("Gather", x, graph.random.integers(-size, size, graph.pick(((), (3,), (size,)))), axis=axis)


def _transpose(graph, x):
    return graph.add("Transpose", x, perm=graph.random.permutation(len(graph.shapes[x])).tolist())


def _reshape(graph, x):
    """Merges two axes, or splits one."""
    shape = list(graph.shapes[x])
    axis = graph.axis(x) % len(shape)
    if len(shape) > 2 and axis and (len(shape) > 4 or graph.chance(0.6)):
        shape[axis - 1 : axis + 1] = [-1]
    else:
        shape[axis : axis + 1] = [graph.pick([n for n in range(1, 9) if shape[axis] % n == 0]), -1]
    return graph.add("Reshape", x, shape)


def _shuffle(graph, x):
    batch, channels, height, width = graph.shape(x, 4)
    if height % 2 == width % 2 == 0 and graph.chance(0.5):
        return graph.add("SpaceToDepth", x, blocksize=2)
    if channels % 4 == 0 and graph.chance(0.5):
        return graph.add("DepthToSpace", x, blocksize=2, mode=graph.pick(("DCR", "CRD")))
    if channels % 2:
        raise _Misfit
    turned = graph.add("Transpose", graph.add("Reshape", x, [batch, 2, -1, height, width]), perm=[0, 2, 1, 3, 4])
    return graph.add("Reshape", turned, [batch, channels, height, width])


def _repeat(graph, x):
    shape, axis = graph.shapes[x], graph.axis(x)
    times = np.where(np.arange(len(shape)) == axis % len(shape), graph.between(2, 3), 1)
    return graph.add("Expand" if shape[axis] == 1 else "Tile", x, times)


def _pad(graph, x):
    shape, mode = graph.shapes[x], graph.pick(("constant", "constant", "edge", "reflect"))
    pads = np.zeros((2, len(shape)), np.int64)
    for axis in (graph.axis(x), -1):
        pads[:, axis] = [graph.between(0, min(2, shape[axis] - 1)) for _ in range(2)]
    return graph.add("Pad", x, pads.ravel(), *[0.5] * (mode == "constant" and graph.chance(0.3)), mode=mode)


def _pool(graph, x):
    sizes, operator = graph.shape(x, 3, 4)[2:], graph.pick(("MaxPool", "AveragePool"))
    if graph.chance(0.15):
        return graph.add(f"Global{operator}", x)
    counted = {"count_include_pad": graph.between(0, 1)} if operator == "AveragePool" else {}
    window = _window(graph, sizes, dilates=False)
    # ONNX and ONNX Runtime disagree on whether a window may start beyond the input.
    stays_inside = np.all(np.add(window["strides"], window["pads"][len(sizes) :]) <= window["kernel_shape"])
    return graph.add(operator, x, ceil_mode=int(stays_inside and graph.chance(0.4)), **window, **counted)


def _resize(graph, x):
    batch, channels, *sizes = graph.shape(x, 4)
    sizes = [graph.pick((2 * size, 2 * size, size, graph.between(2, 15))) for size in sizes]
    mode, coordinates = graph.pick(
        (("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners"), ("linear", "asymmetric"))
    )
    how = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return graph.add("Resize", x, None, None, [batch, channels, *sizes], **how)


def _reduce(graph, x):
    operator = graph.pick(("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"))
    axes = {graph.axis(x) % len(graph.shapes[x]) for _ in range(graph.between(1, 2))}
    return graph.add(operator, x, sorted(axes), keepdims=int(graph.chance(0.7)))


def _normalise(graph, x):
    shape, kind = graph.shapes[x], graph.pick(("Softmax", "Softmax", "LogSoftmax", "layer", "instance"))
    if kind.endswith("Softmax"):
        return graph.add(kind, x, axis=graph.axis(x))
    # A few values that nearly agree would have their rounding errors magnified without bound.
    if shape[-1] < 5 or len(shape) < 3:
        raise _Misfit
    operator, size = ("LayerNormalization", shape[-1]) if kind == "layer" else ("InstanceNormalization", shape[1])
    return graph.add(operator, x, graph.factors(size), graph.weights(size), epsilon=0.1)


_LAYERS = (
    *[_conv, _concat, _join] * 4,
    *[_matmul, _pool, _slice, _transpose, _reshape, _resize, _function] * 2,
    *(_transposed, _gemm, _attention, _batch_norm, _with_constant, _excite, _split, _gather, _shuffle, _repeat),
    *(_pad, _reduce, _normalise, _overflow, _overflow),
)
