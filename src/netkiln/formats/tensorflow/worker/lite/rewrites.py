"""Rewrites the TFLite operators that tf2onnx lacks, misreads or misnames as others that it has."""

import copy
import struct

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph, Operator

_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}
CLIPS = {"RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def replace_custom(graph: LiteGraph) -> None:
    """MediaPipe's transposed convolution has a C struct for options: padding (1 is SAME), then x and y strides."""
    for position, operator in enumerate(graph.operators):
        if graph.kind(operator) != "Convolution2DTransposeBias":
            continue
        padding, stride_w, stride_h = struct.unpack_from("<3i", bytes(operator.customOptions))
        (source, weights, bias), (output,) = operator.inputs, operator.outputs
        shape = graph.add_constant(f"{graph.name(output)}/shape", np.array(graph.tensors[output].shape, np.int32))
        graph.operators[position] = graph.operator(
            "TRANSPOSE_CONV",
            [shape, weights, source, bias],
            output,
            "TransposeConvOptions",
            padding=schema.Padding.SAME if padding == 1 else schema.Padding.VALID,
            strideW=stride_w,
            strideH=stride_h,
        )


def float_borders(graph: LiteGraph) -> None:
    """Quantized inputs and outputs become the real numbers that they stand for."""
    for position, index in enumerate(graph.inputs):
        if graph.is_quantized(index):
            graph.inputs[position] = graph.add_tensor(f"{graph.name(index)}/real", index)
            graph.operators.insert(0, graph.operator("QUANTIZE", [graph.inputs[position]], index))
    for position, index in enumerate(graph.outputs):
        if graph.is_quantized(index):
            graph.outputs[position] = graph.add_tensor(f"{graph.name(index)}/real", index)
            graph.operators.append(graph.operator("DEQUANTIZE", [index], graph.outputs[position]))


def fuse_dilations(graph: LiteGraph) -> None:
    """A convolution between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND is a dilated one. Shapes must be known."""
    makers = {index: operator for operator in graph.operators for index in operator.outputs}
    for position, last in enumerate(graph.operators):
        conv = makers.get(last.inputs[0]) if graph.kind(last) == "BATCH_TO_SPACE_ND" else None
        first = makers.get(conv.inputs[0]) if conv and graph.kind(conv) in ("CONV_2D", "DEPTHWISE_CONV_2D") else None
        if conv is None or first is None or graph.kind(first) != "SPACE_TO_BATCH_ND":
            continue
        options, rates = copy.copy(conv.builtinOptions), graph.integers(first.inputs[1])
        steps = {options.strideH, options.strideW, options.dilationHFactor, options.dilationWFactor}
        spans = (np.array(graph.tensors[conv.inputs[1]].shape[1:3]) - 1) * rates
        pads = graph.integers(first.inputs[2]) - graph.integers(last.inputs[2])
        same = np.array_equal(pads, np.stack([spans // 2, spans - spans // 2], axis=1))
        plain = steps == {1} and options.padding == schema.Padding.VALID
        if plain and np.array_equal(rates, graph.integers(last.inputs[1])) and (same or not pads.any()):
            options.dilationHFactor, options.dilationWFactor = rates.tolist()
            options.padding = schema.Padding.SAME if same else schema.Padding.VALID
            graph.operators[position] = fused = copy.copy(conv)
            fused.inputs, fused.outputs, fused.builtinOptions = (
                [first.inputs[0], *conv.inputs[1:]],
                last.outputs,
                options,
            )
    graph.prune()


def spell_out(graph: LiteGraph) -> None:
    """The result mixes float and integer operands, which tf2onnx takes and TFLite's interpreter does not."""
    graph.operators = [
        step for operator in graph.operators for part in _unfused(graph, operator) for step in _steps(graph, part)
    ]


def _unfused(graph: LiteGraph, operator: Operator) -> list[Operator]:
    """A tensor is named for its activation, so that becomes an operator of its own and keeps the name."""
    options, output = operator.builtinOptions, operator.outputs[0]
    activation = _ACTIVATIONS[getattr(options, "fusedActivationFunction", 0)]
    if activation == "NONE":
        return [operator]
    options.fusedActivationFunction = 0
    role = graph.kind(operator).lower().removesuffix("_2d")
    operator.outputs = [graph.add_tensor(f"{graph.name(output)}.{role}", output)]
    return [operator, graph.operator(activation, operator.outputs, output)]


def _steps(graph: LiteGraph, operator: Operator) -> list[Operator]:
    kind, options, source, output = (
        graph.kind(operator),
        operator.builtinOptions,
        operator.inputs[0],
        operator.outputs[0],
    )
    steps: list[Operator] = []

    def step(kind: str, *operands: int | float, last: bool = False) -> int:
        """An int is a tensor, and a float a constant."""
        name = f"{graph.name(output)}.{kind.lower()}"
        inputs = [
            x if isinstance(x, int) else graph.add_constant(f"{name}/y", np.array(x, np.float32)) for x in operands
        ]
        table = "MulOptions" if kind == "MUL" else ""
        steps.append(graph.operator(kind, inputs, output if last else graph.add_tensor(name, output), table))
        return int(steps[-1].outputs[0])

    if kind in CLIPS:
        low, high = CLIPS[kind]
        step("MINIMUM", step("MAXIMUM", source, float(low)), float(high), last=True)
    elif kind == "SOFTMAX" and options.beta != 1:
        # tf2onnx would multiply the result by beta, not the input.
        operator.inputs, options.beta = [step("MUL", source, float(options.beta))], 1.0
        steps.append(operator)
    elif kind == "FULLY_CONNECTED":
        options.asymmetricQuantizeInputs = False
    return steps or [operator]
