"""Finds where a graph's inference starts and ends."""

import difflib
import re
from collections.abc import Collection

from tensorflow.python.framework import op_def_registry

from netkiln.errors import UnknownNameError, UsageError
from netkiln.formats.tensorflow.worker.nodes import (
    BATCH_NORMS,
    LAYERS,
    NodeDef,
    Nodes,
    Port,
    operands,
    reach,
    readers_of,
    reference_to,
)
from netkiln.keywords import Keyword
from netkiln.text import some

_BACKWARD = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_SCORES = {"Softmax", "Sigmoid", "Tanh", "LogSoftmax"}
# What can lie between the last weights and the answer.
_HEAD = {
    *("BiasAdd", "Add", "AddV2", "Identity", "Switch", "Merge", "Relu", "Relu6", "LeakyRelu", "Elu", "AvgPool"),
    *("ResizeBilinear", "ResizeNearestNeighbor", "DepthToSpace", "BatchToSpaceND", "Squeeze", "ConcatV2", *BATCH_NORMS),
}


def require_known(name: str, known: Collection[str], option: str, origin: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=5)
        advice = f"Similar names: {', '.join(close)}" if close else f"Its last ones are {some(list(known)[-5:])}."
        raise UnknownNameError(f"{Keyword(option, name)}: {origin} has no layer or tensor of that name", advice)


def find_port(nodes: Nodes, name: str, option: str, origin: str) -> Port:
    match = re.fullmatch(r"(.*):(\d+)", name)
    port = (match[1], int(match[2])) if match else (name, 0)
    if port[0] not in nodes:
        computed = [key for key, node in nodes.items() if node.op != "Const" and not _BACKWARD.search(key)]
        require_known(port[0], computed, option, origin)
    return port


def data_operand(layer: NodeDef) -> Port:
    return operands(layer)[2 if layer.op == "Conv2DBackpropInput" else 0]


def find_outputs(nodes: Nodes, starts: Collection[str], origin: str) -> tuple[list[str], bool]:
    """The outputs, and whether they were picked from a training graph. `starts` are the nodes asked for as inputs."""

    def sources(name: str) -> list[str]:
        return [source for source, _ in operands(nodes[name])]

    forward = {name: node for name, node in nodes.items() if not _BACKWARD.search(name)}
    readers = readers_of(forward, _carries_data)
    layers = [name for name, node in forward.items() if node.op in LAYERS]
    placeholders = {name for name, node in forward.items() if node.op == "Placeholder"}
    labels = placeholders - reach(layers, sources) if layers else set()
    after_labels = reach(labels, readers.__getitem__)
    computed = reach(layers or starts or placeholders, readers.__getitem__) - after_labels

    read = {reference.lstrip("^").partition(":")[0] for node in nodes.values() for reference in node.input}
    loose = [name for name in forward if name in computed and name not in read and _is_answer(nodes[name])]
    labelled = any(name in computed for user in after_labels for name in sources(user))
    if loose and len(forward) == len(nodes) and not labelled:
        return loose, False

    deeper = reach([name for layer in computed.intersection(layers) for name in sources(layer)], sources)
    last = [name for name in layers if name in computed and name not in deeper]
    heads = {name for layer in last for name in _head_ends(nodes, layer, readers, computed)}
    # A loose end is there to be fetched. But the scores say more than their ArgMax, and a scalar is a metric.
    summaries = [name for name in computed if nodes[name].op in ("ArgMax", "TopKV2", "Mean", "Sum")]
    loose = [name for name in loose if name not in reach(set(summaries) - deeper, readers.__getitem__)]
    heads = {name for name in heads if reach([name], readers.__getitem__).isdisjoint(loose)}
    candidates = [name for name in forward if name in heads or name in loose]
    if len(candidates) == 1:
        return candidates, True
    if not candidates:
        raise UsageError(f"{origin} has no clear output", f"Name one with {Keyword('outputs')}.")
    raise UsageError(
        f"{origin} is a training graph, and its output could be any of {some(candidates, 12)}",
        f"Choose one or more, as in {Keyword('outputs', candidates[0])}",
    )


def first_layer_inputs(nodes: Nodes, among: Collection[str]) -> list[str]:
    """What the layers read that no other layer comes before."""
    readers = readers_of(nodes)
    layers = [name for name in among if nodes[name].op in LAYERS]
    later = reach([reader for name in layers for reader in readers[name]], readers.__getitem__)
    return list(dict.fromkeys(reference_to(data_operand(nodes[name])) for name in layers if name not in later))


def _carries_data(node: NodeDef, index: int) -> bool:
    return node.op not in ("Shape", "ShapeN", "Size", "Rank") and not (index and node.op in BATCH_NORMS)


def _is_answer(node: NodeDef) -> bool:
    definition = op_def_registry.get(node.op)
    if definition is not None and (definition.is_stateful or not definition.output_arg):
        return False
    return not re.search(r"Summary|Assign|^Switch$|^Shape|^Size$|^Rank$", node.op)


def _head_ends(nodes: Nodes, layer: str, readers: dict[str, list[str]], computed: set[str]) -> set[str]:
    """The first scores after a layer, or else where its bias, normalisation and activation end."""

    def following(kinds: set[str]) -> set[str]:
        def step(name: str) -> list[str]:
            onward = [] if nodes[name].op in _SCORES else readers[name]
            return [reader for reader in onward if reader in computed and nodes[reader].op in kinds]

        return reach([layer], step)

    if scores := {name for name in following({*_HEAD, *_SCORES, "Reshape"}) if nodes[name].op in _SCORES}:
        return scores
    head = following(_HEAD)
    return {name for name in head if head.isdisjoint(readers[name]) and nodes[name].op != "Switch"}
