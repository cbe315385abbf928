"""The options that verbs share, singly and in groups."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from netkiln.errors import UsageError, warn
from netkiln.jobs import Job, require_replaceable
from netkiln.task_names import LayoutName, TaskName

if TYPE_CHECKING:
    from netkiln.model import Model
    from netkiln.report.page import Page

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write the result as one web page.")]
Force = Annotated[bool, Option("--force", help="Also replace files that were edited, or made from another source.")]
Images = Annotated[Path | None, Option("--images", help="Real images: a folder, a list file or one image.")]
StatisticsImages = Annotated[
    Path | None, Option("--images", help="Only for a model that lacks batch-norm statistics: photos to measure them.")
]
Data = Annotated[Path | None, Option("--data", help="A labelled data set.")]
Split = Annotated[str | None, Option("--split", help="The part of the data set to use, such as val.")]
Precision = Annotated[
    Literal["fp32", "fp16", "bf16", "int8"] | None, Option("--precision", help="Default: the model's own precision.")
]
EngineName = Annotated[
    Literal["native", "reference", "torch", "cuda"],
    Option("--engine", help="native is the compiled C; reference is ONNX Runtime; torch is PyTorch; cuda is a GPU."),
]
CudaGraph = Annotated[
    bool | None,
    Option("--cuda-graph/--no-cuda-graph", help="For --engine cuda. On, unless a Darknet cfg has use_cuda_graph=0."),
]
Target = Annotated[str, Option("--target", help="The CPU to compile for; `netkiln targets` lists them.")]
Threads = Annotated[int, Option("--threads", min=1, max=64, help="Threads to run the network on.")]
Score = Annotated[
    float | None, Option("--score", min=0, max=1, help="The lowest score of a box, or of a pixel in a one-class mask.")
]
Iou = Annotated[
    float | None, Option("--iou", min=0, max=1, help="The IoU above which NMS drops the weaker of two boxes.")
]
MaxBoxes = Annotated[int | None, Option("--max-boxes", min=1, help="Keep at most this many boxes per image.")]


@dataclass(frozen=True)
class ModelOptions:
    """The MODEL argument, and the options that say how to load it."""

    model: Annotated[str, Argument(metavar="MODEL", help="A model file, or a zoo name such as resnet18.")]
    weights: Annotated[Path | None, Option(help="The weights file. Default: the matching one beside the model.")] = None
    size: Annotated[
        str | None, Option(metavar="WxH", help="The input's width and height. `build` takes several: 320x320,640x480.")
    ] = None
    inputs: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Start the graph at these tensors, as in a,b.")
    ] = None
    outputs: Annotated[list[str] | None, Option(metavar="NAMES", help="End the graph at these layers, as in a,b.")] = (
        None
    )
    task: Annotated[TaskName | None, Option(help="What the network does. raw leaves its outputs undecoded.")] = None
    layout: Annotated[
        LayoutName | None,
        Option(metavar="NAME", help="A detector's family, such as yolov8. To list those that fit, use --task detect."),
    ] = None
    labels: Annotated[Path | None, Option(metavar="FILE", help="Class names, one per line.")] = None
    preprocess: Annotated[
        Literal["imagenet", "unit", "signed", "raw", "caffe"] | None,
        Option(
            help="How pixels are scaled. imagenet: by ImageNet's mean and std. unit: x/255. signed: x/127.5 - 1. "
            "raw: x. caffe: BGR minus ImageNet's mean."
        ),
    ] = None
    mean: Annotated[str | None, Option(metavar="A[,B,C]", help="The mean to subtract, in 0-255 units.")] = None
    std: Annotated[str | None, Option(metavar="A[,B,C]", help="What to divide by next, in 0-255 units.")] = None
    channels: Annotated[Literal["rgb", "bgr", "gray", "rgba"] | None, Option(help="The input's channel order.")] = None
    white_level: Annotated[
        str | None,
        Option(metavar="N|auto|keep", help="For 16-bit or float photos: the value of white. keep: no scaling."),
    ] = None
    resize: Annotated[
        Literal["stretch", "letterbox", "crop", "stretch-crop"] | None,
        Option(help="How a photo is fitted to the input."),
    ] = None
    card: Annotated[
        Path | None,
        Option(metavar="FILE", help="The task, labels and preprocessing, as JSON or YAML. Flags override it."),
    ] = None
    dialect: Annotated[str | None, Option(help="The variant of Darknet, N2D2 or TFLite to follow, such as redmon.")] = (
        None
    )
    random_weights: Annotated[
        bool, Option("--random-weights", help="Fill missing weights with random ones, to measure speed.")
    ] = False
    seed: Annotated[int, Option(min=0, help="The seed of random weights and inputs.")] = 0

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
        parsed = {
            "size": parse_size(self.size),
            "inputs": split_names(self.inputs),
            "outputs": split_names(self.outputs),
            "mean": _numbers("--mean", self.mean),
            "std": _numbers("--std", self.std),
        }
        return {name: value for name, value in vars(self).items() if name != "model"} | parsed


def parse_size(text: str | None, flag: str = "--size") -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*[xX\u00d7]\s*([1-9]\d*))?\s*", text)
    if not match:
        raise UsageError(
            f"{flag} {text} is not {'one' if ',' in text else 'a'} size", "Write the width and height as in 640x480."
        )
    return int(match[1]), int(match[2] or match[1])


def parse_sizes(text: str | None) -> list[str]:
    """Checks each of a list of sizes, and leaves it as text."""
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    for part in parts:
        parse_size(part or text)
    if len(parts) == 2 and all(part.isdigit() for part in parts) and parts[0] != parts[1]:
        a, b = parts
        warn(f"--size {text} is two square sizes, {a}x{a} and {b}x{b}\n  For one size, write --size {a}x{b}.")
    return parts


def parse_bytes(flag: str, text: str | None) -> int | None:
    """K, M and G are powers of 1,024, as in a linker script."""
    if text is None:
        return None
    # A comma separates only thousands: 1,5M must not be read as 15M.
    plain = re.sub(r"_|,(?=\d{3}(?!\d))", "", text.strip().lower())
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmg])i?)?b?", plain)
    if not match:
        raise UsageError(f"{flag} {text} is not a number of bytes", "Examples are 49152, 48K and 1.5M.")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def split_names(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


def _numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        raise UsageError(f"{flag} {text} is not a list of numbers", "Write one, or three as in 124,116,104.") from None


@dataclass(frozen=True)
class PrecisionOptions:
    calibration: Annotated[
        Literal["auto", "minmax", "percentile", "mse", "kl"],
        Option(help="INT8: how each tensor's range is chosen. auto takes the method with the least error."),
    ] = "auto"
    rescale: Annotated[
        Literal["fixed", "shift", "double-shift"],
        Option(help="INT8: how sums are rescaled. Shifts suit hardware without a wide multiplier."),
    ] = "fixed"
    weight_bits: Annotated[int, Option(min=4, max=8, help="INT8: the bits per weight. 4 are stored packed.")] = 8
    keep_float: Annotated[list[str] | None, Option(metavar="NAMES", help="INT8, BF16: layers to leave in float.")] = (
        None
    )
    integer_only: Annotated[
        bool, Option("--integer-only", help="INT8: also quantize the layers that would stay in float for accuracy.")
    ] = False

    @property
    def keywords(self) -> dict[str, Any]:
        """As `netkiln.quantize` takes them."""
        return {**vars(self), "keep_float": split_names(self.keep_float)}


@dataclass(frozen=True)
class PageOptions:
    """`--html`, and the `--force` that goes with it."""

    html: Html = None
    force: Force = False
    job: Job = field(default=Job.of("this command"), kw_only=True)

    def about(self, source: ModelOptions | Job) -> "PageOptions":
        """For a page about this model or data set. One that may not be written is refused before the work."""
        if self.html is None:
            return self
        from netkiln.loading.sources import named_origin

        job = source if isinstance(source, Job) else named_origin(source.model, source.weights)
        require_replaceable([self.html], job, force=self.force)
        return replace(self, job=job)

    def write(self, make_page: Callable[[], "Page"]) -> None:
        """Makes the page only if it was asked for."""
        if self.html is not None:
            from netkiln.report.page import write_page

            write_page(make_page(), self.html, self.job, force=self.force)


def expand_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """The verb as Typer must see it: each dataclass parameter replaced by that dataclass's fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(verb).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += _options(parameter.annotation)
        else:
            parameters.append(parameter)

    @functools.wraps(verb)
    def expanded(**values: Any) -> None:
        grouped = {
            name: group(**{option.name: values.pop(option.name) for option in _options(group)})
            for name, group in groups.items()
        }
        if "page" in grouped and "source" in grouped:
            grouped["page"] = grouped["page"].about(grouped["source"])
        verb(**grouped, **values)

    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded


def _options(group: Any) -> list[inspect.Parameter]:
    """A keyword-only field is set by the program, and is no option."""
    return [field for field in inspect.signature(group).parameters.values() if field.kind != field.KEYWORD_ONLY]
