"""The `cuda` engine's side of the common interface."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from netkiln.data.levels import is_rgb_bytes, pixels_for
from netkiln.data.photo import Photo
from netkiln.engines.base import Engine
from netkiln.engines.cuda.answers import Decoder
from netkiln.engines.cuda.gpu import Function, Gpu
from netkiln.engines.cuda.graphs import Graphs
from netkiln.engines.cuda.pixels import preprocessor
from netkiln.engines.torch import TorchNetwork
from netkiln.engines.torch.layer import working_type
from netkiln.files import StrPath
from netkiln.formats.darknet.reader import asks_for_cuda_graph
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of
from netkiln.passes import simplify
from netkiln.passes.editor import is_used, values_of
from netkiln.tasks import limits_for, task_of
from netkiln.tasks.base import Limits
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.placement import Placement, place
from netkiln.tasks.results import Prediction


@dataclasses.dataclass(frozen=True)
class Pending:
    """A photo that the GPU is working on. Calling it waits for the answer."""

    wait: Callable[[], list[Array]]
    finish: Callable[[list[Array]], Prediction]

    def __call__(self) -> Prediction:
        return self.finish(self.wait())


class CudaEngine(Engine):
    """Has its own copy of the weights. An FP16 Model runs in halves; an INT8 Model is simulated in floats."""

    def __init__(self, model: Model, gpu: Gpu, *, cuda_graph: bool | None = None) -> None:
        """Without `cuda_graph`, graphs are used unless the Model's cfg has `use_cuda_graph=0`."""
        super().__init__(model)
        self.gpu = gpu
        wanted = asks_for_cuda_graph(model) if cuda_graph is None else cuda_graph
        self.graphs = Graphs(gpu, model.name, enabled=wanted is not False)
        folded = simplify(model)
        self._types = {value.name: dtype_of(value) for value in values_of(folded.graph) if is_used(value)}
        with gpu.queueing():
            self._network = TorchNetwork(folded, halves=True).eval().requires_grad_(False).to(gpu.device)
            for weight in self._network.parameters():
                weight.data = _channels_last(weight.data)

    def __call__(self, *inputs: Array) -> list[Array]:
        """A batch runs as one."""
        if not self._is_batch(inputs):
            return super().__call__(*inputs)
        firsts = self._checked([array[:1] for array in inputs])
        return self._run([np.asarray(array, first.dtype) for array, first in zip(inputs, firsts, strict=True)])

    def predict(
        self,
        image: StrPath | Photo | Array,
        *,
        score: float | None = None,
        iou: float | None = None,
        max_boxes: int | None = None,
        tile: bool = False,
    ) -> Prediction:
        from netkiln.data.images import read_photo

        photo = read_photo(image) if isinstance(image, str | os.PathLike) else image
        rgb = pixels_for(photo, preprocessing_of(self.model))
        limits = limits_for(self.model, score, iou, max_boxes)
        if not is_rgb_bytes(rgb) or task_of(self.model).many_passes(self.model, limits, tile=tile):
            return super().predict(photo, score=score, iou=iou, max_boxes=max_boxes, tile=tile)
        return self.submit(rgb, limits)()

    def submit(self, rgb: Array, limits: Limits) -> Pending:
        placement = place((rgb.shape[1], rgb.shape[0]), preprocessing_of(self.model), image_size_of(self.model))
        with self.gpu.queueing():
            outputs = self.graphs.run(lambda: self.photo_function(placement), "photo", self.gpu.upload([rgb]))
            wait = self.gpu.download(outputs)

        def answer(arrays: list[Array]) -> Prediction:
            quick = self._decoder.finish(arrays, placement, limits)
            return quick or Engine.predict(self, rgb, **dataclasses.asdict(limits))

        return Pending(wait, answer)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model)

    def network_function(self, *inputs: Tensor) -> list[Tensor]:
        """What a graph for tensors records."""
        return [output.contiguous() for output in self._network(*map(_channels_last, inputs))]

    def photo_function(self, placement: Placement) -> Function:
        """What a graph for one size of photo records: preprocessing, the network and decoding."""
        prepare = preprocessor(preprocessing_of(self.model), placement, self.gpu.device)
        decode = self._decoder.on(self.gpu.device)
        return lambda rgb: decode(*self.network_function(*prepare(rgb)))

    def resident(self, inputs: Sequence[Array]) -> Callable[[], Callable[[], object]]:
        """For timing the network alone: a call queues it on inputs that are on the device, and gives what waits."""
        with self.gpu.queueing():
            tensors = self._uploaded(self._checked(inputs))

        def launch() -> Callable[[], object]:
            with self.gpu.queueing():
                self.graphs.run(lambda: self.network_function, "tensors", tensors)
                return self.gpu.download([])

        return launch

    def layers(self, inputs: Sequence[Array], replace: Mapping[str, Array] | None) -> Iterator[tuple[str, list[Array]]]:
        """Runs eagerly, and waits after each tensor. With `replace`, as in `trace`, it also fetches the tensor."""
        with self.gpu.queueing():
            given = dict(zip(replace or {}, self._uploaded(list((replace or {}).values())), strict=True))
            steps = self._network.layers(*map(_channels_last, self._uploaded(inputs)), replace=given)
        while True:
            with self.gpu.queueing():
                _, name, tensor = next(steps, (None, "", None))
                if tensor is None:
                    return
                wait = self.gpu.download([] if replace is None else [tensor])
            yield name, wait()

    def _run(self, inputs: list[Array]) -> list[Array]:
        with self.gpu.queueing():
            wait = self.gpu.download(self.graphs.run(lambda: self.network_function, "tensors", self._uploaded(inputs)))
        types = map(dtype_of, self.model.graph.outputs)
        return [np.asarray(array, dtype) for array, dtype in zip(wait(), types, strict=True)]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        known = {name: np.asarray(array, self._types[name]) for name, array in replace.items() if name in self._types}
        for name, (array,) in self.layers(inputs, known):
            if name in self._types:
                yield name, np.asarray(array, self._types[name])

    def _uploaded(self, arrays: Sequence[Array]) -> list[Tensor]:
        return self.gpu.upload([np.asarray(array, working_type(array.dtype, halves=True)) for array in arrays])


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
