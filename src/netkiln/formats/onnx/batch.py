"""Brings a file that fixes a larger batch down to batch 1, where a trial shows that its answers stay the same."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import constant_of, dtype_of, input_of, shape_of
from netkiln.ops import infer_shapes
from netkiln.ops.evaluate import open_session
from netkiln.ops.shapes import ShapeError
from netkiln.passes.editor import Editor, remove_dead, values_of

# The input in which each of these operators holds the shape of its output.
_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3}
# The trial runs the whole batch, which loading must not spend many gigabytes on.
_MOST_VALUES = 2**29


def single_batch(model: Model) -> Model:
    """The Model at batch 1, if that gives each image the answer that it gets in a batch; else the Model as it is."""
    batches = {shape[:1] for shape in (*model.input_shapes.values(), *model.output_shapes.values())}
    convolutions = sum(node.op_type == "Conv" for node in model.graph)
    # A lone operator is a function of tensors, whose first axis need not be a batch.
    if len(batches) != 1 or max(batches) <= (1,) or model.size is None or not convolutions or len(model.graph) == 1:
        return model
    if any(math.prod(shape_of(value)) > _MOST_VALUES for value in values_of(model.graph)):
        return model
    single = model.copy()
    try:
        _divide_batch(single.graph, max(batches)[0])
    except ShapeError:
        return model
    return single if _agree(model, single) else model


def _divide_batch(graph: ir.Graph, batch: int) -> None:
    editor = Editor(graph)
    for value in graph.inputs:
        value.shape = ir.Shape([1, *shape_of(value)[1:]])
    for node in graph:
        index = _SHAPE_INPUT.get(node.op_type)
        target = None if index is None else constant_of(input_of(node, index))
        whole = target is not None and len(target) == len(shape_of(node.outputs[0])) > 0
        if index and target is not None and whole and target[0] > 0 and target[0] % batch == 0:
            editor.set_input(node, index, "shape", np.array([target[0] // batch, *target[1:]], np.int64))
        infer_shapes(node)
    remove_dead(graph)


def _agree(batched: Model, single: Model) -> bool:
    """Whether the first and last sample of a random batch get the same outputs when run alone."""
    random = np.random.default_rng(0)
    feeds = {
        value.name: random.uniform(0, 255 if dtype_of(value).kind in "iu" else 1, shape_of(value)).astype(
            dtype_of(value)
        )
        for value in batched.graph.inputs
    }
    try:
        together = open_session(batched.to_proto()).run(None, feeds)
        session = open_session(single.to_proto())
        ends = {end: session.run(None, {name: array[[end]] for name, array in feeds.items()}) for end in (0, -1)}
    except Exception:  # ONNX Runtime's exceptions share no other base class.
        return False
    for end, outputs in ends.items():
        for alone, among in zip(outputs, together, strict=True):
            tolerance = 1e-4 * float(np.abs(among.astype(np.float64)).max(initial=0))
            if alone.shape != among[[end]].shape or not np.allclose(alone, among[[end]], rtol=0, atol=tolerance):
                return False
    return True
