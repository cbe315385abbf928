"""The error of outputs that have no task, part by part.

One figure for a whole output would hide the loss of scores from 0 to 1 behind boxes in pixels. So an output is cut
where the graph joined it, and again where its fields differ in scale. Each part's error is set against how much the
part varies, so that a constant offset, which any network can give, counts for nothing.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, name_of, shape_of
from netkiln.ops import CARRIERS
from netkiln.tasks.agreement import Distance, variation_of
from netkiln.tasks.origins import holds_probabilities

# Fields differ in scale where, in order of size, one is this many times the one before.
_GAP = 16
# Where an image shows nothing, scores are all but zero. Their error is then set against one score of this size.
_FAINT_SCORE = 0.1
# A part that varies by less than this share of its values is constant, and is set against those values.
_CONSTANT = 1e-6


class RawOutputs:
    def __init__(self, outputs: Sequence[ir.Value]) -> None:
        self._pieces = [
            (index, _Piece(name_of(output), shape_of(output), source, places))
            for index, output in enumerate(outputs)
            for source, places in _joined(output, np.arange(math.prod(shape_of(output))))
            if places.size
        ]

    def add(self, actual: Sequence[Array], expected: Sequence[Array]) -> float:
        """Returns this sample's largest error, as a share of its values. The last outputs may be left out."""
        given = ((index, piece) for index, piece in self._pieces if index < len(actual))
        return max((piece.add(actual[index], expected[index]) for index, piece in given), default=0.0)

    def worst(self) -> tuple[Distance, str | None]:
        """The part that is furthest off, and its name."""
        parts = (part for _, piece in self._pieces for part in piece.parts())
        return max(parts, key=lambda part: part[0].value, default=(Distance(0, 0, 0), None))


def _joined(value: ir.Value, places: Array) -> Iterator[tuple[ir.Value, Array]]:
    """The tensors that were concatenated into `value`. `places` says where in the flat output each element ends up."""
    node, places = value.producer(), places.reshape(shape_of(value))
    sources = [source for source in node.inputs if source is not None] if node else []
    if node and node.op_type == "Concat":
        axis = attribute(node, "axis")
        ends = np.cumsum([shape_of(source)[axis] for source in sources])
        for source, share in zip(sources, np.split(places, ends[:-1], axis), strict=True):
            yield from _joined(source, share)
    elif node and node.op_type == "Transpose":
        yield from _joined(sources[0], places.transpose(np.argsort(attribute(node, "perm", range(places.ndim)[::-1]))))
    elif node and node.op_type in CARRIERS:
        yield from _joined(sources[0], places)
    else:
        yield value, places


class _Piece:
    """Running sums for each field of one tensor. Fields run along its shortest axis, as channels or coordinates do."""

    def __init__(self, output: str, shape: tuple[int, ...], source: ir.Value, places: Array) -> None:
        places = np.atleast_1d(places.squeeze())
        self._places = np.moveaxis(places, int(np.argmin(places.shape)), 0).reshape(min(places.shape), -1)
        self._output, self._shape, self._are_scores = output, shape, holds_probabilities(source)
        # The reference's sums are taken from its first sample's mean, so that an offset costs no precision.
        self._origin, self._sums, self._squares, self._noise, self._low, self._high = np.zeros((6, len(self._places)))
        self._errors: list[float] = []

    def add(self, actual: Array, expected: Array) -> float:
        ours, theirs = (array.take(self._places).astype(np.float64) for array in (actual, expected))
        if not self._errors:
            self._origin = theirs.mean(axis=1)
        centred, noise = theirs - self._origin[:, None], np.square(ours - theirs).sum(axis=1)
        self._sums += centred.sum(axis=1)
        self._squares += np.square(centred).sum(axis=1)
        self._noise += noise
        self._low, self._high = np.minimum(self._low, theirs.min(axis=1)), np.maximum(self._high, theirs.max(axis=1))
        self._errors.append(math.sqrt(noise.sum()))
        return _root_of_ratio(noise.sum(), np.square(theirs).sum())

    def parts(self) -> Iterator[tuple[Distance, str]]:
        images = len(self._errors)
        count = images * self._places.shape[1]
        if not count:
            return
        varying = (self._squares - self._sums**2 / count) * count / max(count - 1, 1)
        energy = self._squares + 2 * self._origin * self._sums + count * self._origin**2
        for fields in self._of_one_scale():
            signal, whole = varying[fields].sum(), energy[fields].sum()
            signal = signal if signal > _CONSTANT**2 * whole else whole
            if self._are_scores and self._places.shape[1] > 1:
                signal = max(signal, images * _FAINT_SCORE**2)
            distance = _root_of_ratio(self._noise[fields].sum(), signal or varying.sum())
            yield Distance(distance, variation_of(self._errors), images), self._name(fields)

    def _of_one_scale(self) -> list[Array]:
        # Whatever lies from 0 to 1 may be a score, and a class that these images lack is no part of its own.
        scales = np.where((self._low >= 0) & (self._high <= 1), 1, np.maximum(self._high, -self._low))
        order = np.argsort(scales)
        return np.split(order, 1 + np.flatnonzero(scales[order][1:] > _GAP * scales[order][:-1]))

    def _name(self, fields: Array) -> str:
        """Such as output0[:, 4:84, :]."""
        places = self._places[fields]
        if places.size == math.prod(self._shape):
            return self._output
        spans = zip(np.unravel_index(places, self._shape), self._shape, strict=True)
        cuts = (":" if np.ptp(at) + 1 == length else f"{at.min()}:{at.max() + 1}" for at, length in spans)
        return f"{self._output}[{', '.join(cuts)}]"


def _root_of_ratio(noise: float, signal: float) -> float:
    return 0.0 if noise == 0 else math.sqrt(noise / signal) if signal > 0 else math.inf
