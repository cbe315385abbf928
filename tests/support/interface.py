"""The interface that the docs show, as a set of lines. One is taken away by hand, with an entry in the changelog.

To pin what has been added: cd tests && python -m support.interface
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
import tempfile
import typing
from pathlib import Path

import typer

import netkiln
from netkiln import errors
from netkiln.cli import app, main
from netkiln.cli.legacy.tools import EXAMPLES
from netkiln.engines.base import Engine

from support import ROOT, lessons, toys
from support.detectors import block_photos

PINNED = ROOT / "tests" / "fixtures" / "interface"
# Their keys depend on the model or the data.
_FREE_KEYS = ("inputs", "outputs", "splits", "shares", "methods")


def _signature(name, function):
    yield f"{name}()"
    parameters = (item for item in inspect.signature(function).parameters.values() if item.name != "self")
    for place, parameter in enumerate(parameters):
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
        yield f"{name}({f'{place}: ' * positional}{parameter.name}{default})"


def _members(owner, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{owner}.{field.name}" for field in dataclasses.fields(kind))
    yield from (f"{owner}.{name}" for name in getattr(kind, "model_fields", ()))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("netkiln")):
        for name, member in vars(base).items():
            if inspect.isfunction(member):
                yield from _signature(owner if name == "__call__" else f"{owner}.{name}", getattr(kind, name))
            elif isinstance(member, property | functools.cached_property):
                yield f"{owner}.{name}"


def python_lines(folder):
    yield from (f"errors.{name}" for name, item in vars(errors).items() if inspect.isclass(item))
    yield from _members("engine", Engine)
    for name in netkiln.__all__:
        item = getattr(netkiln, name)
        yield name
        if inspect.isclass(item):
            yield from _members(name, item)
            continue
        yield from _signature(name, item)
        result = inspect.signature(item).return_annotation
        for kind in (result, *typing.get_args(result)):
            if dataclasses.is_dataclass(kind) and kind.__name__ not in netkiln.__all__:
                yield from _members(f"{name}()", kind)


def _choices(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else [c for part in parts for c in _choices(part)]


def command_lines(folder):
    for verb, command in typer.main.get_command(app).commands.items():
        yield verb
        types = inspect.get_annotations(command.callback)
        for parameter in command.params:
            yield from (f"{verb} {spelling}" for spelling in (*parameter.opts, *parameter.secondary_opts))
            yield from (f"{verb} {parameter.opts[0]} {choice}" for choice in _choices(types.get(parameter.name)))


def older_tools_lines(folder):
    """Each flag that is taken, as the verb's help lists it."""
    for example in EXAMPLES:
        out = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.suppress(SystemExit):
            main([*example.split(), "-h"])
        command = re.match(r"Usage: netkiln ((?:[a-z]\w* )+)", out.getvalue())[1].strip()
        yield command
        for spellings, values in re.findall(
            r"(?m)^  (-\S+(?:, -\S+)*)((?: VALUE\S*)*)(?! +Refused)(?:  |$)", out.getvalue()
        ):
            yield from (f"{command} {spelling}{values}" for spelling in spellings.split(", "))


def _keys(prefix, item):
    if isinstance(item, list):
        for element in item:
            yield from _keys(f"{prefix}[]", element)
    elif isinstance(item, dict) and not prefix.endswith(_FREE_KEYS):
        for key, value in item.items():
            yield f"{prefix}.{key}"
            yield from _keys(f"{prefix}.{key}", value)


def _models():
    labels = tuple(toys.PRIMARIES)
    detector = toys.fixed_detector([(0, 0.9, 2, 2, 20, 20)], labels)
    return {"classifier": lessons.classifier(labels=labels), "segmenter": toys.color_segmenter(), "detector": detector}


def json_lines(folder):
    for name, model in _models().items():
        model.save(folder / f"{name}.onnx")
    lessons.class_set(folder / "classes")
    lessons.mask_set(folder / "masks")
    block_photos(folder / "boxes")
    toys.save(lessons.class_set(folder / "damaged") / "red" / "0.png", b"not an image")
    commands = """
        build classifier.onnx -o c --precision int8 --images classes --target portable
        inspect classifier.onnx
        check classifier.onnx --images classes --precision fp16
        check segmenter.onnx --against other.onnx --images masks/val
        profile classifier.onnx --images classes/red
        quantize classifier.onnx -o int8.onnx --precision int8 --data classes
        quantize classifier.onnx -o fp16.onnx --precision fp16 --images classes
        convert classifier.onnx -o copy.onnx
        run classifier.onnx classes/red/0.png
        run segmenter.onnx masks/val/0.png -o seen
        run detector.onnx classes/red/0.png
        eval classifier.onnx --data classes
        eval segmenter.onnx --data masks
        eval detector.onnx --data boxes
        data damaged
        data boxes --anchors 2 --size 64x64
        train classifier.onnx --data classes -o run --steps 2 --threads 1
        targets
        cache
    """
    toys.color_segmenter(blur=3).save(folder / "other.onnx")
    for words in map(str.split, commands.strip().splitlines()):
        out = io.StringIO()
        with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.suppress(SystemExit):
            main([*words, "--json", "--debug"])
        yield from _keys(words[0], json.loads(out.getvalue()))


def header_lines(folder):
    """Each macro's name, with its value if that is a status, and each whole declaration."""
    models = _models()
    models["int8"] = netkiln.quantize(models["classifier"], "int8", lessons.class_set(folder / "classes"))
    models["signed"] = netkiln.load(PINNED.with_name("v2") / "tflite-micro.onnx")
    for kind, model in models.items():
        netkiln.build(model, folder / kind, name="net", target="portable")
        for header in ("net.h", "net_pool.h"):
            text = re.sub(r"(?s)/\*.*?\*/|#ifdef __cplusplus.*?#endif", "", (folder / kind / header).read_text())
            for name, status in re.findall(r"#define (\S+)( \(-\d+\))?", text):
                yield f"{header}: #define {name}{status}"
            code = re.sub(r"private_state\[\d+\]", "private_state[]", " ".join(re.sub(r"#.*", "", text).split()))
            yield from (f"{header}: {part.strip()}" for part in re.findall(r"(?:\{[^}]*\}|[^;{])+;", code))


PARTS = {
    "python": python_lines,
    "commands": command_lines,
    "older-tools": older_tools_lines,
    "json": json_lines,
    "header": header_lines,
}


def _names(text):
    return set(re.findall(r"[A-Za-z_]\w*", re.sub(r"(?<=\w)-(?=\w)", "_", text)))


def shown(part, lines):
    """The lines all of whose names the user docs have as code. `--help` and the header are docs themselves."""
    if part not in ("python", "json"):
        return set(lines)
    pages = [page for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) if page.name != "architecture.md"]
    code = (span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text("utf-8")))
    names = _names(" ".join(code))
    return {line for line in lines if _names(line.partition("=")[0]) <= names}


def pinned(part):
    path = PINNED / f"{part}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    PINNED.mkdir(exist_ok=True)
    for part, lines in PARTS.items():
        with tempfile.TemporaryDirectory() as name:
            found = pinned(part) | shown(part, lines(Path(name)))
        (PINNED / f"{part}.txt").write_text("".join(f"{line}\n" for line in sorted(found)))
