"""A Model that came from N2D2, back as an INI file and a weights folder."""

import warnings
from pathlib import Path

import numpy as np

from netkiln.data.ini import Entry, parse_ini
from netkiln.errors import NetkilnWarning, OutputError, UnsupportedError, UsageError
from netkiln.formats import ReadOptions
from netkiln.formats.n2d2.cell import image_shape
from netkiln.formats.n2d2.network import build, set_classes
from netkiln.formats.n2d2.quantizers import final_weights, learned_files
from netkiln.formats.n2d2.reader import CARD_FILE, FORMAT, own_folder
from netkiln.formats.n2d2.stimuli import read_stimuli
from netkiln.formats.n2d2.weights import SUFFIX, StoredWeights, stored_cells
from netkiln.jobs import Job, blank_stamp, objection, stamped, write_outputs
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import ABSORBED, constant_of, name_of
from netkiln.ops.weights import connection_mask
from netkiln.text import counted

# Holds the stamp of the folder's files, whose format has no place for one.
CHECKSUMS = "netkiln-checksums.txt"
_AS_ONNX = "Write a .onnx file instead."


def write(model: Model, path: Path, *, fold: bool = False, force: bool = False) -> list[Path]:
    """Writes the INI file, with its templates filled in, and the weights in the folder NAME_weights beside it."""
    if fold:
        raise UsageError(f"{path}: folding does not apply, as N2D2 folds batch norm itself when it exports", _AS_ONNX)
    text = f"; {blank_stamp()}\n{_text_of(model, path)}".encode(errors="surrogateescape")
    return write_weights(model, own_folder(path), force=force, beside={path: stamped([text], model.job)})


def write_weights(
    model: Model, folder: Path, *, force: bool = False, beside: dict[Path, bytes] | None = None
) -> list[Path]:
    """Writes a weights folder and the files `beside` it, all or nothing."""
    if model.missing:
        raise UsageError(f"{folder}: {model.name} has no weights to write for {counted(len(model.missing), 'layer')}")
    cells = list(stored_cells(model.graph))
    if len({cell.stem.lower() for cell in cells}) < len(cells):
        raise UnsupportedError(f"{folder}: two cells of {model.name} would share a file's name", _AS_ONNX)
    contents = {cell.file(folder, role): _file_text(cell, role, folder) for cell in cells for role in cell.values}
    contents |= learned_files(model.graph, folder)
    contents |= final_weights(model.graph, folder) if model.source and "QWeight" in model.source.text else {}
    contents |= {folder / CARD_FILE: model.card.to_json().encode(), **(beside or {})}
    job = model.job
    check_folder(folder, job, force=force)
    # What is left of an earlier network would be read as this one's.
    stale = {
        path: objection(path, job, folder / CHECKSUMS) for path in set(folder.glob(f"*{SUFFIX}")) - contents.keys()
    }
    write_outputs({folder / CHECKSUMS: f"{blank_stamp(len(contents) + 1)}\n".encode(), **contents}, job, force=force)
    for path, is_foreign in stale.items():
        if not is_foreign:
            path.unlink()
        elif any(path.name in (f"{cell.stem}{SUFFIX}", cell.file(folder, "biases").name) for cell in cells):
            path.replace(path.with_name(f"{path.name}.old"))
    return [*(beside or {}), *(path for path in contents if path.suffix == SUFFIX)]


def check_folder(folder: Path, job: Job | None = None, *, force: bool = False) -> None:
    """Raises if writing weights there would replace some that this job did not write."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file, and the weights need a folder of that name")
    for path in () if force else sorted(folder.glob(f"*{SUFFIX}")):
        if reason := objection(path, job or Job.of("training"), folder / CHECKSUMS):
            raise OutputError(f"{path} {reason}", f"Move {folder} away, or add {Keyword('force', True)}.")


def _file_text(cell: StoredWeights, role: str, folder: Path) -> bytes:
    array = constant_of(cell.values[role])
    if array is None or array.dtype != np.float32 or ABSORBED in cell.node.metadata_props:
        raise UnsupportedError(f"{folder}: layer {cell.node.name} has been folded or quantized", _AS_ONNX)
    if role == "weights" and (mask := connection_mask(cell.node)) is not None and (array * ~mask).any():
        raise UnsupportedError(f"{folder}: layer {cell.node.name} has weights that its Mapping leaves out", _AS_ONNX)
    # N2D2 writes 6 digits; 9 give back the very same float.
    return "".join(" ".join(["%.9g"] * len(row)) % tuple(row.tolist()) + "\n" for row in cell.rows(role)).encode()


def _text_of(model: Model, path: Path) -> str:
    """The Model's INI text at its present size and number of classes, once it is sure to give the Model's graph."""
    if model.source is None or model.source.format != FORMAT:
        raise UnsupportedError(f"{path}: only a model that came from N2D2 can be written as one", _AS_ONNX)
    # The file's faults were reported when it was read.
    with warnings.catch_warnings(action="ignore", category=NetkilnWarning):
        ini = parse_ini(model.source.text, Path(f"{model.name}.ini"))
        if any(section.text("Type", "") == "ONNX" for section in ini.sections.values() if "Input" in section):
            raise UnsupportedError(f"{path}: a network with an ONNX cell cannot be written as an INI file", _AS_ONNX)
        stimuli = read_stimuli(ini)
        if model.size and model.size != stimuli.size:
            stimuli.resize(model.size)
        set_classes(ini, image_shape(model.graph.outputs[0])[0])
        for cell in stored_cells(model.graph):
            # Left unsaid, it would mean Tanh to some versions of N2D2 and Linear to others.
            if (section := ini.sections.get(name_of(cell.node))) and "ActivationFunction" not in section:
                tanh = any(reader.name == f"{section.name}:tanh" for reader in cell.node.outputs[0].consumers())
                section.entries["ActivationFunction"] = Entry("Tanh" if tanh else "Linear", section.place)
        text = ini.to_text()
        graph = build(ini, stimuli, ReadOptions()).builder.graph
    if [(node.name, node.op_type) for node in graph] != [(node.name, node.op_type) for node in model.graph]:
        raise UnsupportedError(f"{path}: {model.name} has been changed since it was read from N2D2's files", _AS_ONNX)
    return text
