"""Whatever is advised for a missing or a wrong task must then give an answer."""

import ast
import pickle
import re

import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError

from support.answers import saved_photos
from support.heads import HEIGHT, WIDTH, fixed_model, photo
from support.onnx_text import onnx_model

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


def test_run_names_the_tasks_that_fit_unless_raw_outputs_were_asked_for(cli, tmp_path):
    fixed_model([np.zeros((1, 12), np.float32)]).save(tmp_path / "net.onnx")
    source = saved_photos(tmp_path, [photo(9, 9)]) / "000.png"
    line = "run", tmp_path / "net.onnx", source, "--preprocess", "unit", "--engine", "reference"
    assert re.findall(r"--task (\w+)", cli(*line).err) == ["classify", "embed"]
    assert "--task" not in cli(*line, "--task", "raw").err


def test_a_check_on_the_reference_engine_does_not_advise_it(tmp_path):
    """FP16 cannot tell these two scores apart."""
    body = "p = GlobalAveragePool(x); f = Flatten(p); y = Gemm(f, w, b)"
    proto = onnx_model((1, 3, 4, 4), body, w=np.ones((3, 2)), b=np.array([1000, 1000.1]))
    model = netkiln.load(proto, task="classify", preprocess="unit")
    photos = saved_photos(tmp_path, [photo(4, 4, seed) for seed in range(8)])
    report = netkiln.check(model, photos, precision="fp16", engine="reference")
    assert report.passed is False and "FP16 itself" in report.first_failure.advice
