"""From an INI file's cells to a graph."""

import difflib
import graphlib
import heapq
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netkiln import limits
from netkiln.data.ini import Ini, Section
from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.formats.n2d2 import unweighted, weighted
from netkiln.formats.n2d2.cell import WEIGHTED, Cell, image_shape, refuse_unread, with_config
from netkiln.formats.n2d2.onnx_cell import splice
from netkiln.formats.n2d2.quantizers import rounded_activation, rounded_input
from netkiln.formats.n2d2.stimuli import IMAGE_NAMES, Stimuli
from netkiln.keywords import Keyword
from netkiln.model.graph import name_of
from netkiln.ops.builder import GraphBuilder
from netkiln.ops.shapes import ShapeError
from netkiln.text import some

CELLS: dict[str, Callable[[Cell], ir.Value]] = {
    "Conv": weighted.convolution,
    "Deconv": weighted.convolution,
    "Fc": weighted.fully_connected,
    "BatchNorm": weighted.batch_norm,
    "Pool": unweighted.pool,
    "Unpool": unweighted.unpool,
    "Resize": unweighted.resize,
    "Padding": unweighted.padding,
    "Transpose": unweighted.transpose,
    "ElemWise": unweighted.element_wise,
    "Softmax": unweighted.softmax,
    "Dropout": unweighted.dropout,
    "LRN": unweighted.local_response,
}
# Until May 2021, a cell with weights and no ActivationFunction had Tanh.
OLD_DIALECT = "tanh"

_TARGET = re.compile(r"(.+)\.Target.*")
_SIZE_REFERENCE = re.compile(r"\[([^\[\]]+)\]_(?:Nb|Outputs|Channels)")


@dataclass
class CellNetwork:
    builder: GraphBuilder
    outputs: list[ir.Value] = field(default_factory=list)
    # The settings of the cells that have weights, by their nodes' names.
    weighted: dict[str, Section] = field(default_factory=dict)


def targets_of(ini: Ini) -> dict[Section, str]:
    """Each target's section, and the name of its cell."""
    matches = ((section, _TARGET.fullmatch(section.name)) for section in ini.sections.values())
    return {section: match[1] for section, match in matches if match and "Input" not in section}


def set_classes(ini: Ini, count: int) -> Section | None:
    """Gives `count` outputs to the cell that makes the scores and to those after it. Returns it if it changed."""
    ends = _ends(ini, _cells(ini), ())
    chain = [ini.sections[name] for name in ends if name in ini.sections and "Input" in ini.sections[name]]
    while len(ends) == 1 and chain and chain[-1].text("Type") not in ("Conv", "Deconv", "Fc"):
        parents = [ini.sections.get(name) for name in chain[-1].names("Input")]
        if len(parents) != 1 or parents[0] is None or parents[0] in chain or "NbOutputs" not in parents[0]:
            return None
        chain.append(parents[0])
    changed = [section for section in reversed(chain) if len(ends) == 1 and section.set_integer("NbOutputs", count)]
    return changed[0] if changed else None


