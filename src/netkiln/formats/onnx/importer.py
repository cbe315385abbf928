"""From a protobuf message to a Model."""

import json
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.formats.evidence.ultralytics import card_from_metadata
from netkiln.formats.onnx import inputs
from netkiln.formats.onnx.batch import single_batch
from netkiln.formats.onnx.composites import is_composite
from netkiln.formats.onnx.dynamic import dynamic_to_float
from netkiln.formats.onnx.nms import fix_paddle_inputs, has_nms, lift_nms
from netkiln.formats.onnx.parse import FILE_OPSET, external_tensors, tidy_graph
from netkiln.formats.onnx.qoperators import qoperators_to_qdq
from netkiln.formats.onnx.resolve import resolve
from netkiln.formats.onnx.ultralytics_nms import cut_ultralytics_nms
from netkiln.keywords import Keyword
from netkiln.model import Card, Model, Source
from netkiln.model.graph import ANCHORED, OPSET, name_of
from netkiln.model.model import CARD_KEY, SOURCE_KEY
from netkiln.ops import infer_shapes
from netkiln.ops.shapes import ShapeError
from netkiln.passes.cut import card_of_part, cut, cut_inputs, cut_outputs, refuse_unsupported
from netkiln.passes.editor import values_of
from netkiln.passes.idioms import follows_size
from netkiln.passes.size import FIXED_SIZE, Size, require_same_batch, set_size, size_error, warn_of_fixed_resizes
from netkiln.text import counted


def from_proto(proto: onnx.ModelProto, options: ReadOptions, origin: str, name: str) -> Model:
    """The Model at the size and with the cut that `options` ask for. `origin` names it in errors."""
    if external_tensors(proto):
        raise UsageError(f"{origin} refers to external data that has not been loaded", "Give the file's path instead.")
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    graph = tidy_graph(proto, origin)
    card = Card.from_json(metadata[CARD_KEY], origin) if CARD_KEY in metadata else None
    rewritten = _standard_quantization(graph, origin)
    if card is not None and not rewritten and _is_as_saved(graph, card, options):
        model = _migrated(Model(graph, card, _source(metadata, origin)))
        return cut(set_size(model, options.size, origin) if options.size else model, options.inputs, options.outputs)

    graph.name = name
    limits = {} if card or options.outputs else cut_ultralytics_nms(graph, metadata)
    ends = [value.name for value in graph.outputs]
    # Cutting first leaves unsupported layers out. Names that only loading makes can be cut at only after it.
    early = set(options.outputs) <= {name_of(node) for node in graph} | set(map(name_of, values_of(graph)))
    if early:
        cut_outputs(graph, options.outputs)
    channels_last = {name_of(value) for value in graph.inputs if card is None and inputs.is_channels_last(value)}
    size = options.size or (None if inputs.declared_size(graph) else inputs.size_in_metadata(metadata))
    try:
        sized = _at_size(graph, size, options.inputs, origin)
    except UnsupportedError:
        if not early:
            cut_outputs(graph, options.outputs)  # Raises: a misspelt name is the fault to report.
        raise
    resolved, lifted = sized.graph, sized.card.decoding
    if not options.inputs:
        inputs.wrap_images(resolved, channels_last)
    model = single_batch(Model(resolved))

    whole = bool(lifted) or [value.name for value in resolved.outputs] == ends
    if card and lifted:
        card = card.replace(decoding=lifted, undecodable=None).credited("graph")
    card = card or card_from_metadata(metadata, model.output_shapes.values(), lifted=lifted) or sized.card
    if limits and card.decoding:
        card = card.replace(decoding=card.decoding.replace(**limits))
    model = model.with_card(card_of_part(card, same_inputs=not options.inputs, same_task=whole))
    return model if early else cut(model, outputs=options.outputs)


def _standard_quantization(graph: ir.Graph, origin: str) -> bool:
    """Rewrites ONNX Runtime's forms of quantization, and says whether there were any."""
    if count := dynamic_to_float(graph):
        warn(
            f"{origin} is dynamically quantized, so it was loaded with float weights and unrounded inputs in "
            f"{counted(count, 'layer')}. For INT8, build it with {Keyword('precision', 'int8')} and some images"
        )
    return qoperators_to_qdq(graph) or count > 0


def _is_as_saved(graph: ir.Graph, card: Card, options: ReadOptions) -> bool:
    """Whether a graph that has a Card is still a Model's. Other tools keep metadata when they rewrite a graph."""
    if any(node.domain or node.meta[FILE_OPSET] != OPSET or node.op_type == "Constant" for node in graph):
        return False
    if any(map(is_composite, graph)):
        return False
    if any(value.dtype is None or value.shape is None or None in inputs.extents(value) for value in graph.inputs):
        return False
    if card.decoding and card.decoding.layout == "decoded":
        # The values just after NMS have no static shape to infer, so those in the file stand.
        return not (options.size or options.inputs or options.outputs)
    try:
        for node in graph:
            infer_shapes(node)
    except (ShapeError, ValueError, ir.serde.SerdeError):
        return False
    return True


def _at_size(declared: ir.Graph, size: Size | None, starts: tuple[str, ...], origin: str) -> Model:
    """The graph resolved at `size`, with any NMS in the Card. Shape arithmetic is folded afresh for that size."""

    def resolved(size: Size | None) -> Model:
        graph = declared.clone()
        inputs.fix_inputs(graph, size, origin)
        detects_at = inputs.declared_size(graph) if has_nms(graph) else None
        if detects_at:
            fix_paddle_inputs(graph, detects_at)
        reasons = resolve(graph, origin)
        if starts:
            cut_inputs(graph, starts)
            # After an unsupported layer, the shapes that the file declares are all there is to start from.
            inputs.fix_inputs(graph, None, origin)
            reasons = resolve(graph, origin)
        decoding = lift_nms(graph, declared, reasons, detects_at, origin) if reasons and detects_at else None
        if reasons and not decoding:
            refuse_unsupported(graph, reasons, origin)
        return Model(graph, Card(decoding=decoding).credited("graph"))

    own = inputs.declared_size(declared)
    try:
        at_own = resolved(own) if own or not size else None
    except ShapeError as cause:
        raise ModelError(f"{origin}: {cause}") from cause
    if at_own is not None and size in (None, own):
        return at_own
    assert size is not None
    is_whole = not starts and not has_nms(declared)
    if at_own and is_whole and any(map(follows_size, at_own.graph)) and FIXED_SIZE not in at_own.graph.metadata_props:
        # As the file spells them out, idioms hold at its own size alone.
        declared = at_own.graph

    def resized(size: Size) -> Model:
        model = resolved(size)
        if at_own is not None:
            require_same_batch(at_own.graph, model.graph)
        return model

    try:
        model = resized(size)
    except ShapeError as cause:
        raise size_error(origin, cause, size, own, resized) from cause
    if at_own is not None:
        warn_of_fixed_resizes(at_own.graph, model.graph, origin)
    return model


def _source(metadata: Mapping[str, str], origin: str) -> Source | None:
    if SOURCE_KEY not in metadata:
        return None
    try:
        return Source(**json.loads(metadata[SOURCE_KEY]))
    except (ValueError, TypeError) as cause:
        raise ModelError(f"{origin}: the source text stored in it is damaged: {cause}") from cause


def _migrated(model: Model) -> Model:
    """Version 0.1.0 kept a Darknet detector's settings for training only in the text of its cfg."""
    if not model.card.decoding or not model.source or ANCHORED in model.graph.metadata_props:
        return model
    from netkiln.formats.darknet.reader import is_darknet, with_training

    return with_training(model) if is_darknet(model) else model
