"""A cfg's detection heads as the Model's settings for training, and back."""

from typing import cast, get_args

from netkiln.errors import NetkilnError, UnsupportedError
from netkiln.formats.darknet.card import all_anchors, mask_of
from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.freezing import frozen
from netkiln.formats.darknet.layer import HEADS
from netkiln.model import Model
from netkiln.model.anchored import (
    AnchoredTraining,
    BoxLoss,
    Refusal,
    RegionHead,
    TrainedHead,
    YoloHead,
    heads_of,
    stored_heads,
    stored_training,
)

_YOLO_NUMBERS = (
    *("scale_x_y", "ignore_thresh", "truth_thresh", "iou_thresh", "max_delta", "label_smooth_eps"),
    *("iou_normalizer", "obj_normalizer", "cls_normalizer", "uc_normalizer"),
)
_REGION_NUMBERS = ("thresh", "coord_scale", "object_scale", "noobject_scale", "class_scale")


def anchored_training(sections: list[Section]) -> AnchoredTraining:
    """Of a cfg that has heads. Raises where netkiln has no loss for them, or a setting is invalid."""
    net, *layers = sections
    heads = [layer for layer in layers if layer.kind in HEADS]
    for head in heads:
        if head.kind == "detection" or "tree" in head:
            what = "YOLOv1's [detection] head" if head.kind == "detection" else "a head with a class tree"
            raise UnsupportedError(f"{head}: {what} can be run, but not trained")
    try:
        counters, refusal = [_counters(head) for head in heads], None
    except NetkilnError as cause:
        counters, refusal = [()] * len(heads), Refusal.of(cause)
    return AnchoredTraining(
        heads=stored_heads([*map(_head, heads, counters)]),
        listed_classes=heads[-1].integer("classes", 20) if heads else None,
        list_refusal=refusal,
        flip=bool(net.integer("flip", 1)),
        hue=abs(net.number("hue", 0.0)),
        freeze=frozen(layers)["freeze"],
    )


def head_keys(model: Model, sections: list[Section]) -> dict[int, dict[str, object]]:
    """By layer number, the keys in which the Model's heads have come to differ from its cfg's. None removes a key."""
    training, decoding = stored_training(model), model.card.decoding
    if training is None or training.refusal or decoding is None:
        return {}
    changes: dict[int, dict[str, object]] = {}
    written = [section for section in sections if section.kind in HEADS]
    for section, head, shape in zip(written, heads_of(model), model.output_shapes.values(), strict=False):
        keys, before = changes.setdefault(section.index, {}), _head(section, ())
        classes = shape[1] // len(head.mask) - (9 if section.kind == "Gaussian_yolo" else 5)
        if classes != section.integer("classes", 20):
            keys["classes"] = classes
        if classes != training.listed_classes:
            keys |= {"counters_per_class": None, "map": None}
        if head.anchors != before.anchors:
            keys["anchors"] = ", ".join(f"{width:.9g},{height:.9g}" for width, height in head.anchors)
        for key in ("scale_x_y", "new_coords", "softmax"):
            if (value := getattr(head, key, None)) is not None and value != getattr(before, key, None):
                keys[key] = f"{value:g}"
    return changes


def _counters(section: Section) -> tuple[float, ...]:
    """Checks the two keys that list a head's classes."""
    if section.kind == "region":
        return ()
    counters = tuple(section.numbers("counters_per_class")) if "counters_per_class" in section else ()
    classes = section.integer("classes", 20)
    if counters and (len(counters) != classes or min(counters) <= 0):
        raise section.invalid("counters_per_class", f"needs a count above 0 for each of the {classes} classes")
    if "map" in section:
        raise UnsupportedError(f"{section.describe('map')} is not supported in training", "Remove it.")
    return counters


def _head(section: Section, counters: tuple[float, ...]) -> TrainedHead:
    return _region(section) if section.kind == "region" else _yolo(section, counters)


def _yolo(section: Section, counters: tuple[float, ...]) -> YoloHead:
    return YoloHead(
        anchors=all_anchors(section),
        mask=tuple(mask_of(section)),
        gaussian=section.kind == "Gaussian_yolo",
        new_coords=section.kind == "yolo" and section.flag("new_coords"),
        iou_loss=_box_loss(section, "iou_loss", "mse"),
        iou_thresh_kind=_box_loss(section, "iou_thresh_kind", "iou"),
        objectness_smooth=section.flag("objectness_smooth"),
        focal_loss=section.flag("focal_loss"),
        counters_per_class=counters,
        **{key: section.number(key, getattr(YoloHead, key)) for key in _YOLO_NUMBERS},
    )


def _region(section: Section) -> RegionHead:
    return RegionHead(
        anchors=all_anchors(section),
        softmax=section.flag("softmax"),
        bias_match=section.flag("bias_match"),
        rescore=section.flag("rescore"),
        **{key: section.number(key, getattr(RegionHead, key)) for key in _REGION_NUMBERS},
    )


def _box_loss(section: Section, key: str, default: BoxLoss) -> BoxLoss:
    name = section.text(key, default).split("#")[0]
    if name not in get_args(BoxLoss):
        raise section.invalid(key, f"must be one of {', '.join(get_args(BoxLoss))}")
    return cast(BoxLoss, name)
