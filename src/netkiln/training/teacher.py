"""Distillation: a frozen network that sees each batch too, and whose answers the student learns to give."""

import hashlib
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from netkiln.data.levels import in_sensor_units
from netkiln.engines.torch import TorchNetwork
from netkiln.errors import ModelError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array, constant_of
from netkiln.passes.cut import cut
from netkiln.passes.integer import is_quantized
from netkiln.passes.scales import fold_scales
from netkiln.passes.seed import SEEDED
from netkiln.passes.size import size_text
from netkiln.tasks import task_of, task_type
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.matching import by_name
from netkiln.text import counted, some
from netkiln.training.objective import Objective, Size
from netkiln.training.sizes import runs_at
from netkiln.training.start import require_finite

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Each order's channels as sums of red, green and blue. Grey has OpenCV's weights.
_FROM_RGB = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": np.array([[0.299, 0.587, 0.114]])}
# Nearly every network runs at multiples of this.
_STRIDE = 32
_SAVE_IT = "The command's options are the student's. Save the teacher by `netkiln convert` with {}, and give that file."


class Teacher:
    """Raises a NetkilnError where `model` cannot teach the Objective's Model."""

    def __init__(self, model: Model, objective: Objective) -> None:
        require_able(model, objective.model)
        self.name, self._student_size = model.name, objective.input_size
        folded = model.copy()
        fold_scales(folded.graph)
        classes = _class_places(model, objective)
        self.imitation = objective.imitation(folded, classes)
        # The part that is run.
        self.model = cut(folded, outputs=self.imitation.outputs)
        self._network = TorchNetwork(self.model).eval().requires_grad_(False)
        self._conversion = _conversion(objective.preprocessing, model)
        # Eight bits of mantissa cannot tell an INT8 Model's steps apart.
        self._halves = None if is_quantized(model) else _HALVES.get(objective.recipe.precision)
        self._sizes: dict[Size, Size] = {}
        for size in (objective.size_at(0), objective.largest_size):
            self.size_for(size)
        self.notices = []
        if (seen := self.size_for(size := objective.size_at(0))) != size:
            self.notices.append(f"The teacher sees each example at {size_text(seen)}.")
        if unused := len(task_of(model).labels) - len(classes):
            self.notices.append(f"The teacher has {counted(unused, 'class', 'classes')} that will not be learned.")
        if objective.preprocessing.channels == "gray" != preprocessing_of(model).channels:
            self.notices.append(f"The teacher takes colour, and is shown the grey images of {objective.model.name}.")

    def to(self, device: torch.device) -> Self:
        # Apple's GPU is left its own layout, as the student's weights are.
        layout = torch.preserve_format if device.type == "mps" else torch.channels_last
        for tensor in self._network.to(device).parameters():
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=layout)
        self._conversion = [tensor.to(device) for tensor in self._conversion]
        return self

    def size_for(self, size: Size) -> Size:
        """What examples of this size are resized to, so that the teacher sees things as large as when it runs."""
        if size not in self._sizes:
            sizes = [size]
            if self.imitation.takes_any_size:
                width, height = np.array(size) * image_size_of(self.model) / self._student_size
                scaled = [(max(round(width / n), 1) * n, max(round(height / n), 1) * n) for n in (1, _STRIDE)]
                sizes = [*scaled, size]
            if (found := next((one for one in sizes if runs_at(self.model, one)), None)) is None:
                whole = self._student_size if self.imitation.takes_any_size else image_size_of(self.model)
                raise UsageError(
                    f"the teacher {self.name} cannot run at {size_text(sizes[0])}, as these examples need",
                    f"Train on examples of one size that it takes, with {Keyword('augment.crop', whole)}.",
                )
            self._sizes[size] = found
        return self._sizes[size]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """The Imitation's outputs in float32, for images that were preprocessed for the student."""
        size = images.shape[3], images.shape[2]
        with torch.no_grad():
            if self._conversion:
                matrix, shift = self._conversion
                # Not as a convolution, which a GPU would round to 10 bits.
                images = sum((images[:, [at]] * column for at, column in enumerate(matrix)), shift)
            if (seen := self.size_for(size)) != size:
                shrinks = seen[0] < size[0] or seen[1] < size[1]
                images = functional.interpolate(images, seen[::-1], mode="bilinear", antialias=shrinks)
            with torch.autocast(images.device.type, self._halves, enabled=self._halves is not None):
                outputs = self._network(images.contiguous(memory_format=torch.channels_last))
        return [output.float() for output in outputs]


