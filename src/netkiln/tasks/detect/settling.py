"""Fills a detector's Decoding from the graph, and then from its preset."""

from collections.abc import Callable
from functools import cache
from typing import Any

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model import Card, Decoding, Model
from netkiln.model.graph import Array, shape_of
from netkiln.tasks.base import Evidence
from netkiln.tasks.detect.evidence import read_axes, read_boxes
from netkiln.tasks.detect.fitting import (
    background_of,
    box_coding,
    count_classes,
    fitting_layouts,
    has_fitting_scores,
    likely_orders,
    places_in,
    shape_fits,
    units_of,
)
from netkiln.tasks.detect.grids import BoxLayout
from netkiln.tasks.detect.presets import completed, preset_of
from netkiln.tasks.origins import holds_probabilities
from netkiln.tasks.probing import outputs_on_blank

# `read_boxes` judges these by their arithmetic. Where it declines, little but their shapes speaks for them.
_MEASURED = ("yolov5", "yolov8")
_NEVER_TAKEN = (*_MEASURED, "yolov8-obb")
_ACTIVATIONS = {
    "activation": "classes",
    "objectness_activation": "objectness",
    "offset_activation": "box",
    "size_activation": "box",
}
_Blank = Callable[[], list[Array] | None]


def settle_decoding(model: Model, found: Evidence) -> None:
    claims = found.claims
    if claims.get("decoding.classes") == 0:
        del claims["decoding.classes"]
    _choose_layout(model, found)
    if "decoding.layout" not in claims:
        return
    blank, is_new = cache(lambda: outputs_on_blank(model)), "decoding.classes" not in claims
    if is_new:
        _add(found, _order(model, _stated(found), blank))
        _add(found, _classes(model, _stated(found), len(claims.get("labels", ())), blank))
    if claims["decoding.layout"] != "darknet" and (layout := places_in(model, _stated(found))):
        _add(found, _applied_already(model, completed(_stated(found)), layout))
        _add(found, _coding(model, completed(_stated(found)), layout, blank))
        if is_new and found.origins["decoding.layout"] == "flags":
            _require_probabilities(model, _stated(found), blank)
    found.add("default", {f"decoding.{name}": value for name, value in preset_of(claims["decoding.layout"]).items()})
    # A list of names may or may not start with the background.
    labels, classes, first = claims.get("labels", ()), _stated(found).classes, claims.get("decoding.first_class", 0)
    if len(labels) == classes + 1 and claims.get("decoding.background") == "first" and not first:
        claims["labels"] = labels[1:]
    elif labels and len(labels) == classes - first:
        claims["labels"] = ("background",) * first + tuple(labels)


def label_counts_for(decoding: Decoding) -> set[int]:
    """With a name for the background, or without."""
    whole = completed(decoding)
    scored = whole.classes - (whole.first_class or 0)
    return {whole.classes, scored, scored + (whole.background == "first")} if whole.classes else set()


def _stated(found: Evidence) -> Decoding:
    parts = (name.partition(".") for name in found.claims)
    return Decoding(**{key: found.claims[f"{part}.{key}"] for part, _, key in parts if part == "decoding"})


def _add(found: Evidence, fields: dict[str, Any]) -> None:
    found.add("graph", {f"decoding.{name}": value for name, value in fields.items() if value})


def _choose_layout(model: Model, found: Evidence) -> None:
    claims, layout = found.claims, found.claims.get("decoding.layout")
    labels, is_told = len(claims.get("labels", ())), "task" in claims
    is_coded = claims.keys() >= {"decoding.boxes", "decoding.units"}
    if not (layout in _MEASURED and not is_coded if layout else "undecodable" not in claims):
        return
    if decoding := read_boxes(model, claims.get("decoding.classes", labels), is_detector=is_told):
        found.add("graph", Card(decoding=decoding).claims())
    elif not layout and (is_told or (labels and labels in unmistakable_label_counts(model))):
        names, is_likely = fitting_layouts(model, labels)
        if is_likely and len(names) == 1 and names[0] not in _NEVER_TAKEN:
            _add(found, {"layout": names[0]})


