"""A task is one folder and one row, and no code outside tasks/ tells the tasks apart."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest

import netkiln
from netkiln.task_names import LabelledTask, TaskName
from netkiln.tasks import all_tasks, task_named

SOURCE = Path(netkiln.__file__).parent
NAMES = set(get_args(TaskName))
CLASSES = {task.__name__ for task in all_tasks()} | {"BoxLayout", "MapLayout", "RawPrediction"}
# These also name a preprocessing, a kind of token and a kind of source.
WORDS = {"raw", "text", "image"}
# Of a Prediction or a Truth.
FIELDS = {"label", "mask", "boxes", "probabilities"}
# How many lines may, and why.
MAY_NAME_TASKS = {
    "task_names.py": 2,  # the lists themselves
    "model/card.py": 1,  # the parts of a Card, some of which are named for their task
    "training/choice.py": 1,  # the table of the zoo's networks
    "training/prepare.py": 1,  # the table of objectives
    "compiler/lower/attention.py": 1,  # a mask of keys, which is no answer
    "data/datasets/__init__.py": 4,  # readers of two kinds of label, and the words and advice for each kind
    "data/datasets/caffe_lmdb.py": 1,  # one of those readers
    "cli/legacy/segnet/scripts.py": 1,  # SegNet's scripts take masks alone
    "data/datasets/yolo/formats.py": 3,  # the tasks that Ultralytics' data.yaml may name
    "formats/evidence/ultralytics.py": 2,  # Ultralytics' own names for its tasks
}


def switches_in(text):
    """The lines that compare or list tasks' names, test a task's class, or test which field of an answer is filled."""
    tree = ast.parse(text)
    asserted = {part for node in ast.walk(tree) if isinstance(node, ast.Assert) for part in ast.walk(node)}
    for node in ast.walk(tree):
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare):
            parts += [item for part in parts for item in getattr(part, "elts", ())]
        named = {part.value for part in parts if isinstance(part, ast.Constant)} & NAMES
        match node:
            case (
                ast.Compare(ast.Attribute() as read, [ast.Is() | ast.IsNot()])
                | ast.If(ast.Attribute() as read)
                | ast.IfExp(ast.Attribute() as read)
            ):
                found = read.attr in FIELDS and ast.unparse(read.value) != "self" and node not in asserted
            case ast.Compare(left):
                found = named - WORDS or (named and "task" in ast.unparse(left))
            case ast.MatchValue():
                found = named
            case ast.Call(ast.Name("isinstance" | "issubclass"), [_, kinds]):
                found = CLASSES & set(re.findall(r"\w+", ast.unparse(kinds)))
            case _:
                found = len(named) > 1
        if found:
            yield node.lineno


def outside_tasks(pattern):
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob(pattern)}
    return {name: path.read_text("utf-8") for name, path in files.items() if not name.startswith("tasks/")}


@pytest.mark.parametrize(
    "line",
    [
        'a = task == "detect"',
        'a = card.task != "raw"',
        'a = task in ("segment", None)',
        'a = {"classify": 1, "detect": 2}',
        "a = isinstance(task, Detect | Segment)",
        "a = truth.mask is None",
        "a = 1 if answer.boxes else 2",
    ],
)
def test_the_scan_finds_each_kind_of_switch(line):
    assert set(switches_in(f'Card(task="detect")\n{line}')) == {2}


def test_no_other_code_tells_tasks_apart():
    found = {name: set(switches_in(text)) for name, text in outside_tasks("*.py").items()}
    assert {name: len(lines) for name, lines in found.items() if lines} == MAY_NAME_TASKS


def test_no_other_template_names_a_task():
    templates = outside_tasks("*.jinja")
    assert templates
    assert not [name for name, text in templates.items() if any(f'"{task}"' in text for task in NAMES)]


def test_each_folder_is_a_row_and_has_what_its_task_needs():
    assert {path.parent.name for path in SOURCE.glob("tasks/*/__init__.py")} == NAMES
    for name in NAMES:
        task = task_named(name)
        assert (task.name, bool(task.scorer)) == (name, (task.labelled_as or name) in get_args(LabelledTask))
        assert (SOURCE / "tasks" / name / "entry.jinja").exists()
