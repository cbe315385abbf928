"""From a Card's Decoding, which holds at any input size, to the Grids of one size."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model import Decoding
from netkiln.model.card import Part
from netkiln.tasks.detect.darknet import darknet_grids
from netkiln.tasks.detect.grids import BoxLayout, Fields, Grid, Pair, Prototypes
from netkiln.tasks.detect.places import MisfitError, Shape, find_fields, levels_of, widths_of
from netkiln.tasks.detect.presets import completed

# Ultralytics' limit on the boxes that enter NMS. The C must hold them all at once for `probiou`.
_MOST_TURNED = 30000
_CHOICES = {"boxes": "corners (or center)", "axes": "xy (or yx)", "units": "pixels (or fractions)"}


def layout_of(
    origin: str, shapes: Mapping[str, Shape], decoding: Decoding, size: tuple[int, int], labels: Sequence[str] = ()
) -> BoxLayout:
    """Raises ModelError where the Decoding is not whole, or the outputs' `shapes` contradict it."""
    decoding, prototypes = completed(decoding), None
    if decoding.layout == "darknet":
        grids = tuple(darknet_grids(origin, shapes, decoding, size))
    else:
        places, prototypes = _places(origin, list(shapes.values()), decoding, size)
        if unknown := [f"{name}: {words}" for name, words in _CHOICES.items() if getattr(decoding, name) is None]:
            raise ModelError(
                f"{origin} does not show how its boxes are coded",
                f"Give a Card ({Keyword('card')}) whose `decoding` has layout: {decoding.layout}, "
                f"classes: {decoding.classes}, {', '.join(unknown)}",
            )
        grids = tuple(_grids(places, decoding, size))
    return BoxLayout(
        tuple(labels),
        size,
        grids,
        best_class_only=bool(decoding.best_class_only),
        clip=bool(decoding.clip),
        nms=decoding.nms or "iou",
        nms_beta=decoding.nms_beta if decoding.nms == "diou" else None,
        first_class=(decoding.first_class or 0) if decoding.outputs else 0,
        across_classes=bool(decoding.across_classes),
        max_candidates=decoding.max_candidates or (_MOST_TURNED if decoding.nms == "probiou" else None),
        max_class_candidates=decoding.max_class_candidates,
        max_class_boxes=decoding.max_class_boxes,
        keypoints=decoding.keypoints if grids[0].keypoints else None,
        prototypes=prototypes,
    )


