"""Whatever is advised for a missing or a wrong task must then give an answer."""

import ast
import pickle
import re

import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError

from support.heads import HEIGHT, WIDTH, fixed_model, photo

# Each output's shape, a task that it does not fit, and those that it does.
CASES = [
    ((1, 12), "depth", {"classify", "embed"}),
    ((1, 1, HEIGHT, WIDTH), "classify", {"segment", "depth", "pose"}),
    ((1, 3, HEIGHT, WIDTH), "embed", {"segment", "image", "pose"}),
    ((1, 5, 7, 7, 9), "segment", set()),
]


def answer(shape, **options):
    output = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return ReferenceEngine(netkiln.load(fixed_model([output]), preprocess="unit", **options)).predict(photo(96, 64))


@pytest.mark.parametrize(("shape", "wrong", "right"), CASES)
def test_only_tasks_that_work_are_advised(shape, wrong, right):
    for options in ({}, {"task": wrong}):
        with pytest.raises(UsageError) as raised:
            _ = answer(shape, **options).boxes
        advised = {ast.literal_eval(name) for name in re.findall(r"`task=(.*?)`", str(raised.value))}
        assert advised - {"raw"} == right
        assert all(answer(shape, task=name).task == name for name in advised)


def test_a_raw_answer_keeps_its_advice_in_another_process():
    with pytest.raises(UsageError, match="classify"):
        _ = pickle.loads(pickle.dumps(answer((1, 12)))).classes
