"""Do detectors learn? Each must overfit eight photos, with no augmentation and at a constant rate.

    python -m benchmarks.overfit [NAME ...] [--size N] [--threads N]

Darknet's start from scratch, with their cfg's own loss, SGD and rate. The others start from their files' weights, with
netkiln's recipe, and get new classes. A run stops as soon as its AP50 on those photos is above 0.9.
"""

import argparse
import dataclasses
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import netkiln
from benchmarks.networks import Network, load, shared_path
from netkiln.data.datasets import Classes, Dataset, Sample, open_dataset
from netkiln.data.images import image_size
from netkiln.formats.darknet import read_cfg
from netkiln.formats.darknet.training import recipe_of
from netkiln.model.recipe import Augmentation, Schedule
from netkiln.passes.size import size_text
from netkiln.training.results import Training

# The side of each one's input. At 96, yolov4-tiny has one cell and anchor for two of the boxes.
SIZES = {"yolov3-tiny": 96, "yolov4-tiny": 128, "yolov4-csp": 64}
_SMALL = {"size": 192}
IMPORTED = {
    "yolov8n": ("tflite/yolov8n/yolov8n_int8.tflite", {}),
    "yolo11n": ("seeded/yolo11n-nms.onnx.xz", {}),
    "yolo26n": ("tflite/yolo26n/yolo26n_int8.tflite", {}),
    "yolox-nano": ("onnx/yolox-nano/yolox_nano.onnx", {"preprocess": "raw", "channels": "bgr"} | _SMALL),
    "picodet-s": ("onnx/picodet-s/picodet_s_320_coco.onnx", {"preprocess": "imagenet"}),
}
_IMAGES = 8
_GOAL = 0.9
_CPU_SECONDS = 15 * 60
_STEPS_BETWEEN_SCORES = 25
# Of the photo's width and height. At these sizes a smaller box is a few pixels.
_SMALLEST_BOX = 0.2


class _Stop(Exception):
    pass


def eight_photos() -> Dataset:
    """The first COCO photos that have one or two boxes, both large. More would share a cell of these small grids."""

    def suits(sample: Sample) -> bool:
        width, height = size = image_size(sample.path)
        sides = [min((x1 - x0) / width, (y1 - y0) / height) for x0, y0, x1, y1 in _corners(sample, size)]
        return len(sides) in (1, 2) and min(sides) >= _SMALLEST_BOX

    coco = open_dataset(shared_path("data/coco"), task="detect")
    chosen = [dataclasses.replace(sample, split="train") for sample in coco.samples if suits(sample)]
    # Other names and one more class, so that heads are resized and no class keeps its trained weights.
    classes = Classes.listed(tuple(f"kind {number}" for number in range(len(coco.classes) + 1)))
    return dataclasses.replace(coco, samples=tuple(chosen[:_IMAGES]), classes=classes, findings=())


def _corners(sample: Sample, size: tuple[int, int]) -> list[tuple[float, float, float, float]]:
    return [box.xyxy for box in sample.read_truth(size).boxes]


def _start(name: str, size: int | None) -> tuple[netkiln.Model, dict[str, Any]]:
    """The Model, and the keywords of its training."""
    if name in IMPORTED:
        source, options = IMPORTED[name]
        model = load(Network(name, "", f"models/{source}", options | ({"size": size} if size else {})))
        schedule = {"policy": "constant", "unit": "step", "warmup": 10}
        return model, {"steps": 10_000, "schedule": schedule, "average": 0}
    cfg = shared_path(f"formats/darknet/{name}.cfg")
    recipe = recipe_of(read_cfg(cfg)).replace(batch=_IMAGES, passes=1, order="listed", schedule=Schedule())
    return netkiln.load(cfg, size=size or SIZES.get(name, 96)), {"recipe": recipe}


def overfit(name: str, photos: Dataset, size: int | None, threads: int) -> bool:
    model, keywords = _start(name, size)
    keywords |= {"augment": Augmentation().model_dump(), "validate_every": _STEPS_BETWEEN_SCORES, "metric": "ap50"}
    start, scores = time.process_time(), []

    def watch(event: object) -> None:
        if isinstance(event, Training) and event.metrics:
            scores.append(event.metrics["ap50"])
            seconds, steps = time.process_time() - start, len(scores) * _STEPS_BETWEEN_SCORES
            print(
                f"{name} at {size_text(model.size)}: best AP50 {scores[-1]:.3f}, {steps} steps, {seconds:.0f} CPU s",
                flush=True,
            )
            if scores[-1] > _GOAL or seconds > _CPU_SECONDS:
                raise _Stop

    with tempfile.TemporaryDirectory() as folder:
        try:
            netkiln.train(model, photos, Path(folder), threads=threads, watch=watch, **keywords)
        except _Stop:
            return scores[-1] > _GOAL
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*SIZES, *IMPORTED], help="also any cfg of the test data folder")
    parser.add_argument("--size", type=int, help="the input's side")
    parser.add_argument("--threads", type=int, default=1)
    options, photos = parser.parse_args(), eight_photos()
    failed = [name for name in options.names if not overfit(name, photos, options.size, options.threads)]
    sys.exit(f"Not learnt: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
