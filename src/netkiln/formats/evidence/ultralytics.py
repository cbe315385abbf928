"""The Card that the metadata of an Ultralytics export implies."""

import ast
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from netkiln import limits
from netkiln.errors import ModelError
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.model.documents import read_yaml
from netkiln.tasks.conventions import PRESETS

_OTHER_TASKS = {"segment": "instance-mask", "pose": "pose", "obb": "rotated-box"}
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
    if task not in ("detect", None):
        return card(undecodable=f"an Ultralytics {_OTHER_TASKS.get(task or '', task)} export")
    if lifted and lifted.classes == classes:
        return card(task="detect", decoding=lifted.replace(axes="xy", units="pixels", clip=True))
    if lifted:
        return None
    arguments = _literal(metadata.get("args", ""))
    if metadata.get("end2end") == "True" or (isinstance(arguments, dict) and arguments.get("nms")):
        return card(undecodable="an Ultralytics end-to-end export (export it without nms or end2end)")
    coding = {"boxes": "center", "units": "pixels"} if in_pixels else {}
    if len(shape) == 3 and shape[1] == 4 + classes:
        return card(task="detect", decoding=Decoding(layout="yolov8", classes=classes).replace(**coding))
    if len(shape) == 3 and shape[2] == 5 + classes and task is None:
        return card(task="detect", decoding=Decoding(layout="yolov5", classes=classes).replace(**coding))
    return card(undecodable=f"an Ultralytics export whose output is not plain boxes of {classes} classes")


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
