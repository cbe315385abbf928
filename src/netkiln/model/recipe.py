"""The Recipe: how a Model is trained, in no format's own terms.

The fields' defaults are neutral (no augmentation, a constant rate), so an importer sets what its file says and
nothing else comes along. netkiln's own choices are in `training/defaults.py`.
"""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from netkiln.errors import UsageError
from netkiln.model.card import _Record, validation_problems
from netkiln.model.documents import read_yaml

RECIPE_VERSION = 2
LENGTHS = ("steps", "epochs", "minutes")

Share = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1)]
Size = tuple[PositiveInt, PositiveInt]  # width, height
# kernel: a convolution's or dense layer's weights. scale, shift: batch norm's. other: PReLU's slopes and the like.
Role = Literal["kernel", "bias", "scale", "shift", "other"]


class Optimizer(_Record):
    """Gradients are those of the batch's mean loss. `decay * w` is added to them, except that adamw decouples it."""

    kind: Literal["sgd", "nesterov", "adam", "adamw", "adagrad", "rmsprop", "adadelta"] = "adamw"
    rate: NonNegativeFloat = 1e-3
    # Also Adam's beta 1.
    momentum: float = Field(default=0.9, ge=0, lt=1)
    # How slowly the mean square moves: Adam's beta 2, RMSProp's decay, AdaDelta's rho.
    momentum2: float = Field(default=0.999, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-8
    # sgd, nesterov. True, as in Caffe and N2D2: v = m v + rate g, w -= v. False: v = m v + g, w -= rate v.
    rate_in_momentum: bool = False
    decay: NonNegativeFloat = 0.0
    decay_on: Literal["kernels", "all"] = "kernels"
    decay_norm: Literal["l2", "l1"] = "l2"
    # The largest L2 norm of all the gradients together, before decay.
    clip: PositiveFloat | None = None


class Schedule(_Record):
    """The factor on the rate at time t, counted in `unit`s. With n = floor(t / period):

    constant 1; step gamma^n; multistep the product of `scales` (else gamma) for the `milestones` reached;
    inverse (1 + gamma n)^-power; poly (1 - t / period)^power; cosine from 1 to `floor` over each period;
    sigmoid 1 / (1 + e^(-gamma (t - period))); random U(0, 1)^power.
    """

    policy: Literal["constant", "step", "multistep", "inverse", "poly", "cosine", "sigmoid", "random"] = "constant"
    # run: the whole run is 1.
    unit: Literal["step", "image", "epoch", "run"] = "step"
    # None: the whole run for poly and cosine, else 1.
    period: PositiveFloat | None = None
    gamma: float = 0.1
    power: float = 1.0
    milestones: tuple[NonNegativeFloat, ...] = ()
    scales: tuple[NonNegativeFloat, ...] = ()
    floor: Share = 0.0
    # cosine: each period is this many times the one before.
    growth: Factor = 1.0
    # Until then, the factor is (t / warmup)^warmup_power, with t taken at the step's end.
    warmup: NonNegativeFloat = 0.0
    warmup_power: NonNegativeFloat = 1.0
    # The length, in `unit`s, that these times were written for. If set, they stretch to the run's real length.
    span: PositiveFloat | None = None

    @model_validator(mode="after")
    def _a_scale_per_milestone(self) -> Self:
        if self.scales and len(self.scales) != len(self.milestones):
            raise ValueError("scales needs one value for each of the milestones")
        return self


class Loss(_Record):
    """A classifier's or segmenter's loss."""

    # two-sided-focal also charges each wrong class c with w_c p_c^gamma (-ln(1 - p_c)), as Bonnet does.
    kind: Literal["cross-entropy", "focal", "two-sided-focal", "dice"] = "cross-entropy"
    gamma: NonNegativeFloat = 2.0
    # Adds this much Dice loss to another kind.
    dice: NonNegativeFloat = 0.0
    label_smoothing: Share = 0.0
    # With f a class's share of the training pixels or images. log: 1 / ln(f + 1.02). median-share: median(f) /
    # (f + 0.001). median-frequency: median(f) / f, f taken within the images that show the class. Or one per class.
    class_weights: Literal["none", "log", "median-frequency", "median-share"] | tuple[NonNegativeFloat, ...] = "none"
    # The weights are raised to a power that falls from 1 to 1 - fade over the run. Rare classes are then learned early,
    # and are not predicted too readily at the end.
    fade: Share = 0.0
    # Classes that weigh 0. They still take part in median-share's median, as the commonest.
    ignore: tuple[NonNegativeInt, ...] = ()
    # What the sum is divided by: the true classes' weights, the labelled pixels, all pixels, or the images.
    divide_by: Literal["weights", "labelled", "pixels", "images"] = "weights"


class Distillation(_Record):
    """How a run learns from its teacher. Without one, these change nothing."""

    # Of imitating the teacher, in a mean with the labels' loss, which weighs 1.
    weight: NonNegativeFloat = 1.0
    # A classifier's or segmenter's logits, and the teacher's, are divided by this before they are compared.
    temperature: PositiveFloat = 2.0


class Augmentation(_Record):
    """A photo is fitted to the input as the Card says, zoomed and turned; then a window is cut at a random place."""

    # Chances.
    flip: Share = 0.0
    flip_vertical: Share = 0.0
    # What the photo is fitted to before the zoom. None: the Model's input. photo: it keeps its own size.
    canvas: Size | Literal["photo"] | None = None
    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    # Width over height changes by up to this factor, either way.
    aspect: Factor = 1.0
    # Degrees, either way.
    rotate: float = Field(default=0.0, ge=0, le=180)
    # The window. None: the Model's input size.
    crop: Size | None = None
    # The share of its size by which the window may leave the photo.
    shift: Share = 0.0
    # The chance that colours change at all. Each factor k multiplies or divides by U(1, k).
    color: Share = 1.0
    exposure: Factor = 1.0
    contrast: Factor = 1.0
    saturation: Factor = 1.0
    # A share of the colour circle, either way.
    hue: float = Field(default=0.0, ge=0, le=0.5)
    # v becomes 255 (v / 255)^(1 / g), with g drawn from this range.
    gamma: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    # The chance of a box blur, and the range of its side.
    blur: Share = 0.0
    blur_size: tuple[PositiveInt, PositiveInt] = (3, 7)
    # The rest is for detectors. Each edge of the window moves by up to this share of its size.
    jitter: Share = 0.0
    # The chances that an example is parts of four photos, or else an even blend of two.
    mosaic: Share = 0.0
    mixup: Share = 0.0
    # The deviation, in levels of 255, of the noise that half the examples get.
    noise: NonNegativeFloat = 0.0
    # Every 10 steps, the input's size is multiplied or divided by up to this factor, and grows by one stride.
    size_range: Factor = 1.0
    # The last share of the run, which has no mosaic or mixup.
    calm: float = Field(default=0.0, ge=0, lt=1)
    # A box is dropped if less than this share of it is in the window. Beyond `most_boxes`, random ones are.
    least_shown: Share = 0.0
    most_boxes: PositiveInt | None = None

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name in ("zoom", "gamma", "blur_size"):
            if getattr(self, name)[0] > getattr(self, name)[1]:
                raise ValueError(f"{name} is [lowest, highest]")
        return self


class LayerRule(_Record):
    """Settings for some layers. Where rules overlap, the later one's fields win; None leaves a field as it was."""

    # A layer's name, or a pattern with * and ?.
    match: str
    role: Role | None = None
    # Multiply the optimizer's rate and decay. A decay given here holds whatever `decay_on` says.
    rate: NonNegativeFloat | None = None
    decay: NonNegativeFloat | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    # After each step the weights are kept within [lowest, highest]; null leaves an end open.
    limits: tuple[float | None, float | None] | None = None


class Recipe(_Record):
    """The settings of a training run. The manual's pages on training have the details.

    The defaults here are neutral: no augmentation, and a constant rate. A Recipe that is given to `train` replaces
    netkiln's own choices as a whole, so to change only a few fields, give those to `train` as keywords.

    Attributes:
        version: The version of the recipe's format. Version 1 is read too.
        steps: The run's length in steps. Give at most one of the three lengths. With none, netkiln chooses.
        epochs: The run's length in passes over the data.
        minutes: The run's length in minutes.
        batch: The images in a step, over all processes.
        passes: How many parts a batch goes through the network in. Batch norm sees one part at a time.
        order: Whether images are shuffled anew each epoch, taken as listed, or drawn with replacement.
        seed: The seed of the run's random choices.
        precision: The arithmetic of training. Weights stay float32. "auto" takes bf16 where the hardware has it.
        optimizer: The optimizer's kind, learning rate, momentum and weight decay.
        schedule: How the learning rate changes over the run.
        loss: A classifier's or segmenter's loss.
        distill: How the run learns from its teacher, if it has one.
        augment: The random changes to each training photo.
        freeze: Layers, by name or pattern, whose weights and statistics stay as they are and whose dropout is off.
        keep_placeholders: Whether untrained layers start from the values that their format's own tool gives them,
            which that tool's rates are made for.
        fit_anchors: Whether a detector's anchors are fitted to the training boxes before step one.
        hold: Layers whose weights stay as they are at the start of the run.
        hold_steps: The number of steps that `hold` lasts.
        layers: Rules that set the rate, decay, momentum or limits of some layers.
        average: The weights that are scored and saved are a moving average that keeps this share of itself per step.
            0 takes no average.
        statistics_images: Before each scoring, batch-norm statistics are measured on this many whole training photos.
            0 keeps the moving averages of training.
        validate_every: The time between scorings. None lets netkiln choose.
        snapshot_every: The time between snapshots in the model's own format. None keeps only the best and the last.
        every_unit: The unit of those two times.
        metric: The metric that picks best.onnx. None takes "top1", "miou" or "ap".
        unscored: Classes left out of a segmenter's scores, both where they are true and where they are predicted.
    """

    version: Literal[2] = 2
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    minutes: PositiveFloat | None = None
    batch: PositiveInt = 8
    passes: PositiveInt = 1
    order: Literal["shuffled", "listed", "drawn"] = "shuffled"
    seed: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    loss: Loss = Loss()
    distill: Distillation = Distillation()
    augment: Augmentation = Augmentation()
    freeze: tuple[str, ...] = ()
    keep_placeholders: bool = False
    fit_anchors: bool = False
    hold: tuple[str, ...] = ()
    hold_steps: NonNegativeInt = 0
    layers: tuple[LayerRule, ...] = ()
    average: float = Field(default=0.0, ge=0, lt=1)
    statistics_images: NonNegativeInt = 0
    validate_every: PositiveFloat | None = None
    snapshot_every: PositiveFloat | None = None
    every_unit: Literal["step", "image", "epoch"] = "step"
    metric: str | None = None
    unscored: tuple[NonNegativeInt, ...] = ()

    @field_validator("version", mode="before")
    @classmethod
    def _migrated(cls, version: object) -> object:
        """Version 2 only added fields."""
        return RECIPE_VERSION if version == 1 else version

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(given := [name for name in LENGTHS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"the length is given as {' and as '.join(given)}; keep one")
        if self.passes > self.batch:
            raise ValueError(f"a batch of {self.batch} cannot be split into {self.passes} passes")
        return self

    def changed(self, changes: Mapping[str, Any], origin: str = "the recipe") -> "Recipe":
        """A copy with nested changes, such as {"optimizer": {"rate": 0.01}}. A new length replaces the old one."""
        version = changes.get("version")
        if isinstance(version, int) and version > RECIPE_VERSION:
            raise UsageError(
                f"{origin} is a version {version} recipe, and this netkiln reads up to version {RECIPE_VERSION}",
                "Upgrade netkiln.",
            )
        fields = self.model_dump()
        if any(changes.get(name) is not None for name in LENGTHS):
            fields |= dict.fromkeys(LENGTHS)
        if isinstance(batch := changes.get("batch"), int) and self.passes > 1:
            # Unless `passes` is given too, a pass holds as many images as before.
            fields["passes"] = max(-(-batch * self.passes // self.batch), 1)
        try:
            return Recipe.model_validate(merged(fields, changes))
        except ValidationError as cause:
            problems = [problem.removeprefix("Card: ") for problem in validation_problems(cause)]
            raise UsageError(f"{origin} is not a valid recipe", *problems) from cause

    def to_yaml(self) -> str:
        """Every field, so that the text means the same whatever it is laid over."""
        rules = [rule.model_dump(mode="json", exclude_none=True) for rule in self.layers]
        return yaml.dump(
            self.model_dump(mode="json") | {"layers": rules}, Dumper=_Dumper, sort_keys=False, allow_unicode=True
        )

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        return cls().changed(read_changes(path), str(path))


def literal(name: str) -> str:
    """The pattern that matches this layer's name alone."""
    return glob.escape(name)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result


def read_changes(path: Path) -> dict[str, Any]:
    """The fields that a recipe file sets."""
    fields = read_yaml(path, UsageError)
    if fields is not None and not isinstance(fields, dict):
        raise UsageError(f"{path} is not a recipe", "A recipe has lines such as `epochs: 30`.")
    # A section whose lines are all commented out changes nothing.
    sections = {name for name, value in Recipe() if isinstance(value, _Record | tuple)}
    return {str(key): value for key, value in (fields or {}).items() if value is not None or key not in sections}


def is_recipe_file(path: Path) -> bool:
    """Whether a file is one of netkiln's recipes, and not another tool's settings."""
    try:
        keys = read_changes(path).keys()
    except UsageError:
        return False
    return 2 * len(keys & Recipe.model_fields.keys()) >= len(keys)


class _Dumper(yaml.SafeDumper):
    """Writes lists of plain values on one line."""


_Dumper.add_representer(
    list,
    lambda dumper, items: dumper.represent_sequence(
        "tag:yaml.org,2002:seq", items, flow_style=not any(isinstance(item, dict) for item in items)
    ),
)
