"""One reader per file format, and the table that chooses among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from netkiln.errors import ModelError, UsageError
from netkiln.formats.identify import refuse_foreign, starts_like_onnx, tensorflow_kind
from netkiln.keywords import Keyword
from netkiln.limits import NetworkLimitError
from netkiln.model import Model
from netkiln.model.card import validation_problems
from netkiln.passes.cut import cut
from netkiln.text import storable

if TYPE_CHECKING:
    from netkiln.formats.training import TrainingRequest, TrainingSetup

__all__ = ["FORMATS", "Format", "ReadOptions", "files_of", "format_to_write", "read", "read_training", "write"]


@dataclass(frozen=True)
class ReadOptions:
    """What a user can tell an importer."""

    # None: the one obvious file beside the model, or else seeded placeholders marked as missing.
    weights: Path | None = None
    # (width, height); None keeps the file's own.
    size: tuple[int, int] | None = None
    # Names of layers or tensors to cut the graph at. `formats.read` makes the cut; an importer may use them to leave
    # out parts that it cannot read.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    seed: int = 0
    # A fork's name where forks of a format compute differently.
    dialect: str | None = None
    # The user gives the channels, scale and resizing of photos, so an importer need not ask for them.
    has_preprocessing: bool = False


@dataclass(frozen=True)
class Format:
    # A module of this package with `read` and `write`, imported when it is first needed.
    name: str
    suffixes: tuple[str, ...]
    # Those of the files that hold its weights, where they are apart from the network.
    weight_suffixes: tuple[str, ...] = ()
    # Whether its reader makes the cut that ReadOptions asks for.
    cuts: bool = False
    writes: bool = True


FORMATS = (
    Format("onnx", (".onnx",), cuts=True),
    Format("darknet", (".cfg",), (".weights",)),
    Format("caffe", (".prototxt", ".pbtxt"), (".caffemodel",), cuts=True),
    Format("bonnet", (".yaml", ".yml"), writes=False),
    Format("n2d2", (".ini",)),
    Format("tensorflow", (".pb", ".meta", ".tflite", ".keras", ".h5", ".hdf5"), cuts=True, writes=False),
)

_SUFFIXES = ", ".join(suffix for row in FORMATS for suffix in row.suffixes)


def read(path: Path, options: ReadOptions) -> Model:
    """Reads a model file of any format, cut as the options say."""
    row = _format_of(path)
    for other in FORMATS:
        if path.suffix.lower() in other.weight_suffixes and path.exists():
            network = path.with_suffix(other.suffixes[0])
            raise UsageError(
                f"{path} holds weights, and MODEL is the {other.suffixes[0]} file that describes the network",
                f"Load {network if network.exists() else 'NETWORK' + network.suffix} "
                f"with {Keyword('weights', str(path))}",
            )
    if tensorflow_kind(path) or path.suffix.lower() == ".index" or ".data-0" in path.suffix:
        row = next(other for other in FORMATS if other.name == "tensorflow")
    else:
        refuse_foreign(path)
        row = FORMATS[0] if path.suffix.lower() == ".pb" and starts_like_onnx(path) else row
    if row is None and not starts_like_onnx(path):
        raise ModelError(f"{path} is not in a format that netkiln reads", f"It reads {_SUFFIXES}.")
    row = row or FORMATS[0]
    with _naming(path):
        model: Model = import_module(f"{__name__}.{row.name}").read(path, options)
    model.graph.name = storable(model.name)
    return model if row.cuts else cut(model, options.inputs, options.outputs)


def read_training(request: "TrainingRequest") -> "TrainingSetup":
    """What a model's own files say about training it."""
    from netkiln.formats.training import TrainingSetup  # It brings the image libraries, which loading does not need.

    row = _format_of(request.model)
    reader = getattr(import_module(f"{__name__}.{row.name}"), "read_training", None) if row else None
    with _naming(request.model):
        setup: TrainingSetup = reader(request) if reader else TrainingSetup()
    return setup


def write(model: Model, path: Path, force: bool = False, *, fold: bool = False) -> list[Path]:
    """Writes the format that the suffix names, and returns the files written."""
    row = format_to_write(path)
    if row.name != "onnx" and (model.source is None or model.source.format != row.name):
        raise UsageError(
            f"{path}: only a whole network that was read from {row.name.title()} files can be written as such",
            "Write a .onnx file instead.",
        )
    written: list[Path] = import_module(f"{__name__}.{row.name}").write(model, path, fold=fold, force=force)
    return written


def format_to_write(path: Path) -> Format:
    if (row := _format_of(path)) is None or not row.writes:
        suffixes = ", ".join(suffix for other in FORMATS if other.writes for suffix in other.suffixes)
        raise UsageError(f"{path} does not name a format that netkiln writes", f"End the name with one of {suffixes}.")
    return row


def files_of(path: Path) -> list[Path]:
    """A model's file, and where its weights lie if they have a file of the same name."""
    row = _format_of(path)
    return [path, *(path.with_suffix(suffix) for suffix in (row.weight_suffixes if row else ()))]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Gives the file's name to the faults that are found below its importer."""
    try:
        yield
    except NetworkLimitError as cause:
        # The layers of a text format are named with their file and line.
        message = cause.message if str(path) in cause.message else f"{path}: {cause.message}"
        raise ModelError(message, *cause.details) from cause
    except ValidationError as cause:
        # The Card and the Recipe check their own fields, whichever format's numbers they were worked out from.
        raise ModelError(
            f"{path} gives settings that are not valid ({cause.title})", *validation_problems(cause)
        ) from cause


def _format_of(path: Path) -> Format | None:
    return next((row for row in FORMATS if path.suffix.lower() in row.suffixes), None)
