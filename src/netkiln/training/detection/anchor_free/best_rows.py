"""A detector without NMS ends by picking its best rows. This takes that ending off, and puts one back."""

from netkiln.model import Model
from netkiln.model.graph import ancestors, integers, name_of, shape_of
from netkiln.passes.cut import cut
from netkiln.tasks.detect.presets import completed
from netkiln.tasks.tail import FLOAT, TailBuilder


def picks_rows(model: Model) -> bool:
    assert model.card.decoding is not None
    return completed(model.card.decoding).outputs == (("box", "score", "class"),)


def with_every_row(model: Model) -> Model | None:
    """The Model up to the table of every cell's box and scores. None if it picks its rows from no such table."""
    if not picks_rows(model):
        return model
    assert model.card.decoding is not None
    decoding = completed(model.card.decoding)
    width = 4 + decoding.classes
    before = ancestors(next((node.inputs for node in model.graph if node.op_type == "TopK"), ()))
    values = (node.outputs[0] for node in reversed(model.graph) if node in before)
    table = next((value for value in values if len(shape_of(value)) == 3 and width in shape_of(value)[1:]), None)
    if table is None:
        return None
    decoding = decoding.replace(layout="custom", outputs=(("box", "classes"),), planar=shape_of(table)[1] == width)
    return cut(model, outputs=[name_of(table)]).with_card(model.card.replace(decoding=decoding))


def with_best_rows(model: Model, like: Model) -> Model:
    """The inverse of `with_every_row`: the Model with the output and the layout of `like`, for its own classes."""
    assert model.card.decoding is not None and like.card.decoding is not None
    ((name, (_, count, _)),), classes = like.output_shapes.items(), model.card.decoding.classes
    graph = model.copy().graph
    tail = TailBuilder(graph, graph.outputs, model.name)
    table = tail("Transpose", tail.floats(0), perm=[0, 2, 1]) if model.card.decoding.planar else tail.floats(0)
    scores = tail("Reshape", tail.pick(table, range(4, 4 + classes), axis=2), integers(1, -1))
    count = min(count, shape_of(scores)[1])
    best, places = tail.node("TopK", scores, integers(count), name="decode/TopK", outputs=2).outputs
    cells = tail("Reshape", tail("Div", places, integers(classes)), integers(-1))
    boxes = tail("Gather", tail.pick(table, range(4), axis=2), cells, axis=1)
    labels = tail("Cast", tail("Mod", places, integers(classes)), to=FLOAT)
    columns = (tail("Unsqueeze", value, integers(2)) for value in (best, labels))
    graph.outputs[0] = tail("Concat", boxes, *columns, axis=2, name=name)
    return Model(graph, model.card.replace(decoding=like.card.decoding.replace(classes=classes)), origin=like.origin)
