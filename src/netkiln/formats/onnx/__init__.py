"""ONNX files, from any exporter and of any opset since 7."""

from pathlib import Path
from typing import get_args

from netkiln.errors import UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.formats.labels import with_labels_beside
from netkiln.formats.onnx.importer import from_proto
from netkiln.formats.onnx.parse import parse
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.integer import Rounding
from netkiln.passes import simplify

__all__ = ["from_proto", "read", "write"]


def read(path: Path, options: ReadOptions) -> Model:
    if options.weights is not None:
        raise UsageError(f"{path} is an ONNX file, which has its own weights", f"Leave out {Keyword('weights')}.")
    if options.dialect not in (None, *get_args(Rounding)):
        warn(f"{Keyword('dialect', options.dialect)} does not apply to {path}, and is ignored")
    return with_labels_beside(from_proto(parse(path), options, str(path), path.stem), path)


def write(model: Model, path: Path, *, fold: bool = False, force: bool = False) -> list[Path]:
    (simplify(model) if fold else model).save(path, force=force)
    return [path]
