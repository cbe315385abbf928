"""What a task gives the training loop. Scoring is not among it: that is `evaluate`'s own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from netkiln.data.datasets import Truth
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.model.recipe import Recipe
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.training.data import TrainingData

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Draw:
    """What one example is made from. All chance must come from `rng`, so that a resumed run sees the same examples."""

    rng: np.random.Generator
    # The example's own RGB photo and labels, and those of one more, chosen at random. The arrays are shared: read only.
    read: Callable[[], tuple[Array, Truth]]
    another: Callable[[], tuple[Array, Truth]]
    # The share of the run that is done by its step.
    done: float = 0.0


@dataclass(frozen=True)
class RecipeFacts:
    """What a default Recipe may depend on."""

    model: Model
    data: TrainingData
    # The layers that start from trained weights. Empty when training from scratch.
    trained: tuple[str, ...]
    # Those that start afresh.
    new: tuple[str, ...]
    on_gpu: bool


class Imitation(ABC):
    """How far a student's outputs are from one teacher's."""

    # Whether the teacher may see an example at another size than the student does.
    takes_any_size: ClassVar[bool] = False
    # The teacher's tensors that `loss` takes.
    outputs: tuple[str, ...]

    @abstractmethod
    def loss(
        self, outputs: Sequence[torch.Tensor], taught: Sequence[torch.Tensor], size: Size, *, hard: bool
    ) -> torch.Tensor:
        """The mean over the images, which is 0 where both agree. With `hard`, the teacher's decisions are the aim."""


class Objective(ABC):
    def __init__(self, model: Model, data: TrainingData, recipe: Recipe) -> None:
        self.model, self.data, self.recipe = model, data, recipe
        self.preprocessing = preprocessing_of(model)
        self.input_size = image_size_of(model)
        # The tensors that `loss` takes.
        self.outputs: tuple[str, ...] = tuple(model.output_shapes)
        # The share of the run that is done. The loop sets it before each step.
        self.done = 0.0
        # Shown to the user before step one.
        self.notices: list[str] = []

    @classmethod
    def suits(cls, model: Model) -> bool:
        """Where a task has several Objectives, the first that suits a Model trains it."""
        return True

    @classmethod
    @abstractmethod
    def fit_model(cls, model: Model, data: TrainingData) -> tuple[Model, list[str]]:
        """The Model with the data's classes in the data's order, and notices. New layers are marked as missing."""

    @classmethod
    @abstractmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe: ...

    def size_at(self, step: int) -> Size:
        """Of that step's examples."""
        return self.recipe.augment.crop or self.input_size

    @property
    def largest_size(self) -> Size:
        """What memory is estimated for."""
        return self.size_at(0)

    @abstractmethod
    def example(self, draw: Draw, size: Size) -> tuple[Array, Any]:
        """A preprocessed float32 CHW image and its target. Runs in the loader's threads."""

    def collate(self, targets: Sequence[Any]) -> tuple[Array, ...]:
        """Arrays whose first axis is the batch."""
        return (np.stack(targets),)

    @abstractmethod
    def loss(self, outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], size: Size) -> torch.Tensor:
        """The mean over the images. `outputs` are float32."""

    @abstractmethod
    def imitation(self, teacher: Model, classes: Sequence[int]) -> Imitation:
        """`classes` are the places of the Model's among the teacher's. Raises where it cannot learn from that one."""
