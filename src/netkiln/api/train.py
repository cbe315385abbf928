"""`train`: from a Model, and a labelled data set or a teacher, to a run folder."""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netkiln import formats
from netkiln.api.load import load
from netkiln.data.datasets import Dataset, open_dataset
from netkiln.errors import NetkilnWarning, SeededWeightsWarning, UnsupportedError, UsageError, install_hint
from netkiln.files import StrPath
from netkiln.formats import ReadOptions
from netkiln.formats.onnx import read as read_onnx
from netkiln.formats.onnx.nms import without_nms
from netkiln.formats.training import TrainingRequest, TrainingSetup
from netkiln.keywords import Keyword
from netkiln.loading.sources import is_zoo_name
from netkiln.model import Model
from netkiln.model.recipe import LENGTHS, Recipe
from netkiln.passes.size import checked_size, set_size
from netkiln.progress import Progress, no_progress
from netkiln.tasks import extras_wanted, labels_wanted, require_fitting, task_type
from netkiln.tasks.conventions import preprocessing_of
from netkiln.training.data import gather
from netkiln.training.results import CHECKPOINT, Training, Watch, no_watch, or_best
from netkiln.training.settings import Settings, read_settings
from netkiln.training.start import require_finite
from netkiln.zoo import OfflineError

if TYPE_CHECKING:
    import torch

    from netkiln.training.session import RunRequest

_TRAINING_PACKAGES = ("torch", "accelerate", "tensorboard", "psutil")


