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
    """A Model that is ready to run, as `compile` returns it. Every kind of engine has these members.

    Attributes:
        model (Model): The Model that it runs.
    """

    # How many it keeps busy, where it says.
    threads = 1

    def __init__(self, model: Model) -> None:
        self.model = model
        # Makes an engine like this one for another Model, such as the same network at a photo's size.
        self.remake: Callable[[Model], Engine] = type(self)

    def __call__(self, *inputs: Array) -> list[Array]:
        """Runs the network on preprocessed arrays.

        Args:
            *inputs: An array for each input, in the order and shapes of `model.input_shapes`. An image is float32 NCHW.
                A Model of batch 1 takes any batch, and runs it one sample at a time.

        Returns:
            An array for each output, in the order of `model.output_shapes`.

        Example:
            ```python
            (logits,) = engine(np.zeros((1, 3, 224, 224), np.float32))
            ```
        """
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
        """Preprocesses a photo, runs the network, and decodes its answer, all as the Model's Card says.

        Args:
            image: An image file, or an RGB array of height x width x channels: uint8, 16-bit or float.
            score: The score, from 0 to 1, that a box or a pixel of a one-map segmenter must exceed. None takes the
                Card's value, or else 0.25 for a box and 0.5 for a pixel.
            iou: The overlap, from 0 to 1, above which one box suppresses another. None takes the Card's, or else 0.45.
            max_boxes: The most boxes to return. None takes the Card's value, or else 300.
            tile: Has a segmenter or an image-to-image network take the photo at full resolution, in overlapping tiles
                of the network's size.

        Returns:
            The task's answer, in the photo's own pixels.

        Raises:
            DataError: The image cannot be read.

        Example:
            ```python
            for box in engine.predict("street.jpg", score=0.4).boxes:
                print(box.label, box.score, box.xyxy)
            ```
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
        """Runs the network on preprocessed arrays, and shows the tensors inside it.

        Args:
            *inputs: An array for each input, in the order and exact shapes of `model.input_shapes`.
            replace: Arrays by tensor name. Such a tensor is yielded as computed, but later layers read the given array.
                With a reference's tensors here, each layer shows its own error and not that of the layers before it.

        Yields:
            The name and array of each tensor that the engine stores, in the order of computing. The native engine
                stores none inside fused layers, unless it was compiled with `fuse=False`.

        Example:
            ```python
            for name, array in engine.trace(np.zeros((1, 3, 224, 224), np.float32)):
                print(name, array.max())
            ```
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
            raise UsageError(f"{self.model.name} takes one array for each input ({names}), and got {len(inputs)}")
        for value, array in zip(values, inputs, strict=True):
            if np.shape(array) != shape_of(value):
                raise UsageError(
                    f"input {value.name} of {self.model.name} has shape {shape_of(value)}, and got {np.shape(array)}",
                    "Images are preprocessed float32 NCHW arrays; `predict` takes a photo as it is.",
                )
        return [np.asarray(array, dtype_of(value), order="C") for value, array in zip(values, inputs, strict=True)]
