"""Decides which layers of a repaired FP16 Model may keep their sums in FP16, and records that in it.

Each layer starts with the most that the kernels offer, and steps down, through direct sums and short ones to sums in
FP32, while its partial sums lack headroom or its own error is large. If the errors together still move the answers,
the most harmful layers step down further.
"""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from netkiln.checking.agreement import AgreementTally, decibels
from netkiln.checking.observers import FP16_TOLERANCES
from netkiln.checking.rounding import relative_error
from netkiln.compress.fp16 import Repair
from netkiln.compress.fp16.exponents import HEADROOM
from netkiln.compress.fp16.groups import peak_of
from netkiln.data.datasets.splits import spread
from netkiln.engines.half_sums import HalfSumsEngine, most_allowed
from netkiln.engines.reference import ReferenceEngine
from netkiln.inspection.health import FP16_LARGEST
from netkiln.model import Model
from netkiln.model.graph import name_of
from netkiln.model.half_sums import HalfSums, half_sums_of, set_half_sums
from netkiln.ops import ELEMENTWISE, flops
from netkiln.progress import Progress
from netkiln.tasks.raw.agreement import RawOutputs
from netkiln.tasks.samples import Sample, at_size_of, picked

Allowed = dict[ir.Node, HalfSums]

# The ranges come from all the samples. These few give each layer's error, and its partial sums against those ranges.
_SAMPLES = 2
# A layer's own error may take this much of its limit in `build` and `check`. The rest is for other images.
_SHARE_OF_TOLERANCE = 0.5
# The sums' noise must lie this far below the scores, which is half the error that a verdict allows. Answers change in
# proportion to the noise, so it is less by as much as a task allows fewer than this share of them to change.
_QUIET_DB, _CHANGING, _STRICTEST = 36, 0.02, 4
# Layers are judged in groups. After this many have been split, a harmful group steps down as a whole.
_MOST_SPLITS = 12
_TINY = 1e-30


def allow_half_sums(repairs: Sequence[Repair], samples: Sequence[Sample], share: float, progress: Progress) -> None:
    """Edits the Models of one network at several sizes, which share packed weights. `samples` are for the first.

    The sums may add this `share` of the usual noise.
    """
    few, least = picked(samples, spread(range(len(samples)), _SAMPLES)), dict[str | None, HalfSums]()
    for index, repair in enumerate(repairs):
        progress("Trying sums in FP16", index, len(repairs))
        own = at_size_of(repair.model, few) if index else few
        allowed = _harmless(repair.model, _within_limits(repair, own), own, share) if share else {}
        for node in repair.model.graph:
            least[node.name] = min(least.get(node.name, HalfSums.WINOGRAD), allowed.get(node, HalfSums.NONE))
    for node in (node for repair in repairs for node in repair.model.graph):
        set_half_sums(node, least[node.name])


def summing_in_fp32(model: Model) -> list[str]:
    """The layers that the kernels could sum in FP16, and may not."""
    return [name_of(node) for node in model.graph if most_allowed(node) and not half_sums_of(node)]


def _stepped_down(layers: Mapping[ir.Node, HalfSums]) -> Allowed:
    return {node: HalfSums(allowed - 1) for node, allowed in layers.items() if allowed > HalfSums.SHORT}


def _within_limits(repair: Repair, samples: Sequence[Sample]) -> Allowed:
    trying: Allowed = {node: allowed for node in repair.model.graph if (allowed := most_allowed(node))}
    passed: Allowed = {}
    while trying:
        failed = {node for sample in samples for node in _beyond_limits(repair, trying, sample)}
        passed |= {node: allowed for node, allowed in trying.items() if node not in failed}
        trying = _stepped_down({node: trying[node] for node in failed})
    return passed


