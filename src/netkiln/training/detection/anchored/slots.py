"""A head's output as one row for each slot: an image, an anchor and a cell."""

from dataclasses import dataclass

import torch
from torch import Tensor

from netkiln.tasks.detect.decode import LARGEST_LOG_SIZE


@dataclass(frozen=True)
class Slots:
    images: int
    anchors: int
    rows: int
    columns: int

    @classmethod
    def of(cls, output: Tensor, anchors: int) -> "Slots":
        return cls(output.shape[0], anchors, output.shape[2], output.shape[3])

    def __len__(self) -> int:
        return self.images * self.anchors * self.rows * self.columns

    def table(self, output: Tensor) -> Tensor:
        """Slots x fields."""
        fields = output.reshape(self.images, self.anchors, -1, self.rows, self.columns)
        return fields.permute(0, 1, 3, 4, 2).reshape(len(self), -1)

    def output(self, table: Tensor) -> Tensor:
        """The inverse of `table`."""
        fields = table.reshape(self.images, self.anchors, self.rows, self.columns, -1)
        return fields.permute(0, 1, 4, 2, 3).reshape(self.images, -1, self.rows, self.columns)

    def places(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's (column, row), and its anchor's number."""
        index = torch.arange(len(self), device=like.device)
        cells = torch.stack([index % self.columns, index // self.columns % self.rows], 1)
        return cells.to(like.dtype), index // (self.rows * self.columns) % self.anchors

    def grid(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.columns, self.rows])

    def holding(self, image: Tensor, anchor: Tensor, centres: Tensor) -> Tensor:
        """The slots whose cells hold these centres, which are fractions of the image."""
        column = (centres[:, 0] * self.columns).long().clamp(0, self.columns - 1)
        row = (centres[:, 1] * self.rows).long().clamp(0, self.rows - 1)
        return ((image * self.anchors + anchor) * self.rows + row) * self.columns + column


def growth(log_sizes: Tensor) -> Tensor:
    return log_sizes.clamp(-LARGEST_LOG_SIZE, LARGEST_LOG_SIZE).exp()


def pick_among_equals(keys: Tensor, which: str) -> Tensor:
    """For each key, the position of its "first" or "last" occurrence. Darknet's loops let one of them win."""
    _, group = keys.unique(return_inverse=True)
    order = torch.arange(len(keys), device=keys.device)
    chosen = order.scatter_reduce(0, group, order, "amin" if which == "first" else "amax", include_self=False)
    return chosen[group]
