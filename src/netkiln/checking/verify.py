"""Judges compiled code at its outputs, by the rules for ties and rounding that `check` applies to every layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from netkiln.checking.agreement import TOLERANCES, Precision
from netkiln.checking.observers import FP16_TOLERANCES
from netkiln.checking.rounding import RoundingTally, relative_error
from netkiln.checking.ties import (
    choosers_of,
    near_ties,
    outputs_on_indices,
    outputs_on_same_indices,
    rankings_of,
    traced,
)
from netkiln.engines.base import Engine
from netkiln.engines.half_sums import HalfSumsEngine
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.native import NativeEngine
from netkiln.engines.reference import ReferenceEngine
from netkiln.model.graph import Array, dtype_of, name_of
from netkiln.model.half_sums import HalfSums, half_sums_in
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample

# Gives the outputs, and perhaps the indices that it chose on the way.
Runner = Callable[[list[Array]], dict[str, Array]]
# The outputs that a sample must give, and the error of each tensor that was compared.
_Compared = tuple[list[Array], dict[str, float]]

# Two sound engines round floats of 16 bits in different places, or tip a rounding differently. By the outputs, they
# drift this far apart.
_DRIFT = 0.1
IN_STEPS = "fp16", "bf16"
# A reference that is this far from float64 amplifies rounding. Most stay ten times nearer.
_AMPLIFIED = 2e-5


@dataclass(frozen=True)
class Verification:
    # The largest difference, over the largest value of the same tensor. Infinite where either side gave NaN.
    error: float
    tolerance: float
    worst_sample: str
    worst_output: str
    # For the folder's `make test`: a sample's inputs and then the outputs that it must give, and how closely.
    test_vector: list[Array] = field(repr=False, metadata={"json": False})
    test_tolerance: float = field(repr=False, metadata={"json": False})
    # Where float64 had to decide, the reference's own distance from it. `error` is then a distance from float64 too.
    reference_error: float | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def half_sums_used(engine: Engine) -> HalfSums:
    """The most that any of its layers may do."""
    can = engine.plan.target.has_half_arithmetic if isinstance(engine, NativeEngine) else False
    allowed = half_sums_in(engine.model.graph) if can or isinstance(engine, HalfSumsEngine) else {}
    return max(allowed.values(), default=HalfSums.NONE)


def tolerance_for(reference: Engine, precision: Precision) -> float:
    """INT8 is exact, unless some layers were kept in float."""
    if not isinstance(reference, IntegerEngine):
        return TOLERANCES[precision]
    computing = (node for node in reference.integer.graph if node.op_type != "DequantizeLinear")
    return TOLERANCES["fp32"] * any(dtype_of(node.outputs[0]).kind == "f" for node in computing)


def verify(
    engine: Engine,
    reference: Engine,
    samples: Sequence[Sample],
    precision: Precision,
    original: Runner | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """`original` runs the file that an FP32 model came from, and then stands in for `reference`."""
    tolerance = FP16_TOLERANCES[half_sums_used(engine)] if precision == "fp16" else tolerance_for(reference, precision)
    worst = 0.0, "", ""
    vector: list[Array] = []
    beyond: list[Sample] = []
    for index, sample in enumerate(samples):
        progress("Checking", index, len(samples))
        if precision in IN_STEPS:
            expected, errors = _step_by_step(engine, reference, sample.inputs, tolerance)
            if precision == "fp16" and max(errors.values()) > tolerance:
                # Attention's scores stay in FP32 inside its step. Rounded, large ones move the weights by percents.
                reference = ReferenceEngine(reference.model, rounded=errors.keys())
                expected, errors = _step_by_step(engine, reference, sample.inputs, tolerance)
        else:
            expected, errors = _at_outputs(engine, reference, sample.inputs, tolerance, original)
        worst = max(worst, *((error, sample.name, name) for name, error in errors.items()))
        vector = vector or [*sample.inputs, *expected]
        beyond += [sample] * (max(errors.values()) > tolerance)
    if beyond and precision == "fp32" and math.isfinite(worst[0]):
        decided = _against_float64(engine, reference, beyond, original)
        if decided and (decided.passed or (decided.reference_error or 0) > _AMPLIFIED):
            return decided
    return Verification(worst[0], tolerance, worst[1], worst[2], vector, tolerance)


def vector_without_running(reference: Engine, sample: Sample, precision: Precision) -> tuple[list[Array], float]:
    """A test vector and its tolerance, for code that only the device can run."""
    tolerance = _DRIFT if precision in IN_STEPS else tolerance_for(reference, precision)
    decided = _against_float64(reference, reference, [sample], None) if precision == "fp32" else None
    if decided and decided.test_tolerance > tolerance:
        return decided.test_vector, decided.test_tolerance
    # A trace, as the ranked scores that are stored beside it are.
    outputs = traced(reference, sample.inputs, reference.model.output_shapes)
    return [*sample.inputs, *(outputs[name] for name in reference.model.output_shapes)], tolerance


def ranked_scores(engine: Engine, vector: Sequence[Array]) -> dict[str, Array]:
    """What each TopK reads on a test vector. Given the very same scores, any build settles their near-ties alike."""
    names = {name_of(node.inputs[0]) for node in rankings_of(engine.model).values()}
    inputs = vector[: len(engine.model.input_shapes)]
    return {name: array for name, array in engine.trace(*inputs) if name in names} if names else {}


def _from_the_file(reference: Engine, inputs: list[Array], theirs: dict[str, Array]) -> dict[str, float]:
    """How far each output of the loaded graph is from the file's. Loading may round differently, and tip a near-tie."""
    names, tolerance = list(reference.model.output_shapes), TOLERANCES["fp32"]
    expected = [theirs[name] for name in names]
    errors = list(map(relative_error, reference(*inputs), expected))
    chosen = {name: theirs[name] for name in choosers_of(reference.model) if name in theirs}
    if max(errors) > tolerance and chosen:
        settled = outputs_on_indices(reference, inputs, chosen, tolerance)
        errors = min(errors, list(map(relative_error, settled, expected)), key=max)
    return dict(zip(names, errors, strict=True))


