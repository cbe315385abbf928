"""What a Model's outputs mean, worked out once for the decoders in Python, ONNX and C."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from netkiln.errors import NetkilnError, UnsupportedError, UsageError
from netkiln.model import Decoding, Model
from netkiln.model.graph import attribute, dtype_of, shape_of
from netkiln.ops import INDEXING
from netkiln.tasks.conventions import image_size_of, task_of
from netkiln.tasks.grids import Grid, grids_of
from netkiln.tasks.origins import comes_from, holds_probabilities, origins


@dataclass(frozen=True)
class ClassLayout:
    """The first output holds `scores` numbers: one for each class, or one for the second of two classes."""

    labels: tuple[str, ...]
    scores: int
    # None: the graph does not show which they are, so they count as logits unless they sum to 1.
    logits: bool | None


@dataclass(frozen=True)
class MaskLayout:
    """The first output holds a map for each class, one map for the second of two, or with `indices` class numbers."""

    labels: tuple[str, ...]
    maps: int
    height: int
    width: int
    channels_last: bool
    indices: bool
    logits: bool


@dataclass(frozen=True)
class BoxLayout:
    labels: tuple[str, ...]
    decoding: Decoding
    # Empty where the graph decodes for itself.
    grids: tuple[Grid, ...]

    @property
    def ultralytics(self) -> bool:
        """Ultralytics gives a box its best class alone and clips it to the photo; the others do neither."""
        return self.decoding.layout in ("yolov5", "yolov8")


Layout = ClassLayout | MaskLayout | BoxLayout

# A map's width and height are the input's, divided by strides that differ by no more than rounding and borders explain.
_LARGEST_STRIDE_RATIO = 1.25
# The classes of an index map whose graph and Card do not count them: all that a byte holds beside "unseen".
_UNCOUNTED_CLASSES = 255
_known: WeakKeyDictionary[Model, Layout] = WeakKeyDictionary()


def layout_of(model: Model) -> Layout:
    """Raises a NetkilnError that says why, where the outputs cannot be decoded."""
    if model not in _known:
        _known[model] = _find_layout(model)
    return _known[model]


def no_task(model: Model) -> NetkilnError:
    """The error for asking a Model whose outputs are raw for classes, a mask or boxes."""
    if model.card.undecodable:
        return UnsupportedError(
            f"{model.name} is {model.card.undecodable}, which netkiln does not decode",
            "It can still be built, checked and timed, and its raw outputs used.",
        )
    return UsageError(
        f"{model.name} does not say what its task is, so its outputs are raw",
        "Add --task classify, segment or detect, or --labels with a name for each class.",
    )


def label_counts(model: Model) -> set[int]:
    """The numbers of labels that would name each class of the Model's boxes, scores or maps."""
    if model.card.decoding:
        return {model.card.decoding.classes}
    output = model.graph.outputs[0]
    shape = shape_of(output)
    if math.prod(shape) == max(shape, default=1):
        counts = {math.prod(shape)}
    elif _holds_indices(output):
        counts = {_index_count(model, output)}
    else:
        counts = {maps for maps, *_ in map_readings(shape, model.size)} if model.size else set()
    # A lone score stands for two classes, and TensorFlow's ImageNet classifiers start with a background.
    return counts | {other for count, other in ((1, 2), (1001, 1000)) if count in counts}


def _find_layout(model: Model) -> Layout:
    task, decoding = task_of(model), model.card.decoding
    if task is None or (model.card.undecodable and not decoding):
        raise no_task(model)
    if task == "detect":
        if decoding is None:
            raise _not_boxes(model)
        grids = () if decoding.layout == "decoded" else grids_of(model, decoding, image_size_of(model))
        return BoxLayout(_labels(model, decoding.classes), decoding, grids)
    output, *others = model.graph.outputs
    layout = _class_layout(model, output) if task == "classify" else _mask_layout(model, output)
    # Auxiliary heads give the main one's answer again. Where outputs differ, only labels can say which is meant.
    if not model.card.labels and any(shape_of(other) != shape_of(output) for other in others):
        raise UsageError(
            f"{model.name} has several outputs ({', '.join(model.output_shapes)}), and does not say which to decode",
            f"Choose one, as in --outputs {output.name}.",
        )
    return layout


