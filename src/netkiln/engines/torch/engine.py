"""The `torch` engine's side of the common interface, and the settings of torch that it runs under."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from netkiln.engines.base import Engine
from netkiln.engines.torch.layer import as_tensor
from netkiln.engines.torch.network import TorchNetwork
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of
from netkiln.passes.editor import is_used, values_of

# An object of torch.backends, the name of its attribute, and a value.
Setting = tuple[Any, str, object]


class TorchEngine(Engine):
    """Runs on the CPU. An INT8 Model is simulated in floats, so a value may land one step from the integer engines'."""

    def __init__(self, model: Model, threads: int = 1) -> None:
        super().__init__(model)
        self.network, self._threads = TorchNetwork(model).eval().requires_grad_(False), threads
        self._types = {value.name: dtype_of(value) for value in values_of(model.graph) if is_used(value)}

    def _run(self, inputs: list[Array]) -> list[Array]:
        with _threads(self._threads), full_float32():
            outputs = self.network(*map(as_tensor, inputs))
        return [self._array(name, tensor) for name, tensor in zip(self.model.output_shapes, outputs, strict=True)]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        given = {name: as_tensor(array) for name, array in replace.items()}
        layers = self.network.layers(*map(as_tensor, inputs), replace=given)
        while True:
            with _threads(self._threads), full_float32():
                _, name, tensor = next(layers, (None, "", None))
            if tensor is None:
                return
            if name in self._types:
                yield name, self._array(name, tensor)

    def _array(self, name: str, tensor: torch.Tensor) -> Array:
        return np.array(tensor.numpy(), self._types[name], order="C")


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """torch has one count for the whole process."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def full_float32(*more: Setting) -> Iterator[None]:
    """By default torch convolves in TF32 on a GPU, which keeps 10 bits. These settings belong to the whole process."""
    with ExitStack() as stack:
        for owner, name, value in (*_precision_settings(), *more):
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                stack.callback(setattr, owner, name, before)
        yield


def _precision_settings() -> Sequence[Setting]:
    backends: Any = torch.backends
    cudnn, matmul, mkldnn = backends.cudnn, backends.cuda.matmul, backends.mkldnn
    if not hasattr(backends, "fp32_precision"):  # Before torch 2.9.
        return [(owner, "allow_tf32", False) for owner in (cudnn, matmul)]
    # Reading allow_tf32 raises once these have been used. The broadest come first: a narrower one that follows them is
    # then left alone, and goes on following them afterwards.
    owners = (backends, cudnn, cudnn.conv, matmul, mkldnn.conv, mkldnn.matmul)
    return [(owner, "fp32_precision", "ieee") for owner in owners]