def _beyond_limits(repair: Repair, allowed: Allowed, sample: Sample) -> list[ir.Node]:
    """Each layer starts from the reference's tensors, and is judged where its step of the C would end."""
    expected, engine = dict(ReferenceEngine(repair.model).trace(*sample.inputs)), HalfSumsEngine(repair.model)
    expected |= zip(repair.model.input_shapes, sample.inputs, strict=True)
    steps, engine.allowed = {node: _results_in_step(node) for node in allowed}, allowed
    inner = {name for names in steps.values() for name in names[:-1]}
    trace = engine.trace(*sample.inputs, replace={name: array for name, array in expected.items() if name not in inner})
    ends = {names[-1] for names in steps.values()}
    errors = {name: relative_error(array, expected[name]) for name, array in trace if name in ends}

    def is_within(node: ir.Node) -> bool:
        source = node.inputs[0]
        while source is not None and (before := source.producer()) and name_of(source) not in repair.peaks:
            source = before.inputs[0]
        # Other samples gave larger values than this one, by so many times.
        names = {name_of(source), name_of(node.outputs[0])} & repair.peaks.keys()
        growth = max((repair.peaks[name] / (peak_of(expected[name]) or _TINY) for name in names), default=1)
        fits = engine.reach.get(node, math.inf) * growth * HEADROOM <= FP16_LARGEST
        return fits and errors.get(steps[node][-1], math.inf) <= _SHARE_OF_TOLERANCE * FP16_TOLERANCES[allowed[node]]

    return [node for node in allowed if not is_within(node)]


def _results_in_step(node: ir.Node) -> list[str]:
    """The layer's own, and then those of the elementwise layers that alone read them."""
    results = [node.outputs[0]]
    while (readers := results[-1].consumers()) and all(reader.op_type in ELEMENTWISE for reader in readers):
        # Of a gate and its product, as in SiLU, the product comes last.
        results += [reader.outputs[0] for reader in sorted(readers, key=lambda reader: len(reader.inputs))]
    return [name_of(value) for value in results]


def _harmless(model: Model, allowed: Allowed, samples: Sequence[Sample], share: float) -> Allowed:
    """Tensors stay in FP32 here, so the noise is that of the sums alone, and each layer's adds to the others'."""
    engine = HalfSumsEngine(model, rounded=set())
    engine.allowed = {}
    exact = [engine(*sample.inputs) for sample in samples]

    def judged(layers: Allowed) -> tuple[float, Allowed]:
        """With the power of their noise, as a share of what is allowed."""
        engine.allowed, tally = layers, AgreementTally(model, model, "fp16")
        if not layers:
            return 0, layers
        raw = RawOutputs(model.graph.outputs)
        for sample, expected in zip(samples, exact, strict=True):
            tally.add(sample, actual := engine(*sample.inputs), expected)
            raw.add(actual, expected)
        found = tally.result()
        if found.comparer and 1 - _CHANGING < (same := found.comparer.expected["fp16"]) < 1:
            stricter = min(_CHANGING / (1 - same), _STRICTEST)
            return math.pow(10, (_QUIET_DB - found.scores_db) / 10) * stricter**2, layers
        # The scores of matched boxes jump when one finds no match, and ranked rows when two change places.
        quiet = max(found.scores_db, decibels(1, raw.worst()[0].value ** 2))
        return math.pow(10, (_QUIET_DB - quiet) / 10), layers

    groups, splits = [judged({node: allowed[node] for node in model.graph if node in allowed})], 0
    while sum(harm for harm, _ in groups) > share:
        # Of two that are as harmful, the one with less work gives up less speed.
        groups.sort(key=lambda group: group[0] / math.pow(1 + sum(map(flops, group[1])), 0.75))
        worst = groups.pop()[1]
        layers, middle = list(worst.items()), len(worst) // 2
        if middle and (splits := splits + 1) <= _MOST_SPLITS:
            groups += judged(dict(layers[:middle])), judged(dict(layers[middle:]))
        else:
            most = max(worst.values())
            lower = _stepped_down({node: most for node in worst if worst[node] == most})
            groups.append(judged(worst | lower if lower else {}))
    return {node: allowed for _, layers in groups for node, allowed in layers.items()}
