"""The [sp] section and its transformations: the input's size, the Card's preprocessing, and augmentation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from netkiln.data.datasets.n2d2 import CIFAR, MNIST
from netkiln.data.ini import Ini, NotComputedError, Section
from netkiln.errors import ModelError, NetkilnError, UnsupportedError
from netkiln.formats.n2d2.cell import MOST_CHANNELS, MOST_PIXELS, with_config
from netkiln.formats.n2d2.geometry import MOVES, Fit, beyond_card
from netkiln.model import Preprocessing
from netkiln.model.graph import Array, integers
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.preprocess import preprocess
from netkiln.text import counted

IMAGE_NAMES = ("sp", "env")

_USED_FOR = {
    "All": ("learn", "val", "test"),
    "LearnOnly": ("learn",),
    "ValidationOnly": ("val",),
    "TestOnly": ("test",),
    "NoLearn": ("val", "test"),
    "NoValidation": ("learn", "test"),
    "NoTest": ("learn", "val"),
}
_OPERATORS = ("Plus", "Minus", "Multiplies", "Divides")
_KEYS = {
    "sp": """SizeX SizeY SizeD NbChannels BatchSize CompositeStimuli CachePath ConfigSection DataSignedMapping
        TargetSize TargetSizeX TargetSizeY TargetSizeD TargetNbChannels StreamTensor StreamLabel QuantizationLevels
        QuantizationMin QuantizationMax""",
    "Rescale": "Width Height KeepAspectRatio ResizeToFit",
    "PadCrop": "Width Height BorderType BorderValue",
    "SliceExtraction": "Width Height OffsetX OffsetY RandomOffsetX RandomOffsetY AllowPadding BorderType BorderValue",
    "Flip": "HorizontalFlip VerticalFlip RandomHorizontalFlip RandomVerticalFlip",
    "RangeAffine": "FirstOperator FirstValue SecondOperator SecondValue",
    "ColorSpace": "ColorSpace",
    "ChannelExtraction": "CSChannel",
    "Normalize": "Norm NormMin NormMax PerChannel",
    "Distortion": "ElasticGaussianSize ElasticSigma ElasticScaling Scaling Rotation",
}
_SIZES = dict.fromkeys(MNIST, (28, 28)) | dict.fromkeys(CIFAR, (32, 32))
_LEAST_RANGE = 1e-12


@dataclass
class _Affine:
    """Each channel times its gain, plus its offset."""

    gain: Array = field(default_factory=lambda: np.ones(1))
    offset: Array = field(default_factory=lambda: np.zeros(1))

    def then(self, operator: str, values: Array) -> None:
        if operator in ("Plus", "Minus"):
            self.offset = self.offset + (values if operator == "Plus" else -values)
        else:
            factors = values if operator == "Multiplies" else 1 / values
            self.gain, self.offset = self.gain * factors, self.offset * factors

    def of_normalized(self, normalize: Section) -> tuple[Array, Array]:
        """The gain and offset for an image that was brought to the range from 0 to 1."""
        low, high = normalize.number("NormMin", 0), normalize.number("NormMax", 1)
        return ((high - low) * self.gain).reshape(-1, 1, 1), (low * self.gain + self.offset).reshape(-1, 1, 1)


@dataclass
class Stimuli:
    section: Section
    size: tuple[int, int]
    channels: int
    # None where the transformations need the data, or do something that a Card cannot say. `problem` says which.
    preprocessing: Preprocessing | None = None
    problem: NetkilnError | None = None
    # The preprocessing without the fitting of the photo, which may be known when that is not.
    values: Preprocessing | None = None
    # A Normalize depends on each image, so it is done in the graph, with what follows it.
    normalize: Section | None = None
    after: _Affine = field(default_factory=_Affine)
    measured_size: tuple[int, int] | None = None

    @property
    def source_size(self) -> tuple[int, int] | None:
        """That of every image, where the database fixes it."""
        database = self.section.ini.sections.get("database")
        return self.measured_size or (_SIZES.get(database.text("Type", "")) if database else None)

    def transformations(self, use: str) -> list[Section]:
        """Those applied to the "learn", "val" or "test" images, in the order that they run."""
        sections = self.section.ini.sections
        return [
            sections[name]
            for stage in ("Transformation", "OnTheFlyTransformation")
            for name in sections
            if re.match(rf"{self.section.name}\.(Channels?)?{stage}", name) and use in uses_of(sections[name])
        ]

    def settle(self) -> None:
        """Works out the preprocessing of test images from what is known by now."""
        self.problem = None
        try:
            if self.channels not in (1, 3):
                raise beyond_card(self.section, f"has {self.channels} channels")
            steps = Steps(self, self.transformations("test"), self.channels)
            self.normalize, self.after, self.values = steps.normalize, steps.after, steps.values
            steps.fit.require_size(self.section, self.size)
            self.preprocessing = steps.preprocessing
        except (UnsupportedError, NotComputedError) as cause:
            self.problem = cause

    def resize(self, size: tuple[int, int]) -> None:
        """Changes the network's input. Photos are still fitted to it in the same way."""
        self.size = size
        for key, value in zip(("SizeX", "SizeY"), size, strict=True):
            self.section.set_integer(key, value)

    def add_input(self, builder: GraphBuilder) -> ir.Value:
        x = builder.input(self.section.name, (1, self.channels, *self.size[::-1]))
        if self.normalize is None:
            return x
        name, settings = self.normalize.name, self.normalize
        axes = integers(2, 3) if settings.flag("PerChannel") else integers(1, 2, 3)
        x = builder.op("Sub", x, builder.op("ReduceMin", x, axes, name=f"{name}:least"), name=f"{name}:shift")
        extent = builder.op(
            "Max", builder.op("ReduceMax", x, axes, name=f"{name}:most"), _LEAST_RANGE, name=f"{name}:range"
        )
        gain, offset = self.after.of_normalized(settings)
        x = builder.op("Mul", builder.op("Div", x, extent, name=name), gain, name=f"{name}:gain")
        return builder.op("Add", x, offset, name=f"{name}:offset")


