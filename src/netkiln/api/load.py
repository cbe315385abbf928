"""`load`: from any source to a Model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import onnx

from netkiln import zoo
from netkiln.errors import FreeSizeError, ModelError
from netkiln.files import StrPath
from netkiln.formats import ReadOptions
from netkiln.loading.describe import describe
from netkiln.loading.sources import origin_of, read_model
from netkiln.model import Card, Model
from netkiln.model.integer import Rounding, change_rounding
from netkiln.passes.cut import cut
from netkiln.passes.size import checked_size
from netkiln.progress import Progress, no_progress
from netkiln.task_names import LayoutName, TaskName
from netkiln.tasks import task_type

if TYPE_CHECKING:
    import torch

_TILE_SIZE = 256, 256


def load(
    model: "StrPath | Model | onnx.ModelProto | torch.nn.Module",
    weights: StrPath | None = None,
    size: Sequence[int] | int | None = None,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    task: TaskName | None = None,
    layout: LayoutName | None = None,
    labels: StrPath | Sequence[str] | None = None,
    preprocess: Literal["imagenet", "unit", "signed", "raw", "caffe"] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    channels: Literal["rgb", "bgr", "gray", "rgba"] | None = None,
    white_level: float | str | None = None,
    resize: Literal["stretch", "letterbox", "crop", "stretch-crop"] | None = None,
    card: Card | StrPath | None = None,
    dialect: str | None = None,
    random_weights: bool = False,
    seed: int = 0,
    images: StrPath | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Loads a network from a file, the zoo, an ONNX message or a PyTorch module.

    It also fills the Model's Card. The arguments from `task` to `resize` override `card`, which overrides what the
    source says about itself. An argument that is None leaves its field to those two.

    Args:
        model: A model file, a zoo name such as "resnet18", an `onnx.ModelProto` or a `torch.nn.Module`. Given a Model,
            it returns a changed one.
        weights: The file of weights, where the format keeps them apart. None takes the one obvious file beside the
            model. If there is none, `Model.missing` lists the layers that lack weights.
        size: The input's (width, height) in pixels, or one number for a square. None keeps the model's own size.
            A PyTorch module has none, so it needs this argument.
        inputs: The names of tensors or layers at which to start the graph. None keeps its inputs.
        outputs: The names of tensors or layers at which to end the graph. None keeps its outputs.
        task: What the outputs mean, such as "classify", "segment" or "detect". "raw" turns decoding off.
        layout: A detector's family, such as "yolox", which says how its outputs become boxes.
        labels: The class names in the order of the outputs, or a file with one on each line.
        preprocess: A usual scaling of a pixel x: "unit" is x / 255, "signed" is x / 127.5 - 1 and "raw" is x.
            "imagenet" is torchvision's mean and std, and "caffe" subtracts Caffe's mean, in BGR order.
        mean: What is subtracted from a pixel, in 0-255 units: one value, or one for each channel in the network's
            order. It overrides `preprocess`.
        std: What a pixel is then divided by, given in the same way as `mean`.
        channels: The channels that the network takes, in their order.
        white_level: For 16-bit and float photos, the value that becomes 255. "auto" takes the file's own white, and
            "keep" leaves the values as they are stored.
        resize: How a photo is fitted to the input. `Preprocessing` explains the choices.
        card: A Card, or a JSON or YAML file that holds one. Only the fields that it sets are taken.
        dialect: The variant of the format, where variants compute differently: "alexeyab" (the default), "redmon" or
            "opencv" for Darknet, "tanh" for older N2D2 networks, and "tflite" or "tflite-micro" for INT8 rounding.
        random_weights: Fills whatever is still missing with seeded weights, to try a network that is not trained.
        seed: The seed of those weights.
        images: A folder or a list file of photos. If the model lacks only batch-norm statistics, they are measured on
            these photos.
        progress: Called as `progress(stage, done, total)` while it measures those statistics.

    Returns:
        The Model, at one input size. Its `card` says what is known about it.

    Raises:
        ModelError: The file is missing, damaged or inconsistent.
        UnsupportedError: The model is valid, but needs something that netkiln lacks.

    Example:
        ```python
        model = netkiln.load("model.onnx", size=(640, 480), preprocess="unit", labels="labels.txt")
        print(model.card.task, model.output_shapes)
        ```
    """
    options = ReadOptions(
        weights=None if weights is None else Path(weights).expanduser(),
        size=checked_size(size),
        inputs=_names(inputs),
        outputs=_names(outputs),
        seed=seed,
        dialect=dialect,
        has_preprocessing=bool(channels and resize and (preprocess or (mean is not None and std is not None))),
    )
    told: dict[str, Any] = {"task": task, "layout": layout, "labels": labels, "preprocess": preprocess}
    told |= {"mean": mean, "std": std, "channels": channels, "resize": resize, "white_level": white_level}

    def described(read: Model) -> Model:
        return describe(read, card, **told)

    try:
        loaded = read_model(model, options)
    except zoo.OfflineError:
        if not random_weights:
            raise
        loaded = cut(zoo.create(str(model), options, pretrained=False), options.inputs, options.outputs)
    except FreeSizeError:
        if not (sized := _at_any_size(model, options, described) if task or card else None):
            raise
        loaded = sized
    loaded = described(loaded)
    if rounding := next((name for name in get_args(Rounding) if name == dialect), None):
        change_rounding((loaded := loaded.copy()).graph, rounding)
    if options.inputs or options.outputs:
        from netkiln.compress.fp16 import with_true_ports

        loaded = with_true_ports(loaded)
    if images is not None and set(loaded.missing.values()) == {"statistics"}:
        from netkiln.inspection.statistics import measure_statistics
        from netkiln.tasks.samples import open_samples

        loaded = measure_statistics(loaded, open_samples(Path(images), loaded), progress)
    if random_weights and loaded.missing:
        from netkiln.passes.seed import seed_missing

        loaded = seed_missing(loaded, seed)
    return replace(loaded, origin=origin_of(model, weights, loaded))


def _at_any_size(source: object, options: ReadOptions, described: Callable[[Model], Model]) -> Model | None:
    """A model that leaves its size free, if its answers do not depend on that."""
    try:
        loaded = read_model(source, replace(options, size=_TILE_SIZE))
    except ModelError:
        return None
    settled = described(loaded)
    return loaded if task_type(settled).keeps_resolution(settled) else None


def _names(names: Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
