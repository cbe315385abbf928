"""Which of an output's values are black and white, and which of its channels is red."""

from dataclasses import dataclass

import cv2
import numpy as np
import onnx_ir as ir

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.card import ImageOutput
from netkiln.model.graph import Array, computed_inputs, constant_of, dtype_of, shape_of
from netkiln.ops import ARITHMETIC
from netkiln.passes.integer.epilogues import linear_step
from netkiln.tasks.class_scores import sigmoid
from netkiln.tasks.origins import origins

Range = tuple[float, float]
_FUNCTIONS: dict[str, Range] = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
# A bare tanh is not among them: ESPCN ends in one, and uses its upper half alone.
_USUAL: tuple[Range, ...] = ((0, 1), (0, 255))
_SLACK = 0.01


@dataclass(frozen=True)
class Levels:
    """A grey level is value * gain + offset, by the network's channel. With `logits`, a sigmoid comes first."""

    gains: tuple[float, ...]
    offsets: tuple[float, ...]
    bgr: bool
    logits: bool

    def apply(self, maps: Array) -> Array:
        values = maps.astype(np.float32, copy=False)
        levels = (sigmoid(values) if self.logits else values) * np.array(self.gains, np.float32).reshape(-1, 1, 1)
        levels += np.array(self.offsets, np.float32).reshape(-1, 1, 1)
        return np.asarray(levels.clip(0, 255, out=levels)[:: -1 if self.bgr else 1])

    @property
    def range(self) -> Range:
        """The least value that is black and the most that is white, in any channel."""
        pairs = list(zip(self.gains, self.offsets, strict=True))
        ends = [(level - offset) / gain for gain, offset in pairs for level in (0, 255)]
        return min(ends), max(ends)


def as_bytes(planes: Array) -> Array:
    """From grey levels: height x width for one plane, and height x width x 3 for three."""
    return np.asarray(cv2.merge([cv2.convertScaleAbs(plane) for plane in planes]))


def levels_of(model: Model, channels: int) -> Levels | None:
    """By the Card, or else as the inverse of the preprocessing. None while that is not known."""
    stated, given = model.card.image or ImageOutput(), model.card.preprocessing
    takes, logits = shape_of(model.graph.inputs[0])[1], model.card.scores == "logits"
    if channels == 3 and takes == 1 and not stated.channels:
        raise _unknown(model, "whether red or blue comes first", "`image: {channels: rgb}`, or bgr")
    if not (bounds := (0, 1) if logits else stated.range) and channels != takes:
        raise _unknown_range(model)
    if given is None and not (bounds and (stated.channels or channels == 1)):
        return None
    is_input_bgr = given is not None and given.channels == "bgr"
    bgr = channels == 3 and (stated.channels == "bgr" if stated.channels else is_input_bgr)
    if bounds:
        gain = 255 / (bounds[1] - bounds[0])
        return Levels((gain,) * channels, (-bounds[0] * gain,) * channels, bgr, logits)
    assert given is not None
    # Each colour keeps its own figures.
    std, mean = (np.resize(values, channels)[:: 1 if bgr == is_input_bgr else -1] for values in (given.std, given.mean))
    levels = Levels(tuple(std.tolist()), tuple(mean.tolist()), bgr, logits)
    if possible := _bounds(model.graph.outputs[0]):
        black, white = levels.range
        if max(possible[0] - black, white - possible[1]) > _SLACK * (white - black):
            raise _unknown_range(model)
    return levels


def evident_range(output: ir.Value) -> Range | None:
    bounds = _bounds(output)
    return next((usual for usual in _USUAL if bounds and np.allclose(bounds, usual, atol=_SLACK * usual[1])), None)


def _bounds(value: ir.Value) -> Range | None:
    """Those that the last layers keep a value within."""
    found = {_bounds_after(node) for node in origins(value)}
    return (found.pop() if len(found) == 1 else None) or ((0, 255) if dtype_of(value) == np.uint8 else None)


def _bounds_after(node: ir.Node) -> Range | None:
    if node.op_type == "Clip":
        limits = [limit.item() for limit in map(constant_of, node.inputs[1:]) if limit is not None]
        return (limits[0], limits[1]) if len(limits) == 2 else None
    if node.op_type == "Round":
        return _bounds(computed_inputs(node)[0])
    step = linear_step(node) if node.op_type in ARITHMETIC else None
    if step and step[1].size == step[2].size == 1 and (inner := _bounds(step[0])):
        low, high = sorted(end * step[1].item() + step[2].item() for end in inner)
        return low, high
    return _FUNCTIONS.get(node.op_type)


def _unknown_range(model: Model) -> UsageError:
    choices = "those two, as in `image: {range: [0, 1]}`, or with `scores: logits` if it needs a sigmoid"
    return _unknown(model, "which of its output's values are black and white", choices)


def _unknown(model: Model, what: str, choices: str) -> UsageError:
    return UsageError(
        f"{model.name} does not say {what}, and a wrong guess would go unnoticed",
        f"Give {Keyword('card')} a file with {choices}.",
    )