def build(ini: Ini, stimuli: Stimuli, options: ReadOptions, folder: Path | None = None) -> CellNetwork:
    """The cells that lead to the targets, or to the outputs that `options` name. Weights hold their fillers' values.

    `folder` has the limits that quantized activations have learned.
    """
    cells = _cells(ini)
    ends = _ends(ini, cells, options.outputs)
    order = _in_order(cells, ends)
    _refuse_unsupported(ini, order)
    needed = set(order)
    if not options.outputs and (idle := [name for name, section in cells.items() if section not in needed]):
        warn(f"{ini.path}: cells that lead to no target are left out: {some([f'[{name}]' for name in idle])}")

    network, random = CellNetwork(GraphBuilder(ini.path.stem)), np.random.default_rng(options.seed)
    image = rounded_input(with_config(stimuli.section), network.builder, stimuli.add_input(network.builder))
    values = dict.fromkeys(IMAGE_NAMES, image)
    lasts: dict[str, list[ir.Value]] = {}
    nodes: dict[str, ir.Node | None] = {}
    known = list(cells)
    unpooled = {section.text("ArgMax", "") for section in order}
    tensors = [name for name in (*ends, *(name for cell in order for name in cell.names("Input"))) if name not in cells]
    for section in order:
        inputs = _inputs(section, values, lasts, cells)
        cell = Cell(with_config(section), section.text("Type"), inputs, network.builder, random, folder)
        cell.keeps_positions, cell.pool = section.name in unpooled, nodes.get(cell.settings.text("ArgMax", ""))
        _compute(
            section,
            ("_NbChannels", "_ChannelsHeight", "_ChannelsWidth"),
            (cell.channels, *image_shape(inputs[0][1])[1:]),
        )
        try:
            if cell.type == "ONNX":
                spliced = splice(cell, tensors)
                values |= spliced.values
                known += spliced.names
                lasts[section.name] = spliced.ends
                network.weighted |= spliced.settings
                for name, value in spliced.values.items():
                    _compute_outputs(ini.sections.setdefault(name, Section(ini, name, section.place)), value)
            else:
                values[section.name] = _built(cell, options.dialect)
                _compute_outputs(section, values[section.name])
        except ShapeError as cause:
            raise section.error(
                "does not fit its input", f"The {cause}", f"Check its settings and {Keyword('size')}."
            ) from cause
        refuse_unread(cell.settings, f"a cell of type {cell.type}")
        nodes[section.name] = cell.main if cell.type == "Pool" else None
        if cell.type in WEIGHTED:
            network.weighted[name_of(cell.main)] = cell.settings
    for name in ends:
        if name not in values and name not in lasts:
            raise _no_such_end(ini, name, known, options.outputs)
        network.outputs += lasts.get(name) or [values[name]]
    return network


def _cells(ini: Ini) -> dict[str, Section]:
    cells = {name: section for name, section in ini.sections.items() if name and "Input" in section}
    if not cells:
        raise ModelError(f"{ini.path} has no cells", "In an N2D2 network, they are the sections that have Input=.")
    limits.LAYERS.check(len(cells), ini.path, f"It has {len(cells):,} cells.")
    return cells


def _built(cell: Cell, dialect: str | None) -> ir.Value:
    result = CELLS[cell.type](cell)
    made = image_shape(result)[0]
    cell.require(made == cell.outputs, f"has NbOutputs={cell.outputs}, and gives {made} channels", key="NbOutputs")
    result = unweighted.activated(cell, result, "Tanh" if dialect and cell.type in WEIGHTED else "Linear")
    result = rounded_activation(cell.settings, cell.settings.name, cell.builder, result, cell.folder)
    assert cell.main is not None
    # A cell's name stands for its output after the activation.
    if result is not (raw := cell.main.outputs[0]):
        raw.name, result.name = f"{cell.main.name}:raw", cell.main.name
    return result


def _compute(section: Section, keys: Sequence[str], values: Sequence[int]) -> None:
    section.computed.update(zip(keys, values, strict=True))


def _compute_outputs(section: Section, value: ir.Value) -> None:
    _compute(section, ("_NbOutputs", "_OutputsHeight", "_OutputsWidth"), image_shape(value))


def _ends(ini: Ini, cells: dict[str, Section], asked: Sequence[str]) -> list[str]:
    if asked:
        # A name such as conv1:raw lies inside a cell; the caller cuts there.
        return list(dict.fromkeys(_cell_of(name, cells) for name in asked))
    targets = targets_of(ini)
    for target in targets:
        if (kind := target.text("Type", "TargetScore")) == "TargetBias":
            raise target.error(f"is a {kind}, which is not supported", key="Type", kind=UnsupportedError)
    read = {name for section in cells.values() for name in section.names("Input")}
    return list(dict.fromkeys(targets.values())) or [name for name in cells if name not in read] or list(cells)


def _cell_of(name: str, cells: dict[str, Section]) -> str:
    owner = name.rpartition(":")[0]
    return owner if name not in cells and owner in cells and cells[owner].text("Type") != "ONNX" else name


