"""Advice names options as data, and each front end spells them so that they work there."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

import netkiln
from netkiln.cli import VERBS
from netkiln.cli.spelling import flag_of, spelled_for
from netkiln.keywords import Keyword, spelled, spelled_by, unspelled

SOURCE = Path(netkiln.__file__).parent
TEXTS = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}
TREES = {file: ast.parse(text) for file, text in TEXTS.items() if "Keyword(" in text}
# A flag in a sentence. Alone in its string it is a C compiler's, and after another program's name it is that one's.
FLAG = re.compile(r"(?<=[ `(])(--[a-z]|-o )|^--[a-z][\w-]* |^--$")
PROGRAM = re.compile("rpicam-vid|torchrun")


def flags_in(text):
    tree = ast.parse(text)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return [s.lineno for s in strings if s not in docstrings and FLAG.search(s.value) and not PROGRAM.search(s.value)]


def test_no_message_below_the_command_line_names_a_flag():
    assert flags_in('f("Add --force.")\nf(f"--size {size} is odd")\nrun("cc", "-o", "--version")') == [1, 2]
    below = {file: text for file, text in TEXTS.items() if not file.startswith("cli/") and re.search("--|-o ", text)}
    # Its flags are a result, not advice: `Evaluation.preprocessing` holds them for pasting.
    del below["tasks/conventions.py"]
    assert not [f"{file}:{line}" for file, text in below.items() for line in flags_in(text)], "Use a Keyword."


def keywords_in(node):
    return [call for call in ast.walk(node) if isinstance(call, ast.Call) and ast.unparse(call.func) == "Keyword"]


def names():
    """Each Keyword's name where it is written out, with one file that has it."""
    calls = [(file, call.args[0]) for file, tree in TREES.items() for call in keywords_in(tree)]
    return {name.value: file for file, name in calls if isinstance(name, ast.Constant)}


def python_keywords():
    functions = [getattr(netkiln, name) for name in netkiln.__all__] + [netkiln.Model.save]
    found = {name for each in functions if inspect.isfunction(each) for name in inspect.signature(each).parameters}
    found |= {f"load_options.{name}" for name in inspect.signature(netkiln.load).parameters}
    for name, field in netkiln.Recipe.model_fields.items():
        inner = type(field.default).model_fields if isinstance(field.default, BaseModel) else ()
        found |= {name, *(f"{name}.{key}" for key in inner)}
    return found


def test_every_keyword_is_taken_by_python_and_has_a_flag():
    taken, used = python_keywords(), names()
    assert "skip_bad" in used
    assert not {name: file for name, file in used.items() if name not in taken}
    assert not {name: file for name, file in used.items() if not any(flag_of(Keyword(name), verb) for verb in VERBS)}


def at_import(node):
    """The nodes that run when their module is imported."""
    yield node
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield from ast.walk(node.args)
    else:
        for child in ast.iter_child_nodes(node):
            yield from at_import(child)


def test_no_keyword_is_spelled_before_the_command_is_known():
    for file, tree in TREES.items():
        nodes = list(at_import(tree))
        held = {
            node.targets[0].id
            for node in nodes
            if isinstance(node, ast.Assign) and keywords_in(node)
            if hasattr(node.targets[0], "id")
        }
        for node in nodes:
            if isinstance(node, ast.FormattedValue) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "str"):
                used = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
                assert not used & {"Keyword", *held}, f"{file} line {node.lineno}"


@pytest.mark.parametrize(
    ("verb", "keyword", "python", "flag"),
    [
        ("build", Keyword("size", (640, 480)), "`size=(640, 480)`", "--size 640x480"),
        ("build", Keyword("samples"), "`samples`", "--images"),
        ("run", Keyword("samples", 8), "`samples=8`", "--samples 8"),
        ("build", Keyword("folder", "my net"), "`folder='my net'`", "-o 'my net'"),
        ("run", Keyword("mean", (0.5, 104.0)), "`mean=(0.5, 104.0)`", "--mean 0.5,104"),
        ("run", Keyword("cuda_graph", False), "`cuda_graph=False`", "--no-cuda-graph"),
        ("train", Keyword("optimizer.rate", 0.01), "`optimizer={'rate': 0.01}`", "--rate 0.01"),
        ("train", Keyword("precision", "bf16"), "`precision='bf16'`", "--mixed-precision bf16"),
        ("train", Keyword("freeze", []), "`freeze=[]`", "--freeze none"),
        ("eval", Keyword("skip_bad", True), "`skip_bad=True`", "`netkiln train --skip-bad`"),
    ],
)
def test_each_front_end_spells_an_option_in_its_own_way(verb, keyword, python, flag):
    assert str(keyword) == python
    with spelled_by(unspelled):
        from_another_process = f"Add {keyword}."
    with spelled_for(verb):
        assert str(keyword) == flag
        assert spelled(from_another_process) == f"Add {flag}."
