"""`load`: from any source to a Model."""

import operator
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import onnx

from netkiln import formats, zoo
from netkiln.errors import ModelError, UsageError
from netkiln.files import StrPath
from netkiln.formats.onnx import from_proto
from netkiln.formats.options import ReadOptions
from netkiln.loading.describe import describe
from netkiln.loading.sources import origin_of
from netkiln.model import Card, Model
from netkiln.model.card import Task
from netkiln.ops.shapes import ShapeError
from netkiln.passes.cut import cut
from netkiln.passes.size import Size, set_size
from netkiln.progress import Progress, no_progress

if TYPE_CHECKING:
    import torch

_NAMES_SHOWN = 8


def load(
    model: "StrPath | Model | onnx.ModelProto | torch.nn.Module",
    weights: StrPath | None = None,
    size: Sequence[int] | int | None = None,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    task: Task | None = None,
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
    """Loads a model file, a zoo network, an ONNX message or a PyTorch module.

    `size` is (width, height). `inputs` and `outputs` cut the graph at tensors or layers. `card` adds to what the
    source says about itself, and `task`, `labels` and the preprocessing arguments override both. `preprocess` names a
    usual scaling of pixels, and `mean` and `std`, in 0-255 units, override it. Missing batch-norm statistics are
    measured on `images`, and with `random_weights` whatever is still missing is seeded.
    """
    options = ReadOptions(
        weights=None if weights is None else Path(weights).expanduser(),
        size=checked_size(size),
        inputs=_names(inputs),
        outputs=_names(outputs),
        seed=seed,
        dialect=dialect,
    )
    try:
        loaded = _read(model, options)
    except zoo.OfflineError:
        if not random_weights:
            raise
        loaded = cut(zoo.create(str(model), options, pretrained=False), options.inputs, options.outputs)
    photos: dict[str, Any] = {"mean": mean, "std": std, "channels": channels, "resize": resize}
    loaded = describe(loaded, card, task=task, labels=labels, preprocess=preprocess, white_level=white_level, **photos)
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


def require_weights(model: Model) -> None:
    """Raises, naming the layers, if any holds placeholders."""
    if not (missing := model.missing):
        return
    names = list(missing)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    layers = f"{len(names)} layer(s): {', '.join(names[:_NAMES_SHOWN])}{more}"
    if set(missing.values()) == {"statistics"}:
        raise ModelError(
            f"{model.name} has no batch-norm statistics for {layers}",
            "Add --images with photos like those it was trained on, and they will be measured.",
        )
    raise ModelError(
        f"{model.name} has no weights for {layers}",
        "Give trained weights with --weights, or add --random-weights to try the network with seeded ones.",
    )


def _read(source: object, options: ReadOptions) -> Model:
    if isinstance(source, str | os.PathLike):
        return _read_named(source, options)
    if options.weights is not None:
        raise UsageError(f"a {type(source).__name__} has its own weights", "Leave out `weights`.")
    if isinstance(source, Model):
        return cut(set_size(source, options.size) if options.size else source, options.inputs, options.outputs)
    if isinstance(source, onnx.ModelProto):
        name = source.graph.name or "model"
        return from_proto(source, options, name, name)
    # Whoever has a module has imported torch; nobody else should pay for that.
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from netkiln.formats.pytorch import from_module

        return from_module(source, options)
    raise UsageError(
        f"a {type(source).__name__} is not a model",
        "Give a path, a zoo name, a Model, an onnx.ModelProto or a torch.nn.Module.",
    )


def _read_named(source: StrPath, options: ReadOptions) -> Model:
    path, name = Path(source).expanduser(), os.fspath(source)
    # A folder does not hide a zoo name: `build resnet18 -o resnet18` must work twice.
    if isinstance(source, str) and not path.is_file() and zoo.is_known(name):
        return _explained(name, options, lambda asked: cut(zoo.create(name, asked), asked.inputs, asked.outputs))
    if not path.exists() and not path.suffix:
        raise ModelError(f"{name} is neither a file nor a network of the zoo, such as resnet18")
    return _explained(name, options, lambda asked: formats.read(path, asked))


def _explained(origin: str, options: ReadOptions, read: Callable[[ReadOptions], Model]) -> Model:
    """Reads a model. A layer that does not fit becomes an error that names the file and the sizes that would work."""
    try:
        return read(options)
    except ShapeError as cause:
        if options.size is not None:
            try:
                at_own_size = read(replace(options, size=None))
            except ShapeError:
                pass
            else:
                set_size(at_own_size, options.size, origin)
        raise ModelError(f"{origin}: {cause}") from cause


def checked_size(size: Sequence[int] | int | None) -> Size | None:
    if size is None:
        return None
    try:
        width, height = map(operator.index, (size, size) if isinstance(size, int) else size)
    except (TypeError, ValueError):
        width = height = 0
    if min(width, height) < 1:
        raise UsageError(f"size={size!r} is not a size", "Give (width, height) as two positive integers.")
    return width, height


def _names(names: Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
