"""train.yaml as a Recipe, and data.yaml as the data."""

import math
from typing import Literal

from netkiln.data.datasets import bonnet as layout
from netkiln.data.datasets import open_dataset
from netkiln.errors import UsageError
from netkiln.formats.bonnet.reader import read_network
from netkiln.formats.bonnet.settings import DataSettings, TrainSettings, beside, kind_of, read_settings
from netkiln.formats.training import TrainingRequest, TrainingSetup
from netkiln.keywords import Keyword
from netkiln.model.graph import MISSING
from netkiln.model.recipe import Augmentation, LayerRule, Loss, Optimizer, Recipe, Schedule

_AUGMENTATION = Augmentation(flip=0.5, color=0.5, gamma=(0.8, 1.2), blur=0.5, blur_size=(3, 7))
_CLASS_WEIGHTS: dict[str, Literal["log", "median-share"]] = {"log": "log", "median_freq": "median-share"}
# At the usual bn_decay of 0.99, running statistics are a hundred steps behind the weights.
_STATISTICS_IMAGES = 64
_TIMED_RATE, _TIMED_BATCH = 0.002, 8
# Bonnet leaves its separable kernels out of the weight decay.
_SEPARABLE = (LayerRule(match="*/depthwise", decay=0), LayerRule(match="*/pointwise", decay=0))


def read_training(request: TrainingRequest) -> TrainingSetup:
    """A data.yaml given as the data replaces the one beside net.yaml. A folder in Bonnet's layout is its data_dir."""
    given = request.data
    if given is not None and given.is_dir() and kind_of(given / "data.yaml") == "data":
        given /= "data.yaml"
    is_yaml = given is not None and kind_of(given) == "data"
    data_file = given if is_yaml else beside(request.model, "data")
    train_file = request.settings or beside(request.model, "train")
    if given is not None and not is_yaml and not (data_file and layout.has_layout(given)):
        data, void, is_own = open_dataset(given, task="segment"), None, False
    elif data_file is None:
        raise UsageError(
            f"{request.model} has no data.yaml beside it", f"Add {Keyword('data')} with one, or with a data set."
        )
    else:
        data = layout.read_dataset(data_file, None if is_yaml else given, keep_void=train_file is not None)
        void, is_own = layout.void_class(data_file), True
    model = read_network(request.model, data_file, request.options, data.classes)
    if train_file is None:
        notice = f"{request.model} has no train.yaml beside it, so netkiln's own recipe is used"
        return TrainingSetup(model, None, data, notices=(notice,))
    if kind_of(train_file) != "train":
        raise UsageError(f"{train_file} is neither one of netkiln's recipes nor Bonnet's train.yaml")
    settings = read_settings(train_file, TrainSettings)
    for node in model.graph:
        node.metadata_props.pop(MISSING, None)  # The placeholders are Bonnet's own initial weights.
    last = (len(data.classes) - 1,) if is_own and settings.ignore_crap else ()
    buffered = data_file is None or read_settings(data_file, DataSettings).buff
    recipe = _recipe(settings, buffered, () if void is None else (void,), last)
    if not request.timed:
        return TrainingSetup(model, recipe, data)
    notice = (
        f"The rate and batch of {train_file.name} are made for days on GPUs. With {Keyword('minutes')}, they give way "
        f"to a rate of {_TIMED_RATE} that falls to 0, in batches of {_TIMED_BATCH}. "
        f"{Keyword('optimizer.rate')} and {Keyword('batch')} change those."
    )
    return TrainingSetup(model, _hurried(recipe), data, notices=(notice,))


def _hurried(recipe: Recipe) -> Recipe:
    optimizer, schedule = recipe.optimizer.replace(rate=_TIMED_RATE), Schedule(policy="poly", unit="run", warmup=0.02)
    return recipe.replace(batch=_TIMED_BATCH, passes=1, optimizer=optimizer, schedule=schedule, validate_every=None)


def _recipe(settings: TrainSettings, buffered: bool, ignored: tuple[int, ...], unscored: tuple[int, ...]) -> Recipe:
    return Recipe(
        epochs=settings.max_epochs,
        batch=settings.batch_size,
        # Each GPU normalised its own share of the batch.
        passes=math.gcd(max(settings.gpus, 1), settings.batch_size),
        order="shuffled" if buffered else "listed",
        optimizer=Optimizer(
            kind="adam",
            rate=settings.lr,
            momentum=settings.decay1,
            momentum2=settings.decay2,
            epsilon=settings.epsilon,
            decay=settings.w_decay,
        ),
        schedule=Schedule(policy="step", unit="epoch", period=settings.lr_decay, gamma=1 / settings.lr_rate),
        loss=Loss(
            kind="two-sided-focal",
            gamma=settings.gamma,
            class_weights=_CLASS_WEIGHTS.get(settings.loss, "none"),
            ignore=ignored,
            divide_by="pixels",
        ),
        augment=_AUGMENTATION if buffered else Augmentation(),
        layers=_SEPARABLE,
        statistics_images=_STATISTICS_IMAGES,
        validate_every=settings.acc_report_epochs,
        every_unit="epoch",
        unscored=unscored,
    )
