"""Runs an ONNX file as its owner has it, so that a check does not depend on netkiln's own reading of it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.formats.identify import starts_like_onnx
from netkiln.formats.onnx.dynamic import dynamic_to_float
from netkiln.formats.onnx.inputs import extents, is_channels_last, pixel_range
from netkiln.formats.onnx.parse import parse
from netkiln.model import Model
from netkiln.model.graph import IR_VERSION, Array, dtype_of, name_of, shape_of
from netkiln.model.model import CARD_KEY
from netkiln.ops import INDEXING
from netkiln.ops.evaluate import open_session
from netkiln.ops.exact import may_trap


def run_original(path: Path, model: Model) -> Callable[[list[Array]], dict[str, Array]] | None:
    """A function from the Model's inputs to its outputs and its chosen indices, by ONNX Runtime from the file.

    None if the file cannot serve: it is not ONNX, the Model was cut or resized, or ONNX Runtime cannot run it.
    """
    if not path.is_file() or not (path.suffix.lower() == ".onnx" or starts_like_onnx(path)):
        return None
    if may_trap(model.graph):
        return None
    proto = parse(path)
    graph = ir.serde.deserialize_graph(proto.graph)
    if dynamic_to_float(graph):
        return None  # The file rounds activations that the Model leaves as they are.
    declared = {name_of(value): value for value in graph.inputs if not value.is_initializer()}
    outputs = [value.name for value in graph.outputs]
    if list(declared) != list(model.input_shapes) or not set(model.output_shapes) <= set(outputs):
        return None

    ours = any(entry.key == CARD_KEY for entry in proto.metadata_props)
    orders = {name: (0, 2, 3, 1) for name, value in declared.items() if not ours and is_channels_last(value)}
    batch = 1
    for name, shape in model.input_shapes.items():
        given = [shape[axis] for axis in orders.get(name, range(len(shape)))]
        wanted = extents(declared[name])
        if given[:1] == [1] and wanted[0] not in (None, 1):
            batch = given[0] = wanted[0] or 1
        if any(extent not in (None, actual) for extent, actual in zip(wanted, given, strict=True)):
            return None

    # The IR version is that of the container. ONNX Runtime refuses one newer than it knows, whatever is inside.
    proto.ir_version = min(proto.ir_version, IR_VERSION)
    dtypes = {name: dtype_of(value) for name, value in declared.items()}
    del graph, declared  # They are cycles, which would hold the file's weights for the rest of a build.

    chosen = {node.outputs[-1].name for node in model.graph if node.op_type in INDEXING}
    names = list(model.output_shapes)
    for node in (node for node in proto.graph.node if node.op_type in INDEXING):
        for entry in node.attribute:
            entry.i = 1 if entry.name == "sorted" else entry.i  # One of the orders that the file allows.
        names += {node.output[-1]} & chosen - {"", *names}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)

    def run(arrays: list[Array]) -> dict[str, Array]:
        feeds = {}
        for (name, dtype), array in zip(dtypes.items(), arrays, strict=True):
            if dtype.kind in "iu" and array.dtype.kind == "f":
                array = np.clip(array, *pixel_range(dtype))
            array = array.transpose(orders[name]) if name in orders else array
            feeds[name] = np.asarray(np.repeat(array, batch, axis=0) if batch > 1 else array, dtype, order="C")
        try:
            results = session.run(names, feeds)
        except Exception as cause:  # ONNX Runtime's exceptions share no other base class.
            raise UnsupportedError(f"ONNX Runtime cannot run {path} on this input", str(cause)) from cause
        return {name: output[:1] if batch > 1 else output for name, output in zip(names, results, strict=True)}

    try:
        session = open_session(proto)
        # Some layers are refused only when they run.
        run([np.zeros(shape_of(value), dtype_of(value)) for value in model.graph.inputs])
    except UnsupportedError:
        return None
    return run
