"""Boxes and faults, in Darknet's own lines and JSON."""

import json
import sys

from typer import Exit

from netkiln.cli.legacy.darknet.project import Project
from netkiln.errors import DataError, OutputError
from netkiln.model.graph import Array
from netkiln.report.text import error_text, printable
from netkiln.tasks.results import Box, Prediction


def shown(prediction: Prediction) -> list[Box]:
    return [box for box in prediction.boxes if not box.label.startswith("dont_show")]


def print_boxes(boxes: list[Box], *, extended: bool) -> None:
    for box in sorted(boxes, key=lambda box: box.xyxy[0]):
        left, top, right, bottom = box.xyxy
        place = f"(left_x: {round(left):4}   top_y: {round(top):4}   "
        place += f"width: {round(right - left):4}   height: {round(bottom - top):4})"
        print(f"{printable(box.label)}: {box.score:.0%}" + f"\t{place}" * extended, flush=True)


def relative(box: Box, rgb: Array) -> dict[str, float]:
    (left, top, right, bottom), (height, width) = box.xyxy, rgb.shape[:2]
    centre = {"center_x": (left + right) / 2 / width, "center_y": (top + bottom) / 2 / height}
    return centre | {"width": (right - left) / width, "height": (bottom - top) / height}


def frame_json(number: int, path: str | None, boxes: list[Box], rgb: Array) -> str:
    """Darknet's own layout, for the scripts that read it by lines."""
    objects = []
    for box in boxes:
        place = ", ".join(f'"{key}":{value:f}' for key, value in relative(box, rgb).items())
        start = f'"class_id":{box.index}, "name":{json.dumps(box.label)}'
        objects.append(f'  {{{start}, "relative_coordinates":{{{place}}}, "confidence":{box.score:f}}}')
    listed = ", \n".join(objects)
    name = "" if path is None else f' "filename":{json.dumps(path)}, \n'
    return f'{{\n "frame_id":{number}, \n{name} "objects": [ \n{listed}\n ] \n}}'


def report_fault(error: DataError | OutputError, faults: list[str]) -> None:
    faults.append(error.message)
    print(error_text(error), file=sys.stderr)


def finish(project: Project, faults: list[str]) -> None:
    if "-benchmark_layers" in project.given:
        project.command("profile").run()
    if faults:
        raise Exit(2)
