"""A Model without some channels, and one that has them switched off."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from netkiln.compress.prune.groups import Groups, find_groups
from netkiln.compress.prune.redundancy import Moments
from netkiln.model import Model
from netkiln.model.graph import THINNED, Array, constant_of, dtype_of, name_of, shape_of
from netkiln.ops.weights import channel_axis, outputs_first
from netkiln.passes.channels import take_channels
from netkiln.passes.editor import Editor, replace_constant


def with_gates(groups: Groups, gone: Array) -> tuple[Model, dict[ir.Value, str]]:
    """A copy in which the `gone` channels are zero wherever a layer reads them to make new ones.

    Also gives, for each tensor that is read so, the name of its gated form.
    """
    gated, gates = groups.model.copy(), {}
    editor, nodes = Editor(gated.graph), {node.name: node for node in gated.graph}
    for reader in groups.readers:
        node, source = nodes[reader.name], reader.inputs[0]
        assert source is not None
        if source not in gates:
            later = len(shape_of(source)) - 1 - channel_axis(node) % len(shape_of(source))
            mask = np.isin(groups.lines[source], gone, invert=True).astype(dtype_of(source))
            gates[source] = editor.add(node, "Mul", [node.inputs[0], mask.reshape(-1, *[1] * later)]).outputs[0]
        node.replace_input_with(0, gates[source])
    return gated, {source: name_of(gate) for source, gate in gates.items()}


def thin(groups: Groups, gone: Array, moments: Mapping[str, Moments] | None = None) -> Model:
    """A copy without the `gone` channels.

    Where a layer reads a tensor that has `moments`, the channels that stay stand in for the others as best they can.
    """
    groups = find_groups(model := groups.model.copy())
    for node in groups.readers:
        if moments and (source := node.inputs[0]) and source.name in moments:
            _stand_in(model.graph, node, np.isin(groups.lines[source], gone), moments[name_of(source)])
    take_channels(model.graph, groups.coupling, lambda line: np.flatnonzero(np.isin(line, gone, invert=True)))
    model.graph.metadata_props[THINNED] = "true"
    # That text describes the old widths, so no writer may use it.
    return dataclasses.replace(model, source=None)


def _stand_in(graph: ir.Graph, node: ir.Node, goes: Array, moments: Moments) -> None:
    if not goes.any():
        return
    stays, shares = ~goes, moments.prediction(goes)
    axis = -2 if channel_axis(node) < 0 else int(outputs_first(node))
    weights = np.moveaxis(np.array(constant_of(node.inputs[1])), axis, -1)
    weights[..., stays] += np.tensordot(weights[..., goes], shares.T.astype(weights.dtype), 1)
    replace_constant(graph, node, 1, np.moveaxis(weights, -1, axis))
