"""What a graph's last layers, and the number of its labels, say about its task. Shapes alone say nothing."""

import math

import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.card import Origin, Task
from netkiln.model.graph import attribute, shape_of
from netkiln.ops import SOFTMAXES
from netkiln.tasks.layouts import map_readings
from netkiln.tasks.origins import origins

# With and without TensorFlow's background class.
_IMAGENET_SCORES = (1000, 1001)


def read_task(model: Model, labels: int) -> tuple[Task, Origin] | None:
    """Outputs after the first must have its shape, as those of auxiliary heads do."""
    output, *others = model.graph.outputs
    shape, choices = shape_of(output), _choices(output)
    if any(shape_of(other) != shape for other in others):
        return None
    if math.prod(shape) == (scores := max(shape, default=1)):
        if scores > 1 and (scores in choices or scores in _IMAGENET_SCORES):
            return "classify", "graph"
        return ("classify", "labels") if _names_all(labels, scores) else None
    if model.size is None:
        return None
    # A table with a row for each candidate or character is no map.
    readings = [maps for maps, *sides, _ in map_readings(shape, model.size) if len(shape) > 2 and min(sides) > 1]
    if any(node.op_type == "ArgMax" for node in origins(output)):
        return ("segment", "graph") if 1 in readings else None
    if any(maps > 1 and maps in choices for maps in readings):
        return "segment", "graph"
    return ("segment", "labels") if any(_names_all(labels, maps) for maps in readings) else None


def _names_all(labels: int, scores: int) -> bool:
    """A lone score stands for two classes."""
    return labels == scores or (scores, labels) == (1, 2)


def _choices(output: ir.Value) -> set[int]:
    """Among how many values a softmax at the end chooses, if there is one."""
    found = set()
    for node in origins(output):
        if node.op_type in SOFTMAXES:
            found.add(shape_of(node.inputs[0])[attribute(node, "axis", -1)])
        elif node.op_type == "Exp":
            found |= _choices(node.inputs[0]) if node.inputs[0] else set()
        elif node.op_type == "Div" and [origin.op_type for origin in origins(node.inputs[0])] == ["Exp"]:
            # Spelled out, as Keras exports it.
            for total in origins(node.inputs[1]):
                if total.op_type == "ReduceSum":
                    found.add(math.prod(shape_of(total.inputs[0])) // math.prod(shape_of(total.outputs[0])))
    return found
