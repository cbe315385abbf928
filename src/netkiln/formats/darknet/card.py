"""The Card of a Darknet network: its task, preprocessing and decoding."""

import math
from pathlib import Path

from netkiln.data.paths import locate
from netkiln.errors import ModelError, UnsupportedError, warn
from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.layer import Layer
from netkiln.formats.darknet.network import DarknetNetwork
from netkiln.model import Card, Decoding, Head, Preprocessing
from netkiln.model.graph import shape_of
from netkiln.task_names import TaskName
from netkiln.text import read_names, whole_number

# greedynms is DIoU suppression with this exponent, whatever beta_nms says.
_DEFAULT_BETA = 0.6
_MOST_ANCHORS = 1000


def card_of(network: DarknetNetwork, cfg: Path) -> Card:
    """The Card without its labels."""
    decoding = _decoding(network.heads, cfg) if network.heads else None
    convention = Card(preprocessing=preprocessing_of(network)).credited("format")
    return convention.replace(task=_task(network), decoding=decoding)


def class_count(network: DarknetNetwork) -> int | None:
    if network.heads:
        return classes_of(network.heads[-1].section)
    return shape_of(network.outputs[0])[1] if _task(network) else None


def box_count(section: Section) -> int:
    """How often a head's input holds each class: once per anchor, but once per cell in YOLOv1."""
    return section.integer("side", 7, least=1) ** 2 if section.kind == "detection" else len(mask_of(section))


def preprocessing_of(network: DarknetNetwork) -> Preprocessing | None:
    shape = shape_of(network.layers[0].network_input)
    letterbox = network.net.flag("letter_box")
    if len(shape) != 4 or shape[1] not in (1, 3):
        return None
    return Preprocessing(
        channels="rgb" if shape[1] == 3 else "gray",
        std=(255.0,),
        resize="crop" if _task(network) and not network.heads else "letterbox" if letterbox else "stretch",
        interpolation="darknet",
    )


def _task(network: DarknetNetwork) -> TaskName | None:
    if network.heads:
        return "detect"
    last = next((layer for layer in reversed(network.layers) if layer.section.kind != "cost"), network.layers[-1])
    return "classify" if last.section.kind == "softmax" and last.section.integer("groups", 1) == 1 else None


def classes_of(section: Section) -> int:
    return section.integer("classes", 1 if section.kind == "detection" else 20, least=1)


def _decoding(layers: list[Layer], cfg: Path) -> Decoding | None:
    last = layers[-1].section
    heads = tuple(_head(layer, cfg) for layer in layers)
    for layer in layers:
        if classes_of(layer.section) != classes_of(last):
            raise layer.section.invalid("classes", f"differs from classes={classes_of(last)} of {last}")
        # Darknet takes these from the last head alone.
        kind, beta = layer.section.text("nms_kind", "default"), layer.section.number("beta_nms", _DEFAULT_BETA)
    if kind == "cornersnms":
        raise UnsupportedError(f"{last}: nms_kind=cornersnms is not supported", "Use diounms or greedynms.")
    if kind not in ("default", "greedynms", "diounms"):
        warn(f"{last.describe('nms_kind')} is not a kind of NMS; like Darknet, netkiln uses plain IoU")
    if kind == "diounms" and beta <= 0:
        raise last.invalid("beta_nms", "must be above 0")
    if any("tree" in layer.section and not head.parents for layer, head in zip(layers, heads, strict=True)):
        return None
    return Decoding(
        layout="darknet",
        classes=classes_of(last),
        heads=heads,
        nms="diou" if kind in ("greedynms", "diounms") else "iou",
        nms_beta=beta if kind == "diounms" else _DEFAULT_BETA,
    )