def _not_boxes(model: Model) -> UnsupportedError:
    shapes = ", ".join("x".join(map(str, shape)) for shape in model.output_shapes.values())
    labels = f" with {len(model.card.labels)} labels" if model.card.labels else ""
    return UnsupportedError(
        f"the outputs of {model.name} ({shapes}){labels} are not recognisable as plain boxes",
        "netkiln decodes Darknet, YOLOX, YOLOv5 and YOLOv8 heads, without masks, keypoints or angles.",
        "If it is one of these, give its `decoding` in a Card (--card). --task raw gives its outputs as they are.",
    )


def _class_layout(model: Model, output: ir.Value) -> ClassLayout:
    shape = shape_of(output)
    count = math.prod(shape)
    if count != max(shape, default=1) or _holds_indices(output):
        raise _misfit(model, output, "a score for each class")
    logits = _holds_logits(model, output) and (None if model.card.scores is None and count > 1 else True)
    return ClassLayout(_labels(model, count, negative="other"), count, logits)


def map_readings(shape: tuple[int, ...], size: tuple[int, int]) -> list[tuple[int, int, int, bool]]:
    """Each way to read an output as maps of the input: how many, their rows and columns, and if channels are last."""
    width, height = size
    readings: list[tuple[int, int, int, bool]]
    match shape:
        case (1, first, second, third):
            readings = [(first, second, third, False), (third, first, second, True)]
        case (1, pixels, maps) if pixels == width * height:
            readings = [(maps, height, width, True)]
        case (1, maps, pixels) if pixels == width * height:
            readings = [(maps, height, width, False)]
        case (1, rows, columns) | (rows, columns):
            readings = [(1, rows, columns, False)]
        case _:
            readings = []
    limit = math.log(_LARGEST_STRIDE_RATIO)
    return [reading for reading in readings if abs(math.log(reading[1] * width / (reading[2] * height))) <= limit]


def _mask_layout(model: Model, output: ir.Value) -> MaskLayout:
    width, height = size = image_size_of(model)
    indices = _holds_indices(output)
    readings = [reading for reading in map_readings(shape_of(output), size) if reading[0] == 1 or not indices]
    if not readings:
        raise _misfit(model, output, f"a mask for an input of {width}x{height}")
    maps, rows, columns, channels_last = max(
        readings, key=lambda reading: (reading[0] == len(model.card.labels), reading[1] * reading[2])
    )
    labels = _labels(model, _index_count(model, output) if indices else maps, negative="background")
    return MaskLayout(labels, maps, rows, columns, channels_last, indices, _holds_logits(model, output))


def _holds_indices(output: ir.Value) -> bool:
    return not np.issubdtype(dtype_of(output), np.floating) or comes_from(output, *INDEXING)


def _holds_logits(model: Model, output: ir.Value) -> bool:
    return model.card.scores == "logits" if model.card.scores else not holds_probabilities(output)


def _index_count(model: Model, output: ir.Value) -> int:
    for node in origins(output):
        if node.op_type == "ArgMax":
            return shape_of(node.inputs[0])[int(attribute(node, "axis", 0))]
    return len(model.card.labels) or _UNCOUNTED_CLASSES


def _labels(model: Model, count: int, negative: str | None = None) -> tuple[str, ...]:
    """A name for each class. With `negative`, a lone score stands for two classes, the first of that name."""
    labels = model.card.labels
    if negative and count == 1:
        count = 2
    if negative and count == 2 and len(labels) == 1:
        return (negative, *labels)
    if labels and len(labels) != count:
        hint = " If its first class is a background, add a line for that." if count == len(labels) + 1 else ""
        raise UsageError(
            f"{model.name} has {count} classes and {len(labels)} labels",
            f"Give --labels with a name for each class, in the order of its outputs.{hint}",
        )
    return labels or tuple(map(str, range(count)))


def _misfit(model: Model, output: ir.Value, wanted: str) -> UsageError:
    shape = "x".join(map(str, shape_of(output)))
    return UsageError(
        f"output {output.name} of {model.name} is {dtype_of(output)} {shape}, which is not {wanted}",
        "Check --task, or choose another output with --outputs.",
    )
