"""Runs single nodes through ONNX Runtime."""

import gc
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.bfloat16 import is_bfloat_cast
from netkiln.model.graph import IR_VERSION, OPSET, Array, constant_of, dtype_of
from netkiln.ops import exact

_LARGE_TENSOR_BYTES, _LARGE_MODEL_BYTES = 100_000, 50_000_000


def open_session(
    source: Model | onnx.ModelProto, threads: int = 1, *, optimize: bool = False, lean: bool = False
) -> onnxruntime.InferenceSession:
    """A quiet session, which leaves the graph as it is unless it may `optimize`.

    Only then may it hold CPU and memory while it is idle, and not even then if it is `lean`.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if lean or not optimize:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    proto, weights = _weights_apart(source) if isinstance(source, Model) else (source, {})
    options.add_external_initializers(list(weights), list(weights.values()))
    data = proto.SerializeToString()
    # Graphs that are done with still hold their weights, because nodes and values refer to each other.
    if len(data) + sum(array.tensor_size_in_bytes() for array in weights.values()) > _LARGE_MODEL_BYTES:
        gc.collect()
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as cause:  # ONNX Runtime's exceptions share no other base class.
        raise UnsupportedError(f"ONNX Runtime cannot run {proto.graph.name}", str(cause)) from cause
    # It would keep the whole file, only to open it again for another provider.
    session.disable_fallback()
    session._model_bytes = None
    session.netkiln_weights = weights  # It may read them where they are.
    return session


def _weights_apart(model: Model) -> tuple[onnx.ModelProto, dict[str, onnxruntime.OrtValue]]:
    """The graph without its large weights, which would be copied three times on their way through a file."""
    model, weights = model.copy(), {}
    for name, value in model.graph.initializers.items():
        array = constant_of(value)
        if array is not None and array.dtype == np.float32 and array.nbytes > _LARGE_TENSOR_BYTES:
            weights[name] = onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            shape = ir.Shape(array.shape)
            value.const_value = ir.ExternalTensor("memory", 0, array.nbytes, ir.DataType.FLOAT, shape=shape, name=name)
    return model.to_proto(), weights


class Evaluator:
    """Runs nodes many times. Weights are fed like any input, so nodes that are alike share one small session."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._sessions: dict[bytes, onnxruntime.InferenceSession] = {}

    def __call__(self, node: ir.Node, arrays: Sequence[Array | None]) -> list[Array]:
        """The node's outputs, given one array for each of its inputs.

        An input that the node leaves out takes None, or no entry at all.
        """
        if exact.is_defined_here(node):
            return [exact.compute(node, *map(np.asarray, arrays))]
        if is_bfloat_cast(node):  # ONNX Runtime hands back no type that numpy lacks.
            with np.errstate(invalid="ignore"):
                return [np.asarray(arrays[0]).astype(dtype_of(node.outputs[0]))]
        given = iter(array for array in arrays if array is not None)
        names = ["" if value is None else f"input{index}" for index, value in enumerate(node.inputs)]
        feeds = {name: np.asarray(next(given), order="C") for name in names if name}
        proto = _model_of(node, names, feeds)
        key = proto.SerializeToString()
        try:
            if key not in self._sessions:
                self._sessions[key] = open_session(proto, self._threads)
            return list(self._sessions[key].run(None, {entry.name: feeds[entry.name] for entry in proto.graph.input}))
        except Exception as cause:  # ONNX Runtime's exceptions share no other base class.
            message = f"ONNX Runtime cannot run layer {node.name} ({node.op_type})"
            raise UnsupportedError(message, str(cause.__cause__ or cause)) from cause


def evaluate(node: ir.Node, arrays: Sequence[Array | None]) -> list[Array]:
    """Runs one node once, as an Evaluator does."""
    return Evaluator()(node, arrays)


def _model_of(node: ir.Node, names: list[str], feeds: dict[str, Array]) -> onnx.ModelProto:
    outputs = [f"output{index}" for index in range(len(node.outputs))]
    attributes = ir.serde.serialize_node(node).attribute
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs, attribute=attributes)
    inputs, constants = [], []
    for name, array in feeds.items():
        # Types that numpy lacks, such as int4, cannot be fed. ONNX Runtime takes sizes that are fed to be empty.
        if array.dtype.isbuiltin == 2 or (node.op_type == "Resize" and name == "input3"):
            constants.append(onnx.numpy_helper.from_array(array, name))
        else:
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            inputs.append(onnx.helper.make_tensor_value_info(name, element, [None] * array.ndim))
    graph = onnx.helper.make_graph([call], "node", inputs, [onnx.ValueInfoProto(name=n) for n in outputs], constants)
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