def _against_float64(
    engine: Engine, reference: Engine, samples: Sequence[Sample], original: Runner | None
) -> Verification | None:
    """All three run on the engine's indices. None where one of those is no near-tie, or the graph is not the file's."""
    tally, names = RoundingTally(reference.model), list(reference.model.output_shapes)
    worst_samples: dict[str, str] = {}
    vector: list[Array] = []
    for sample in samples:
        given = dict(zip(reference.model.input_shapes, sample.inputs, strict=True))
        chosen = {name: array for name, array in engine.trace(*sample.inputs) if name in tally.choosers}
        trace = reference.trace(*sample.inputs, replace=chosen)
        expected = given | {name: array for name, array in trace if name in tally.watched or name in chosen}
        actual, before = dict(zip(names, engine(*sample.inputs), strict=True)), dict(tally.subject)
        exact = expected | chosen | tally.add(sample.inputs, actual, expected | chosen)
        worst_samples |= {name: sample.name for name, error in tally.subject.items() if error != before.get(name)}
        for name, indices in chosen.items():
            node = tally.choosers[name]
            source = name_of(node.inputs[0])
            tied = near_ties(node, exact[source], indices, expected[name], tally.limit(source))
            if ((indices != expected[name]) & ~tied).any():
                return None
        errors = _from_the_file(reference, sample.inputs, original(sample.inputs)) if original else {}
        if any(error > tally.limit(name) for name, error in errors.items()):
            return None
        vector = vector or [*sample.inputs, *(exact[name] for name in names)]
    name = max(names, key=lambda name: tally.subject[name] / tally.limit(name))
    widest = max(map(tally.limit, names))
    where = worst_samples.get(name, samples[0].name)
    return Verification(tally.subject[name], tally.limit(name), where, name, vector, widest, tally.reference[name])


def _at_outputs(
    engine: Engine, reference: Engine, inputs: list[Array], tolerance: float, original: Runner | None
) -> _Compared:
    actual = engine(*inputs)

    def compared(expected: list[Array]) -> _Compared:
        return expected, dict(zip(engine.model.output_shapes, map(relative_error, actual, expected), strict=False))

    theirs = original(inputs) if original else None
    found = compared([theirs[name] for name in reference.model.output_shapes] if theirs else reference(*inputs))
    if tolerance == 0 or max(found[1].values()) <= tolerance:
        return found
    # The loaded graph, layer by layer, settles ties and has an exact sigmoid. It must first be shown to equal the file.
    if theirs and max(_from_the_file(reference, inputs, theirs).values()) > tolerance:
        return found
    return compared(outputs_on_same_indices(engine, reference, inputs, tolerance))


def _step_by_step(engine: Engine, reference: Engine, inputs: list[Array], tolerance: float) -> _Compared:
    """Each step starts from the reference's tensors, so that drift hides no fault and looks like none."""
    expected = dict(reference.trace(*inputs))
    errors, choosers = {}, choosers_of(reference.model)
    for name, array in engine.trace(*inputs, replace=expected):
        if name in expected and array.dtype.kind == "f":
            errors[name] = relative_error(array, expected[name])
        elif name in choosers and (source := expected.get(name_of(choosers[name].inputs[0]))) is not None:
            tied = near_ties(choosers[name], source, array, expected[name], tolerance)
            errors[name] = 0 if ((array == expected[name]) | tied).all() else math.inf
    outputs = engine(*inputs)
    named = zip(engine.model.output_shapes, outputs, strict=False)
    return outputs, errors | {name: math.inf for name, array in named if not np.isfinite(array).all()}
