"""`tasks.decode` in two halves: on the device all that has a fixed shape, and on the host the little that is left."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from netkiln.engines.cuda.gpu import Function
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.decode import Limits, decode
from netkiln.tasks.decode_boxes import LARGEST_LOG_SIZE, decode_boxes
from netkiln.tasks.decode_mask import decode_mask
from netkiln.tasks.grids import Grid
from netkiln.tasks.layouts import BoxLayout, Layout, MaskLayout, layout_of
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction

# The best pairs of a box and a class that come back for NMS. Thresholds stay on the host, so one graph serves them all.
CANDIDATES = 2048


def decoder(model: Model, device: torch.device) -> Function:
    """From the network's outputs to what `finish` takes."""
    layout = layout_of(model)
    if not _decodes_on_device(layout):
        return lambda *outputs: outputs
    decode_all = _box_decoder(layout, device) if isinstance(layout, BoxLayout) else _mask_decoder(layout)

    def run(*outputs: Tensor) -> list[Tensor]:
        return [torch.stack([(output < torch.inf).all() for output in outputs]), *decode_all(*outputs)]

    return run


def finish(model: Model, arrays: Sequence[Array], placement: Placement, limits: Limits) -> Prediction | None:
    """None where only the whole outputs can tell: they hold NaN or +inf, or boxes beyond the candidates could count."""
    layout = layout_of(model)
    if not _decodes_on_device(layout):
        return decode(model, arrays, placement, **dataclasses.asdict(limits))
    sound, *parts = arrays
    if not sound.all():
        return None
    if isinstance(layout, MaskLayout):
        chosen = dataclasses.replace(layout, maps=1, indices=True)
        return Prediction("segment", mask=decode_mask(chosen, parts[0], placement, limits.score))
    assert isinstance(layout, BoxLayout)
    scores = parts[1]
    decoded = [*(part[None] for part in parts), np.array(len(scores))]
    boxes = decode_boxes(dataclasses.replace(layout, grids=()), decoded, placement, *dataclasses.astuple(limits))
    is_cut_short = len(scores) == CANDIDATES and scores[-1] > limits.score and len(boxes) < limits.max_boxes
    return None if is_cut_short else Prediction("detect", boxes=boxes)


def _decodes_on_device(layout: Layout) -> bool:
    """Class scores and single maps are small already, and a class tree's scores depend on the threshold."""
    if isinstance(layout, BoxLayout):
        return bool(layout.grids) and not any(grid.parents for grid in layout.grids)
    return isinstance(layout, MaskLayout) and layout.maps > 1


def _mask_decoder(layout: Layout) -> Function:
    assert isinstance(layout, MaskLayout)
    shape, axis = ((-1, layout.maps), 1) if layout.channels_last else ((layout.maps, -1), 0)
    dtype = torch.uint8 if layout.maps <= 255 else torch.int32
    return lambda output, *_: [output.reshape(shape).argmax(axis).to(dtype)]


def _box_decoder(layout: BoxLayout, device: torch.device) -> Function:
    """Gives the best candidates' corners in input pixels, their scores and their classes, best first."""
    corners_of = [_corner_decoder(grid, device) for grid in layout.grids]

    def run(*outputs: Tensor) -> list[Tensor]:
        flat = [output.float().reshape(-1) for output in outputs]
        corners = torch.cat([of(flat[grid.output])[0] for of, grid in zip(corners_of, layout.grids, strict=True)])
        scores = torch.cat([_scores(grid, flat[grid.output]) for grid in layout.grids])
        if layout.ultralytics:
            scores, classes = scores.max(1)
            best, cells = scores.topk(min(CANDIDATES, len(scores)))
            return [corners.index_select(0, cells), best, classes.index_select(0, cells)]
        best, places = scores.flatten().topk(min(CANDIDATES, scores.numel()))
        return [corners.index_select(0, places // scores.shape[1]), best, places % scores.shape[1]]

    return run


def _corner_decoder(grid: Grid, device: torch.device) -> Function:
    rows, columns = np.divmod(np.arange(grid.box.table.cells), grid.columns or 1)
    cells, stride, anchor = (
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in (np.stack([columns, rows], axis=1), grid.stride, grid.anchor)
    )

    def run(flat: Tensor) -> list[Tensor]:
        centres, sizes = _read(grid, "box", flat).split(2, dim=1)
        if grid.size_rule == "corners":
            return [torch.cat([centres * stride, sizes * stride], 1)]
        if grid.columns:
            centres = cells + ((centres.sigmoid() if grid.logits else centres) - 0.5) * grid.scale_xy + 0.5
        centres = centres * stride
        if grid.size_rule != "plain":
            sizes = sizes.clamp(max=LARGEST_LOG_SIZE).exp() if grid.size_rule == "exp" else sizes.square()
        halves = sizes * anchor / 2
        return [torch.cat([centres - halves, centres + halves], 1)]

    return run


def _scores(grid: Grid, flat: Tensor) -> Tensor:
    """Cells x classes."""
    scores = _read(grid, "classes", flat)
    if grid.class_rule in ("sigmoid", "softmax"):
        scores = scores.sigmoid() if grid.class_rule == "sigmoid" else scores.softmax(1)
    if grid.objectness:
        objectness = _read(grid, "objectness", flat)
        scores = scores * (objectness.sigmoid() if grid.logits else objectness)
    if grid.uncertainty:
        scores = scores * (1 - _read(grid, "uncertainty", flat).sigmoid().mean(1, keepdim=True))
    return scores


def _read(grid: Grid, fields: str, flat: Tensor) -> Tensor:
    """`Fields.read` only slices and reshapes, which a tensor does as an array does."""
    return getattr(grid, fields).read(flat)
