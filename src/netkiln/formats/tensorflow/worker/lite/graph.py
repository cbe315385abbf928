"""A TFLite file's main graph, open for editing."""

import copy
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from netkiln.model.graph import unique_name

Operator = Any

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_LAST_SHORT_CODE = 127


class LiteGraph:
    """Tensors go by their indices. Each has a unique name: its signature's, or the first of several."""

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        signature = next((item for item in self.model.signatureDefs or () if item.subgraphIndex == 0), None)
        self.model.subgraphs, self.model.signatureDefs = self.model.subgraphs[:1], None
        main = self.model.subgraphs[0]
        self.tensors: list[Any] = main.tensors
        self.operators: list[Operator] = main.operators or []
        self.inputs: list[int] = [int(index) for index in main.inputs]
        self.outputs: list[int] = [int(index) for index in main.outputs]
        for buffer in self.model.buffers:
            if buffer.offset > 1:  # Large files keep their weights after the flatbuffer.
                buffer.data, buffer.offset, buffer.size = (
                    np.frombuffer(content, np.uint8, buffer.size, buffer.offset),
                    0,
                    0,
                )
        for code in self.model.operatorCodes or ():
            # Old files fill in only the short code, and the newest only the long one. tf2onnx reads the short one.
            code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_SHORT_CODE)
        for tensor in self.tensors:
            # Old converters gave a bias the axis of its weights, which TFLite Micro never reads.
            if tensor.quantization is not None and tensor.shape is not None and len(tensor.shape) == 1:
                tensor.quantization.quantizedDimension = 0
        for operator in self.operators:
            operator.inputs, operator.outputs = list(map(int, operator.inputs)), list(map(int, operator.outputs))
        self.names: dict[str, int] = {}
        computed = [*self.inputs, *self.outputs, *(index for operator in self.operators for index in operator.outputs)]
        # The names as the file has them, which --inputs and --outputs also take.
        self.full_names = {(self.tensors[index].name or b"").decode(errors="replace"): index for index in computed}
        for end in (*(signature.inputs or ()), *(signature.outputs or ())) if signature else ():
            self.tensors[end.tensorIndex].name = end.name
        for index in dict.fromkeys([*computed, *range(len(self.tensors))]):
            self._name(index, (self.tensors[index].name or b"").decode(errors="replace").partition(";")[0] or "tensor")

    def name(self, index: int) -> str:
        return str(self.tensors[index].name.decode())

    def kind(self, operator: Operator) -> str:
        """A built-in operator's name in capitals, or a custom one's own."""
        code = self.model.operatorCodes[operator.opcodeIndex]
        kind = _KINDS.get(code.builtinCode, f"operator {code.builtinCode}")
        return str(code.customCode.decode(errors="replace")) if kind == "CUSTOM" else kind

    def is_constant(self, index: int) -> bool:
        data = self.model.buffers[self.tensors[index].buffer].data
        return index < 0 or (data is not None and len(data) > 0)

    def integers(self, index: int) -> Any:
        """The value of an int32 constant, such as a shape or an axis."""
        tensor = self.tensors[index]
        return np.frombuffer(bytes(self.model.buffers[tensor.buffer].data), np.int32).reshape(tensor.shape)

    def floats(self, index: int) -> Any:
        """The real values of a constant, with one scale if it is quantized."""
        tensor = self.tensors[index]
        kind = next(name for name, code in vars(schema.TensorType).items() if code == tensor.type and name.isupper())
        stored = np.frombuffer(bytes(self.model.buffers[tensor.buffer].data), kind.lower()).astype(np.float32)
        if self.is_quantized(index):
            stored = (stored - np.float32(tensor.quantization.zeroPoint[0])) * np.float32(tensor.quantization.scale[0])
        return stored.reshape(tensor.shape)

    def is_quantized(self, index: int) -> bool:
        grid = self.tensors[index].quantization
        return grid is not None and grid.scale is not None and len(grid.scale) > 0

    def add_tensor(self, name: str, like: int) -> int:
        """A float tensor in the shape of another."""
        tensor = copy.copy(self.tensors[like])
        tensor.type, tensor.quantization, tensor.buffer = schema.TensorType.FLOAT32, None, 0
        self.tensors.append(tensor)
        self._name(len(self.tensors) - 1, name)
        return len(self.tensors) - 1

    def add_constant(self, name: str, array: Any) -> int:
        index = self.add_tensor(name, 0)
        self.tensors[index].type = getattr(schema.TensorType, array.dtype.name.upper())
        self.set_constant(index, array)
        return index

    def set_constant(self, index: int, array: Any) -> None:
        buffer, tensor = schema.BufferT(), self.tensors[index]
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.model.buffers.append(buffer)
        tensor.buffer, tensor.shape, tensor.shapeSignature = len(self.model.buffers) - 1, list(array.shape), None

    def operator(self, kind: str, inputs: Sequence[int], output: int, options: str = "", **settings: Any) -> Operator:
        """A new operator, not yet in the graph. `options` names its table of settings in the schema."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_SHORT_CODE)
        self.model.operatorCodes.append(code)
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.model.operatorCodes) - 1, [*inputs], [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            vars(operator.builtinOptions).update(settings)
        return operator

    def prune(self) -> list[int]:
        """Drops the operators that the outputs do not need, and returns the tensors that the rest must be fed."""
        wanted, kept = dict.fromkeys(self.outputs), []
        for operator in reversed(self.operators):
            if any(i in wanted and i not in self.inputs and not self.is_constant(i) for i in operator.outputs):
                wanted |= dict.fromkeys(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]
        made = {index for operator in kept for index in operator.outputs}
        return [index for index in wanted if index not in made and not self.is_constant(index)]

    def to_bytes(self) -> bytes:
        """The graph as a file, without the operator codes and the weights that nothing uses."""
        model, main = copy.copy(self.model), copy.copy(self.model.subgraphs[0])
        model.subgraphs, model.metadata, model.metadataBuffer = [main], None, None
        main.inputs, main.outputs, main.operators = self.inputs, self.outputs, list(map(copy.copy, self.operators))
        model.operatorCodes = [model.operatorCodes[operator.opcodeIndex] for operator in self.operators]
        for position, operator in enumerate(main.operators):
            operator.opcodeIndex = position
        used = {self.tensors[index].buffer for operator in self.operators for index in operator.inputs}
        model.buffers = [buffer if at in used else schema.BufferT() for at, buffer in enumerate(model.buffers)]
        builder = flatbuffers.Builder(sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None) + 1)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def interpreter(self) -> Any:
        """TFLite's own, ready to run. It keeps every tensor."""
        interpreter = tf.lite.Interpreter(
            model_content=self.to_bytes(),
            experimental_op_resolver_type=tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        interpreter.allocate_tensors()
        return interpreter

    def _name(self, index: int, wanted: str) -> None:
        name = unique_name(wanted, self.names)
        self.names[name], self.tensors[index].name = index, name.encode()
