"""Compiles a Model within its budgets, and verifies the code."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from netkiln import limits
from netkiln.building.entries import fault_in_batch, fault_in_frame
from netkiln.building.sizes import label_of
from netkiln.checking.dumps import dump_names
from netkiln.checking.sides import precision_of
from netkiln.checking.verify import Verification, ranked_scores, vector_without_running, verify
from netkiln.compiler import Goal
from netkiln.compiler.emit import Artifact, SizedPlan, emit_sizes
from netkiln.compiler.families import Family, variants_of
from netkiln.compiler.pixels import PixelEntry, pixel_entry, pixel_needs
from netkiln.compiler.plan import Plan
from netkiln.compiler.sizes import plan_sizes, plan_variants
from netkiln.compiler.targets import Target
from netkiln.compiler.toolchain import measure_code
from netkiln.engines.choose import create_engine
from netkiln.engines.native import NativeEngine
from netkiln.errors import NotRunError, UsageError, warn
from netkiln.files import StrPath
from netkiln.formats.onnx.original import run_original
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of, shape_of
from netkiln.packaging.kind import CompiledSize
from netkiln.profiling.tune import tune
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample, SampleSource, at_size_of, open_samples, seeded_samples

_SEEDED_SAMPLES = 2
# Emulation is some hundred times slower.
_MOST_CHECKED, _MOST_EMULATED = 16, 2
_REFERENCES = {
    "fp32": "ONNX Runtime on the graph as loaded",
    "fp16": "the FP16 reference",
    "bf16": "the BF16 reference",
    "int8": "the integer reference",
}


@dataclass(frozen=True)
class CodeSettings:
    """As the arguments of `build`."""

    name: str
    target: Target
    goal: Goal
    flash: int | None
    tune: bool
    c_arrays: bool
    weights_section: str | None
    batch: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.batch, int) or self.batch < 1:
            raise UsageError(f"{Keyword('batch', self.batch)} is not a count of samples", "Give 1 or more.")
        if self.goal.optimize not in ("speed", "size"):
            raise UsageError(f"{Keyword('optimize', self.goal.optimize)} is neither speed nor size")
        if not self.target.has_threads and self.goal.threads > 1:
            target, threads = Keyword("target", self.target.name), Keyword("threads", self.goal.threads)
            raise UsageError(f"{target} has one thread, so {threads} cannot be used")
        if self.weights_section is not None and self.target.is_wasm:
            raise UsageError(f"{Keyword('target', 'wasm')} has one memory, and so no {Keyword('weights_section')}")
        if self.weights_section is not None and not re.fullmatch(r"[\w.,]+", self.weights_section, re.ASCII):
            section = Keyword("weights_section", self.weights_section)
            raise UsageError(f"{section} is not the name of a linker section", "An example is .qspi_flash.")


@dataclass(frozen=True)
class Compiled:
    model: Model
    goal: Goal
    pixels: PixelEntry | None
    artifact: Artifact
    code_bytes: int | None = None
    # What runs it here, or why nothing can.
    engine: NativeEngine | None = None
    not_run: str | None = None
    # What it is verified on and against, and how that went.
    inputs: Sequence[Sample] = ()
    reference: str = ""
    verification: Verification | None = None
    without_winograd: bool = False
    # In a family, the same for each variant, best first. The fields above are those of the one that runs here.
    variants: tuple["Compiled", ...] = ()

    def each_variant(self, change: "Callable[[Compiled], Compiled]") -> "Compiled":
        if not self.variants:
            return change(self)
        variants = tuple(map(change, self.variants))
        return replace(next(own for own in variants if own.artifact.plan is self.artifact.plan), variants=variants)

    def for_package(self) -> CompiledSize:
        if variants := [own.for_package() for own in self.variants]:
            return replace(next(own for own in variants if own.artifact is self.artifact), variants=variants)
        vector, tolerance = self._test_vector()
        # From the engine whose indices the vector's outputs follow.
        ranked = ranked_scores(self.engine or create_engine(self.model, "reference"), vector)
        return CompiledSize(self.model, self.artifact, vector, tolerance, ranked, dump_names(self.model))

    def _test_vector(self) -> tuple[list[Array], float]:
        """The inputs and outputs for a package's own test, and its tolerance."""
        if self.verification:
            return self.verification.test_vector, self.verification.test_tolerance
        return vector_without_running(create_engine(self.model, "reference"), self.inputs[0], precision_of(self.model))


