"""Decides which layers of a repaired FP16 Model may keep their sums in FP16, and records that in it.

Each layer starts with the most that the kernels offer, and steps down, to direct sums and then to sums in FP32, while
its partial sums lack headroom or its own error is large. If the errors together still move the answers, the most
harmful layers step down further.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from netkiln.checking.agreement import TOLERANCES, AgreementTally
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
from netkiln.model.half_sums import HalfSums, set_half_sums
from netkiln.ops import ELEMENTWISE, flops
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample, at_size_of, picked

Allowed = dict[ir.Node, HalfSums]

# The ranges come from all the samples. These few give each layer's error, and its partial sums against those ranges.
_SAMPLES = 2
# Of its largest result. That leaves half of the limit in `build` and `check` for other images.
_LARGEST_ERROR = TOLERANCES["fp16"]
# The sums may add noise this far below the scores, or twice the size of that which rounding the tensors adds anyway.
_QUIET_DB, _TIMES_THE_STORAGE = 44, 2
# Layers are judged in groups. After this many have been split, a harmful group steps down as a whole.
_MOST_SPLITS = 16
_TINY = 1e-30


def allow_half_sums(repairs: Sequence[Repair], samples: Sequence[Sample], progress: Progress) -> list[Repair]:
    """Edits their Models. For one network at several sizes, which share packed weights; `samples` are for the first."""
    few, least = picked(samples, spread(range(len(samples)), _SAMPLES)), {}
    for index, repair in enumerate(repairs):
        progress("Trying sums in FP16", index, len(repairs))
        own = at_size_of(repair.model, few) if index else few
        allowed = _harmless(repair.model, _within_limits(repair, own), own)
        for node in repair.model.graph:
            least[node.name] = min(least.get(node.name, HalfSums.WINOGRAD), allowed.get(node, HalfSums.NONE))
    for node in (node for repair in repairs for node in repair.model.graph):
        set_half_sums(node, least[node.name])
    wide = tuple(name_of(node) for node in repairs[0].model.graph if most_allowed(node) and not least[node.name])
    return [replace(repair, sums_in_fp32=wide) for repair in repairs]


def _stepped_down(layers: Mapping[ir.Node, HalfSums]) -> Allowed:
    return {node: HalfSums(allowed - 1) for node, allowed in layers.items() if allowed > HalfSums.DIRECT}


def _within_limits(repair: Repair, samples: Sequence[Sample]) -> Allowed:
    trying, passed = {node: allowed for node in repair.model.graph if (allowed := most_allowed(node))}, {}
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
        return fits and errors.get(steps[node][-1], math.inf) <= _LARGEST_ERROR

    return [node for node in allowed if not is_within(node)]


def _results_in_step(node: ir.Node) -> list[str]:
    """The layer's own, and then those of the elementwise layers that alone read them."""
    results = [node.outputs[0]]
    while (readers := results[-1].consumers()) and all(reader.op_type in ELEMENTWISE for reader in readers):
        # Of a gate and its product, as in SiLU, the product comes last.
        results += [reader.outputs[0] for reader in sorted(readers, key=lambda reader: len(reader.inputs))]
    return [name_of(value) for value in results]


def _harmless(model: Model, allowed: Allowed, samples: Sequence[Sample]) -> Allowed:
    """Tensors stay in FP32 here, so the noise is that of the sums alone, and each layer's adds to the others'."""
    engine = HalfSumsEngine(model, rounded=set())
    engine.allowed = {}
    exact = [engine(*sample.inputs) for sample in samples]

    def noise(subject: ReferenceEngine) -> float:
        tally = AgreementTally(model, model, "fp16")
        for sample, expected in zip(samples, exact, strict=True):
            tally.add(sample, subject(*sample.inputs), expected)
        return math.pow(10, -tally.result().scores_db / 10)

    def judged(layers: Allowed) -> tuple[float, Allowed]:
        engine.allowed = layers
        return noise(engine) if layers else 0, layers

    budget = max(math.pow(10, -_QUIET_DB / 10), _TIMES_THE_STORAGE**2 * noise(ReferenceEngine(model)))
    groups, splits = [judged({node: allowed[node] for node in model.graph if node in allowed})], 0
    while not sum(harm for harm, _ in groups) <= budget and any(layers for _, layers in groups):
        # Of two that are as harmful, the one with less work gives up less speed.
        groups.sort(key=lambda group: group[0] ** 2 / (1 + sum(map(flops, group[1]))))
        worst = groups.pop()[1]
        layers, middle = list(worst.items()), len(worst) // 2
        if middle and (splits := splits + 1) <= _MOST_SPLITS:
            groups += judged(dict(layers[:middle])), judged(dict(layers[middle:]))
        else:
            transformed = _stepped_down(worst)
            groups.append(judged(worst | transformed if transformed else {}))
    return {node: allowed for _, layers in groups for node, allowed in layers.items()}
