"""`build`: from a Model to a folder of C, checked and timed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from netkiln.api.check_subjects import side_of
from netkiln.api.compile import compile, require_model
from netkiln.api.quantize import Exam, QuantizeReport, precision_of, quantize_and_judge
from netkiln.building.labelled import labelled_samples
from netkiln.checking.agreement import Agreement, Precision
from netkiln.checking.agreement.confidence import all_hold
from netkiln.checking.dumps import file_stems
from netkiln.checking.verify import Verification, vector_without_running, verify
from netkiln.compiler import Goal, Optimize, make_plan
from netkiln.compiler.emit import Library, emit_library
from netkiln.compiler.emit.programs import emit_folder
from netkiln.compiler.folder import earlier_files, require_writable, write_folder
from netkiln.compiler.names import c_prefix
from netkiln.compiler.pixels import PixelEntry, pixel_entry
from netkiln.compiler.plan import Plan
from netkiln.compiler.targets import Target, find_target
from netkiln.compiler.toolchain import measure_code
from netkiln.compiler.tuning import TUNING_FILE, read_tuning, tuning_bytes
from netkiln.data.datasets import Dataset, open_dataset
from netkiln.engines.native import NativeEngine
from netkiln.errors import NotRunError, UsageError, warn
from netkiln.files import StrPath
from netkiln.formats.onnx.original import run_original
from netkiln.inspection.health import require_healthy
from netkiln.model import Model
from netkiln.ops.evaluate import open_session
from netkiln.passes.seed import SEEDED
from netkiln.profiling.timing import median_ms
from netkiln.profiling.tune import tune as tune_kernels
from netkiln.progress import Progress, no_progress
from netkiln.quantizing.calibration import calibration_samples
from netkiln.tasks.conventions import task_of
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
class BuildReport:
    # None where this machine cannot run the target's code; `not_run` then says why. Also None where this build
    # quantized the model, and it takes `images_needed` images to tell whether the answers hold.
    passed: bool | None
    not_run: str | None
    images_needed: int | None
    emulated: bool
    model: str
    name: str
    folder: Path
    target: str
    precision: Precision
    threads: int
    steps: int
    arena_bytes: int
    weight_bytes: int
    # The library's code and tables; None where they could not be measured.
    code_bytes: int | None
    label_bytes: int
    # Of the tensor entry. The stack's is a bound.
    input_bytes: int
    output_bytes: int
    stack_bytes: int
    # "tensors"; "integers" for INT8; and "pixels" if the Card says how to prepare an image and read the outputs.
    entries: tuple[str, ...]
    seeded_weights: bool
    # What the outputs were compared with, and on how many inputs of which kind: "images" or "seeded".
    reference: str
    samples: int
    inputs: str
    verification: Verification | None
    # The fastest kernels rounded too much for this network, so it has direct ones.
    without_winograd: bool
    # With FP32's answers, on images kept out of calibration, if this build quantized the model.
    agreement: Agreement | None
    test_vectors: int
    time_ms: float | None
    onnxruntime_ms: float | None
    plan: Plan = field(repr=False, metadata={"json": False})
    quantized: QuantizeReport | None = field(repr=False, metadata={"json": False})


@dataclass(frozen=True)
class _Compiled:
    library: Library
    engine: NativeEngine | None
    not_run: str | None
    code_bytes: int | None

    @property
    def flash_bytes(self) -> int:
        return self.library.plan.weight_bytes + (self.code_bytes or 0)


def build(
    model: Model,
    folder: StrPath | None = None,
    samples: SampleSource | None = None,
    *,
    precision: Precision | None = None,
    quantization: Mapping[str, Any] | None = None,
    target: str = "host",
    threads: int = 1,
    optimize: Optimize = "speed",
    ram: int | None = None,
    flash: int | None = None,
    tune: bool = False,
    tuning: StrPath | None = None,
    name: str | None = None,
    c_arrays: bool = False,
    weights_section: str | None = None,
    data: StrPath | Dataset | None = None,
    split: str | None = None,
    test_vectors: int = 0,
    original: StrPath | None = None,
    seed: int = 0,
    force: bool = False,
    progress: Progress = no_progress,
) -> BuildReport:
    """Writes the model as C to `folder` (by default build/<name>), compiles it, checks it and times it.

    For another `precision` the model is first quantized on `samples`, or on `data`, with `quantization` as further
    arguments of `quantize`. The check runs on up to 16 of the samples, or else on seeded photo-like input. `original`
    is the ONNX file that the model was loaded from; ONNX Runtime then runs that very file as the reference.
    `ram` and `flash` are budgets in bytes, for the arena and for weights and code.
    """
    require_model(model, "build")
    prefix, cpu = c_prefix(model.name, name), find_target(target)
    folder = Path("build", prefix) if folder is None else Path(folder)
    _require_consistent(cpu, threads, optimize, weights_section, test_vectors, data, tune and tuning is not None)
    if split and not test_vectors:
        raise UsageError("--split chooses the photos of --test-vectors", "Calibration takes the training split.")
    job, names = model.job, ["Makefile", "CMakeLists.txt", "README.md", f"{prefix}.h", f"{prefix}.c"]
    require_writable(folder, [*names, *earlier_files(folder)], job, force=force)
    choices = {} if tuning is None else read_tuning(Path(tuning), cpu)
    dataset = data if data is None or isinstance(data, Dataset) else open_dataset(data, task=task_of(model))
    labelled = labelled_samples(model, dataset, split, test_vectors) if dataset and test_vectors else None
    if samples is None and dataset:
        samples = calibration_samples(model, None, dataset)

    given, quantized = model, _quantized(model, precision, samples, quantization or {}, progress)
    model = quantized.model if quantized else model
    precision, pixels = precision_of(model), pixel_entry(model, prefix)
    if labelled and not pixels:
        raise UsageError(
            f"--test-vectors needs the pixel entry, which {model.name} lacks", "Give its preprocessing, or --card."
        )
    inputs = seeded_samples(model, _SEEDED_SAMPLES, seed) if samples is None else open_samples(samples, model)
    inputs = inputs[:: -(-len(inputs) // (_MOST_CHECKED if cpu.runs_here else _MOST_EMULATED))]

    choices = tune_kernels(model, cpu, threads, inputs[0].inputs, progress) if tune else choices
    goal = Goal(optimize, ram, threads, choices)
    options = {"c_arrays": c_arrays or optimize == "size" or cpu.is_bare_metal, "section": weights_section}
    compiled = _within_flash(model, cpu, goal, flash, prefix, pixels, options, progress)

    reference = compile(model, "reference")
    run_file = run_original(Path(original), model) if original is not None and precision == "fp32" else None
    verification = (
        verify(compiled.engine, reference, inputs, precision, run_file, progress) if compiled.engine else None
    )
    # Winograd's kernels round up to twice as much as direct ones, which matters only where a network amplifies it.
    without_winograd = bool(verification and not verification.passed and verification.reference_error)
    if without_winograd:
        choices, goal = {}, replace(goal, choices={}, weight_growth=0)
        compiled = _within_flash(model, cpu, goal, flash, prefix, pixels, options, progress)
        assert compiled.engine
        verification = verify(compiled.engine, reference, inputs, precision, run_file, progress)
    plan, engine = compiled.library.plan, compiled.engine
    if verification:
        vector, tolerance = verification.test_vector, verification.test_tolerance
    else:
        vector, tolerance = vector_without_running(reference, inputs[0], precision)
    files = emit_folder(compiled.library, [vector], tolerance, labelled=labelled, dump_names=_dump_names(model))
    write_folder(folder, files | ({TUNING_FILE: tuning_bytes(choices, cpu)} if choices else {}), job, force=force)

    progress("Timing", 0, None)
    time_ms, onnxruntime_ms = _times(engine, given, inputs[0]) if engine and cpu.runs_here else (None, None)
    return BuildReport(
        passed=all_hold(verification.passed if verification else None, quantized.passed if quantized else True),
        not_run=compiled.not_run,
        images_needed=quantized.images_needed if quantized else None,
        emulated=engine is not None and not cpu.runs_here,
        model=model.name,
        name=prefix,
        folder=folder,
        target=cpu.name,
        precision=precision,
        threads=threads,
        steps=len(plan.steps),
        arena_bytes=plan.arena_bytes(threads),
        weight_bytes=plan.weight_bytes,
        code_bytes=compiled.code_bytes,
        label_bytes=pixels.label_bytes if pixels else 0,
        input_bytes=sum(port.tensor.buffer.nbytes for port in plan.inputs),
        output_bytes=sum(port.tensor.buffer.nbytes for port in plan.outputs),
        stack_bytes=plan.stack_bytes,
        entries=("tensors", *["integers"] * bool(plan.integer_outputs), *["pixels"] * bool(pixels)),
        seeded_weights=SEEDED in model.graph.metadata_props,
        reference="ONNX Runtime on the untouched file" if run_file else _REFERENCES[precision],
        samples=len(inputs),
        inputs="seeded" if samples is None else "images",
        verification=verification,
        without_winograd=without_winograd,
        agreement=quantized.agreement if quantized else None,
        test_vectors=len(labelled.samples) if labelled else 0,
        time_ms=time_ms,
        onnxruntime_ms=onnxruntime_ms,
        plan=plan,
        quantized=quantized,
    )


def _require_consistent(
    cpu: Target, threads: int, optimize: str, section: str | None, test_vectors: int, data: object, tunes_twice: bool
) -> None:
    if optimize not in ("speed", "size"):
        raise UsageError(f"--optimize {optimize} is neither speed nor size")
    if cpu.is_bare_metal and threads > 1:
        raise UsageError(f"--target {cpu.name} has one core, so --threads {threads} cannot be used")
    if section is not None and not re.fullmatch(r"[\w.,]+", section, re.ASCII):
        raise UsageError(
            f"--weights-section {section} is not the name of a linker section", "An example is .qspi_flash."
        )
    if test_vectors < 0 or (test_vectors and data is None):
        raise UsageError("--test-vectors needs a count, and labelled photos to take them from", "Give --data.")
    if tunes_twice:
        raise UsageError("--tune makes the choices that --tuning reads, so give only one of them")


def _quantized(
    model: Model, precision: str | None, samples: SampleSource | None, options: Mapping[str, Any], progress: Progress
) -> QuantizeReport | None:
    own = precision_of(model)
    if precision == "fp32" != own:
        raise UsageError(f"{model.name} is {own.upper()}, and cannot be made FP32 again", "Build its FP32 original.")
    if precision not in (None, own):
        return quantize_and_judge(model, str(precision), samples, Exam(), progress=progress, **options)
    if options:
        raise UsageError(
            "--calibration, --weight-bits and the other INT8 options apply only while quantizing",
            "Give a float model, and --precision int8.",
        )
    require_healthy(model)
    return None


def _within_flash(
    model: Model,
    cpu: Target,
    goal: Goal,
    flash: int | None,
    prefix: str,
    pixels: PixelEntry | None,
    options: dict[str, Any],
    progress: Progress,
) -> _Compiled:
    """Gives up transformed weights, as far as need be, to fit the budget."""
    progress("Compiling", 0, None)
    while True:
        plan = make_plan(model, cpu, goal)
        compiled = _compile(
            model, emit_library(plan, prefix, threads=goal.threads, pixels=pixels, **options), goal.threads
        )
        if flash is None or compiled.flash_bytes <= flash:
            break
        if goal.weight_growth == 0 or goal.optimize == "size":
            raise UsageError(
                f"{model.name} does not fit {flash:,} bytes of flash",
                f"Its weights take {plan.weight_bytes:,} bytes, and its code {compiled.code_bytes or 0:,}.",
                f"The smallest budget that works is --flash {compiled.flash_bytes}.",
                "--precision int8 needs less, and less again with --weight-bits 4.",
            )
        # First to what the overshoot asks, then to nothing.
        growth = goal.weight_growth * (flash - (compiled.code_bytes or 0)) / plan.weight_bytes * 0.8
        goal = replace(goal, weight_growth=growth if goal.weight_growth == Goal().weight_growth and growth > 1 else 0)
    if flash is not None and compiled.code_bytes is None:
        warn("the size of the code could not be measured, so --flash was held against the weights alone")
    return compiled


def _compile(model: Model, library: Library, threads: int) -> _Compiled:
    try:
        engine = NativeEngine(model, threads, library=library)
    except NotRunError as error:
        return _Compiled(library, None, error.message, measure_code(library))
    return _Compiled(library, engine, None, engine.code.code_bytes)


def _dump_names(model: Model) -> dict[str, str]:
    side = side_of(model)
    stems = file_stems(side)
    stored = {
        name: stems[entry.tensor] for name, entry in side.stored.items() if entry.tensor not in model.input_shapes
    }
    return {name: stems[name] for name in model.input_shapes} | stored


def _times(engine: NativeEngine, given: Model, sample: Sample) -> tuple[float, float | None]:
    """Ours, and ONNX Runtime's on the model as it was given, unless its optimiser cannot take that."""
    ours = median_ms(lambda: engine(*sample.inputs))
    feeds = dict(zip(given.input_shapes, sample.inputs, strict=True))
    try:
        session = open_session(given.to_proto(), engine.threads, optimize=True)
        return ours, median_ms(lambda: session.run(None, feeds))
    except Exception:  # ONNX Runtime's exceptions share no other base class.
        return ours, None
