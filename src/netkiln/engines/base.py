"""The interface that every engine has: arrays in, arrays out, and taps on inner layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from netkiln.errors import UsageError
from netkiln.files import StrPath
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of, shape_of
from netkiln.tasks import decode, limits_for, task_of
from netkiln.tasks.base import Limits
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.results import Prediction

if TYPE_CHECKING:
    from netkiln.data.photo import Photo


class Engine(ABC):
    # How many it keeps busy, where it says.
    threads = 1

    def __init__(self, model: Model) -> None:
        self.model = model
        # Makes an engine like this one for another Model, such as the same network at a photo's size.
        self.remake: Callable[[Model], Engine] = type(self)

    def __call__(self, *inputs: Array) -> list[Array]:
        """Runs the network on preprocessed inputs. A Model of batch 1 takes any batch, one sample at a time."""
        if self._is_batch(inputs):
            runs = [self(*(array[index : index + 1] for array in inputs)) for index in range(len(inputs[0]))]
            return [np.concatenate(parts) for parts in zip(*runs, strict=True)]
        return self._run(self._checked(inputs))

    def predict(
        self,
        image: "StrPath | Photo | Array",
        *,
        score: float | None = None,
        iou: float | None = None,
        max_boxes: int | None = None,
        tile: bool = False,
    ) -> Prediction:
        """The task's answer for a photo (a file, or height x width x channels, RGB), in its own pixels.

        With `tile`, a segmenter or an image-to-image network takes it in overlapping tiles of the network's size.
        """
        # Imported here so that running on tensors does not load the image libraries.
        from netkiln.tasks.samples import photo_pixels, prepare_image

        preprocessing_of(self.model)  # Its error comes before any about the outputs.
        limits = limits_for(self.model, score, iou, max_boxes)
        if passes := task_of(self.model).many_passes(self.model, limits, tile=tile):
            return passes(self, photo_pixels(image, self.model))()[0]
        tensor, placement = prepare_image(image, self.model)
        return decode(self.model, self(tensor), placement, limits)

    def submit(self, rgb: Array, limits: Limits) -> Callable[[], Prediction] | None:
        """Starts `predict` on the engine's own device, and gives what waits for it. None: it has no such device."""
        return None

    def trace(self, *inputs: Array, replace: Mapping[str, Array] | None = None) -> Iterator[tuple[str, Array]]:
        """Yields (value name, array) for each tensor that the engine stores, in the order of computing.

        A tensor named in `replace` is yielded as computed, but later layers read the given array instead. With a
        reference's tensors there, each layer shows its own error and not that of the layers before it.
        """
        return self._trace(self._checked(inputs), replace or {})

    @abstractmethod
    def _run(self, inputs: list[Array]) -> list[Array]: ...

    @abstractmethod
    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]: ...

    def _is_batch(self, inputs: Sequence[Array]) -> bool:
        batches = {np.shape(array)[:1] for array in inputs}
        shapes = [*self.model.input_shapes.values(), *self.model.output_shapes.values()]
        stacked = all(np.ndim(array) == len(shape) for array, shape in zip(inputs, shapes, strict=False))
        return stacked and len(batches) == 1 and max(batches) > (1,) and all(shape[:1] == (1,) for shape in shapes)

    def _checked(self, inputs: Sequence[Array]) -> list[Array]:
        values = self.model.graph.inputs
        if len(inputs) != len(values):
            names = ", ".join(self.model.input_shapes)
            raise UsageError(f"{self.model.name} takes {len(values)} input(s) ({names}), and got {len(inputs)}")
        for value, array in zip(values, inputs, strict=True):
            if np.shape(array) != shape_of(value):
                raise UsageError(
                    f"input {value.name} of {self.model.name} has shape {shape_of(value)}, and got {np.shape(array)}",
                    "Images are preprocessed float32 NCHW arrays; `predict` takes a photo as it is.",
                )
        return [np.asarray(array, dtype_of(value), order="C") for value, array in zip(values, inputs, strict=True)]
