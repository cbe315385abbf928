"""Ends a detector's graph before its NMS, whose shapes depend on the data, and puts what that did into a Decoding."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.parse import FILE_OPSET
from netkiln.keywords import Keyword
from netkiln.model import Decoding, Model
from netkiln.model.graph import IR_VERSION, OPSET, Array, ancestors, dtype_of, integers, name_of, shape_of
from netkiln.ops import PRODUCTS
from netkiln.ops.evaluate import open_session
from netkiln.passes.cut import cut_outputs
from netkiln.passes.editor import values_of, with_nested
from netkiln.passes.size import Size
from netkiln.tasks.detect.evidence import LARGEST_FRACTION
from netkiln.tasks.detect.grids import Fields, Table, table_of
from netkiln.tasks.detect.probe import Reading, Tail, TailError, read_tail
from netkiln.tasks.probing import outputs_on_blank
from netkiln.tasks.tail import TailBuilder

_NMS = "NonMaxSuppression"
# The ways to cut that are tried, the latest first.
_MOST_CUTS = 6


@dataclass(frozen=True)
class _Cut:
    """All that the tail reads: boxes and scores, or one tensor with rows of a box, perhaps objectness, and scores."""

    values: tuple[ir.Value, ...]
    tables: tuple[Table, ...]
    objectness: bool = False

    @property
    def columns(self) -> int:
        return sum(table.fields for table in self.tables) - 4 - self.objectness

    def feeds(self, boxes: Array, scores: Array) -> dict[str, Array]:
        parts = [boxes, scores]
        if self.objectness:
            # Each box splits its score in another way between the two.
            weights = scores.max(axis=1, keepdims=True) ** np.linspace(0.01, 1, len(scores))[:, None]
            parts = [boxes, weights, scores / np.where(weights, weights, 1)]
        parts = parts if len(self.values) == 2 else [np.hstack(parts)]
        return {
            name_of(value): np.ascontiguousarray(part.T if table.planar else part, dtype_of(value)).reshape(
                shape_of(value)
            )
            for value, table, part in zip(self.values, self.tables, parts, strict=True)
        }

    def ends(self, add: TailBuilder, reading: Reading) -> list[ir.Value]:
        """The boxes, clipped and scaled as in the tail, and the scores."""
        boxes, scores, table = self.values[0], self.values[-1], self.tables[0]
        if len(self.values) == 1:
            axis = 0 if table.planar else 1
            rows = add("Reshape", boxes, integers(table.fields if table.planar else table.cells, -1))
            boxes, scores = add.pick(rows, range(4), axis), add.pick(rows, range(table.fields)[-self.columns :], axis)
            scores = add("Mul", scores, add.pick(rows, range(4, 5), axis)) if self.objectness else scores
        steps = [] if reading.ceiling is None else [("Max", np.zeros(4)), ("Min", reading.ceiling)]
        for operator, fields in steps + [("Mul", reading.scale)] * bool((reading.scale != 1).any()):
            rows = add("Reshape", boxes, integers(4, -1) if table.planar else integers(-1, 4))
            boxes = add(operator, rows, fields.astype(dtype_of(boxes)).reshape((4, 1) if table.planar else 4))
        return [boxes, scores]


def has_nms(graph: ir.Graph) -> bool:
    return any(node.op_type == _NMS for node in graph.all_nodes())


def fix_paddle_inputs(graph: ir.Graph, size: Size) -> None:
    """PaddleDetection's tails take the photo's scale and size. These values leave the boxes in the input's pixels."""
    constants = {"scale_factor": (1, 1), "im_shape": size[::-1]}
    for value in list(graph.inputs):
        if value.name in constants and shape_of(value) == (1, 2):
            graph.inputs.remove(value)
            value.const_value = ir.tensor(np.array([constants[name_of(value)]], dtype_of(value)), name=value.name)
            graph.register_initializer(value)


def lift_nms(
    graph: ir.Graph, declared: ir.Graph, refused: Collection[ir.Node], size: Size, origin: str
) -> Decoding | None:
    """Cuts off, in place, the `refused` nodes and all that follows them. `declared` is the graph as the file has it.

    None where they read more than boxes and scores. Raises UnsupportedError where our decoding would differ.
    """
    known = {name_of(value): value for value in values_of(declared)}
    cuts = list(itertools.islice(_cuts(graph, refused, known.keys()), _MOST_CUTS))
    reasons = []
    for cut in cuts:
        try:
            run = _tail_of(graph, declared, cut)
            tail = Tail(run, cut.tables[0].cells, cut.columns, size, _extent(graph, cut, size))
            reading = read_tail(tail)
        except TailError as reason:
            reasons.append(reason)
            continue
        cut_outputs(graph, [name_of(value) for value in cut.values])
        cut_outputs(graph, list(map(name_of, cut.ends(TailBuilder(graph, cut.values, origin), reading))))
        return reading.decoding
    if not cuts:
        return None
    raise UnsupportedError(
        f"{origin} ends in an NMS that netkiln cannot take over: {reasons[0]}",
        f"To keep the part before it, add: {Keyword('outputs', list(map(name_of, cuts[0].values)))}",
    )


def without_nms(model: Model) -> Model:
    """The Model as it is, unless `convert --decode` made it: then one that leaves NMS to its Card, and so compiles."""
    if model.card.decoding is None or model.card.decoding.layout != "decoded" or model.size is None:
        return model
    graph = model.graph.clone()
    # These only choose among the scores, which a Decoding can do itself.
    choosing = [node for node in graph if name_of(node).startswith(("decode/Hardmax", "decode/TopK", f"decode/{_NMS}"))]
    decoding = lift_nms(graph, model.graph, choosing, model.size, model.name)
    if decoding is None:
        raise UnsupportedError(
            f"{model.name} has box decoding inside its graph that netkiln cannot take over",
            f"Use {Keyword('engine', 'reference')}, or the model without its decoding: the C decodes boxes itself.",
        )
    decoding = decoding.replace(axes="xy", units="pixels")
    return replace(model, graph=graph, card=model.card.replace(decoding=decoding).credited("graph"))


