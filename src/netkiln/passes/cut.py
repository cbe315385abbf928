"""Cuts a graph at named tensors or layers, and says where to cut to leave unsupported layers out."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

import onnx_ir as ir

from netkiln.errors import UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Card, Model
from netkiln.model.graph import ANCHORED, name_of
from netkiln.passes.editor import Editor, is_used, remove_dead, values_of, with_nested
from netkiln.text import counted, some

_NAMES_SHOWN = 12


def cut(model: Model, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Model:
    """A copy that starts at `inputs` and ends at `outputs`. The Card keeps only what is still true."""
    if not inputs and not outputs:
        return model
    graph = model.graph.clone()
    cut_outputs(graph, outputs)
    cut_inputs(graph, inputs)
    part = Model(graph)
    same_inputs = list(part.input_shapes) == list(model.input_shapes)
    same_outputs = list(part.output_shapes) == list(model.output_shapes)
    same_shapes = list(part.output_shapes.values()) == list(model.output_shapes.values())
    # Scores before a softmax still name the same classes, but boxes decode only from the very same tensors.
    same_task = same_outputs or (same_shapes and model.card.decoding is None)
    card = card_of_part(model.card, same_inputs=same_inputs, same_task=same_task)
    card = card if same_outputs else card.replace(scores=None)
    return dataclasses.replace(part, card=card, source=model.source if same_inputs and same_outputs else None)


def card_of_part(card: Card, *, same_inputs: bool, same_task: bool) -> Card:
    # The layers that remain must rescale as they did in the whole.
    kept = card if same_task else Card(quantization=card.quantization)
    return kept.replace(preprocessing=card.preprocessing if same_inputs else None)


def cut_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """Ends the graph at these tensors or layers, in place."""
    if not names:
        return
    values = _find(graph, names, "outputs")
    for value in values:
        if value.producer() is None:
            raise UsageError(
                f"{Keyword('outputs', [value.name])} is an input or a constant of {graph.name}, not a layer"
            )
    if values != list(graph.outputs):
        graph.metadata_props.pop(ANCHORED, None)
    graph.outputs.clear()
    graph.outputs.extend(values)
    remove_dead(graph)
    for value in [value for value in graph.inputs if not is_used(value)]:
        graph.inputs.remove(value)


def cut_inputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """Starts the graph at these tensors, or at the outputs of these layers, in place."""
    if not names:
        return
    editor = Editor(graph)
    starts = []
    for value in _find(graph, names, "inputs"):
        if value.is_graph_output() or value.const_value is not None:
            raise UsageError(f"{Keyword('inputs', [value.name])} is an output or a constant of {graph.name}")
        start = value if value.is_graph_input() else ir.Value(type=value.type, shape=value.shape)
        if start is not value:
            editor.take_over(value, start)
        starts.append(start)
    remove_dead(graph)
    if needed := [name_of(value) for value in graph.inputs if is_used(value) and value not in starts]:
        raise UsageError(
            f"the outputs of {graph.name} also depend on {', '.join(needed)}, by a path that is not cut",
            "Name a tensor on every path from the inputs to the outputs.",
        )
    if unused := [name_of(value) for value in starts if not is_used(value)]:
        raise UsageError(f"no output of {graph.name} depends on {Keyword('inputs', unused)}")
    graph.inputs.clear()
    graph.inputs.extend(starts)


def _find(graph: ir.Graph, names: Sequence[str], option: str) -> list[ir.Value]:
    known = {name_of(node): node.outputs[0] for node in graph} | {name_of(value): value for value in values_of(graph)}
    for name in names:
        if name not in known:
            computed = [key for key, value in known.items() if value.const_value is None]
            close = difflib.get_close_matches(name, computed, n=5)
            raise UsageError(
                f"{Keyword(option, [name])}: {graph.name} has no layer or tensor of that name",
                f"Similar names: {', '.join(close)}" if close else "`netkiln inspect` lists the layers.",
            )
    return list(dict.fromkeys(known[name] for name in names))


def refuse_unsupported(graph: ir.Graph, reasons: Mapping[ir.Node, str], origin: str) -> NoReturn:
    """Raises one error that lists every node in `reasons`, and the outputs that leave them all out."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, reason in reasons.items():
        groups[f"{node.domain}.{node.op_type}".lstrip("."), reason].append(name_of(node))
    lines = []
    for (operator, reason), names in groups.items():
        lines.append(f"{operator} ({some(names, _NAMES_SHOWN)}): {reason}")
    if ends := _last_supported(graph, reasons):
        lines.append(f"To keep the part before them, add: {Keyword('outputs', ends)}")
    else:
        lines.append(f"No layer comes before them, so {Keyword('outputs')} cannot leave them out.")
    raise UnsupportedError(f"{origin} has {counted(len(reasons), 'layer')} that netkiln does not support", *lines)


def _last_supported(graph: ir.Graph, unsupported: Mapping[ir.Node, str]) -> list[str]:
    """The names of the values that depend on an input and on no unsupported node, where that part ends."""
    lost: set[ir.Value] = set()
    varying = set(graph.inputs)
    crossing: set[ir.Value] = set(graph.outputs)
    for node in graph:
        inputs = {value for reader in with_nested(node) for value in reader.inputs if value is not None}
        if node in unsupported or not lost.isdisjoint(inputs):
            lost.update(node.outputs)
            crossing.update(inputs)
        elif not varying.isdisjoint(inputs):
            varying.update(node.outputs)
    return [name_of(value) for node in graph for value in node.outputs if value in crossing and value in varying]
