"""Networks whose weights were changed on purpose, and a test's own FP16 device."""

import numpy as np
import onnx
import onnx_ir as ir

from netkiln import zoo
from netkiln.formats import ReadOptions

from support.onnx_text import run_onnx

# The figures of the public report on Network A.
LAST_THAT_FITS, FIRST_THAT_OVERFLOWS = 27_225, 358_967


def layer(model, name):
    return next(node for node in model.graph if node.name == name)


def constant(node, index):
    return node.inputs[index].const_value.numpy()


def set_constant(node, index, array):
    value = node.inputs[index]
    value.const_value = ir.Tensor(np.asarray(array, np.float32), name=value.name)


def with_constant(model, name, index, change):
    """A copy in which `change` has edited, or replaced, one constant of one layer."""
    model = model.copy()
    array = constant(layer(model, name), index).copy()
    replaced = change(array)
    set_constant(layer(model, name), index, array if replaced is None else replaced)
    return model


def tensors(model, x):
    """Every tensor, from ONNX Runtime."""
    proto = model.to_proto()
    names = [name for node in proto.graph.node for name in node.output if name]
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, run_onnx(proto, x), strict=True))


def unet(name, size):
    return zoo.create(name, ReadOptions(size=(size, size)), pretrained=False)


def overflowing_unet(model, images, growth=2.0, *, same_function=False):
    """Network A: values grow up to the reported ones at conv2d_5 and conv2d_6, and by `growth` a layer after that.

    With `same_function`, the weights behind each concatenation make up for the skip's smaller values.
    """
    model = model.copy()
    runs = [tensors(model, x) for x in images]
    gains = {model.graph.inputs[0]: np.ones(3)}
    convolutions = [node for node in model.graph if node.op_type.startswith("Conv")]
    peaks = [*np.geomspace(30, LAST_THAT_FITS, 6), *FIRST_THAT_OVERFLOWS * growth ** np.arange(len(convolutions) - 6)]
    for node in model.graph:
        gain = np.concatenate([gains[value] for value in node.inputs if value in gains])
        if node in convolutions:
            own = peaks[convolutions.index(node)] / max(np.abs(run[node.name]).max() for run in runs)
            by_input = own / (gain if same_function else np.full_like(gain, gain.max()))
            set_constant(node, 1, constant(node, 1) * by_input.reshape(-1, *[1] * (2 + (node.op_type != "Conv"))))
            set_constant(node, 2, constant(node, 2) * own)
            gain = np.full(node.outputs[0].shape[1], own)
        gains[node.outputs[0]] = gain
    return model


def with_gain_inside(model, gain):
    """The same function, with every tensor between the first and the last layers with weights `gain` times as large.

    For networks of convolutions with batch norm, (leaky) ReLU, pooling, resizing, additions and concatenations.
    """
    model = model.copy()
    linear = [node for node in model.graph if node.op_type in ("Conv", "Gemm")]
    for node in model.graph:
        if node.op_type == "BatchNormalization":
            for index in (1, 2):
                set_constant(node, index, constant(node, index) * gain)
        elif node in linear[1:]:
            set_constant(node, 1, constant(node, 1) / gain)
    return model


def run_in_halves(model, x):
    """The outputs of an FP16 Model when every tensor is rounded as it is stored, and whether all were finite."""
    proto = model.to_proto()
    types = {entry.name: entry.type.tensor_type.elem_type for entry in (*proto.graph.value_info, *proto.graph.output)}
    live = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    live[proto.graph.input[0].name] = x
    for node in proto.graph.node:
        feeds = {name: live[name] for name in node.input if name}
        feeds = {
            name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in feeds.items()
        }
        results = list(feeds.values()) if node.op_type == "Cast" else run_onnx(_alone(node, feeds), *feeds.values())
        for name, array in zip(node.output, results, strict=True):
            with np.errstate(over="ignore"):
                live[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name]))
    return [live[entry.name] for entry in proto.graph.output], all(np.isfinite(array).all() for array in live.values())


def _alone(node, feeds):
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = onnx.helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
