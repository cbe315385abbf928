"""Which presets a graph could be. Shapes narrow them down, and its outputs for a blank image rule out more."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from netkiln.errors import ModelError
from netkiln.model import Decoding, Model
from netkiln.model.graph import Array, shape_of
from netkiln.task_names import LayoutName
from netkiln.tasks.detect.decode import scores_of
from netkiln.tasks.detect.evidence import LARGEST_FRACTION, STRIDES
from netkiln.tasks.detect.grids import BoxLayout, Grid, cell_count, table_of
from netkiln.tasks.detect.layout import class_count, layout_of
from netkiln.tasks.detect.presets import PRESETS, completed
from netkiln.tasks.probing import SCORE_SLACK, are_probabilities, outputs_on_blank

# Fewer rows than this are no detector's candidates.
_FEWEST_CANDIDATES = 10
# Any coding will do to find where the fields lie.
_ANY_CODING = {"boxes": "center", "units": "pixels", "axes": "xy"}


def places_in(model: Model, decoding: Decoding) -> BoxLayout | None:
    """Where the fields lie, even if it is still open how boxes are coded. None where the outputs do not fit."""
    whole = completed(decoding)
    whole = whole.replace(**{name: value for name, value in _ANY_CODING.items() if getattr(whole, name) is None})
    with suppress(ModelError):
        return layout_of(model.name, model.output_shapes, whole, model.size) if model.size else None
    return None


def count_classes(model: Model, decoding: Decoding, labels: int = 0) -> int:
    """From the outputs' shapes; for rows that name their class, from the scores before them or else the labels."""
    if model.size is None:
        return 0
    if not any("class" in parts for parts in completed(decoding).outputs or ()):
        return class_count(list(model.output_shapes.values()), decoding, model.size)
    scores = [shape_of(node.outputs[0]) for node in reversed(model.graph) if node.op_type == "Sigmoid"][:1]
    tables = (table_of(shape, cells=cell_count(model.size, strides)) for shape in scores for strides in STRIDES)
    # In a pose network, the last sigmoid may be that of the keypoints.
    return next((table.fields for table in tables if table and not completed(decoding).keypoints), labels)


def shape_fits(model: Model, labels: int = 0) -> Iterator[tuple[Decoding, BoxLayout]]:
    """The presets that account for every output. `classes` is 0 where nothing tells."""
    for name, preset in PRESETS.items():
        if "outputs" not in preset or name == "decoded":
            continue
        decoding = Decoding(layout=name, classes=count_classes(model, Decoding(layout=name), labels))
        if not (layout := places_in(model, decoding.replace(classes=decoding.classes or 1))):
            continue
        is_whole = len({fields.output for fields in layout.all_fields()}) == len(model.graph.outputs)
        if is_whole and _has_fitting_count(completed(decoding), layout):
            yield decoding, layout


def fitting_layouts(model: Model, labels: int = 0) -> tuple[list[LayoutName], bool]:
    """The presets that could be meant, and whether the graph's numbers bear them out too."""
    fits = list(shape_fits(model, labels))
    outputs = outputs_on_blank(model) if fits else None
    likely = [decoding.layout for decoding, _ in fits if outputs and likely_orders(model, decoding, outputs)]
    return likely or [decoding.layout for decoding, _ in fits], bool(likely)


def likely_orders(model: Model, decoding: Decoding, outputs: Sequence[Array]) -> list[Decoding]:
    """Four scores have the shape of a box, so two such outputs are tried both ways round."""
    orders = [whole := completed(decoding.replace(classes=decoding.classes or 1))]
    if whole.outputs and len(outputs) == 2 and outputs[0].shape == outputs[1].shape:
        orders.append(whole.replace(outputs=whole.outputs[::-1]))
    return [order for order in orders if (layout := places_in(model, order)) and _is_likely(order, layout, outputs)]


