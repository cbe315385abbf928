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
    """Writes a Model as a folder of C or as a package of that C, and then checks and times the code.

    The arena is the one block of working memory that a program gives to the generated C.

    Args:
        model: The Model to compile. It must have all its weights.
        folder: Where to write. None is `build/NAME`, with the NAME that `name` gives.
        samples: A folder or a list file of photos, their paths, or preprocessed arrays. Up to 16 of them check the
            code, and quantizing calibrates on them. None takes the training images of `data`, or else seeded input.
        precision: "fp16", "bf16" or "int8" quantizes the model first. None keeps its own precision.
        quantization: Keywords of `quantize` for that step: `calibration`, `rescale`, `weight_bits`, `keep_float`,
            `integer_only` or `verify`.
        package: What to ship: "folder", "shared", "wheel", "npm", "ros2", "arduino" or "zephyr".
        target: A CPU or a family of CPUs, as `netkiln targets` lists them. None takes the package's default, which for
            a folder is "host", this machine's CPU.
        platform: The system that a package's binaries are for, such as "linux-aarch64". None is this system.
        threads: The threads that the arena is sized for, and that the code is checked and timed with.
        batch: How many samples the C function for tensors takes in one call.
        sizes: Input sizes that share one set of weights, as in `[(320, 320), (640, 480)]`. The first size's functions
            get the plain names. Where loading fixes a network's size, list the Model as loaded at each size.
            None builds the model's own size.
        optimize: "speed" gives the fastest code. "size" gives the smallest arena, and keeps the weights as they are,
            in constant arrays.
        ram: The most bytes that the arena may take. None sets no limit.
        flash: The most bytes that weights and code may take together. None sets no limit.
        tune: Times the kernels on this machine, takes the fastest, and keeps the choices in the folder's tuning.json.
        tuning: An earlier build's tuning.json to take the choices from, in place of `tune`.
        name: The prefix of the C symbols and files. None takes the model's name.
        c_arrays: Writes the weights as C text, for toolchains without `.incbin`.
        weights_section: The linker section to put the weights in. None leaves them with the other constants.
        data: A labelled data set, for `test_vectors`, and for the samples if `samples` is None.
        split: The split of `data` that the test vectors come from. None takes val, or else test, or else all of a data
            set that has no splits.
        test_vectors: How many labelled photos of `data` to store in the folder, for `make test` to score.
        original: The ONNX file that the model was loaded from. An FP32 build is then checked against ONNX Runtime on
            that very file. None checks against the loaded Model.
        seed: The seed of the input that checks the code where there are no samples.
        force: Replaces any files that are in the way. Otherwise it replaces only this model's earlier, unedited build.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with the `folder`, and its `arena_bytes` and `weight_bytes`. `passed` says whether the code gives the
            right answers. It is None where the code cannot run here, or the images are too few to tell.

    Raises:
        UnsupportedError: A layer cannot be compiled.
        ToolchainError: The C compiler is missing, or failed.
        OutputError: The folder cannot be written, or holds files that only `force` replaces.

    Example:
        ```python
        report = netkiln.build(model, "firmware/model", "photos/", precision="int8", target="cortex-m7")
        print(report.passed, report.arena_bytes)
        ```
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
