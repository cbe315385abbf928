"""One engine, called from several threads from its first call on, gives each of them its own answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netkiln

from support import require
from support.small_networks import mobile_model, photos

ENGINES = {
    "native": ("fp32", {"engine": "native", "threads": 2}),
    "emulated": ("fp32", {"engine": "native", "target": "cortex-m7"}),
    "onnxruntime": ("fp32", {"engine": "reference"}),
    "halves": ("fp16", {"engine": "reference"}),
    "integers": ("int8", {"engine": "reference"}),
    "torch": ("fp32", {"engine": "torch"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENGINES)
def test_calls_and_traces_from_several_threads_are_those_of_one(kind):
    require(*["qemu-system-arm"] * (kind == "emulated"))
    precision, options = ENGINES[kind]
    engine, inputs = netkiln.compile(mobile_model(precision), **options), photos(6 if kind == "emulated" else 24)[1]

    def work(x):
        return engine(x)[0], dict(engine.trace(x))["y"]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, inputs))
    np.testing.assert_array_equal(together, [work(x) for x in inputs])
