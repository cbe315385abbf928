"""Reads variables from a checkpoint. The graph's restore operators are studied for the keys, and never run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from netkiln.errors import ModelError
from netkiln.formats.tensorflow.exchange import Request
from netkiln.formats.tensorflow.worker.nodes import NodeDef, Nodes, operands, source_of
from netkiln.keywords import Keyword


def variable_reader(nodes: Nodes, request: Request, restore_op: str = "") -> Callable[[NodeDef], Any]:
    """A function from a variable's node to its value."""
    keys = _keys(nodes, restore_op.rpartition("/")[0] + "/")
    try:
        checkpoint = request.weights and tf.compat.v1.train.NewCheckpointReader(request.weights)
    except (tf.errors.OpError, RuntimeError, ValueError) as cause:
        raise ModelError(f"the checkpoint {request.weights} cannot be read", str(cause)[:300]) from cause

    def read(node: NodeDef) -> Any:
        key = keys.get(node.name, node.name)
        if not checkpoint:
            folder = "Keep the `variables` folder beside saved_model.pb."
            files = f"Put the checkpoint's .index and .data files beside it, or name them with {Keyword('weights')}."
            advice = folder if request.kind == "saved_model" else files
            raise ModelError(f"{request.path} has no weights for its variables, such as {node.name}", advice)
        if not checkpoint.has_tensor(key):
            raise ModelError(f"the checkpoint {request.weights} has no {key}", f"It does not go with {request.path}.")
        try:
            value = checkpoint.get_tensor(key)
        except (tf.errors.OpError, RuntimeError, IndexError) as cause:
            raise ModelError(f"the checkpoint {request.weights} is damaged at {key}", str(cause)[:300]) from cause
        declared = tf.TensorShape(node.attr["shape"].shape)
        if declared.rank and not declared.is_compatible_with(value.shape):
            raise ModelError(f"{key} has shape {value.shape} in {request.weights}, and {declared} in {request.path}")
        return value

    return read


def _keys(nodes: Nodes, saver_scope: str) -> dict[str, str]:
    """Each variable's key in the checkpoint. Of several savers, the one that wrote the file has the last word."""
    keys = {}
    assignments = [node for node in nodes.values() if node.op in ("Assign", "AssignVariableOp")]
    for node in sorted(assignments, key=lambda node: node.name.startswith(saver_scope)):
        (variable, _), (restore, index) = (source_of(nodes, port) for port in operands(node))
        if nodes[restore].op == "RestoreV2":
            names = nodes[source_of(nodes, operands(nodes[restore])[1])[0]]
            keys[variable] = names.attr["value"].tensor.string_val[index].decode()
    return keys
