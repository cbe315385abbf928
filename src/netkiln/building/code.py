"""Compiles a Model within its budgets, and verifies the code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from netkiln.checking.sides import precision_of
from netkiln.checking.verify import Verification, ranked_scores, vector_without_running, verify
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.emit import Artifact, emit_artifact
from netkiln.compiler.pixels import PixelEntry, pixel_entry
from netkiln.compiler.targets import Target
from netkiln.compiler.toolchain import measure_code
from netkiln.engines.choose import create_engine
from netkiln.engines.native import NativeEngine
from netkiln.errors import NotRunError, UsageError, warn
from netkiln.files import StrPath
from netkiln.formats.onnx.original import run_original
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.profiling.tune import tune
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample, SampleSource, open_samples, seeded_samples

_SEEDED_SAMPLES = 2
# Emulation is some hundred times slower.
_MOST_CHECKED, _MOST_EMULATED = 16, 2
_REFERENCES = {
    "fp32": "ONNX Runtime on the graph as loaded",
    "fp16": "the FP16 reference",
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

    def __post_init__(self) -> None:
        if self.goal.optimize not in ("speed", "size"):
            raise UsageError(f"{Keyword('optimize', self.goal.optimize)} is neither speed nor size")
        if self.target.is_bare_metal and self.goal.threads > 1:
            target, threads = Keyword("target", self.target.name), Keyword("threads", self.goal.threads)
            raise UsageError(f"{target} has one core, so {threads} cannot be used")
        if self.weights_section is not None and not re.fullmatch(r"[\w.,]+", self.weights_section, re.ASCII):
            section = Keyword("weights_section", self.weights_section)
            raise UsageError(f"{section} is not the name of a linker section", "An example is .qspi_flash.")


@dataclass(frozen=True)
class Compiled:
    model: Model
    goal: Goal
    pixels: PixelEntry | None
    artifact: Artifact
    code_bytes: int | None
    # What runs it here, or why nothing can.
    engine: NativeEngine | None
    not_run: str | None
    # What it is verified on and against, and how that went.
    inputs: Sequence[Sample] = ()
    reference: str = ""
    verification: Verification | None = None
    without_winograd: bool = False

    def test_vector(self) -> tuple[list[Array], float]:
        """The inputs and outputs for a package's own test, and its tolerance."""
        if self.verification:
            return self.verification.test_vector, self.verification.test_tolerance
        return vector_without_running(create_engine(self.model, "reference"), self.inputs[0], precision_of(self.model))

    def ranked_scores(self, vector: Sequence[Array]) -> dict[str, Array]:
        """From the engine whose indices the vector's outputs follow."""
        return ranked_scores(self.engine or create_engine(self.model, "reference"), vector)


def inputs_to_check(model: Model, samples: SampleSource | None, target: Target, seed: int) -> Sequence[Sample]:
    inputs = seeded_samples(model, _SEEDED_SAMPLES, seed) if samples is None else open_samples(samples, model)
    return inputs[:: -(-len(inputs) // (_MOST_CHECKED if target.runs_here else _MOST_EMULATED))]


def compile_and_verify(
    model: Model, settings: CodeSettings, inputs: Sequence[Sample], original: StrPath | None, progress: Progress
) -> Compiled:
    goal, precision = settings.goal, precision_of(model)
    if settings.tune:
        goal = replace(goal, choices=tune(model, settings.target, goal.threads, inputs[0].inputs, progress))
    reference = create_engine(model, "reference")
    run_file = run_original(Path(original), model) if original is not None and precision == "fp32" else None
    described = "ONNX Runtime on the untouched file" if run_file else _REFERENCES[precision]

    def attempt(goal: Goal) -> Compiled:
        progress("Compiling", 0, None)
        code = _within_flash(model, settings, goal)
        verification = verify(code.engine, reference, inputs, precision, run_file, progress) if code.engine else None
        return replace(code, inputs=inputs, reference=described, verification=verification)

    code = attempt(goal)
    # Winograd's kernels round up to twice as much as direct ones, which matters only where a network amplifies it.
    if code.verification and not code.verification.passed and code.verification.reference_error:
        return replace(attempt(replace(goal, choices={}, weight_growth=0)), without_winograd=True)
    return code


def _within_flash(model: Model, settings: CodeSettings, goal: Goal) -> Compiled:
    """Gives up transformed weights, as far as need be, to fit the budget."""
    code, flash = _compile(model, settings, goal), settings.flash
    weight_bytes, code_bytes = code.artifact.plan.weight_bytes, code.code_bytes or 0
    if flash is None or weight_bytes + code_bytes <= flash:
        if flash is not None and code.code_bytes is None:
            warn(
                f"the size of the code could not be measured, so {Keyword('flash')} was held against the weights alone"
            )
        return code
    if goal.weight_growth == 0 or goal.optimize == "size":
        raise UsageError(
            f"{model.name} does not fit {flash:,} bytes of flash",
            f"Its weights take {weight_bytes:,} bytes, and its code {code_bytes:,}.",
            f"The smallest budget that works is {Keyword('flash', weight_bytes + code_bytes)}.",
            f"{Keyword('precision', 'int8')} needs less, and less again with {Keyword('weight_bits', 4)}.",
        )
    # First to what the overshoot asks, then to nothing.
    growth = goal.weight_growth * (flash - code_bytes) / weight_bytes * 0.8
    growth = growth if goal.weight_growth == Goal().weight_growth and growth > 1 else 0
    del code  # Or both builds would be in memory at once.
    return _within_flash(model, settings, replace(goal, weight_growth=growth))


def _compile(model: Model, settings: CodeSettings, goal: Goal) -> Compiled:
    plan, pixels = make_plan(model, settings.target, goal), pixel_entry(model, settings.name)
    c_arrays = settings.c_arrays or goal.optimize == "size" or settings.target.is_bare_metal
    artifact = emit_artifact(
        plan, settings.name, threads=goal.threads, pixels=pixels, c_arrays=c_arrays, section=settings.weights_section
    )
    try:
        engine = NativeEngine(model, goal.threads, artifact=artifact)
    except NotRunError as error:
        return Compiled(model, goal, pixels, artifact, measure_code(artifact), None, error.message)
    return Compiled(model, goal, pixels, artifact, engine.code.code_bytes, engine, None)
