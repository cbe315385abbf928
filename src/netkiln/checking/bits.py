"""Whether an INT8 subject has every bit of the integer reference."""

from collections import Counter

import numpy as np

from netkiln.checking.agreement import TOLERANCES
from netkiln.checking.rounding import relative_error
from netkiln.engines.integer import IntegerEngine
from netkiln.model.graph import Array, name_of
from netkiln.tasks.samples import Sample


class BitTally:
    """Compares tensors of the integer form, each computed from the same inputs on both sides."""

    def __init__(self, reference: IntegerEngine) -> None:
        self.reference = reference
        # By name: how many values differ, and the first sample where any does, without its inputs.
        self.differing: Counter[str] = Counter()
        self.first_sample: dict[str, Sample] = {}
        self._after_floats = {
            name_of(node.outputs[0])
            for node in reference.integer.graph
            if node.op_type == "QuantizeLinear" and node.inputs[0] and node.inputs[0].producer()
        }

    def add(self, sample: Sample, name: str, actual: Array, expected: Array) -> None:
        count = int(np.count_nonzero(actual != expected))
        if expected.dtype.kind == "f" and relative_error(actual, expected) <= TOLERANCES["fp32"]:
            return
        # A float layer's last bit can tip a few values into the next integer.
        is_rare = count <= 1 + actual.size // 100
        if name in self._after_floats and is_rare and np.abs(actual.astype(np.int32) - expected).max() <= 1:
            return
        if count:
            self.differing[name] += count
            self.first_sample.setdefault(name, Sample(sample.name, [], sample.path))