def train(
    model: StrPath | Model | None = None,
    data: StrPath | Dataset | None = None,
    out: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    teacher: StrPath | Model | None = None,
    images: StrPath | None = None,
    recipe: Recipe | StrPath | None = None,
    split: str | None = None,
    val_split: str | None = None,
    resume: bool = False,
    first_step: int = 0,
    best_weights: StrPath | None = None,
    save_every: int | None = None,
    skip_bad: bool = False,
    dry_run: bool = False,
    memory: float | None = None,
    threads: int | None = None,
    device: str | int = "auto",
    load_options: Mapping[str, Any] | None = None,
    revise: "Callable[[RunRequest], RunRequest] | None" = None,
    watch: Watch = no_watch,
    progress: Progress = no_progress,
    **changes: Any,
) -> Training:
    """Trains or fine-tunes a network on labelled data, or on the answers of a teacher.

    The settings are a Recipe: the one in the model's own files, or else netkiln's. `recipe` changes it first, and any
    other keywords change it last. Training needs the `[train]` extra.

    Args:
        model: A model file, a zoo name or a Model. None chooses a zoo network for the data's task, the device and the
            `minutes`, and a notice in the run's plan says which. But a resumed run keeps its network, and `weights`
            that are an ONNX file or a run folder bring their own.
        data: The labelled data set's folder, or the file that describes it. Leave it out with `images`, or where the
            model's own files name their data.
        out: The run folder, which gets best.onnx, last.onnx, a checkpoint and logs. Only a dry run needs none.
        weights: The weights to start from: the format's own file, or an ONNX file or a run folder, whose layers are
            taken by name. None takes the weights that `load` finds.
        teacher: A trained Model, model file, zoo name or run folder, whose answers are learned too.
        images: Photos without labels, in place of `data`. They need a `model` and a `teacher`. The classes are then the
            teacher's, and the scores measure agreement with it.
        recipe: A `Recipe` replaces all the settings. A recipe file changes only the fields that it sets. Another
            tool's settings file is read by the model's format.
        split: The split to train on. None takes train, or else the images that are not val or test.
        val_split: The split to score on. None takes val, or else test, or else holds out every tenth training image.
        resume: Goes on from the checkpoint in `out`. Without it, a folder that holds a run is refused.
        first_step: To go on with a run of which only weights are left: the steps that they have had.
        best_weights: For such a run, the file of its best weights. They stay the best until they are beaten.
        save_every: Writes the checkpoint and the last weights at least every so many steps. None lets netkiln choose.
        skip_bad: Leaves out faulty files, and lists them. Otherwise a faulty file stops the run.
        dry_run: Audits the data, plans the run and estimates its memory, but trains nothing.
        memory: The memory that training may use, in GB. None allows what is free.
        threads: The CPU threads to train on. None keeps PyTorch's setting.
        device: "cpu", "cuda", "cuda:N" or just N, or "mps" for Apple's GPU. "auto" takes an NVIDIA GPU if there is
            one, and otherwise the CPU.
        load_options: Keywords of `load` for the model, such as `{"size": (320, 320)}`.
        revise: Internal, so leave it out. Through it, `prune` thins the model once the data has been audited.
        watch: Called with one argument: the run's plan, then a status after each step, and the result so far after
            each scoring.
        progress: Called as `progress(stage, done, total)` while it works.
        **changes: Fields of the Recipe, such as `minutes=15`, `freeze=["layer1.*"]` or `optimizer={"rate": 1e-4}`.

    Returns:
        The result, with the path of best.onnx in `best`, and its validation scores in `metrics` and `classes`.
            `steps`, `epochs` and `seconds` say how long the run was.

    Raises:
        DataError: A file of the data set is faulty, and `skip_bad` is not set.
        TrainingError: The run cannot go on, as when its loss keeps turning to NaN.
        KeyboardInterrupt: Ctrl-C was pressed. The state is saved first, so `resume` can go on.

    Example:
        ```python
        result = netkiln.train("resnet18-seg", "camvid", "run", minutes=15)
        print(result.metrics["miou"], result.best)
        ```
    """
    began = time.monotonic()
    if images is not None and (teacher is None or model is None):
        raise UsageError(
            "photos without labels need a teacher and a student",
            f"Name the model to train, and add {Keyword('teacher')} with a trained one.",
        )
    if images is not None and (data is not None or split or val_split):
        raise UsageError(f"give {Keyword('images')}, or {Keyword('data')} and its splits, not both")
    if model is None and data is None:
        raise UsageError("training needs a labelled data set", f"Add {Keyword('data')}. A model is optional.")
    hardware = _device(device)
    # These import torch, which `_device` has found.
    from netkiln.training.checkpoint import read_checkpoint
    from netkiln.training.choice import choose_network
    from netkiln.training.prepare import require_trainable
    from netkiln.training.session import RunRequest, start_run
    from netkiln.training.sizes import size_for
    from netkiln.training.teacher import require_able
    from netkiln.training.unlabelled import gather_photos

    folder = _run_folder(out, resume=resume, dry_run=dry_run)
    if memory is not None and not 0 < memory < 1e6:
        raise UsageError(f"{Keyword('memory', memory)} is not a number of gigabytes")
    if first_step < 0 or (save_every is not None and save_every < 1):
        raise UsageError("first_step must be 0 or more, and save_every 1 or more")
    settings, options = read_settings(recipe, changes), dict(load_options or {})
    weights = None if weights is None else Path(or_best(weights)).expanduser()
    earlier = None
    if resume and folder and (folder / CHECKPOINT).exists():
        earlier = read_checkpoint(folder / CHECKPOINT, with_tensors=False)

    notices: tuple[str, ...] = ()
    if model is None:
        assert data is not None
        on_gpu, splits = hardware.type != "cpu", (split, val_split)
        choice = choose_network(
            data, options.get("task"), splits, weights, earlier, settings.asked.minutes, on_gpu=on_gpu
        )
        model, weights, data, notices = choice.model, choice.weights, choice.data, choice.notices
    start = _load_start(model, weights, best_weights, data, settings, options, earlier.recipe if earlier else None)
    subject, setup = start.model, start.setup
    if teacher is not None:
        teacher = load(teacher if isinstance(teacher, Model) or is_zoo_name(teacher) else or_best(teacher))
        require_able(teacher, subject)
    if teacher and images is not None:
        require_trainable(task_type(teacher).name)
        audited = gather_photos(images, teacher, skip_bad=skip_bad, progress=progress, device=hardware)
    else:
        dataset = data if isinstance(data, Dataset) else setup.data or _opened(data, subject)
        require_fitting(dataset, subject)
        require_trainable(dataset.task)
        # Where the Model leaves its task open, the labels tell it, and a detector's layout may follow from that.
        subject = subject if task_type(subject).decodes else load(subject, task=dataset.task)
        audited = gather(dataset, split, val_split, skip_bad=skip_bad, progress=progress)
    if is_zoo_name(model) and options.get("size") is None:
        subject = set_size(subject, size_for(subject, audited))
    request = RunRequest(
        model=subject,
        data=audited,
        donor=start.donor,
        recipe=settings.whole or setup.recipe,
        changes=settings.changes,
        recipe_file=settings.written,
        weights=weights.absolute().name if weights else None,
        first_step=first_step,
        best=start.best,
        snapshots=setup.snapshots,
        read_saved=lambda path: read_onnx(path, ReadOptions()),
        save_every=save_every,
        notices=(*notices, *setup.notices),
        folder=folder,
        resume=resume,
        dry_run=dry_run,
        skip_bad=skip_bad,
        memory_limit=None if memory is None else round(memory * 1e9),
        threads=threads,
        device=hardware,
        began=began,
        model_name=_full_name(model),
        teacher=teacher,
    )
    return start_run(revise(request) if revise else request, watch, progress)


def _device(name: str | int) -> "torch.device":
    """Imports the packages that training needs, and names one that is missing."""
    if name == "mps":
        # What Apple's GPU lacks then runs on the CPU. torch reads this once, when it is imported.
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    try:
        import_module("netkiln.training.session")
        from netkiln.training.hardware import choose_device
    except ModuleNotFoundError as cause:
        if (cause.name or "").partition(".")[0] not in _TRAINING_PACKAGES:
            raise
        raise UnsupportedError(f"training needs {cause.name}, which is not installed", install_hint("train")) from cause
    return choose_device(str(name))