def class_count(shapes: Sequence[Shape], decoding: Decoding, size: tuple[int, int]) -> int:
    """The fewest classes with which the outputs fit. 0 where none do, or where the shapes do not depend on them."""
    decoding = completed(decoding)
    parts = next((parts for parts in decoding.outputs or () if "classes" in parts), ())
    if not parts or any(_faults(decoding)):
        return 0
    sides, anchors = {side for shape in shapes for side in shape}, {1, *map(len, decoding.anchors or ())}
    others = set()
    for prototypes in sides if "mask" in parts else (0,):
        widths = widths_of(decoding.replace(classes=0), prototypes)
        others.add(sum(widths.get(part, 1) for part in parts))
    for count in sorted({side // each - other for side in sides for each in anchors for other in others}):
        if count > (decoding.first_class or 0):
            with suppress(MisfitError):
                find_fields(shapes, decoding.replace(classes=count), size)
                return count
    return 0


def _places(
    origin: str, shapes: list[Shape], decoding: Decoding, size: tuple[int, int]
) -> tuple[list[dict[Part, Fields]], Prototypes | None]:
    if faults := list(_faults(decoding)):
        raise ModelError(f"the `decoding` in the Card of {origin} is not whole", *faults)
    given = ", ".join("x".join(map(str, shape)) for shape in shapes)
    if decoding.classes <= (decoding.first_class or 0):
        if not any("classes" in parts for parts in decoding.outputs or ()):
            raise ModelError(f"{origin} does not show how many classes it has", f"Name them with {Keyword('labels')}.")
        raise ModelError(
            f"the outputs of {origin} are {given}, which do not fit the layout {decoding.layout}",
            f"Without {Keyword('layout')} or a Card's, {Keyword('task', 'detect')} looks for those that do.",
        )
    try:
        return find_fields(shapes, decoding, size)
    except MisfitError as needed:
        raise ModelError(
            f"the outputs of {origin} are {given}, but its Card needs {needed}",
            f"The Card says {decoding.layout} with {decoding.classes} classes.",
            f"Correct it, or check {Keyword('outputs')}.",
        ) from needed


def _faults(decoding: Decoding) -> Iterator[str]:
    """What contradicts itself, whatever the outputs."""
    outputs, anchors = decoding.outputs or (), decoding.anchors
    parts = [part for output in outputs for part in output if part != "unused"]
    units = {decoding.units, decoding.keypoint_units}
    has_class_limits = decoding.max_class_candidates or decoding.max_class_boxes
    rules = {
        "`outputs` needs a box, and either classes or a score and a class": "box" in parts
        and {"classes", "score", "class"} & set(parts) in ({"classes"}, {"score", "class"}),
        "`outputs` may name each field once": len(parts) == len(set(parts)) and all(outputs),
        "a mask needs prototypes, as an output of their own": ("mask" in parts) == ("prototypes" in parts)
        and ("mask" in parts) == (("prototypes",) in outputs),
        "keypoints need `keypoints`: how many, and 2 or 3 numbers each": "keypoints" not in parts or decoding.keypoints,
        "a score and a class take no background or softmax": "class" not in parts
        or not (decoding.background or decoding.activation == "softmax"),
        "an angle needs `nms: probiou` or `none`": "angle" not in parts or decoding.nms in ("probiou", "none"),
        "`nms: probiou` needs an angle, and has no limits for each class": decoding.nms != "probiou"
        or ("angle" in parts and not has_class_limits),
        "a `grid` needs `strides`, and no `priors`": not decoding.grid or (decoding.strides and not decoding.priors),
        "`anchors` needs a `grid`, and a list of sizes for each of its `strides`": not anchors
        or (decoding.grid and len(anchors) == len(decoding.strides) and all(anchors)),
        "units of strides, and distances, need a `grid`": decoding.grid
        or ("strides" not in units and (decoding.boxes != "distances" or decoding.priors)),
        "units of anchors need `anchors` or `priors`": "anchors" not in units or anchors or decoding.priors,
        "`priors` need `units: anchors`": not decoding.priors or units <= {"anchors", None},
    }
    return (f"{rule}." for rule, holds in rules.items() if not holds)


def _grids(places: list[dict[Part, Fields]], decoding: Decoding, size: tuple[int, int]) -> Iterator[Grid]:
    scale = decoding.offset_scale or 1
    priors = tuple((x * size[0], y * size[1], w * size[0], h * size[1]) for x, y, w, h in decoding.priors or ())
    for parts, (columns, units) in zip(places, _units(decoding, size), strict=True):
        unit, keypoint_unit = (
            units[name or decoding.units or "pixels"] for name in (decoding.units, decoding.keypoint_units)
        )
        grid = Grid(
            box=parts["box"],
            classes=parts.get("classes") or parts["score"],
            objectness=parts.get("objectness"),
            label=parts.get("class"),
            keypoints=parts.get("keypoints"),
            angle=parts.get("angle"),
            mask=parts.get("mask"),
            columns=columns,
            stride=units["strides"],
            cell_offset=decoding.cell_offset or 0,
            priors=priors,
            gain=(scale * unit[0], scale * unit[1]),
            keypoint_gain=(scale * keypoint_unit[0], scale * keypoint_unit[1]),
            anchor=units["anchors"] if decoding.anchors else unit,
            box_rule=decoding.boxes or "center",
            bins=decoding.bins or 1,
            y_first=decoding.axes == "yx",
            offset_activation=decoding.offset_activation or "none",
            size_activation=decoding.size_activation or "none",
            size_scale=decoding.size_scale or 1,
            size_rule=decoding.sizes or "plain",
            logits=decoding.objectness_activation == "sigmoid",
            class_rule=decoding.activation or "none",
            exponents=decoding.exponents or (1, 1),
        )
        if decoding.background:
            scores, last = grid.classes, len(grid.classes.picked) - 1
            first, apart = (1, 0) if decoding.background == "first" else (0, last)
            grid = replace(
                grid, classes=scores.narrowed(first, first + last), background=scores.narrowed(apart, apart + 1)
            )
        yield grid


def _units(decoding: Decoding, size: tuple[int, int]) -> Iterator[tuple[int, dict[str, Pair]]]:
    """For each anchor of each level: the cells in a row, and each unit in pixels."""
    units: dict[str, Pair] = {"pixels": (1, 1), "fractions": size, "strides": (1, 1), "anchors": (1, 1)}
    if decoding.grid is None:
        yield 0, units
        return
    for number, (stride, level) in enumerate(zip(decoding.strides, levels_of(decoding, size), strict=True)):
        even = size[0] / level.columns, size[1] / level.rows
        units["strides"] = even if decoding.grid == "even" else (stride, stride)
        for width, height in decoding.anchors[number] if decoding.anchors else [(1, 1)]:
            unit = units[decoding.anchor_units or "pixels"]
            width, height = width * unit[0], height * unit[1]
            anchor = (min(width, size[0]), min(height, size[1])) if decoding.clip_anchors else (width, height)
            yield level.columns, units | {"anchors": anchor}
