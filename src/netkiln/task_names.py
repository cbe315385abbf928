"""The tasks. Each name is a folder of tasks/. They stand here, since Cards and the command line must not load those."""

from typing import Literal

# Those that a data set can be labelled for.
LabelledTask = Literal["classify", "segment", "detect", "text", "depth", "image"]
# The last is the first to look for its evidence in a graph.
TaskName = Literal["embed", "pose", LabelledTask, "raw"]
# The families of detectors. Each is a row of tasks/detect/presets.py.
LayoutName = Literal[
    "yolov5", "yolov5-seg", "yolov8", "yolov8-seg", "yolov8-pose", "yolov8-obb",
    "end-to-end", "end-to-end-seg", "end-to-end-pose", "end-to-end-obb",
    "yolov5-heads", "yolov7-heads", "yolov8-heads", "yolox", "picodet", "nanodet", "nanodet-plus", "fastestdet",
    "detr", "rt-detr", "yunet", "blazeface", "ultraface", "face-mask-ssd", "separate", "decoded", "darknet", "custom",
]  # fmt: skip
