"""A folder with small models and data, on which every verb can be run."""

import struct
from pathlib import Path

import numpy as np

from netkiln.model import Card
from netkiln.ops.builder import GraphBuilder

from support.toys import UNIT, painted, plain, save, stripes

DARKNET = "obj.data net.cfg net.weights"


def write_segmenter(name="painter", labels=("red", "green", "blue"), stem="a"):
    """net.onnx, which finds each pixel's strongest channel, and masks/ with three labelled photos."""
    net = GraphBuilder(name)
    x = net.input(f"{name} in", (1, 3, 8, 12))
    for layer in (f"{name} first", f"{name} last"):
        x = net.op("Conv", x, 2 * np.eye(3).reshape(3, 3, 1, 1), name=layer)
    net.finish([x], Card(task="segment", labels=labels, preprocessing=UNIT)).save("net.onnx")
    for number in range(3):
        mask = np.roll(stripes(0, 1, 2), number, axis=1)
        save(Path("masks/images", f"{stem}{number}.png"), painted(mask))
        save(Path("masks/masks", f"{stem}{number}.png"), mask)
    save(Path("masks/classes.txt"), "\n".join(label.replace("\n", " ") for label in labels))


def write_darknet(labels=("fire", "smoke"), stem="a"):
    """The files of DARKNET, and list.txt. It finds a box of the first class in red, and of the second in blue."""
    words = "[net] width=32 height=32 channels=3 [local_avgpool] size=16 stride=16 padding=0 "
    words += "[convolutional] filters=7 size=1 activation=linear [yolo] classes=2 num=1 anchors=12,8"
    save(Path("net.cfg"), words.replace(" ", "\n"))
    values = [0, 0, 0, 0, -20, -20, -20, *[0] * 12, 22, 0, 22, 22, 0, 0, 0, 0, 22]
    save(Path("net.weights"), struct.pack("<3iQ28f", 0, 2, 5, 0, *values))
    save(Path("obj.names"), "\n".join(labels))
    save(Path("obj.data"), "classes=2\ntrain=list.txt\nvalid=list.txt\nnames=obj.names\n")
    for index, color in enumerate(("red", "blue")):
        save(Path("obj", f"{stem}{index}.png"), plain(color, 32, 32))
        save(Path("obj", f"{stem}{index}.txt"), f"{index} 0.25 0.25 0.375 0.25\n")
    save(Path("list.txt"), "".join(f"obj/{stem}{index}.png\n" for index in range(2)))


def enter_project(folder, monkeypatch):
    """Works in a folder that holds a segmenter and a Darknet project."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("netkiln.jobs.cache_folder", lambda: folder / "cache")
    write_segmenter()
    write_darknet()
