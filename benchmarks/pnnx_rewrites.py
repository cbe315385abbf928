"""Equal forms of two layers that pnnx cannot convert, as a user of ncnn would write them by hand."""

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import add_constant, attribute, constant_of, set_attributes, shape_of, sole_consumer
from netkiln.model.windows import window_of
from netkiln.ops.evaluate import evaluate


def for_pnnx(model: Model) -> Model:
    model = model.copy()
    for node in list(model.graph):
        if node.op_type == "ConvTranspose":
            _crop_afterwards(node)
        elif node.op_type == "Concat":
            _focus_to_space_to_depth(node)
    return model


def _crop_afterwards(node: ir.Node) -> None:
    """Unequal pads become a Slice. ncnn crops by a copy in either form."""
    window = window_of(node)
    if window.pads_begin == window.pads_end or min(window.pads_end) < 0:
        return
    cropped, full = node.outputs[0], ir.val(f"{node.name}.full")
    starts = np.array(window.pads_begin)
    bounds = {"starts": starts, "ends": starts + shape_of(cropped)[2:], "axes": 2 + np.arange(len(starts))}
    constants = [add_constant(node.graph, f"{node.name}.{role}", array) for role, array in bounds.items()]
    set_attributes(node, pads=None, auto_pad=None, output_shape=None)
    whole = ir.node(node.op_type, node.inputs, node.attributes, outputs=[full], name=full.name)
    crop = ir.node("Slice", [full, *constants], name=f"{node.name}.crop")
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [whole, crop], [cropped], crop.outputs)


def _focus_to_space_to_depth(concat: ir.Node) -> None:
    """YOLO's Focus, four strided slices joined before a convolution, becomes SpaceToDepth and reordered weights."""
    conv = sole_consumer(concat.outputs[0])
    chains = [_slices_before(value) for value in concat.inputs]
    if len(chains) != 4 or not all(chains) or conv is None or conv.op_type != "Conv" or attribute(conv, "group", 1) > 1:
        return
    source = chains[0][0].inputs[0]
    batch, channels, height, width = shape_of(source)
    wanted = (batch, 4 * channels, height // 2, width // 2)
    if any(chain[0].inputs[0] is not source for chain in chains) or shape_of(concat.outputs[0]) != wanted:
        return
    # Slicing a map of positions shows which corner of each 2x2 cell a branch takes.
    corners = []
    for chain in chains:
        positions = np.broadcast_to(np.arange(height)[:, None] % 2 * 2 + np.arange(width) % 2, shape_of(source))
        for node in chain:
            (positions,) = evaluate(node, [positions, *map(constant_of, node.inputs[1:])])
        corners += np.unique(positions).tolist()
    if sorted(corners) != [0, 1, 2, 3]:
        return
    weights = np.split(constant_of(conv.inputs[1]), 4, axis=1)
    reordered = np.concatenate([weights[index] for index in np.argsort(corners)], axis=1)
    graph = concat.graph
    gather = ir.node("SpaceToDepth", [source], {"blocksize": 2}, name=f"{concat.name}.gather")
    ir.convenience.replace_nodes_and_values(graph, concat, [concat], [gather], concat.outputs, gather.outputs)
    conv.replace_input_with(1, add_constant(graph, f"{conv.name}.reordered", reordered))


def _slices_before(value: ir.Value) -> list[ir.Node]:
    node = value.producer()
    return [*_slices_before(node.inputs[0]), node] if node and node.op_type == "Slice" else []