def _reads(node: ir.Node) -> list[ir.Value]:
    """What a node and its branches read from the graph that it is in."""
    values = (value for reader in with_nested(node) for value in reader.inputs if value is not None)
    return [value for value in values if value.graph is node.graph]


def _cuts(graph: ir.Graph, refused: Collection[ir.Node], names: Collection[str]) -> Iterator[_Cut]:
    """Each way to cut every path from the inputs to the tail with boxes and scores, the latest first."""
    lost: set[ir.Value] = set()
    varying, crossing = set(graph.inputs), set(graph.outputs)
    for node in graph:
        reads = _reads(node)
        if node in refused or not lost.isdisjoint(reads):
            lost.update(node.outputs)
            crossing.update(reads)
        elif not varying.isdisjoint(reads):
            varying.update(node.outputs)

    def behind(*stops: ir.Value) -> Iterator[ir.Value | None]:
        """The values that the tail depends on, short of `stops`. None stands for the network itself."""
        seen, waiting = set(stops), list(crossing & varying)
        while waiting:
            if (value := waiting.pop()) in varying and value not in seen:
                seen.add(value)
                yield value
                node = value.producer()
                # A product with a matrix of 4 x 4 turns centres into corners.
                if node is None or (node.op_type in PRODUCTS and not _is_box_matrix(node.inputs[1])):
                    yield None
                else:
                    waiting += _reads(node)

    near = set(behind())
    values = [value for node in reversed(graph) for value in node.outputs if value in near]
    values = [value for value in values if value.name in names and dtype_of(value).kind == "f"]
    for boxes in values:
        if table := table_of(shape_of(boxes), fields=4):
            for scores in values:
                other = table_of(shape_of(scores), cells=table.cells)
                if other and None not in behind(boxes, scores) and _are_apart(boxes, scores):
                    yield _Cut((boxes, scores), (table, other))
                    break
    for value in values:
        table = table_of(shape_of(value), cells=max(shape_of(value), default=1))
        if table and table.fields > 4 and None not in behind(value):
            yield from (_Cut((value,), (table,), objectness) for objectness in (False, True)[: table.fields - 4])


def _are_apart(first: ir.Value, second: ir.Value) -> bool:
    """Whether neither is computed from the other."""
    pairs = (first, second), (second, first)
    return first is not second and not any(one in _reads(node) for one, other in pairs for node in ancestors([other]))


def _is_box_matrix(value: ir.Value | None) -> bool:
    return shape_of(value) == (4, 4)


def _extent(graph: ir.Graph, cut: _Cut, size: Size) -> float:
    """Tails keep classes apart by offsets that suit the units of their boxes, so made-up boxes need those units."""
    part = graph.clone()
    cut_outputs(part, [name_of(cut.values[0])])
    if (values := outputs_on_blank(Model(part))) is None:
        raise TailError("ONNX Runtime cannot run the layers before it")
    boxes = Fields(cut.tables[0], range(4)).read(values)
    return 1 if np.median(np.abs(boxes)) < LARGEST_FRACTION else min(size)


def _tail_of(graph: ir.Graph, declared: ir.Graph, cut: _Cut) -> Callable[[Array, Array], Sequence[Array]]:
    """Runs the file's own nodes after the cut. Only the shapes that they ask for come from our reading of it."""
    starts, needed = {value.name for value in cut.values}, set(declared.outputs)
    nodes, constants = [], {}
    for node in reversed(declared):
        if any(value in needed and value.name not in starts for value in node.outputs):
            nodes.append(node)
            for value in _reads(node):
                constant = graph.initializers.get(name_of(value), value).const_value
                if constant is None:
                    needed.add(value)
                else:
                    constants[value.name] = onnx.numpy_helper.from_array(constant.numpy(), value.name)
    calls = [ir.serde.serialize_node(node) for node in reversed(nodes)]
    for call in calls:
        # A node that is needed for another of its outputs must not give these as well.
        call.output[:] = [f"{name}.unused" if name in starts or name in constants else name for name in call.output]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in declared.outputs if value.name not in starts]
    inputs = [ir.serde.serialize_value(value) for value in cut.values]
    opset = onnx.helper.make_opsetid("", nodes[0].meta.get(FILE_OPSET, OPSET))
    body = onnx.helper.make_graph(calls, "its tail", inputs, outputs, list(constants.values()))
    try:
        session = open_session(onnx.helper.make_model(body, ir_version=IR_VERSION, opset_imports=[opset]))
    except UnsupportedError as cause:
        raise TailError(f"ONNX Runtime cannot run it ({str(cause.__cause__)[:200]})") from cause

    def run(boxes: Array, scores: Array) -> Sequence[Array]:
        try:
            found: list[Array] = session.run(None, cut.feeds(boxes, scores))
        except Exception:  # ONNX Runtime's exceptions share no other base class. Some tails fail on finding nothing.
            return []
        if len(found) == 1 and found[0].dtype.kind == "i" and found[0].shape[-1:] == (3,):
            # NMS's own rows of image, class and candidate.
            _, columns, cells = found[0].reshape(-1, 3).T
            return [boxes[cells], scores[cells, columns], columns]
        return found

    return run
