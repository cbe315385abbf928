"""The MODEL argument and the options that say how to load it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from netkiln.errors import UsageError
from netkiln.task_names import TaskName

if TYPE_CHECKING:
    from netkiln.model import Model


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, Argument(metavar="MODEL", help="A model file, or a zoo name such as resnet18.")]
    weights: Annotated[Path | None, Option(help="Default: the one obvious file beside the model.")] = None
    size: Annotated[str | None, Option(metavar="WxH", help="The input's width and height.")] = None
    inputs: Annotated[list[str] | None, Option(metavar="NAMES", help="Start the graph at these tensors.")] = None
    outputs: Annotated[list[str] | None, Option(metavar="NAMES", help="End the graph at these layers.")] = None
    task: Annotated[TaskName | None, Option(help="What the network does. raw: no decoding.")] = None
    labels: Annotated[Path | None, Option(metavar="FILE", help="Class names, one per line.")] = None
    preprocess: Annotated[
        Literal["imagenet", "unit", "signed", "raw", "caffe"] | None,
        Option(help="How pixels are scaled. unit: x/255. signed: x/127.5 - 1. raw: x."),
    ] = None
    mean: Annotated[str | None, Option(metavar="A[,B,C]", help="Subtracted from 0-255 pixels.")] = None
    std: Annotated[str | None, Option(metavar="A[,B,C]", help="Divides pixels after the mean, in 0-255 units.")] = None
    channels: Annotated[Literal["rgb", "bgr", "gray", "rgba"] | None, Option(help="The input's channel order.")] = None
    white_level: Annotated[
        str | None,
        Option(metavar="N|auto|keep", help="For 16-bit or float photos: the value that becomes 255, or keep for none."),
    ] = None
    resize: Annotated[
        Literal["stretch", "letterbox", "crop", "stretch-crop"] | None,
        Option(help="How a photo is fitted to the input."),
    ] = None
    card: Annotated[Path | None, Option(metavar="FILE", help="A Card as JSON or YAML; flags override it.")] = None
    dialect: Annotated[str | None, Option(help="The fork that made the model, where forks differ.")] = None
    random_weights: Annotated[bool, Option("--random-weights", help="Seed the weights that are missing.")] = False
    seed: Annotated[int, Option(min=0, help="Seeds random weights and inputs.")] = 0

    def load(self, *, need_weights: bool = True, images: Path | None = None) -> "Model":
        """Missing batch-norm statistics are measured on `images`, where the verb has them."""
        from netkiln.api.load import load
        from netkiln.engines.choose import require_weights
        from netkiln.report.terminal import progress_bar

        with progress_bar() as progress:
            progress("Loading", 0, None)
            model = load(self.model, images=images, progress=progress, **self.arguments())
        if need_weights:
            require_weights(model)
        return model

    def arguments(self) -> dict[str, Any]:
        """The options as `netkiln.load` takes them."""
        return {
            "weights": self.weights,
            "size": parse_size(self.size),
            "inputs": split_names(self.inputs),
            "outputs": split_names(self.outputs),
            "task": self.task,
            "labels": self.labels,
            "preprocess": self.preprocess,
            "mean": _numbers("--mean", self.mean),
            "std": _numbers("--std", self.std),
            "channels": self.channels,
            "white_level": self.white_level,
            "resize": self.resize,
            "card": self.card,
            "dialect": self.dialect,
            "random_weights": self.random_weights,
            "seed": self.seed,
        }


def parse_size(text: str | None, flag: str = "--size") -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*[xX,\u00d7]\s*([1-9]\d*))?\s*", text)
    if not match:
        raise UsageError(f"{flag} {text} is not a size", "Write the width and height as in 640x480.")
    return int(match[1]), int(match[2] or match[1])


def split_names(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


def _numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        raise UsageError(f"{flag} {text} is not a list of numbers", "Write one, or three as in 124,116,104.") from None
