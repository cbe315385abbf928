"""Asks real detectors for their makers' answers, from Python and from the C demo. Exits with 1 on any miss.

python -m benchmarks.detectors [NAME ...]
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import netkiln
from benchmarks import networks
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.pixels import pixel_entry
from netkiln.compiler.targets import find_target
from netkiln.data.images import read_image
from netkiln.engines.base import Engine
from netkiln.packaging.folder import emit_folder
from netkiln.tasks import task_of

# A box as `run --json` gives it.
Record = dict[str, Any]
SKIER, PORTRAIT = (f"data/coco/images/val2017/{number:012}.jpg" for number in (785, 8532))


@dataclass(frozen=True)
class Tolerance:
    pixels: float = 1
    score: float = 0.01
    area: float = 0.02


# With XNNPACK and without, LiteRT's own answers for these files differ by 3 pixels, 0.045 of score and 4.1% of area.
_QUANTIZED = Tolerance(pixels=2, score=0.025, area=0.04)


@dataclass(frozen=True)
class Reference:
    source: str
    # What is known of the best boxes. With none, the demo is held to Python's answer alone.
    best: Sequence[Record] = ()
    options: dict[str, Any] = field(default_factory=dict)
    # None: a QR code on grey.
    image: str | None = SKIER
    count: int | None = None
    tolerance: Tolerance = Tolerance()

    def load(self) -> netkiln.Model:
        return networks.load(networks.Network("", "", f"models/{self.source}", self.options))

    def photo(self, folder: Path) -> Path:
        """As a PPM file, so that Python and the demo see the same pixels."""
        if self.image:
            rgb = read_image(networks.shared_path(self.image))
        else:
            code, rgb = cv2.QRCodeEncoder.create().encode("netkiln"), np.full((384, 384, 3), 128, np.uint8)
            rgb[100:250, 120:270] = cv2.resize(code, (150, 150), interpolation=cv2.INTER_NEAREST)[..., None]
        cv2.imwrite(str(folder / "photo.ppm"), rgb[..., ::-1])
        return folder / "photo.ppm"

    def misses(self, boxes: Sequence[Record], best: Sequence[Record] | None = None) -> list[str]:
        best = self.best if best is None else best
        if len(boxes) < len(best) or self.count not in (None, len(boxes)):
            return [f"{len(boxes)} boxes"]
        # Boxes whose scores all but tie may come in either order.
        tries = ([list(self._differences(box, wanted)) for box in boxes[: len(best) + 1]] for wanted in best)
        return [", ".join(min(found, key=len)) for found in tries if all(found)]

    def _differences(self, box: Record, wanted: Record) -> Iterator[str]:
        pixels, score = self.tolerance.pixels, self.tolerance.score
        limits = {"index": 0, "score": score, "xyxy": pixels, "corners": pixels, "keypoints": (pixels, pixels, score)}
        limits |= {"mask_pixels": self.tolerance.area * wanted.get("mask_pixels", 0)}
        limits |= {"centre_size_radians": (*[pixels] * 4, 0.01)}
        box = box | ({"centre_size_radians": _centre_size_radians(box["corners"])} if "corners" in box else {})
        for key in wanted.keys() & limits.keys():
            if (np.abs(np.subtract(box[key], wanted[key])) > limits[key]).any():
                yield f"{key} is {box[key]}, not {wanted[key]}"


def _box(index: int, score: float, *xyxy: float, **more: int) -> Record:
    return {"index": index, "score": score, **({"xyxy": xyxy} if xyxy else {}), **more}


_DETECT, _RAW_BGR = {"task": "detect"}, {"preprocess": "raw", "channels": "bgr"}
_PADDLE = {"channels": "bgr", "mean": (103.53, 116.28, 123.675), "std": (57.375, 57.12, 58.395)}
# From models/README.md of the test data.
# fmt: off
_TRAINED = {
    "yolov8n": Reference(
        "tflite/yolov8n/yolov8n_int8.tflite", [_box(0, 0.938, 281, 45, 503, 388), _box(30, 0.48)], tolerance=_QUANTIZED
    ),
    "yolov8n-seg": Reference(
        "tflite/yolov8n-seg/yolov8n-seg_int8.tflite",
        [_box(0, 0.731, 275, 33, 497, 385, mask_pixels=29215), _box(30, 0.603, mask_pixels=2629)], tolerance=_QUANTIZED,
    ),
    "yolo26n": Reference(
        "tflite/yolo26n/yolo26n_int8.tflite", [_box(0, 0.94, 0.434 * 640, 0.111 * 425, 0.781 * 640, 0.927 * 425)],
        {"resize": "stretch"}, tolerance=_QUANTIZED,
    ),
    "ssd-mobilenet-v1": Reference(
        "tflite/ssd-mobilenet-v1/detect.tflite", [_box(0, 0.656, 278, 37, 495, 390), _box(34, 0.391)]
    ),
    "blazeface": Reference(
        "tflite/blazeface/face_detection_short_range.tflite", [_box(0, 0.921, 319, 120, 553, 276)], _DETECT, PORTRAIT
    ),
    "wechat-qr-ssd": Reference("caffe/wechat-qr-ssd/detect.prototxt", [_box(1, 1)], {"preprocess": "unit"}, None),
    "picodet-s": Reference(
        "onnx/picodet-s/picodet_s_320_coco.onnx", [_box(0, 0.93, 280, 45, 505, 383)], _DETECT | _PADDLE
    ),
    "yolox-nano": Reference("onnx/yolox-nano/yolox_nano.onnx", options=_RAW_BGR | {"resize": "letterbox"}),
    "fastestdet": Reference("onnx/fastestdet/FastestDet.onnx", options={"preprocess": "unit", "channels": "bgr"}),
    "yunet-n": Reference("onnx/yunet-n/yunet_n_320_320.onnx", [_box(0, 0.84, 356, 70, 384, 93)], _RAW_BGR),
    "ultraface": Reference(
        "caffe/ultraface-slim-320/slim-320.prototxt", [_box(1, 0.921, 355, 64, 383, 98)], {"mean": 127, "std": 128}
    ),
    "face-mask-ssd": Reference(
        "tensorflow/face-mask-ssd/face_mask_detection.pb", [_box(1, 0.831, 355, 67, 384, 95)], {"preprocess": "unit"}
    ),
}
# fmt: on
NAMES = (*_TRAINED, "yolo11n", "yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-nms", "yolo26n-e2e")


def reference_of(name: str) -> Reference:
    if name in _TRAINED:
        return _TRAINED[name]
    known = json.loads(networks.shared_path("models/seeded/expected.json").read_text())[f"{name}.onnx"]
    return Reference(f"seeded/{name}.onnx.xz", known["best"], count=known["count"])


def from_python(engine: Engine, photo: Path) -> list[Record]:
    return list(task_of(engine.model).summarize(engine.predict(photo)).record["boxes"])


def make_demo(model: netkiln.Model, folder: Path) -> None:
    """The folder that `build` writes, without its checks. Files that have not changed are not compiled again."""
    library = emit_artifact(make_plan(model, find_target("host"), Goal()), "net", pixels=pixel_entry(model, "net"))
    for name, content in emit_folder(library, [], 0).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_bytes() != content:
            path.write_bytes(content)
    subprocess.run(["make", "-s", "demo"], cwd=folder, check=True)


def read_demo(printed: str) -> list[Record]:
    boxes = []
    for line in printed.splitlines():
        head, *rest = re.split(r" (mask|keypoints|corners) (?=[-\d. ]+$)", line)
        label, score, *xyxy = head.rsplit(" ", 5)
        box = {"label": label, "score": float(score), "xyxy": list(map(float, xyxy))}
        for kind, text in zip(rest[::2], rest[1::2], strict=True):
            rows = np.array(text.split(), float).reshape(-1, {"mask": 1, "corners": 2, "keypoints": 3}[kind])
            box |= {"mask_pixels": int(text)} if kind == "mask" else {kind: rows.tolist()}
        boxes.append(box)
    return boxes


def _centre_size_radians(corners: Sequence[Sequence[float]]) -> list[float]:
    along, across = np.diff(corners[:3], axis=0)
    return [*np.mean(corners, axis=0), math.hypot(*along), math.hypot(*across), math.atan2(*along[::-1])]


def _misses(name: str, folder: Path) -> dict[str, list[str]]:
    reference = reference_of(name)
    model = reference.load()
    make_demo(model, folder)
    photo, labels = reference.photo(folder), task_of(model).labels
    ours = from_python(netkiln.compile(model, "reference"), photo)
    printed = subprocess.run([folder / "demo", photo], capture_output=True, text=True, check=True).stdout
    theirs = [box | {"index": labels.index(box["label"])} for box in read_demo(printed)]
    return {
        "Python": reference.misses(ours),
        "demo": reference.misses(theirs),
        "demo against Python": reference.misses(theirs, ours[:5]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--folder", type=Path, help="keeps the compiled demos")
    arguments, is_missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.names:
            misses = _misses(name, (arguments.folder or Path(temporary)).absolute() / name)
            print(f"{name:<18}", "; ".join(f"{who}: {found or 'met'}" for who, found in misses.items()), flush=True)
            is_missed |= any(misses.values())
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
