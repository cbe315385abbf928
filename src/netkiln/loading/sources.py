"""Reads a Model from a file, the zoo or an object, and tells which job its outputs belong to."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx

from netkiln import formats, zoo
from netkiln.errors import ModelError, UsageError
from netkiln.files import StrPath
from netkiln.formats import ReadOptions
from netkiln.formats.onnx import from_proto
from netkiln.jobs import Job
from netkiln.model import Model
from netkiln.ops.shapes import ShapeError
from netkiln.passes.cut import cut
from netkiln.passes.size import set_size


def origin_of(source: object, weights: StrPath | None, loaded: Model) -> Job:
    """For the arguments of `load`, and what they gave."""
    if isinstance(source, str | os.PathLike):
        return named_origin(source, weights)
    return source.job if isinstance(source, Model) else Job.of(f"{loaded.name} of {len(loaded.graph)} layers")


def named_origin(source: StrPath, weights: StrPath | None) -> Job:
    """For a file or a zoo name. Nothing is read, so a command can ask before it starts."""
    path = Path(source).expanduser()
    network = str(source) if is_zoo_name(source) else path
    # Naming the weights that would be found anyway makes no other job.
    if weights is None or Path(weights).expanduser() in formats.files_of(path):
        return Job.of(network)
    return Job.of(network, Path(weights).expanduser())


def read_model(source: object, options: ReadOptions) -> Model:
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
    if is_zoo_name(source):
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


def is_zoo_name(source: object) -> bool:
    """A folder does not hide a zoo name: building resnet18 into ./resnet18 must work twice."""
    return isinstance(source, str) and not Path(source).expanduser().is_file() and zoo.is_known(source)