def unmistakable_label_counts(model: Model) -> set[int]:
    """For the presets that need several outputs, or a grid. Any table of numbers fits the others."""
    fits = (fit for fit, layout in shape_fits(model) if len(model.graph.outputs) > 1 or layout.grids[0].columns)
    return {count for decoding in fits for count in label_counts_for(decoding)}


def _order(model: Model, decoding: Decoding, blank: _Blank) -> dict[str, Any]:
    shapes = list(model.output_shapes.values())
    if len(shapes) != 2 or shapes[0] != shapes[1] or not (outputs := blank()):
        return {}
    orders = likely_orders(model, decoding.replace(classes=count_classes(model, decoding)), outputs)
    return {"outputs": orders[0].outputs} if len(orders) == 1 else {}


def _classes(model: Model, decoding: Decoding, labels: int, blank: _Blank) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if decoding.layout == "separate" and not decoding.background:
        layout = places_in(model, decoding.replace(classes=count_classes(model, decoding)))
        if layout and (outputs := blank()):
            fields = background_of(layout.grids[0].classes.read(outputs))
    return fields | {"classes": count_classes(model, decoding.replace(**fields), labels)}


def _applied_already(model: Model, decoding: Decoding, layout: BoxLayout) -> dict[str, Any]:
    """What an exporter did to a family's heads: it may have added their activations, or put the channels last."""
    parts, outputs = layout.grids[0].parts, model.graph.outputs
    fields: dict[str, Any] = {
        name: "none"
        for name, part in _ACTIVATIONS.items()
        if getattr(decoding, name) and part in parts and holds_probabilities(outputs[parts[part].output])
    }
    for value in outputs:
        # Only where the shape cannot tell.
        if len(shape := shape_of(value)) == 4 and len(set(shape[1:])) == 1 and (node := value.producer()):
            fields["channels_last"] = node.op_type == "Transpose"
    return fields


def _coding(model: Model, decoding: Decoding, layout: BoxLayout, blank: _Blank) -> dict[str, Any]:
    """How boxes that need no anchors are coded, where neither the Card nor the preset says."""
    grid = layout.grids[0]
    if decoding.grid or decoding.priors or (decoding.boxes and decoding.units and decoding.axes):
        return {}
    if decoding.layout == "separate":
        outputs = None if decoding.boxes else blank()
        boxes = decoding.boxes or (outputs and box_coding(grid.box.read(outputs)))
        return {"boxes": boxes, **read_axes(model, grid.box, is_corners=boxes == "corners")} if boxes else {}
    if decoding.units or not (outputs := blank()):
        return {}
    fields = {"units": units_of(grid.box.read(outputs))}
    if decoding.strides and not grid.angle and fields["units"]:
        # A head that was exported for NMS gives corners.
        fields["boxes"] = box_coding(grid.box.read(outputs))
    if grid.keypoints and decoding.keypoints:
        # Some of Ultralytics' TFLite exports give boxes in fractions, and keypoints in pixels.
        fields["keypoint_units"] = units_of(grid.keypoints.read(outputs)[:, :: decoding.keypoints[1]])
    return fields


def _require_probabilities(model: Model, decoding: Decoding, blank: _Blank) -> None:
    layout = places_in(model, decoding)
    if layout and (outputs := blank()) and not has_fitting_scores(layout, outputs):
        raise ModelError(
            f"the scores of {model.name} are not probabilities, as those of the layout {decoding.layout} are",
            f"If they are logits, give a Card ({Keyword('card')}) whose `decoding` has layout: {decoding.layout}, "
            "activation: sigmoid (or softmax), and for objectness objectness_activation: sigmoid",
        )
