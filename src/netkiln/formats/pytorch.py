"""A `torch.nn.Module` in memory, by way of PyTorch's own ONNX exporter. Import this only once a module is at hand."""

import io
import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn import functional

from netkiln.errors import ModelError, UsageError
from netkiln.formats import ReadOptions
from netkiln.formats.onnx import from_proto
from netkiln.model import Model
from netkiln.passes.idioms.adaptive_pooling import ADAPTIVE
from netkiln.passes.size import FIXED_SIZE

# The newest that the tracing exporter writes.
_OPSET = 20
_DOMAIN = "netkiln"
# Each with the operator that it is, and its number of spatial axes.
_ADAPTIVE_POOLS: dict[Callable[..., Any], tuple[str, int]] = {
    functional.adaptive_avg_pool1d: ("AveragePool", 1),
    functional.adaptive_avg_pool2d: ("AveragePool", 2),
    functional.adaptive_max_pool1d: ("MaxPool", 1),
    functional.adaptive_max_pool2d: ("MaxPool", 2),
}


def from_module(module: Any, options: ReadOptions) -> Model:
    """The module as it computes in eval mode, with batch norm and dropout as layers. The module is left as it was."""
    name = type(module).__name__
    if options.size is None:
        raise UsageError(f"{name} is a PyTorch module, which does not know its size", "Add size=(width, height).")
    exported = io.BytesIO()
    with _ready_for_export(module), warnings.catch_warnings(action="ignore"):
        example, count = _example(module, options.size)
        try:
            # The tracing exporter needs no further package. These settings keep it from folding batch norm,
            # dropping dropout, and merging parameters that happen to be equal.
            with _Exportable() as stand_ins:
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
        elif node.domain == _DOMAIN:
            size = [length or None for length in node.attribute.pop().ints]
            node.domain = ""
            node.metadata_props.add(key=ADAPTIVE, value=json.dumps([node.op_type, *size]))
    if stand_ins.reads_size:
        proto.graph.metadata_props.add(key=FIXED_SIZE, value="true")
    return from_proto(proto, options, name, name)


class _AdaptivePool(torch.autograd.Function):  # type: ignore[misc]
    """Exports as a placeholder, whose windows loading lays out. A length of 0 keeps the input's."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, op_type: str, size: list[int]) -> torch.Tensor:
        pool = next(pool for pool, form in _ADAPTIVE_POOLS.items() if form == (op_type, len(size)))
        result: torch.Tensor = pool(x, [new or int(old) for new, old in zip(size, x.shape[2:], strict=True)])
        return result

    @staticmethod
    def symbolic(graph: Any, x: Any, op_type: str, size: list[int]) -> Any:
        known = x.type().varyingSizes() or [None] * (2 + len(size))
        shape = [*known[:2], *(new or old for new, old in zip(size, known[2:], strict=True))]
        return graph.op(f"{_DOMAIN}::{op_type}", x, size_i=size).setType(x.type().with_sizes(shape))


class _Exportable(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Stands in for the functions that the exporter refuses, or writes for one size only."""

    # Whether a length that the module worked out from a tensor's shape became a constant.
    reads_size = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.max_unpool2d:
            return _unpool(*args, **kwargs)
        if function in _ADAPTIVE_POOLS:
            given = dict(zip(("input", "output_size"), args, strict=False)) | kwargs
            (op_type, axes), size = _ADAPTIVE_POOLS[function], given["output_size"]
            size = list(size) if isinstance(size, list | tuple) else [size] * axes
            is_global = op_type == "AveragePool" and all(isinstance(length, int) and length == 1 for length in size)
            if given["input"].dim() == 2 + axes and not is_global:
                if any(isinstance(length, torch.Tensor) for length in size):
                    self.reads_size = True
                return _AdaptivePool.apply(given["input"], op_type, [int(length or 0) for length in size])
        return function(*args, **kwargs)


def _unpool(
    x: torch.Tensor, indices: torch.Tensor, kernel_size: Any, stride: Any, padding: Any, output_size: Any
) -> Any:
    """The scatter that loading knows as unpooling."""
    *planes, height, width = map(int, x.shape)
    if output_size is None:
        settings = (np.broadcast_to(setting, 2) for setting in (kernel_size, stride or kernel_size, padding))
        output_size = [(n - 1) * s + k - 2 * p for n, k, s, p in zip((height, width), *settings, strict=True)]
    size = [int(length) for length in output_size[-2:]]
    zeros = torch.zeros(*planes, math.prod(size), dtype=x.dtype, device=x.device)
    return zeros.scatter(-1, indices.reshape(*planes, -1), x.reshape(*planes, -1)).reshape(*planes, *size)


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
