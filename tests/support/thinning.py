"""Holds that a network without some channels gives what it does with zeros in their place."""

import numpy as np
import onnx

import netkiln
from netkiln.compress.prune.groups import find_groups
from netkiln.compress.prune.thinning import thin, with_gates
from netkiln.model.graph import computed_inputs, shape_of
from netkiln.tasks.samples import seeded_samples


def widths(model):
    return {value.name: shape_of(value) for node in model.graph for value in node.outputs if value.name}


def before_sorting(model):
    """The Model up to its TopK layers, whose order of near-ties depends on rounding."""
    later = set()
    for node in model.graph:
        if node.op_type == "TopK" or later.intersection(node.predecessors()):
            later.add(node)
    read = {value.name for node in later for value in computed_inputs(node) if value.producer() not in later}
    return netkiln.load(model, outputs=sorted(read)) if later else model


def assert_removing_equals_zeroing(model, tolerance=1e-4):
    """A third of every group goes. Zeros are put where a layer reads those channels to make new ones."""
    groups, rng = find_groups(model), np.random.default_rng(0)
    gone = np.concatenate([rng.choice(group, max(len(group) // 3, 1), replace=False) for group in groups.members])
    thinned, (zeroed, _) = thin(groups, gone), with_gates(groups, gone)
    onnx.checker.check_model(thinned.to_proto())
    inputs = seeded_samples(model, 1)[0].inputs
    whole, expected, found = (
        netkiln.compile(one, "reference")(*inputs) for one in map(before_sorting, (model, zeroed, thinned))
    )
    # ONNX Runtime's sigmoid is right to some 1e-7, however small it is.
    limits = [tolerance * np.abs(wanted).max() + 1e-6 for wanted in expected]
    assert any(np.abs(one - other).max() > 3 * limit for one, other, limit in zip(whole, expected, limits, strict=True))
    for output, wanted, limit in zip(found, expected, limits, strict=True):
        np.testing.assert_allclose(output, wanted, rtol=0, atol=limit, equal_nan=False, strict=True)
    before, after = widths(model), widths(thinned)
    assert all(after[value.name] != before[value.name] for value in groups.lines)
    return groups, thinned