def box_coding(rows: Array) -> Literal["center", "corners"] | None:
    """Of boxes that need no anchors. None where sizes would be negative either way."""
    slack = SCORE_SLACK * np.percentile(np.abs(rows), 90)
    is_ordered = (rows[:, 2:] >= rows[:, :2] - slack).all(axis=1).mean() > 0.98
    if is_ordered or all(_follows(rows[:, 2 + axis], rows[:, axis]) for axis in (0, 1)):
        return "corners"
    return "center" if (rows[:, 2:] >= -slack).all(axis=1).mean() > 0.98 else None


def units_of(values: Array) -> str | None:
    """Of coordinates that need no anchors."""
    typical = np.percentile(np.abs(values), 90)
    return None if not typical else "fractions" if typical < LARGEST_FRACTION else "pixels"


def background_of(scores: Array) -> dict[str, Any]:
    """Fields for probabilities that sum to 1, on a blank image: the column that wins there belongs to no class."""
    if scores.shape[1] < 2 or np.abs(np.median(scores.sum(axis=1)) - 1) > SCORE_SLACK:
        return {}
    ends: dict[int, dict[str, Any]] = {0: {"background": "first", "first_class": 1}}
    return (ends | {scores.shape[1] - 1: {"background": "last"}}).get(int(np.median(scores, axis=0).argmax()), {})


def has_fitting_scores(layout: BoxLayout, outputs: Sequence[Array]) -> bool:
    """Whether the scores that get no activation are probabilities."""
    plain = [grid.classes for grid in layout.grids if grid.class_rule == "none"]
    plain += [grid.objectness for grid in layout.grids if grid.objectness and not grid.logits]
    return all(are_probabilities(fields.read(outputs)) for fields in plain)


def _has_fitting_count(decoding: Decoding, layout: BoxLayout) -> bool:
    count = sum(len(grid.box.cells) for grid in layout.grids)
    if decoding.grid or not decoding.strides:
        return count >= _FEWEST_CANDIDATES
    # Decoded heads still have a row for each cell, or for each of YOLOv5's three anchors.
    each = (1,) if not layout.grids[0].objectness else (3,) if layout.prototypes else (1, 3)
    return any(count == number * cell_count(layout.input_size, strides) for strides in STRIDES for number in each)


def _is_likely(decoding: Decoding, layout: BoxLayout, outputs: Sequence[Array]) -> bool:
    grid = layout.grids[0]
    raw, boxes = grid.classes.read(outputs), grid.box.read(outputs)
    if not has_fitting_scores(layout, outputs):
        return False
    # A blank image shows next to nothing.
    scores = scores_of(grid, outputs, np.arange(len(raw)), 0)
    if grid.class_rule != "none" and (are_probabilities(raw) or np.median(scores.max(axis=1)) > 0.5):
        return False
    if grid.background and np.median(grid.background.read(outputs)[:, 0] - raw.max(axis=1)) <= 0:
        return False
    if grid.columns:
        # Offsets do not follow their cells. Boxes that the graph has decoded do.
        return not any(_follows(boxes[:, axis], grid.frames[:, axis]) for axis in (0, 1))
    coding = box_coding(boxes)
    # Boxes that fill the image, as DETR's then do, pass for corners too.
    is_coded = coding and decoding.boxes in (None, "center", coding)
    is_coded = is_coded and decoding.units in (None, "pixels", units_of(boxes))
    return bool(is_coded) and _has_likely_extras(grid, outputs)


def _has_likely_extras(grid: Grid, outputs: Sequence[Array]) -> bool:
    if grid.label and not _are_whole(grid.label.read(outputs)):
        return False
    if grid.angle and (np.abs(angles := grid.angle.read(outputs)).max() > 2 * np.pi or _are_whole(angles)):
        return False
    return not grid.keypoints or _follows(grid.keypoints.read(outputs)[:, 0], grid.box.read(outputs)[:, 0])


def _are_whole(values: Array) -> bool:
    return bool(np.abs(values - values.round()).max() <= SCORE_SLACK)


def _follows(values: Array, places: Array) -> bool:
    return bool(np.ptp(values) and np.ptp(places) and np.corrcoef(values, places)[0, 1] > 0.7)
