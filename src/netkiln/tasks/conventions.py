"""What a Model's Card says about its photos, and what to do where it is silent."""

from collections.abc import Sequence
from typing import Any

from netkiln.errors import UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model, Preprocessing
from netkiln.text import counted

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_CHANNELS = {1: ("gray",), 3: ("rgb", "bgr"), 4: ("rgba",)}
# The fields of a Preprocessing that each name sets, and whose habit it is.
PRESETS: dict[str, tuple[dict[str, Any], str]] = {
    "imagenet": ({"mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}, "ImageNet's mean and deviation: torchvision, timm"),
    "unit": ({"mean": (0.0,), "std": (255.0,)}, "x / 255: Ultralytics, Darknet"),
    "signed": ({"mean": (127.5,), "std": (127.5,)}, "x / 127.5 - 1: TensorFlow's MobileNet and Inception"),
    "raw": ({"mean": (0.0,), "std": (1.0,)}, "x, from 0 to 255: YOLOX and SegNet, both with BGR channels"),
    "caffe": ({"channels": "bgr", "mean": (103.939, 116.779, 123.68), "std": (1.0,)}, "BGR less its mean: Caffe, VGG"),
}


def image_size_of(model: Model) -> tuple[int, int]:
    """(width, height) of the one image that the model takes."""
    shapes = list(model.input_shapes.values())
    if model.size is None or len(shapes) != 1 or shapes[0][:2] not in ((1, 1), (1, 3), (1, 4)):
        listed = ", ".join("x".join(map(str, shape)) for shape in shapes)
        raise UnsupportedError(
            f"{model.name} takes {listed}, not one grey or colour image", "Give it preprocessed arrays instead."
        )
    return model.size


def preprocessing_of(model: Model) -> Preprocessing:
    """The Card's Preprocessing. Raises, with the choices, where it has none."""
    image_size_of(model)
    channels, given = next(iter(model.input_shapes.values()))[1], model.card.preprocessing
    if given is None:
        raise unknown_scale(model)
    if given.channel_count != channels:
        raise UsageError(
            f"{model.name} takes {counted(channels, 'channel')}, but its preprocessing gives {given.channels}",
            f"Use {' or '.join(str(Keyword('channels', order)) for order in _CHANNELS[channels])}.",
        )
    if given.white_level != "keep":
        refuse_fractions(model.name, given.mean, given.std)
    return given


def unknown_scale(model: Model) -> UsageError:
    channels = next(iter(model.input_shapes.values()))[1]
    fitting = {name: habit for name, (fields, habit) in PRESETS.items() if len(fields["mean"]) in (1, channels)}
    return UsageError(
        f"{model.name} does not say how its pixels are scaled, and a wrong guess would go unnoticed",
        "Add the one that it was trained with:",
        *(f"  {Keyword('preprocess', name)!s:<23} {habit}" for name, habit in fitting.items()),
        f"Or give {Keyword('mean')} and {Keyword('std')} in 0-255 units.",
        f"With labelled photos, {Keyword('find_preprocessing', True)} finds them.",
    )


def refuse_fractions(origin: str, mean: Sequence[float], std: Sequence[float]) -> None:
    """Refuses figures that were meant for pixels from 0 to 1, as torchvision's are."""
    if all(0 < value < 1 for value in mean) and all(value <= 1 for value in std):
        raise in_fractions(origin, mean, std)


def in_fractions(origin: str, mean: Sequence[float], std: Sequence[float]) -> UsageError:
    # A mean above 1 is in pixels already, so the small number is a factor, as in Caffe's `scale` and OpenCV's.
    is_factor = max(mean) > 1 or max(std) < 0.05
    meant = (mean, [1 / x for x in std]) if is_factor else ([255 * x for x in mean], [255 * x for x in std])
    mean_meant, std_meant = (tuple(float(f"{x:g}") for x in values) for values in meant)
    return UsageError(
        f"{origin}: mean {_listed(mean)} and std {_listed(std)} are fractions, and netkiln takes them in 0-255 units",
        f"Write {Keyword('mean', mean_meant)} {Keyword('std', std_meant)}, or those values in the Card.",
    )


def as_flags(preprocessing: Preprocessing) -> str:
    """The command-line flags that ask for this preprocessing."""
    mean, std = _listed(preprocessing.mean), _listed(preprocessing.std)
    level = "" if preprocessing.white_level in (None, "auto") else f" --white-level {preprocessing.white_level}"
    return f"--channels {preprocessing.channels} --mean {mean} --std {std} --resize {preprocessing.resize}{level}"


def _listed(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