def read_stimuli(ini: Ini) -> Stimuli:
    if "cenv" in ini.sections:
        raise ini.sections["cenv"].error("feeds a spiking model, which is not supported", kind=UnsupportedError)
    section = next(filter(None, map(ini.sections.get, IMAGE_NAMES)), None)
    if section is None:
        raise ModelError(f"{ini.path} has no [sp] section", "In an N2D2 network, it gives SizeX and SizeY.")
    if section.integer("SizeD", 0) > 1:
        raise section.error("has a SizeD, and volumes are not supported", key="SizeD", kind=UnsupportedError)
    width, height = (section.integer(key, least=1, most=MOST_PIXELS) for key in ("SizeX", "SizeY"))
    for key in section.other_keys(_KEYS["sp"].split()):
        raise section.error(f"has {key}, which netkiln does not know", "Delete it if it changes no image.", key=key)
    stimuli = Stimuli(section, (width, height), section.integer("NbChannels", 1, least=1, most=MOST_CHANNELS))
    stimuli.settle()
    return stimuli


def kind_of(transformation: Section) -> str:
    return transformation.text("Type").removesuffix("Transformation")


def unread_keys(transformation: Section) -> list[str]:
    """Those that are set, in a transformation of a known type, and that netkiln has no meaning for."""
    known = _KEYS.get(kind_of(transformation))
    others = transformation.other_keys(["Type", "ApplyTo", *known.split()]) if known else []
    return [key for key in others if transformation.text(key) != "0"]


def uses_of(section: Section) -> tuple[str, ...]:
    return _USED_FOR[section.choice("ApplyTo", _USED_FOR, "All")]