def _head(layer: Layer, cfg: Path) -> Head:
    section, shape = layer.section, shape_of(layer.output)
    classes = classes_of(section)
    if section.kind == "detection":
        side, boxes = section.integer("side", 7, least=1), section.integer("num", 1, least=1)
        _check_inputs(section, math.prod(shape), side**2 * (classes + 5 * boxes), "output")
        return Head(kind="detection", side=side, boxes=boxes, sqrt=section.flag("sqrt"))

    if len(shape) != 4:
        raise ModelError(f"{section} needs an image, and the layer before it gives a vector")
    listed = all_anchors(section)
    anchors = tuple(listed[index] for index in mask_of(section))
    _check_inputs(
        section, shape[1], len(anchors) * (classes + (9 if section.kind == "Gaussian_yolo" else 5)), "filters"
    )
    if section.kind == "region":
        parents = _parents(section, cfg) if "tree" in section else ()
        return Head(kind="region", anchors=anchors, softmax=section.flag("softmax") or bool(parents), parents=parents)
    scale_xy = section.number("scale_x_y", 1.0)
    if section.kind == "Gaussian_yolo":
        return Head(kind="gaussian", anchors=anchors, scale_xy=scale_xy)
    return Head(kind="yolo", anchors=anchors, scale_xy=scale_xy, new_coords=section.flag("new_coords"))


def _check_inputs(section: Section, actual: int, needed: int, key: str) -> None:
    if actual != needed:
        raise ModelError(
            f"{section} needs {key}={needed} in the layer before it, which gives {actual}",
            f"That follows from classes={classes_of(section)} and the number of boxes per cell. Change both together.",
        )


def mask_of(section: Section) -> list[int]:
    count = section.integer("num", 1, least=1)
    if count > _MOST_ANCHORS:
        raise section.invalid("num", f"must be at most {_MOST_ANCHORS:,}")
    mask = section.integers("mask") if "mask" in section and section.kind != "region" else list(range(count))
    if min(mask) < 0:
        raise section.invalid("mask", "must count from 0")
    return mask


def all_anchors(section: Section) -> tuple[tuple[float, float], ...]:
    """The section's anchors, whether its mask picks them or not."""
    mask = mask_of(section)
    # Without the key, Darknet's anchors are half a unit.
    sizes = section.numbers("anchors") if "anchors" in section else [0.5] * (2 * section.integer("num", 1))
    if len(sizes) < 2 * max(mask) + 2:
        raise section.invalid("anchors", f"has {len(sizes)} numbers, and this head needs {2 * max(mask) + 2}")
    return tuple(zip(sizes[::2], sizes[1::2], strict=False))[: max(section.integer("num", 1), max(mask) + 1)]


def check_masks(network: DarknetNetwork, *, is_trained: bool) -> bool:
    """Whether boxes can be decoded. Past num, Darknet's anchors are stray memory, so trained sizes mean nothing."""
    for section in (layer.section for layer in network.heads):
        if (needed := max(mask_of(section)) + 1) > section.integer("num", 1):
            fate = "boxes cannot be decoded" if is_trained else "training uses the listed ones"
            warn(
                f"{section.describe('mask')} goes past num, where Darknet keeps no anchors, so {fate}. "
                f"If the listed anchors are meant, write num={needed}."
            )
            return not is_trained
    return True


def _parents(section: Section, cfg: Path) -> tuple[int, ...]:
    """From a tree file, whose lines hold a class's name and its parent's index."""
    path = locate(section.text("tree"), cfg)
    if path is None or path.is_dir():
        warn(f"{section.describe('tree')} was not found, so boxes cannot be decoded. Put the file beside the cfg.")
        return ()
    parents = []
    for index, line in enumerate(read_names(path, ModelError)):
        word = line.split()[-1]
        parent = -1 if word == "-1" else whole_number(word)
        if parent is None or parent >= index:
            raise ModelError(f"{path}: class {index} ({line}) must end in -1 or the index of an earlier class")
        parents.append(parent)
    if len(parents) != classes_of(section):
        raise ModelError(f"{path} has {len(parents)} classes, and {section} has {classes_of(section)}")
    return tuple(parents)