def _run_folder(out: StrPath | None, *, resume: bool, dry_run: bool) -> Path | None:
    from netkiln.training.folder import RunFolder

    folder = None if out is None else Path(out).expanduser()
    if not dry_run:
        if folder is None:
            raise UsageError("training needs a folder for its results", f"Add {Keyword('out', 'RUN')}.")
        RunFolder(folder).require_usable(resume=resume)
    return folder


def _full_name(model: object) -> str | None:
    if not isinstance(model, str | os.PathLike):
        return None
    return str(model if is_zoo_name(model) else Path(model).expanduser().resolve())


@dataclass(frozen=True)
class _Start:
    """What a run starts from."""

    model: Model
    setup: TrainingSetup
    # Trained weights to take by layer name, and their file's name.
    donor: tuple[Model, str] | None
    # The best weights so far, of a run that has left no checkpoint.
    best: Model | None


def _load_start(
    model: StrPath | Model,
    weights: Path | None,
    best_weights: StrPath | None,
    data: StrPath | Dataset | None,
    settings: Settings,
    load_options: Mapping[str, Any],
    resumed: Recipe | None,
) -> _Start:
    """Loads the model and its weights, and refuses what cannot be trained. `resumed` is the checkpoint's Recipe."""
    donor = (load(weights), str(weights)) if weights and weights.suffix.lower() == ".onnx" else None
    asked = settings.asked
    options: dict[str, Any] = {**load_options, "weights": None if donor else weights, "seed": asked.seed}
    if resumed and not any(getattr(asked, name) for name in LENGTHS):
        asked = resumed
    setup = _setup(model, data, settings.foreign, options, timed=asked.minutes is not None)
    if settings.foreign and setup.recipe is None and not setup.notices:
        # No format knows it, so it is a recipe with mistakes, and reading it as one names them.
        Recipe.read(settings.foreign)
    with warnings.catch_warnings(action="ignore", category=SeededWeightsWarning):
        given: dict[str, Any] = options | {"weights": None} if setup.model else options
        subject = without_nms(_load_subject(setup.model or model, given))
    _require_trainable_outputs(subject)
    best = None
    if not resumed:
        named = options["weights"] or setup.weights or (subject.name if isinstance(model, Model) else model)
        for start, origin in filter(None, [donor, (subject, str(named))]):
            require_finite(start, origin)
    if best_weights and not resumed:
        given = {**options, "weights": best_weights}
        # What there is to say about the model has been said.
        with warnings.catch_warnings(action="ignore", category=NetkilnWarning):
            best = load(model, **given)
    if setup.recipe and not donor:
        # Another tool's rates and snapshots are made for that tool's scale, so netkiln may not choose one.
        preprocessing_of(subject)
    return _Start(subject, setup, donor, best)


def _load_subject(model: StrPath | Model, options: dict[str, Any]) -> Model:
    """Training gives new layers weights of its own, so `random_weights` only stands in for the hub."""
    unseeded: dict[str, Any] = options | {"random_weights": False}
    try:
        return load(model, **unseeded)
    except OfflineError as error:
        if options.get("random_weights"):
            return load(model, **options)
        # The last line is advice for timing a network.
        scratch = f"{Keyword('load_options.random_weights', True)} trains from scratch, which needs far more images."
        raise OfflineError(error.message, *error.details[:-1], scratch) from error.__cause__


def _require_trainable_outputs(model: Model) -> None:
    """Raises before any data is read."""
    from netkiln.training.prepare import require_trainable

    if task_type(model).decodes:
        require_trainable(task_type(model).name)
    if extras := extras_wanted(model):
        raise UnsupportedError(
            f"{model.name} gives {extras}, which netkiln cannot train",
            "It trains detectors of plain boxes, also on data that has more.",
        )


def _setup(
    model: object, data: StrPath | Dataset | None, settings: Path | None, options: Mapping[str, Any], *, timed: bool
) -> TrainingSetup:
    """What the model's own files say about training."""
    if not isinstance(model, str | os.PathLike) or not Path(model).expanduser().is_file():
        return TrainingSetup()
    size, dialect = checked_size(options.get("size")), options.get("dialect")
    read = ReadOptions(weights=options["weights"], size=size, seed=options["seed"], dialect=dialect)
    place = data.path if isinstance(data, Dataset) else None if data is None else Path(data).expanduser()
    return formats.read_training(TrainingRequest(Path(model).expanduser(), read, place, settings, timed))


def _opened(data: StrPath | None, model: Model) -> Dataset:
    if data is None:
        raise UsageError(
            f"{model.name} does not name its training data", f"Add {Keyword('data')} with a labelled data set."
        )
    return open_dataset(Path(data).expanduser(), task=labels_wanted(model), wanted=extras_wanted(model))
