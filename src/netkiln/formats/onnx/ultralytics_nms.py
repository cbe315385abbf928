"""Cuts off the NMS of an Ultralytics export that carries masks, keypoints or angles, which `lift_nms` cannot follow.

Its tail transposes the usual head, keeps the scores above one constant, and compares overlaps with another.
"""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from netkiln.formats.evidence.ultralytics import export_arguments, has_extras
from netkiln.model.graph import ancestors, input_of, name_of
from netkiln.passes.cut import cut_outputs

# Before it compares rotated boxes, the tail picks this many for each row of its output.
_TURNED_PER_ROW = 5


def cut_ultralytics_nms(graph: ir.Graph, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Cuts in place, and gives the fields of a Decoding that do the same. Empty where it is no such graph."""
    if not (export_arguments(metadata).get("nms") and has_extras(metadata)):
        return {}
    places = {"Greater": 1, "GreaterOrEqual": 1, "NonMaxSuppression": 3}
    found = ((node, _number(input_of(node, places[node.op_type]))) for node in graph if node.op_type in places)
    limits = [(node, number) for node, number in found if number is not None and 0 <= number <= 1]
    declared = graph.outputs[0].shape
    rows = declared[1] if declared is not None and len(declared) == 3 else None
    rows = rows if isinstance(rows, int) and 0 < rows < 2**24 else None
    if len(limits) != 2 or (head := _before_transpose(limits[0][0])) is None:
        return {}
    (_, score), (last, iou) = limits
    # Classes are kept apart by moving each one's boxes elsewhere.
    across_classes = not any(node.op_type == "ArgMax" for node in ancestors([last.inputs[0]]))
    most = _TURNED_PER_ROW * rows if rows and last.op_type != "NonMaxSuppression" else None
    cut_outputs(graph, [name_of(head), *map(name_of, graph.outputs[1:])])
    return {"score": score, "iou": iou, "max_boxes": rows, "across_classes": across_classes, "max_candidates": most}


def _number(value: ir.Value | None) -> float | None:
    while value is not None and (node := value.producer()) is not None and node.op_type in ("Unsqueeze", "Cast"):
        value = node.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(f"{tensor.numpy().item():.7g}")


def _before_transpose(node: ir.Node | None) -> ir.Value | None:
    while node is not None and node.inputs and (value := node.inputs[0]) is not None:
        if node.op_type == "Transpose":
            return value
        node = value.producer()
    return None
