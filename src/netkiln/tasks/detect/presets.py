"""The families of detectors. Each fills the fields of a Decoding that its Card leaves open."""

import math
from typing import Any

from netkiln.model import Decoding
from netkiln.task_names import LayoutName

Preset = dict[str, Any]


def _outputs(text: str) -> Preset:
    return {"outputs": tuple(tuple(output.split()) for output in text.split(","))}


def _squares(*levels: tuple[float, ...]) -> tuple[Any, ...]:
    return tuple(tuple((side, side) for side in level) for level in levels)


def _pairs(*levels: tuple[float, ...]) -> tuple[Any, ...]:
    return tuple(tuple(zip(level[::2], level[1::2], strict=True)) for level in levels)


_THREE, _FOUR = {"strides": (8, 16, 32)}, {"strides": (8, 16, 32, 64)}
_CELLS = {"grid": "strides", "boxes": "center", "units": "strides"}
_BEST, _CLIPPED = {"best_class_only": True}, {"best_class_only": True, "clip": True}
# Exports that decode their own boxes. Their `units` differ by format, so the graph is asked.
_YOLOV5 = _THREE | _CLIPPED | {"boxes": "center"}
_YOLOV8 = _YOLOV5 | {"planar": True}
_ROWS = {"boxes": "corners", "nms": "none", "clip": True}
_COCO_POSE = {"keypoints": (17, 3)}
_BINS = _CELLS | _CLIPPED | {"boxes": "distances", "bins": 8, "cell_offset": 0.5}
_QUERIES = _outputs("classes, box") | {"boxes": "center", "units": "fractions", "nms": "none"}
_SSD = _CELLS | {"cell_offset": 0.5, "units": "anchors", "offset_scale": 0.1, "size_scale": 0.2, "sizes": "exp"}
_ANCHOR_HEADS = _outputs("box objectness classes") | _CELLS | _THREE | _CLIPPED
_ANCHOR_HEADS |= {"by_anchor": True, "activation": "sigmoid", "objectness_activation": "sigmoid"}
_ANCHOR_HEADS |= {"cell_offset": -0.5, "offset_activation": "sigmoid", "offset_scale": 2}
_ANCHOR_HEADS |= {"size_activation": "sigmoid", "size_scale": 2, "sizes": "square"}
_YOLOV5_ANCHORS = _pairs((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326))
_YOLOV7_ANCHORS = _pairs((12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401))
_FACE_MASK_ANCHORS = tuple(
    ((a, a), (b, b), *((a * math.sqrt(ratio), a / math.sqrt(ratio)) for ratio in (0.62, 0.42)))
    for a, b in ((0.04, 0.056), (0.08, 0.11), (0.16, 0.22), (0.32, 0.45), (0.64, 0.72))
)

# fmt: off
PRESETS: dict[LayoutName, Preset] = {
    "yolov5": _outputs("box objectness classes") | _YOLOV5 | {"units": "pixels"},
    "yolov5-seg": _outputs("box objectness classes mask, prototypes") | _YOLOV5,
    "yolov8": _outputs("box classes") | _YOLOV8 | {"units": "pixels"},
    "yolov8-seg": _outputs("box classes mask, prototypes") | _YOLOV8,
    "yolov8-pose": _outputs("box classes keypoints") | _YOLOV8 | _COCO_POSE,
    "yolov8-obb": _outputs("box classes angle") | _YOLOV8 | {"nms": "probiou", "clip": False},
    "end-to-end": _outputs("box score class") | _ROWS,
    "end-to-end-seg": _outputs("box score class mask, prototypes") | _ROWS,
    "end-to-end-pose": _outputs("box score class keypoints") | _ROWS | _COCO_POSE,
    "end-to-end-obb": _outputs("box score class angle") | _ROWS | {"boxes": "center", "clip": False},
    "yolov5-heads": _ANCHOR_HEADS | {"anchors": _YOLOV5_ANCHORS},
    "yolov7-heads": _ANCHOR_HEADS | {"anchors": _YOLOV7_ANCHORS},
    "yolov8-heads": _outputs("box classes") | _BINS | _THREE | {"bins": 16, "activation": "sigmoid"},
    "yolox": _outputs("box objectness classes") | _CELLS | _THREE | {"sizes": "exp"},
    "picodet": _outputs("classes, box") | _BINS | _FOUR,
    "nanodet": _outputs("classes, box") | _BINS | _THREE,
    "nanodet-plus": _outputs("classes box") | _BINS | _FOUR | {"cell_offset": 0},
    "fastestdet": _outputs("objectness box classes") | _CELLS | _BEST | {
        "strides": (16,), "anchors": _squares((1,)), "anchor_units": "fractions",
        "offset_activation": "tanh", "size_activation": "sigmoid", "exponents": (0.6, 0.4),
    },
    "detr": _QUERIES | _BEST | {"activation": "softmax", "background": "last"},
    "rt-detr": _QUERIES | {"activation": "sigmoid"},
    "yunet": _outputs("classes, objectness, box, keypoints") | _CELLS | _THREE | {
        "sizes": "exp", "exponents": (0.5, 0.5), "keypoints": (5, 2),
    },
    "blazeface": _outputs("box keypoints, classes") | _CELLS | {
        "strides": (8, 16), "anchors": _squares((1,) * 2, (1,) * 6), "cell_offset": 0.5, "units": "pixels",
        "activation": "sigmoid", "keypoints": (6, 2),
    },
    "ultraface": _outputs("classes, box") | _SSD | _FOUR | {
        "anchors": _squares((10, 16, 24), (32, 48), (64, 96), (128, 192, 256)), "clip_anchors": True,
        "background": "first", "first_class": 1,
    },
    "face-mask-ssd": _outputs("box, classes") | _SSD | _CLIPPED | {
        "grid": "even", "strides": (8, 16, 32, 64, 128), "anchors": _FACE_MASK_ANCHORS, "anchor_units": "fractions",
        "across_classes": True,
    },
    "separate": _outputs("box, classes") | {"axes": None},
    "decoded": _outputs("box, score, class") | {"boxes": "corners", "units": "pixels"},
    # Its `heads` say the rest.
    "darknet": {},
    "custom": {},
}
# fmt: on
# What holds where neither the Card nor its preset says otherwise.
_USUAL: Preset = {"axes": "xy", "nms": "iou"}


def preset_of(layout: LayoutName) -> Preset:
    return {name: value for name, value in (_USUAL | PRESETS[layout]).items() if value is not None}


def completed(decoding: Decoding) -> Decoding:
    stated = {name: value for name, value in decoding if value not in (None, ())}
    return Decoding(**preset_of(decoding.layout) | stated)


def padding_of(layout: str | None) -> dict[str, Any]:
    """Claims on how a family of detectors fills its letterbox, which no flag says."""
    if not (layout or "").startswith(("yolo", "end-to-end")):
        return {}
    return {"preprocessing.pad_value": 114, "preprocessing.pad_anchor": "top-left" if layout == "yolox" else "center"}