class Steps:
    """Transformations, as a Card's preprocessing and then a Normalize with what follows it."""

    def __init__(self, stimuli: Stimuli, sections: Sequence[Section], channels: int) -> None:
        self._stimuli, self._channels = stimuli, channels
        self._order = "gray" if channels == 1 else "bgr"
        self._before, self.after = _Affine(), _Affine()
        self.normalize: Section | None = None
        self.fit = Fit(stimuli.source_size)
        for section in sections:
            self._follow(section)
        if not {"RangeAffine", "Normalize"}.intersection(map(kind_of, sections)):
            is_signed = with_config(stimuli.section).flag("DataSignedMapping")
            self._before.then("Minus", np.array([128.0 if is_signed else 0.0]))
            self._before.then("Divides", np.array([128.0 if is_signed else 255.0]))
        if not (self._before.gain > 0).all():
            raise beyond_card(stimuli.section, "multiplies its pixels by a number that is not positive")

    @cached_property
    def values(self) -> Preprocessing:
        """All but the fitting of the photo."""
        gain, offset = self._before.gain, self._before.offset
        mean, std = (tuple(np.round(values, 10).tolist()) for values in (-offset / gain + 0.0, 1 / gain))
        return Preprocessing().replace(channels=self._order, mean=mean, std=std)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return self.fit.fitted(self.values, self._stimuli.section)

    def apply(self, photo: Array) -> Array:
        """Channels x height x width. The photo keeps its size if the transformations do not fix one."""
        size = self.fit.size or (photo.shape[1], photo.shape[0])
        x: Array = preprocess(photo, self.preprocessing if self.fit.size else self.values, size)[0][0]
        if self.normalize is None:
            return x
        axes = (1, 2) if self.normalize.flag("PerChannel") else (0, 1, 2)
        gain, offset = self.after.of_normalized(self.normalize)
        x = x - x.min(axes, keepdims=True)
        return np.asarray(x / np.maximum(x.max(axes, keepdims=True), _LEAST_RANGE) * gain + offset)

    def _follow(self, section: Section) -> None:
        kind = kind_of(section)
        if ".Channel" in section.name:
            raise beyond_card(section, "makes a channel of its own")
        for key in unread_keys(section):
            raise beyond_card(section, f"has {key}")
        if kind in MOVES:
            self.fit.apply(kind, section, self._before.gain, self._before.offset)
            if self.normalize:
                self.fit.differences.append(beyond_card(section, "scales or cuts the image after a Normalize"))
        elif kind == "RangeAffine":
            _range_affine(section, self.after if self.normalize else self._before, self._channels)
        elif kind == "ColorSpace" and (space := section.text("ColorSpace").lower()) in ("bgr", "rgb"):
            # N2D2 takes whatever it gets for BGR, so a second RGB swaps back.
            if space == "rgb" and self._channels == 1:
                raise beyond_card(section, "swaps the colours that grey is made of")
            if space == "rgb":
                self._order = self._order[::-1]
                for affine in (self._before, self.after):
                    affine.gain, affine.offset = affine.gain[::-1], affine.offset[::-1]
        elif kind == "ChannelExtraction" and section.text("CSChannel") == "Gray":
            if self._channels != 1:
                raise section.error(f"gives one channel, and [{self._stimuli.section.name}] has {self._channels}")
        elif kind == "Normalize" and section.text("Norm", "MinMax") == "MinMax" and not self.normalize:
            self.normalize = section
        elif kind != "Flip" or section.flag("HorizontalFlip") or section.flag("VerticalFlip"):
            raise beyond_card(section, f"is a {kind} transformation")


def _range_affine(section: Section, affine: _Affine, channels: int) -> None:
    for which in ("First", "Second") if "SecondValue" in section else ("First",):
        key, operator = (
            f"{which}Value",
            section.choice(f"{which}Operator", _OPERATORS, "Plus" if which == "Second" else None),
        )
        values = np.array(section.numbers(key))
        if len(values) not in (1, channels):
            raise section.error(f"has {len(values)} values in {key}, for {counted(channels, 'channel')}", key=key)
        if operator == "Divides" and not values.all():
            raise section.error("divides by zero", key=key)
        affine.then(operator, values)