def _in_order(cells: dict[str, Section], ends: Sequence[str]) -> list[Section]:
    """The cells that `ends` need, each after those that it reads, and otherwise in the order of the file."""
    files = [name for name, section in cells.items() if section.text("Type", "") == "ONNX"]
    needs: dict[str, list[str]] = {}
    pending = [name for end in ends for name in ([end] if end in cells else files)]
    while pending:
        if (name := pending.pop()) not in needs:
            section = cells[name]
            sized = [other for entry in section.entries.values() for other in _SIZE_REFERENCE.findall(entry.text)]
            named = [*section.names("Input"), *section.names("ArgMax"), *(other for other in sized if other != name)]
            needs[name] = [other for other in named if other in cells]
            if name not in files and _reads_tensor(section, cells):
                needs[name] += files
            pending += needs[name]
    sorter, places = graphlib.TopologicalSorter(needs), {name: place for place, name in enumerate(cells)}
    try:
        sorter.prepare()
    except graphlib.CycleError as cause:
        circle = cause.args[1]
        raise cells[circle[0]].error(f"is its own input, by way of {' > '.join(circle[:9])}", key="Input") from None
    order: list[Section] = []
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (places[name], name))
        order.append(cells[heapq.heappop(ready)[1]])
        sorter.done(order[-1].name)
    return order


def _reads_tensor(section: Section, cells: dict[str, Section]) -> bool:
    """Whether an input is neither a cell nor the image, and so must lie inside an ONNX cell."""
    return any(name not in cells and name not in IMAGE_NAMES for name in section.names("Input"))


def _refuse_unsupported(ini: Ini, order: Sequence[Section]) -> None:
    for section in (ini.top, *order):
        key = "Model" if section.name else "DefaultModel"
        if (model := section.text(key, "Frame")) not in ("Frame", "Frame_CUDA"):
            spiking = re.search("Spike|Transcode", model)
            raise section.error(
                f"has {key}={model}, {'a spiking model' if spiking else 'an engine'} that is not supported",
                "netkiln reads the ordinary networks: Frame and Frame_CUDA.",
                key=key,
                kind=UnsupportedError,
            )
    if unknown := [section for section in order if section.text("Type") not in (*CELLS, "ONNX")]:
        first, *others = unknown
        raise first.error(
            f"is a cell of type {first.text('Type')}, which is not supported",
            *(f"Neither is [{other.name}], of type {other.text('Type')}." for other in others[:8]),
            f"To keep the network before it, add: {Keyword('outputs', list(first.names('Input')))}",
            key="Type",
            kind=UnsupportedError,
        )


def _inputs(
    section: Section, values: dict[str, ir.Value], lasts: dict[str, list[ir.Value]], cells: dict[str, Section]
) -> list[tuple[str, ir.Value]]:
    names = section.names("Input")
    # In `Input=onnx,TENSOR` the first name only says where to look.
    inside = _reads_tensor(section, cells)
    inputs = []
    for name in names:
        if name in lasts:
            inputs += [] if inside else [(name, value) for value in lasts[name]]
        elif name in values:
            inputs.append((name, values[name]))
        else:
            raise section.error(f"has Input={name}, and there is no such cell", *_similar(name, cells), key="Input")
    if not inputs:
        raise section.error("has an empty Input", key="Input")
    return inputs


def _no_such_end(ini: Ini, name: str, cells: Iterable[str], asked: Sequence[str]) -> Exception:
    if asked:
        return UsageError(f"{Keyword('outputs', name)}: {ini.path} has no cell of that name", *_similar(name, cells))
    target = next(section for section, cell in targets_of(ini).items() if cell == name)
    return target.error(f"is a target on {name}, and there is no such cell or ONNX tensor", *_similar(name, cells))


def _similar(name: str, cells: Iterable[str]) -> list[str]:
    return [f"Did you mean {close}?" for close in difflib.get_close_matches(name, cells, n=1)]
