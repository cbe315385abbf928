"""The preprocessing and labels that a TFLite file's metadata and input type give, as a Card."""

import io
import struct
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np
from flatbuffers.table import Table
from tensorflow.lite.python import schema_py_generated as schema

from netkiln.formats.tensorflow.worker.lite.detection import POST_PROCESS
from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph
from netkiln.model import Card, Preprocessing

# Field numbers and enum values of TFLite Support's metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_NORMALIZATION, _AXIS_LABELS, _VALUE_LABELS = 1, 2, 3
# Mean and std for pixels from 0 to 1, from -1 to 1, from 0 to 255 and from -128 to 127.
_USUAL_SCALES = ((0, 255), (127.5, 127.5), (0, 1), (128, 1))


def card_of(graph: LiteGraph, content: bytes, *, same_inputs: bool, same_outputs: bool) -> Card:
    card = Card()
    # The model runs without its metadata, so damage there only leaves the Card empty.
    with suppress(struct.error, zipfile.BadZipFile, LookupError, ValueError, TypeError):
        (entry,) = (entry for entry in graph.model.metadata or () if entry.name == b"TFLITE_METADATA")
        raw = bytes(graph.model.buffers[entry.buffer].data)
        main = _tables(Table(raw, struct.unpack_from("<I", raw)[0]), _SUBGRAPHS)[0]
        if same_inputs and len(graph.inputs) == 1:
            card = card.replace(preprocessing=_preprocessing(_tables(main, _INPUTS)[0], graph))
        if same_outputs:
            # A detector's labels name the values of its output of classes.
            kind = _AXIS_LABELS if len(graph.outputs) == 1 else _VALUE_LABELS
            files = [file for end in _tables(main, _OUTPUTS) for file in _tables(end, _FILES) if _byte(file, 2) == kind]
            text = zipfile.ZipFile(io.BytesIO(content)).read(files[0].String(_field(files[0], 0)).decode())
            labels = [line.strip() for line in text.decode("utf-8-sig").strip().splitlines()]
            # Some tools store other text in the labels' place.
            card = card.replace(labels=labels if len(labels) in _class_counts(graph) else ())
    card = card.credited("file")
    if same_inputs and len(graph.inputs) == 1 and card.preprocessing is None:
        card = card.replace(preprocessing=_of_byte_input(graph.tensors[graph.inputs[0]])).credited("format")
    return card


def _class_counts(graph: LiteGraph) -> list[int]:
    if len(graph.outputs) == 1:
        return list(graph.tensors[graph.outputs[0]].shape[1:])
    last = graph.operators[-1]
    # With or without a background.
    return [graph.tensors[last.inputs[1]].shape[-1] - extra for extra in (0, 1) if graph.kind(last) == POST_PROCESS]


def _of_byte_input(source: Any) -> Preprocessing | None:
    """A uint8 image holds the pixels as they are. So does an int8 one, less 128, if its range is a usual one."""
    is_image = len(source.shape) == 4 and source.shape[3] in (1, 3)
    if not is_image or source.type not in (schema.TensorType.UINT8, schema.TensorType.INT8) or not _has_scale(source):
        return None
    is_signed = source.type == schema.TensorType.INT8
    mean = int(source.quantization.zeroPoint[0]) + 128 * is_signed
    std = round(1 / float(source.quantization.scale[0]), 3)
    if is_signed and not any(abs(mean - usual[0]) <= 1 and abs(std / usual[1] - 1) < 0.01 for usual in _USUAL_SCALES):
        return None
    return Preprocessing(channels="rgb" if source.shape[3] == 3 else "gray", mean=(mean,), std=(std,))


def _preprocessing(tensor: Any, graph: LiteGraph) -> Preprocessing | None:
    source = graph.tensors[graph.inputs[0]]
    # Plain bytes cannot hold normalized pixels. TFLite's Task library leaves the mean and std out for them too.
    if source.type == schema.TensorType.UINT8 and not _has_scale(source):
        return None
    for unit in _tables(tensor, _PROCESS_UNITS):
        if _byte(unit, 0) == _NORMALIZATION and len(source.shape) == 4 and source.shape[3] in (1, 3):
            options = Table(unit.Bytes, unit.Indirect(_field(unit, 1)))
            mean, std = (_floats(options, field) for field in (0, 1))
            # The metadata knows two colour spaces, RGB and grey.
            return Preprocessing(channels="rgb" if source.shape[3] == 3 else "gray", mean=mean, std=std)
    return None


def _has_scale(tensor: Any) -> bool:
    grid = tensor.quantization
    return grid is not None and grid.scale is not None and bool(grid.scale[0] > 0)


def _offset(table: Any, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _field(table: Any, field: int) -> int:
    return int(table.Pos) + _offset(table, field)


def _byte(table: Any, field: int) -> int:
    return int(table.Bytes[_field(table, field)]) if _offset(table, field) else 0


def _floats(table: Any, field: int) -> tuple[float, ...]:
    offset = _offset(table, field)
    return tuple(np.frombuffer(table.Bytes, "<f4", table.VectorLen(offset), table.Vector(offset)).tolist())


def _tables(table: Any, field: int) -> list[Any]:
    offset = _offset(table, field)
    starts = range(table.VectorLen(offset)) if offset else ()
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in starts]