def require_room_for_batch(models: Sequence[Model], batch: int) -> None:
    ports = ((*model.graph.inputs, *model.graph.outputs) for model in models)
    one = max(sum(math.prod(shape_of(value)) * dtype_of(value).itemsize for value in values) for values in ports)
    if batch > 1:
        advice = f"The largest that works is {Keyword('batch', max(1, limits.BATCH.most // max(one, 1)))}."
        limits.BATCH.check(batch * one, f"{models[0].name} with {Keyword('batch', batch)}", advice, error=UsageError)


def inputs_to_check(model: Model, samples: SampleSource | None, target: Target, seed: int) -> Sequence[Sample]:
    inputs = seeded_samples(model, _SEEDED_SAMPLES, seed) if samples is None else open_samples(samples, model)
    return _few_enough(inputs, target)


def _few_enough(inputs: Sequence[Sample], target: Target) -> Sequence[Sample]:
    return inputs[:: -(-len(inputs) // (_MOST_CHECKED if target.runs_at_full_speed else _MOST_EMULATED))]


def compile_and_verify(
    models: Sequence[Model],
    settings: CodeSettings,
    inputs: Sequence[Sample],
    original: StrPath | None,
    progress: Progress,
) -> list[Compiled]:
    """For one network at each of its sizes. `inputs` are for the first, which is also the one that is tuned."""
    goal = settings.goal
    if settings.tune:
        variants = variants_of(settings.target, precision_of(models[0]))
        cpu = variants[_leading(variants)]
        choices = tune(models[0], cpu, goal.threads, inputs[0].inputs, progress)
        goal = replace(goal, choices=choices, tuned_for=None if cpu is settings.target else cpu)
    samples = [inputs, *(at_size_of(model, inputs) for model in models[1:])]

    def attempt(goal: Goal) -> list[Compiled]:
        progress("Compiling", 0, None)
        pairs = zip(_within_flash(models, settings, goal), samples, strict=True)
        return [code.each_variant(partial(_verified, own, original, progress)) for code, own in pairs]

    codes = attempt(goal)
    # Winograd's kernels round up to twice as much as direct ones, which matters only where a network amplifies it.
    checks = ((own.artifact.plan.target, own.verification) for code in codes for own in code.variants or [code])
    failed = {cpu.name for cpu, check in checks if check and not check.passed and check.reference_error}
    if not failed:
        return codes
    # A baseline may lack fused multiply-adds, and must not slow the others. They round alike, those not run too.
    if len(codes[0].variants) > 1 and failed == {codes[0].artifact.variants[-1].target.name}:
        codes = attempt(replace(goal, direct_baseline=True))
        return [replace(code, without_winograd=code.artifact.plan.target.name in failed) for code in codes]
    return [replace(code, without_winograd=True) for code in attempt(replace(goal, choices={}, weight_growth=0))]


def _leading(variants: Sequence[Target]) -> int:
    """The one that this machine runs. On a machine of another kind, the baseline."""
    return next((index for index, variant in enumerate(variants) if variant.runs_here), -1)


def _verified(inputs: Sequence[Sample], original: StrPath | None, progress: Progress, code: Compiled) -> Compiled:
    code = replace(code, inputs=_few_enough(inputs, code.artifact.plan.target))
    model, precision = code.model, precision_of(code.model)
    run_file = run_original(Path(original), model) if original is not None and precision == "fp32" else None
    code = replace(code, reference="ONNX Runtime on the untouched file" if run_file else _REFERENCES[precision])
    if not code.engine:
        return code
    check = verify(code.engine, create_engine(model, "reference"), code.inputs, precision, run_file, progress)
    fault, reference = None, code.reference
    if check.passed and code.engine.batch > 1:
        fault, reference = fault_in_batch(code.engine, code.inputs, progress), "that sample's result alone"
    # In a family, the pixel entry reaches only the variant that the CPU chooses, whose float layers may be another's.
    if (
        check.passed
        and not fault
        and code.pixels
        and code.pixels.workspace.by_rows
        and not (code.artifact.variants and check.tolerance)
    ):
        fault, reference = fault_in_frame(model, code.engine, code.pixels), "the Python pipeline"
    if fault:
        error, place, output = fault
        check = replace(check, error=error, tolerance=0, worst_sample=place, worst_output=output, reference_error=None)
        return replace(code, verification=check, reference=reference)
    return replace(code, verification=check)


def _within_flash(models: Sequence[Model], settings: CodeSettings, goal: Goal) -> list[Compiled]:
    """Gives up transformed weights, as far as need be, to fit the budget."""
    codes, flash = compile_code(models, settings, goal), settings.flash
    weight_bytes, code_bytes = codes[0].artifact.plan.weight_bytes, codes[0].code_bytes or 0
    if flash is None or weight_bytes + code_bytes <= flash:
        if flash is not None and codes[0].code_bytes is None:
            warn(
                f"the size of the code could not be measured, so {Keyword('flash')} was held against the weights alone"
            )
        return codes
    if goal.weight_growth == 0 or goal.optimize == "size":
        raise UsageError(
            f"{models[0].name} does not fit {flash:,} bytes of flash",
            f"Its weights take {weight_bytes:,} bytes, and its code {code_bytes:,}.",
            f"The smallest budget that works is {Keyword('flash', weight_bytes + code_bytes)}.",
            f"{Keyword('precision', 'int8')} needs less, and less again with {Keyword('weight_bits', 4)}.",
        )
    # First to what the overshoot asks, then to nothing.
    growth = goal.growth_for(settings.target) * (flash - code_bytes) / weight_bytes * 0.8
    growth = growth if goal.weight_growth is None and growth > 1 else 0
    del codes  # Or both builds would be in memory at once.
    return _within_flash(models, settings, replace(goal, weight_growth=growth))


def pixel_workspace(models: Sequence[Model]) -> Callable[[Sequence[Plan]], int]:
    """What the pixel entry adds to the arena of the plans for any of these sizes."""
    needs = {tuple(model.input_shapes.values()): pixel_needs(model) for model in models}

    def added(plans: Sequence[Plan]) -> int:
        own = needs[tuple(port.tensor.shape for port in plans[0].inputs)]
        return own.laid_out(plans).network_at if own else 0

    return added


def compile_code(models: Sequence[Model], settings: CodeSettings, goal: Goal) -> list[Compiled]:
    name, batch = settings.name, settings.batch
    sizes: list[SizedPlan] = []
    saves_memory = goal.ram is not None or goal.optimize == "size" or settings.target.is_for_microcontrollers
    if saves_memory:
        goal = replace(goal, workspace=pixel_workspace(models))
    family = settings.target if isinstance(settings.target, Family) else None
    if family:
        cpus = variants_of(family, precision_of(models[0]))
        planned = [(plans[_leading(cpus)], plans) for plans in plan_variants(models, cpus, goal)]
    else:
        planned = [(plan, ()) for plan in plan_sizes(models, settings.target, goal)]
    for model, (plan, variants) in zip(models, planned, strict=True):
        label = label_of(model) if len(models) > 1 else ""
        # The first size's entry declares the types that all share.
        has_entry = not sizes or sizes[0].pixels
        prefix, plans = f"{name}_{label}" if sizes else name, (variants or [plan]) if saves_memory else ()
        pixels = pixel_entry(model, name, prefix, batch, plans) if has_entry else None
        sizes.append(SizedPlan(plan, pixels, label, variants))
    c_arrays = settings.c_arrays or goal.optimize == "size" or settings.target.is_bare_metal
    section = settings.weights_section
    artifacts = emit_sizes(
        sizes, name, family=family, threads=goal.threads, batch=batch, c_arrays=c_arrays, section=section
    )
    measured = cache(lambda: measure_code(artifacts[0]))

    def loaded(code: Compiled) -> Compiled:
        try:
            engine = NativeEngine(code.model, goal.threads, artifact=code.artifact)
        except NotRunError as error:
            return replace(code, code_bytes=measured(), not_run=error.message)
        return replace(code, code_bytes=engine.code.code_bytes, engine=engine)

    codes = []
    for model, size, artifact in zip(models, sizes, artifacts, strict=True):
        code = Compiled(model, goal, size.pixels, artifact)
        each = tuple(replace(code, artifact=replace(artifact, plan=plan)) for plan in artifact.variants)
        codes.append(replace(code, variants=each).each_variant(loaded))
    return codes
