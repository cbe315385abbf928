"""One network with every operator on indices and integers, and its answers in Python's own arithmetic."""

import itertools
import math
from functools import cache

import numpy as np

from netkiln.model import Model
from netkiln.model.graph import integers
from netkiln.ops.builder import GraphBuilder

from support.onnx_text import weights

WILD = [-(2**63), 2**63 - 1, 2**32, 2**32 + 1, -(2**31), 2**31 - 1]


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


BINARY = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _quotient,
    "Mod": lambda a, b: a % b if b else 0,
    "Max": max,
    "Min": min,
    "Pow": lambda a, b: pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
    "Less": lambda a, b: a < b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Equal": lambda a, b: a == b,
}
UNARY = {"Abs": abs, "Neg": lambda a: -a, "Sign": lambda a: (a > 0) - (a < 0), "Relu": lambda a: max(a, 0)}
REDUCTIONS = {
    "ReduceSum": sum,
    "ReduceProd": math.prod,
    "ReduceMax": max,
    "ReduceMin": min,
    "ReduceL1": lambda row: sum(map(abs, row)),
    "ReduceSumSquare": lambda row: sum(a * a for a in row),
}
COMBINED = {"none": lambda old, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def wrapped(numbers, dtype):
    return (np.array(numbers, object) % 2**64).astype(np.uint64).astype(dtype)


def nearest(index, size):
    return min(max(int(index) + size * (index < 0), 0), size - 1)


def ranking(row, largest):
    """Python's sort is stable, also in reverse."""
    return sorted(range(len(row)), key=lambda i: (1, 0) if row[i] != row[i] else (0, row[i]), reverse=largest)


class Cases:
    def __init__(self):
        self.net, self.inputs, self.outputs, self.expected = GraphBuilder("indexing"), [], [], []
        self.random = np.random.default_rng(0)

    def given(self, array):
        """An input, seen through a transposition so that its strides are not the plain ones."""
        value = self.net.input("x", array.T.shape)
        value.dtype = self.net.constant("like", array[:0]).dtype
        self.inputs.append(array.T.copy())
        return self.net.op("Transpose", value, name="turned")

    def add(self, operator, operands, *expected, **attributes):
        name = f"{operator}_{expected[0].dtype}_" + "_".join(f"{key}{item}" for key, item in attributes.items())
        self.outputs += self.net.node(operator, *operands, name=name, outputs=len(expected), **attributes).outputs
        self.expected += expected

    def indices(self, shape, size, wild, dtype=np.int64):
        found = self.random.integers(-size, size, shape)
        beyond = self.random.choice([size, -size - 1, *WILD], shape)
        return np.where(self.random.random(shape) < wild / 4, beyond, found).astype(dtype)

    def model(self):
        model = self.net.finish(self.outputs)
        return Model(model.graph), self.inputs, dict(zip(model.output_shapes, self.expected, strict=True))


def arithmetic(cases, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [low, low + 1, -7, -1, 0, 1, 3, 2**24 + 1, high - 1, high]
    table = [[a * (i % 3 - 1) if i else a for a in numbers] for i in range(4)]
    column, row = (cases.given(np.array(numbers, dtype).reshape(shape)) for shape in ((-1, 1), (1, -1)))
    for name, function in BINARY.items():
        results = [[function(a, b) for b in numbers] for a in numbers]
        cases.add(
            name,
            [column, row],
            np.array(results) if results[0][0] is True or results[0][0] is False else wrapped(results, dtype),
        )
    cases.add(
        "Mod",
        [column, row],
        wrapped([[(a - b * _quotient(a, b)) * bool(b) for b in numbers] for a in numbers], dtype),
        fmod=1,
    )
    for name, function in UNARY.items():
        cases.add(name, [row], wrapped([list(map(function, numbers))], dtype))
    bounds = [np.array(bound, dtype) for bound in (low + 1, high - 1)]
    cases.add("Clip", [row, *bounds], np.clip([numbers], *bounds).astype(dtype))
    mask = np.eye(len(numbers), dtype=bool)
    cases.add("Where", [mask, column, row], np.where(mask, np.c_[numbers], numbers).astype(dtype))
    cases.add(
        "Cast", [row], wrapped([numbers], np.int32 if dtype == np.int64 else np.int64), to=6 if dtype == np.int64 else 7
    )
    table = wrapped(table, dtype)
    grid, columns = cases.given(table), table.T.tolist()
    for name, function in REDUCTIONS.items():
        cases.add(name, [grid, integers(0)], wrapped([list(map(function, columns))], dtype))
    if dtype == np.int32:
        cases.add("ReduceMean", [grid, integers(0)], wrapped([[_quotient(sum(part), 4) for part in columns]], dtype))
    sums = [list(itertools.accumulate(part)) for part in table.tolist()]
    cases.add("CumSum", [grid, np.array(1)], wrapped(sums, dtype))
    order = np.array([ranking(part, True)[:7] for part in table.tolist()])
    cases.add("TopK", [grid, integers(7)], np.take_along_axis(table, order, 1), order)


def floats(cases):
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4028235e38, -3.4028235e38, 1, -1]
    x = cases.random.choice(np.array(special, np.float32), (3, 41, 2))
    value = cases.given(x)
    cases.add("IsNaN", [value], x != x)
    cases.add("IsInf", [value], np.abs(x) == np.inf)
    cases.add("IsInf", [value], x == -np.inf, detect_positive=0)
    for k, largest in ((1, 1), (17, 1), (17, 0), (41, 0)):
        order = np.apply_along_axis(ranking, 1, x, bool(largest))[:, :k]
        cases.add("TopK", [value, integers(k)], np.take_along_axis(x, order, 1), order, axis=1, largest=largest)
    x = (8 * weights(3, 5, 4)).round()
    value = cases.given(x)
    cases.add("Mod", [value, 2.5], np.fmod(x, np.float32(2.5)), fmod=1)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        sums = np.flip(np.flip(x, [1] * reverse).cumsum(1), [1] * reverse) - x * exclusive
        cases.add("CumSum", [value, np.array(-2)], sums, exclusive=exclusive, reverse=reverse)


def gathers(cases, data, wild):
    value = cases.given(data)
    for axis, shape, dtype in ((0, (4,), np.int64), (1, (2, 3), np.int32), (-1, (9,), np.int64)):
        at = cases.indices(shape, data.shape[axis], wild, dtype)
        taken = data.take(np.vectorize(nearest)(at.astype(object), data.shape[axis]), axis)
        cases.add("Gather", [value, cases.given(at)], taken, axis=axis)
    at = cases.indices((2, 9, 4), 5, wild)
    taken = np.take_along_axis(data[:2, :, :4], np.vectorize(nearest)(at.astype(object), 5), 1)
    cases.add("GatherElements", [value, cases.given(at)], taken, axis=1)
    for batch, shape in ((0, (4, 2, 3)), (0, (5, 1)), (1, (3, 4, 1)), (2, (3, 5, 1))):
        at = cases.indices(shape, 3, wild)
        places = [(*row[:batch], *map(nearest, at[row].tolist(), data.shape[batch:])) for row in np.ndindex(shape[:-1])]
        taken = np.array([data[place] for place in places])
        cases.add("GatherND", [value, cases.given(at)], taken.reshape(*shape[:-1], *taken.shape[1:]), batch_dims=batch)


def scatters(cases, data, wild):
    value = cases.given(data)
    for reduction, combined in COMBINED.items():
        for operator, shape, update_shape in (
            ("ScatterElements", (2, 7, 4), (2, 7, 4)),
            ("ScatterND", (5, 2, 2), (5, 2, 6)),
        ):
            at, result = cases.indices(shape, 3, wild), data.copy()
            updates = cases.random.integers(-4, 5, update_shape).astype(data.dtype)
            is_by_tuple = operator == "ScatterND"
            for row in np.ndindex(shape[:-1] if is_by_tuple else shape):
                place = at[row].tolist() if is_by_tuple else (row[0], int(at[row]), row[2])
                if all(-size <= index < size for index, size in zip(place, data.shape, strict=False)):
                    result[tuple(place)] = combined(result[tuple(place)], updates[row])
            options = {} if is_by_tuple else {"axis": 1}
            cases.add(operator, [value, cases.given(at), cases.given(updates)], result, reduction=reduction, **options)


@cache
def every_operator(wild=True):
    """The Model, its inputs, and its outputs by name. With `wild`, a quarter of the indices are out of range."""
    cases = Cases()
    for dtype in (np.int32, np.int64):
        arithmetic(cases, dtype)
    floats(cases)
    data = (8 * weights(3, 5, 6)).round()
    for array in (data, data.astype(np.int64) + 2**60):
        gathers(cases, array, wild)
        scatters(cases, array, wild)
    return cases.model()


def assert_exact(engine, inputs, expected):
    for actual, (name, wanted) in zip(engine(*inputs), expected.items(), strict=True):
        np.testing.assert_array_equal(actual, wanted, name, strict=True)
