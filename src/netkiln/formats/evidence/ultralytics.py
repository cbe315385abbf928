"""The Card that the metadata of an Ultralytics export implies."""

import ast
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from netkiln import limits
from netkiln.errors import ModelError
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.model.documents import read_yaml
from netkiln.tasks.conventions import PRESETS

# For each of Ultralytics' tasks, what the name of its layout ends in. YOLOv5 names no task.
_SUFFIXES = {None: "", "detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}
# How many rows an end-to-end export has, unless it was told otherwise.
_USUAL_ROWS = 300
_DETECTOR = Preprocessing(std=(255,), resize="letterbox", pad_value=114)
# YOLOv8's classifiers resize with antialiasing, to which `area` is closest. YOLOv5's use ImageNet's statistics.
_V8_CLASSIFIER = Preprocessing(std=(255,), resize="crop", interpolation="area")
_V5_CLASSIFIER = Preprocessing(**PRESETS["imagenet"][0], resize="crop")


def tensorflow_metadata(path: Path) -> dict[str, str]:
    """What ONNX exports hold as metadata lies beside a SavedModel, and in an archive at the end of a TFLite file."""
    found: object = None
    if path.name == "saved_model.pb" and (beside := path.with_name("metadata.yaml")).is_file():
        found = read_yaml(beside, ModelError)
    elif path.is_file() and zipfile.is_zipfile(path):
        # The model runs without its metadata, so damage there only leaves the Card empty.
        with suppress(zipfile.BadZipFile, ValueError, RecursionError), zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if "meta" in entry.filename and entry.file_size <= limits.DESCRIPTION_FILE.most:
                    content = archive.read(entry)
                    found = json.loads(content) if entry.filename.endswith(".json") else _literal(content.decode())
    return {key: str(value) for key, value in found.items()} if isinstance(found, dict) else {}


def card_from_metadata(
    metadata: Mapping[str, str],
    output_shapes: Iterable[Sequence[int]],
    *,
    in_pixels: bool = True,
    lifted: Decoding | None = None,
) -> Card | None:
    """None unless the metadata is that of Ultralytics: YOLOv5 writes `stride` and `names`, later ones also `task`.

    ONNX exports give boxes `in_pixels`. What TensorFlow's give depends on their version, so it is left to the graph.
    `lifted` is what an NMS at the end of the graph did.
    """
    labels = _labels(metadata.get("names", ""))
    shapes = list(output_shapes)
    if not labels or not shapes or not {"stride", "task"} & metadata.keys():
        return None
    task, shape, classes = metadata.get("task"), tuple(shapes[0]), len(labels)

    def card(preprocessing: Preprocessing = _DETECTOR, **fields: object) -> Card:
        if metadata.get("channels") == "1":
            preprocessing = preprocessing.replace(channels="gray", mean=(0,), std=(255,))
        return Card.model_validate({"labels": labels, "preprocessing": preprocessing, **fields})

    if task in ("classify", None) and shape[1:] == (classes,):
        return card(_V8_CLASSIFIER if task else _V5_CLASSIFIER, task="classify")
    if task not in _SUFFIXES:
        return card(undecodable=f"an Ultralytics {task} export")
    if lifted:
        units = {"units": "pixels"} if in_pixels else {}
        return (
            card(task="detect", decoding=lifted.replace(axes="xy", clip=True, **units))
            if lifted.classes == classes
            else None
        )
    if not (fields := _layout(metadata, shapes, classes)):
        return card(undecodable=f"an Ultralytics export whose outputs are not boxes of {classes} classes")
    if "rtdetr" in f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", ""):
        decoding = Decoding(**fields, boxes="center", units="fractions", nms="none", clip=False)
        return card(_DETECTOR.replace(resize="stretch"), task="detect", decoding=decoding)
    # How a head that was cut from its NMS codes boxes depends on the version too.
    in_pixels &= not (export_arguments(metadata).get("nms") and fields["layout"].startswith("yolo"))
    decoding = Decoding(**fields, units="pixels" if in_pixels else None)
    is_plain = in_pixels and decoding.layout in ("yolov5", "yolov8")
    return card(task="detect", decoding=decoding.replace(boxes="center") if is_plain else decoding)


def export_arguments(metadata: Mapping[str, str]) -> dict[str, Any]:
    return arguments if isinstance(arguments := _literal(metadata.get("args", "")), dict) else {}


def has_extras(metadata: Mapping[str, str]) -> bool:
    """Whether the export gives masks, keypoints or angles."""
    return bool(_SUFFIXES.get(metadata.get("task")))


def _layout(metadata: Mapping[str, str], shapes: Sequence[Sequence[int]], classes: int) -> dict[str, Any] | None:
    """The fields of a Decoding that say where everything lies."""
    task, table = metadata.get("task"), next((shape for shape in shapes if len(shape) == 3), None)
    suffix = _SUFFIXES[task]
    fields: dict[str, Any] = {"classes": classes}
    # The numbers of columns that may follow the scores.
    extras = {int(suffix == "-obb")}
    if (suffix == "-seg" or task is None) and (maps := [shape for shape in shapes if len(shape) == 4]):
        suffix, extras = "-seg", {maps[0][1], maps[0][3]}
    elif suffix == "-pose":
        match _literal(metadata.get("kpt_shape", "")):
            case [int(count), 2 | 3 as numbers] if count > 0:
                extras, fields["keypoints"] = {count * numbers}, (count, numbers)
            case _:
                return None
    if table is None:
        return None
    _, first, last = table
    if task is None and last - 5 - classes in extras:
        return fields | {"layout": f"yolov5{suffix}"}
    is_said = metadata.get("end2end") == "True" or export_arguments(metadata).get("nms")
    # With two classes, a transposed head has the columns of end-to-end rows.
    if task and last - 6 in extras and (is_said or classes != 2 or first == _USUAL_ROWS):
        return fields | {"layout": f"end-to-end{suffix}"}
    return fields | {"layout": f"yolov8{suffix}"} if {first - 4 - classes, last - 4 - classes} & extras else None


def _labels(text: str) -> tuple[str, ...]:
    names = _literal(text)
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        return tuple(str(by_number.get(str(index), index)) for index in range(len(names)))
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def _literal(text: str) -> object:
    """The values are Python literals. Parsing one runs no code."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