def batch_loss(
    objective: Objective,
    teacher: Teacher | None,
    outputs: Sequence[Tensor],
    images: Tensor,
    targets: Sequence[Tensor],
    *,
    hard: bool = False,
) -> Tensor:
    """The whole loss of the student's `outputs` for these images, as a mean over them.

    With `hard` it imitates the teacher's decisions and not its scores. That has a gradient even where the student is
    the teacher, and so can tell which weights matter.
    """
    outputs, size = [output.float() for output in outputs], (images.shape[3], images.shape[2])
    weight, labelled = objective.recipe.distill.weight, objective.data.labelled
    if teacher is None or (labelled and not weight):
        return objective.loss(outputs, targets, size)
    imitation = teacher.imitation.loss(outputs, teacher(images), size, hard=hard)
    if not labelled:
        return imitation
    # A mean and not a sum, for SGD's rate is made for gradients of one loss.
    return (objective.loss(outputs, targets, size) + weight * imitation) / (1 + weight)


def require_able(teacher: Model, student: Model) -> None:
    """What can be told before any data is read. A student whose task is still open may take any."""
    if teacher.missing or SEEDED in teacher.graph.metadata_props:
        raise ModelError(f"the teacher {teacher.name} lacks trained weights", _SAVE_IT.format(Keyword("weights")))
    if teacher.card.preprocessing is None:
        raise UsageError(
            f"the teacher {teacher.name} does not say how its pixels are scaled", _SAVE_IT.format(Keyword("preprocess"))
        )
    theirs, own = task_type(teacher), task_type(student)
    if not theirs.decodes:
        raise UsageError(f"the teacher {teacher.name} does not say what its task is", _SAVE_IT.format(Keyword("task")))
    require_finite(teacher, f"the teacher {teacher.name}")
    if own.decodes and theirs is not own:
        raise UsageError(f"the teacher {teacher.name} is {theirs.noun}, and {student.name} is {own.noun}")


def fingerprint(teacher: Model) -> str:
    """Tells whether a resumed run has the same teacher, wherever its file is now."""
    digest = hashlib.sha256(repr((teacher.size, teacher.card.labels)).encode())
    digest.update(preprocessing_of(teacher).model_dump_json(exclude_defaults=True).encode())
    for value in teacher.graph.initializers.values():
        digest.update(np.asarray(constant_of(value)).tobytes())
    return digest.hexdigest()[:16]


def _class_places(teacher: Model, objective: Objective) -> list[int]:
    """For each of the student's classes, the teacher's of that name. Classes without names go by their order."""
    theirs, own = task_of(teacher).labels, objective.model.card.labels
    places: list[int] = by_name(own, theirs).tolist()
    lacking = [name for name, place in zip(own, places, strict=True) if place < 0 or places.count(place) > 1]
    if not lacking:
        return places
    if len(theirs) == len(own) and any(all(map(str.isdigit, names)) for names in (theirs, own)):
        return list(range(len(own)))
    raise UsageError(
        f"the teacher {teacher.name} lacks these classes of {objective.data.train.path}: {some(lacking)}",
        f"It has {len(theirs):,}: {some(theirs)}. Classes are matched by name.",
        "Train the teacher on this data first. If only the names differ, `netkiln convert` can give it other labels.",
    )


def _conversion(own: Preprocessing, teacher: Model) -> list[Tensor]:
    """What each of the student's channels adds to the teacher's, and their shift. Empty where both take the same."""
    theirs = preprocessing_of(teacher)
    if in_sensor_units(own) != in_sensor_units(theirs) or (own.channels == "rgba") != (theirs.channels == "rgba"):
        kinds = (f"{one.channels} {'as stored' if in_sensor_units(one) else 'from 0 to 255'}" for one in (theirs, own))
        raise UsageError(f"the teacher {teacher.name} takes {next(kinds)}, and the student {next(kinds)}")
    if own.channels == theirs.channels:
        mixing = np.eye(own.channel_count)
    else:
        mixing = _FROM_RGB[theirs.channels] @ (np.ones((3, 1)) if own.channels == "gray" else _FROM_RGB[own.channels].T)
    if isinstance(own.white_level, float) and isinstance(theirs.white_level, float):
        mixing = mixing * own.white_level / theirs.white_level
    (own_mean, own_std), (mean, std) = _scaling(own), _scaling(theirs)
    matrix, shift = mixing * own_std / std[:, None], (mixing @ own_mean - mean) / std
    if np.array_equal(matrix, np.eye(own.channel_count)) and not shift.any():
        return []
    return [torch.from_numpy(array[..., None, None].astype(np.float32)) for array in (matrix.T, shift)]


def _scaling(preprocessing: Preprocessing) -> list[Array]:
    return [np.broadcast_to(values, preprocessing.channel_count) for values in (preprocessing.mean, preprocessing.std)]
