"""What a detector's last layers say of each cell, as tensors that a loss can be taken of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from netkiln.model.graph import Array
from netkiln.tasks.detect.decode import LARGEST_LOG_SIZE


@dataclass(frozen=True)
class Coding:
    """How a box is measured from its cell, in strides."""

    # distances: to the left, top, right and bottom edges, each perhaps as bins. center: an offset, then log sizes.
    kind: Literal["distances", "center"]
    # Where in the cell it is measured from: 0.5 is the centre.
    offset: float


@dataclass(frozen=True)
class Channels:
    """Some channels of one of the heads' tensors."""

    tensor: int
    picked: slice


@dataclass(frozen=True)
class Level:
    stride: int
    box: Channels
    classes: Channels
    objectness: Channels | None


@dataclass(frozen=True)
class Cells:
    """The cells of all levels, one after another. `raw`, `classes` and `objectness` are images x cells x fields."""

    coding: Coding
    # In input pixels: cells x 2, and cells x 1.
    centres: Tensor
    strides: Tensor
    raw: Tensor
    # Logits.
    classes: Tensor
    objectness: Tensor | None

    @property
    def bins(self) -> int:
        return int(self.raw.shape[-1]) // 4

    def corners(self, image: Tensor, cell: Tensor) -> Tensor:
        """The boxes of these cells, in input pixels."""
        raw = self.raw[image, cell]
        if self.bins > 1:
            raw = raw.unflatten(1, (4, -1)).softmax(2) @ torch.arange(self.bins).to(raw)
        if self.coding.kind == "center":
            halves = raw[:, 2:].clamp(max=LARGEST_LOG_SIZE).exp() / 2
            raw = torch.cat([halves - raw[:, :2], halves + raw[:, :2]], 1)
        return self._origins(cell) + raw * self._outwards(cell)

    def distances(self, corners: Tensor, cell: Tensor) -> Tensor:
        """From these cells to the edges of their boxes, in strides."""
        return (corners - self._origins(cell)) / self._outwards(cell)

    def scores(self, image: Tensor, cell: Tensor, label: Tensor) -> Tensor:
        scores = self.classes[image, cell, label].sigmoid()
        return scores if self.objectness is None else scores * self.objectness[image, cell, 0].sigmoid()

    def _origins(self, cell: Tensor) -> Tensor:
        return (self.centres[cell] + (self.coding.offset - 0.5) * self.strides[cell]).repeat(1, 2)

    def _outwards(self, cell: Tensor) -> Tensor:
        return self.strides[cell] * self.strides.new_tensor([-1, -1, 1, 1])


@dataclass(frozen=True)
class Heads:
    """The maps that a detector's last convolutions give, before any sigmoid or decoding."""

    tensors: tuple[str, ...]
    levels: tuple[Level, ...]
    coding: Coding
    # An INT8 Model may store each channel at a scale of its own. These factors, by tensor, give the true values.
    gains: Mapping[int, Array] = field(default_factory=dict)

    def read(self, maps: Sequence[Tensor]) -> Cells:
        maps = [x * x.new_tensor(self.gains[index]) if index in self.gains else x for index, x in enumerate(maps)]

        def joined(parts: Sequence[Channels]) -> Tensor:
            return torch.cat([maps[part.tensor][:, part.picked].flatten(2).mT for part in parts], 1)

        centres, strides = [], []
        for level in self.levels:
            like = maps[level.box.tensor]
            places = torch.cartesian_prod(*map(torch.arange, like.shape[2:])).flip(1).to(like)
            centres.append((places + 0.5) * level.stride)
            strides.append(like.new_full((len(places), 1), level.stride))
        objectness = [level.objectness for level in self.levels if level.objectness]
        return Cells(
            self.coding,
            torch.cat(centres),
            torch.cat(strides),
            joined([level.box for level in self.levels]),
            joined([level.classes for level in self.levels]),
            joined(objectness) if objectness else None,
        )
