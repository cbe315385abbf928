"""`build`: from a Model to a folder of C or another package, checked and timed."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from netkiln.building.code import CodeSettings, compile_and_verify, inputs_to_check, require_room_for_batch
from netkiln.building.labelled import labelled_samples
from netkiln.building.results import BuildReport, of_all_sizes, report_on, with_package
from netkiln.building.sizes import SizeSource, at_sizes
from netkiln.checking.agreement import Precision
from netkiln.compiler import Goal, Optimize
from netkiln.compiler.names import c_prefix
from netkiln.compiler.tuning import TUNING_FILE, tuning_bytes, with_tuning
from netkiln.data.datasets import Dataset
from netkiln.engines.choose import checked_model
from netkiln.errors import UsageError
from netkiln.files import StrPath
from netkiln.folders import earlier_files, require_writable, write_folder
from netkiln.formats.onnx.nms import without_nms
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.packaging import kind_named
from netkiln.packaging.kind import Contents, Order
from netkiln.progress import Progress, no_progress
from netkiln.quantizing import quantize_if_asked
from netkiln.quantizing.calibration import calibration_samples, dataset_for
from netkiln.tasks.samples import SampleSource


def build(
    model: Model,
    folder: StrPath | None = None,
    samples: SampleSource | None = None,
    *,
    precision: Precision | None = None,
    quantization: Mapping[str, Any] | None = None,
    package: str = "folder",
    target: str | None = None,
    platform: str | None = None,
    threads: int = 1,
    batch: int = 1,
    sizes: Sequence[SizeSource] | None = None,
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
    """Writes the model as C or as a package of that C, compiles it, checks it and times it.

    folder: where to write; by default build/<name>. Without `force`, only this model's earlier build is replaced.
    samples: photos or arrays to calibrate on, of which up to 16 check the code. Else `data`, or input from `seed`.
    precision: "fp16", "bf16" or "int8" quantizes first, with `quantization` as further arguments of `quantize`.
    package: what to ship, such as "shared" or "wheel". docs/guides/packages.md has the kinds.
    target: a CPU or a family, as `netkiln targets` lists. By default the package's own: for a folder, "host".
    platform: the system that a package's binaries are for, such as "linux-aarch64"; by default this one.
    threads: how many the arena is sized for, and the code is checked and timed with.
    batch: how many samples the tensor entry takes in one call.
    sizes: several input sizes on one set of weights, as in [(320, 320), (640, 480)], the first under the plain names.
        Where loading fixes a network's size, give the Model as loaded at each.
    optimize: "size" gives the smallest arena, and the weights as they are, in constant arrays.
    ram, flash: budgets in bytes, for the arena, and for weights and code.
    tune: times kernels here, and keeps the choices in the folder's tuning.json. `tuning` reads such a file instead.
    name: the prefix of C symbols and files; by default the model's name.
    c_arrays: writes the weights as C text, for toolchains without .incbin.
    weights_section: the linker section for the weights.
    test_vectors: how many labelled photos of `data`, from its `split`, to store for `make test` to score.
    original: the ONNX file that the model came from. ONNX Runtime then runs that very file as the reference.
    progress: is called with a stage's name, the count done and the total.
    """
    model = without_nms(checked_model(model, "build"))
    if tune and tuning is not None:
        raise UsageError(
            f"{Keyword('tune')} makes the choices that {Keyword('tuning')} reads, so give only one of them"
        )
    kind = kind_named(package)
    name, cpu = c_prefix(model.name, name), kind.target_for(package, target, platform)
    if test_vectors and not kind.scores_photos:
        raise UsageError(f"{Keyword('package', package)} has no program to score {Keyword('test_vectors')} with")
    goal = Goal(optimize, ram, threads)
    goal = goal if tuning is None else with_tuning(goal, Path(tuning), cpu)
    settings = CodeSettings(name, cpu, goal, flash, tune, c_arrays or kind.c_arrays, weights_section, batch)
    job, (model, *others) = model.job, at_sizes(model, sizes)
    require_room_for_batch([model, *others], batch)
    order = Order(package, name, model, cpu, platform, threads, batch)
    kind.require(order)
    folder = Path("build", name) if folder is None else Path(folder)
    require_writable(folder, [*kind.names(order), *earlier_files(folder)], job, force=force)

    dataset = dataset_for(model, data)
    labelled = labelled_samples(model, dataset, split, test_vectors)
    if samples is None and dataset:
        samples = calibration_samples(model, None, dataset)
    first = quantize_if_asked(model, precision, samples, quantization or {}, progress, others, cpu)
    quantized = [first, *first.at_other_sizes] if first else [None] * (1 + len(others))
    subjects = [made.model if made else given for made, given in zip(quantized, (model, *others), strict=True)]
    codes = compile_and_verify(subjects, settings, inputs_to_check(subjects[0], samples, cpu, seed), original, progress)

    progress("Packaging", 0, None)
    contents = Contents(order, [code.for_package() for code in codes], labelled)
    files = kind.write(contents)
    goal = codes[0].goal
    files |= {TUNING_FILE: tuning_bytes(goal.choices, goal.tuned_for or cpu)} if goal.choices else {}
    write_folder(folder, files, job, force=force)
    check = kind.check(contents, folder) if kind.check else None

    progress("Timing", 0, None)
    report = partial(report_on, folder=folder, are_images=samples is not None)
    stored = [len(labelled.samples) if labelled else 0, *[0] * len(others)]
    each = zip(codes, (model, *others), quantized, stored, strict=True)
    reports = [report(code, given, made, test_vectors=count) for code, given, made, count in each]
    return with_package(of_all_sizes(reports), package, check, kind.command(contents, folder))
