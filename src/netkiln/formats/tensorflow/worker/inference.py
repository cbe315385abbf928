"""Sets a graph to inference: training switches go off, dropout goes, and batch norm finds its moving statistics."""

import re

import tensorflow as tf

from netkiln.formats.tensorflow.worker.nodes import (
    BATCH_NORMS,
    VARIABLES,
    NodeDef,
    Nodes,
    Port,
    make_constant,
    make_node,
    operands,
    reference_to,
    source_of,
)

_TRAINING = re.compile(r"train|learning_phase", re.IGNORECASE)
_INFERENCE = re.compile(r"(?<![a-z])(is)?(test|infer|eval|deploy|predict)", re.IGNORECASE)
# From the random numbers to the mask is at most: scale, shift, add the rate or compare with it, floor or cast.
_MASK_DEPTH = 4


def set_to_inference(nodes: Nodes) -> None:
    for node in list(nodes.values()):
        if _is_switch(node):
            last = node.name.rpartition("/")[2]
            means_inference = bool(_INFERENCE.search(last)) and not _TRAINING.search(last)
            dtype = tf.as_dtype(node.attr["dtype"].type)
            nodes[node.name] = make_constant(node.name, dtype.as_numpy_dtype(means_inference))
        elif undropped := _before_dropout(nodes, node):
            nodes[node.name] = make_node(node.name, "Identity", [reference_to(undropped)])
        elif node.op == "Sub":
            _connect_statistic(nodes, node)


def _is_switch(node: NodeDef) -> bool:
    if node.op not in {"Placeholder", "PlaceholderWithDefault", *VARIABLES} or node.attr["shape"].shape.dim:
        return False
    last, is_bool = node.name.rpartition("/")[2], node.attr["dtype"].type == tf.bool
    if node.op in VARIABLES:
        return is_bool and bool(_TRAINING.search(last))
    # A default is its author's word, unless the name says that it is about training.
    named = _TRAINING.search(last) or _INFERENCE.search(last)
    return "learning_phase" in last or (is_bool and (node.op == "Placeholder" or bool(named)))


def _before_dropout(nodes: Nodes, node: NodeDef) -> Port | None:
    """x, if the node is `x / keep * mask` or `where(mask, x / keep, 0)` for a random mask."""
    if node.op not in ("Mul", "SelectV2"):
        return None
    first, second = (nodes[name] for name, _ in operands(node)[:2])
    scaled, mask = (first, second) if node.op == "Mul" else (second, first)
    if scaled.op not in ("RealDiv", "Div", "Mul") or mask.op not in ("Floor", "Cast", "GreaterEqual"):
        return None
    layer = [mask]
    for _ in range(_MASK_DEPTH):
        layer = [nodes[name] for member in layer for name, _ in operands(member)]
        if any(member.op in ("RandomUniform", "StatelessRandomUniformV2") for member in layer):
            return operands(scaled)[0]
    return None


def _connect_statistic(nodes: Nodes, update: NodeDef) -> None:
    """`moving - batch` shows which variable a batch norm that is fixed in training mode keeps a statistic in."""
    (variable, _), (name, index) = (source_of(nodes, port) for port in operands(update))
    norm = nodes[name]
    if norm.op in BATCH_NORMS and index in (1, 2) and nodes[variable].op in VARIABLES:
        norm.input[2 + index] = variable
