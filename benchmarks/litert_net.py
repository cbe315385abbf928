"""Writes a .tflite file in each precision, and runs it. TensorFlow, which is large for a board, is not needed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.litert_graph import Graph, Operator, Tensor, graph_of
from benchmarks.workload import Run, Workload
from netkiln.model.graph import Array

# These operators' inputs must have the scale of their output, and those others' outputs have a fixed one.
_MOVING = {"CONCATENATION", "MAX_POOL_2D", "PAD", "RESHAPE", "SLICE", "TRANSPOSE"}
_MOVING |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
_PROBABILITIES = {"LOGISTIC", "SOFTMAX"}
# By operator: the axis of its weights' output channels.
_WEIGHTED = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": 3}


def converted(workload: Workload, precision: str) -> Path:
    def convert(folder: Path) -> None:
        graph = graph_of(workload.model)
        if precision == "int8":
            graph = _quantized(graph, _ranges(graph, workload.calibration))
        (folder / "net.tflite").write_bytes(_file(graph, allows_halves=precision == "fp16"))

    return workload.converted("ai-edge-litert", convert, calibrated=precision == "int8", kind=precision) / "net.tflite"


def open_net(path: Path, threads: int) -> Run:
    return _runner(Interpreter(str(path), num_threads=threads))


def _runner(interpreter: Interpreter) -> Run:
    interpreter.allocate_tensors()
    ports = interpreter.get_input_details(), interpreter.get_output_details()
    given, taken = ([port["index"] for port in side] for side in ports)

    def run(*inputs: Array) -> list[Array]:
        for index, array in zip(given, inputs, strict=True):
            interpreter.tensor(index)()[...] = array.transpose(0, 2, 3, 1)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in taken]

    return run


def _ranges(graph: Graph, samples: Sequence[Sequence[Array]]) -> dict[Tensor, Array]:
    """The least and the greatest value of each tensor of floats, with zero between them."""
    computed = [operator.output for operator in graph.operators]
    run = _runner(Interpreter(model_content=_file(replace(graph, outputs=computed))))
    seen = np.array([[(array.min(), array.max()) for array in (*inputs, *run(*inputs))] for inputs in samples])
    ranges = dict(zip((*graph.inputs, *computed), seen.swapaxes(0, 1), strict=True))
    ranges |= {t: t.data for t in _tensors(graph) if t.data is not None and t.dtype == "float32"}
    return {tensor: np.array([values.min(initial=0), values.max(initial=1e-6)]) for tensor, values in ranges.items()}


def _quantized(graph: Graph, ranges: dict[Tensor, Array]) -> Graph:
    """Full integer quantization, with a scale for each channel of weights, and floats in and out. It spoils `graph`."""
    inputs, outputs = ([replace(tensor) for tensor in side] for side in (graph.inputs, graph.outputs))
    operators = [Operator("QUANTIZE", [given], own) for given, own in zip(inputs, graph.inputs, strict=True)]
    fixed: set[Tensor] = set()
    for operator in graph.operators:
        if operator.name == "CONCATENATION":
            for index, tensor in ((i, tensor) for i, tensor in enumerate(operator.inputs) if tensor in fixed):
                operators.append(Operator("QUANTIZE", [tensor], rescaled := replace(tensor)))
                operator.inputs[index], ranges[rescaled] = rescaled, ranges[tensor]
        if operator.name in _PROBABILITIES or (operator.name in _MOVING and operator.inputs[0] in fixed):
            fixed.add(operator.output)
        operators.append(operator)
    operators += [Operator("DEQUANTIZE", [own], taken) for own, taken in zip(graph.outputs, outputs, strict=True)]

    alike = {tensor: {tensor} for tensor in ranges}
    for operator in (operator for operator in operators if operator.name in _MOVING):
        joined = set().union(*(alike.get(tensor, ()) for tensor in (*operator.inputs, operator.output)))
        alike |= dict.fromkeys(joined, joined)
    for tensor, group in alike.items():
        values = np.array([0, 255 / 256] if tensor in fixed else [ranges[member] for member in group])
        tensor.scales, tensor.dtype = [np.ptp(values) / 255], "int8"
        tensor.zero = round(-128 - values.min() / tensor.scales[0])
    for operator in (operator for operator in operators if operator.name in _WEIGHTED):
        (source, weights, bias), axis = operator.inputs, _WEIGHTED[operator.name]
        largest = np.abs(np.moveaxis(weights.data, axis, 0)).reshape(len(bias.data), -1).max(axis=1)
        weights.scales, weights.zero, weights.axis = np.maximum(largest, 1e-4) / 127, 0, axis
        bias.scales, bias.zero, bias.dtype = weights.scales * source.scales[0], 0, "int32"
    for tensor in (tensor for tensor in ranges if tensor.data is not None):
        steps = np.moveaxis(np.moveaxis(tensor.data, tensor.axis, -1) / tensor.scales, -1, tensor.axis)
        limits = np.iinfo(tensor.dtype)
        tensor.data = (np.rint(steps, dtype=float) + tensor.zero).clip(limits.min, limits.max).astype(tensor.dtype)
    return Graph(inputs, outputs, operators)


def _tensors(graph: Graph) -> list[Tensor]:
    return list(dict.fromkeys(t for operator in graph.operators for t in (*operator.inputs, operator.output)))


def _file(graph: Graph, *, allows_halves: bool = False) -> bytes:
    numbers = {tensor: number for number, tensor in enumerate(_tensors(graph))}
    names = list(dict.fromkeys(operator.name for operator in graph.operators))
    buffers, tensors, operators = [schema.BufferT()], [], []

    def buffer(data: bytes) -> int:
        buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return len(buffers) - 1

    for tensor in numbers:
        zeros, kind = [tensor.zero] * len(tensor.scales), getattr(schema.TensorType, tensor.dtype.upper())
        scaling = schema.QuantizationParametersT(
            scale=list(tensor.scales), zeroPoint=zeros, quantizedDimension=tensor.axis
        )
        data = 0 if tensor.data is None else buffer(tensor.data.tobytes())
        tensors.append(schema.TensorT(list(tensor.shape), kind, data, quantization=scaling if zeros else None))
    for operator in graph.operators:
        written = schema.OperatorT(names.index(operator.name), [numbers[t] for t in operator.inputs])
        written.outputs = [numbers[operator.output]]
        if operator.options:
            written.builtinOptionsType = getattr(schema.BuiltinOptions, f"{operator.options}Options")
            written.builtinOptions = getattr(schema, f"{operator.options}OptionsT")(**operator.fields)
        operators.append(written)
    ports = ([numbers[tensor] for tensor in side] for side in (graph.inputs, graph.outputs))
    codes = [getattr(schema.BuiltinOperator, name) for name in names]
    model = schema.ModelT(3, [schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in codes])
    model.subgraphs, model.buffers = [schema.SubGraphT(tensors, *ports, operators)], buffers
    if allows_halves:
        # XNNPACK then computes in FP16, on cores that can.
        model.metadata = [schema.MetadataT("reduced_precision_support", buffer(b"fp16accfp16"))]
    builder = flatbuffers.Builder(sum(len(each.data) for each in buffers[1:]) + 2**20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
