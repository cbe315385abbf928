import numpy as np
import pytest

import netkiln

from support.answers import verdict_on
from support.heads import HEIGHT, WIDTH, fixed_model, photo

SHAPES = {"classify": (1, 5), "embed": (1, 5), "text": (1, 12, 4), "image": (1, 3, HEIGHT, WIDTH)}


@pytest.mark.parametrize("task", [*SHAPES, "segment", "pose", "depth", "raw"])
def test_outputs_that_are_nan_for_every_image_fail(task):
    output = np.random.default_rng(0).random(SHAPES.get(task, (1, 1, HEIGHT, WIDTH)), np.float32)
    model = netkiln.load(fixed_model([output]), task=task, preprocess="unit", labels=["a", "b", "c"] * (task == "text"))
    result = verdict_on(model, [photo(9, 9, seed) for seed in range(2)], lambda values: values * np.nan, "fp16")
    assert result.passed is False and (result.comparer is None) == (task == "raw")
