"""A `torch.nn.Module` in memory, by way of PyTorch's own ONNX exporter. Import this only once a module is at hand."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch

from netkiln.errors import ModelError, UsageError
from netkiln.formats import ReadOptions
from netkiln.formats.onnx import from_proto
from netkiln.model import Model

# The newest that the tracing exporter writes.
_OPSET = 20


def from_module(module: Any, options: ReadOptions) -> Model:
    """The module as it computes in eval mode, with batch norm and dropout as layers. The module is left as it was."""
    name = type(module).__name__
    if options.size is None:
        raise UsageError(f"{name} is a PyTorch module, which does not know its size", "Add size=(width, height).")
    exported = io.BytesIO()
    with _ready_for_export(module), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, count = _example(module, options.size)
        try:
            # The tracing exporter needs no further package. These settings keep it from folding batch norm,
            # dropping dropout, and merging parameters that happen to be equal.
            torch.onnx.export(
                module,
                (example,),
                exported,
                dynamo=False,
                opset_version=_OPSET,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                keep_initializers_as_inputs=True,
                input_names=["input"],
                output_names=["output"] if count == 1 else [f"output{index}" for index in range(count)],
            )
        except Exception as cause:  # The module's own code runs here, and may raise anything.
            raise ModelError(f"PyTorch cannot export {name} to ONNX", str(cause).partition("\n")[0]) from cause
    proto = onnx.ModelProto.FromString(exported.getvalue())
    layers = {path for path, layer in module.named_modules() if not any(layer.children())}
    _name_as_module(proto.graph, layers)
    for node in proto.graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]
    return from_proto(proto, options, name, name)


@contextmanager
def _ready_for_export(module: Any) -> Iterator[None]:
    """Eval mode, but for plain dropout, which the exporter keeps only in training mode."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval()
        for layer in modes:
            if type(layer) is torch.nn.Dropout:
                layer.training = True
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def _example(module: Any, size: tuple[int, int]) -> tuple[Any, int]:
    """An input that the module accepts, and the number of tensors that it returns."""
    first = next((layer.in_channels for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)), 3)
    like = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), torch.zeros(()))
    failures = []
    # A stem that rearranges pixels gives its first convolution more channels than the image has.
    for channels in dict.fromkeys((first, 3, 1)):
        example = like.new_zeros(1, channels, size[1], size[0])
        try:
            return example, _count_tensors(module(example))
        except Exception as cause:  # The module's own code runs here, and may raise anything.
            failures.append(cause)
    message = f"{type(module).__name__} does not run on an image of {size[0]}x{size[1]}"
    raise ModelError(message, str(failures[0]).partition("\n")[0]) from failures[0]


def _count_tensors(result: Any) -> int:
    if isinstance(result, dict | list | tuple):
        return sum(map(_count_tensors, result.values() if isinstance(result, dict) else result))
    return int(isinstance(result, torch.Tensor))


def _name_as_module(graph: onnx.GraphProto, layers: set[str]) -> None:
    """Renames `/layer1/layer1.0/conv1/Conv` as `layer1.0.conv1`, the name that the module's author knows."""
    last: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        *scopes, operator = node.name.strip("/").split("/")
        path: list[str] = []
        for scope in scopes:
            # A numbered child repeats the names of its parents, back to the last one that is not a number.
            parts = scope.split(".")
            repeated = next((n for n in range(len(parts) - 1, 0, -1) if path[-n:] == parts[:n]), 0)
            path += parts[repeated:]
        node.name = ".".join([*path, operator])
        last[".".join(path)] = node
    for layer, node in last.items():
        # A layer's second call is exported under its name with _1 added.
        if layer in layers or layer.rpartition("_")[0] in layers:
            node.name = layer or node.name
