"""Parsing a prototxt: its layers in the current form, with their lines, and the fields that we do not know."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf import text_format

from netkiln import limits
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.caffe.schema import V1_TYPES, Message, choice, new
from netkiln.text import require_unicode, some

_OPENERS, _CLOSERS = ("{", "<"), ("}", ">")
_SOLVER_FIELDS = {"net", "train_net", "net_param", "train_net_param", "base_lr"}
_Numbers = dict[str, list[int]]
# protobuf takes a number for a field's name too.
_NAME = re.compile(r"\w")
# Fields that choose an implementation, or serve training alone.
_IDLE = re.compile(r"(^|\.)engine$|filler|^param\.|cudnn|^(forward|backward)_(type|math)$")


@dataclass(frozen=True)
class Prototxt:
    origin: str
    net: Message
    # One for each of `net.layer`.
    lines: tuple[int, ...]
    # The lines of each unknown field, by a path such as "convolution_param.hole".
    unknown: dict[str, list[int]]
    # The layers that have each, as indices into `net.layer`.
    unknown_in: dict[str, list[int]]

    def unknown_fields(self) -> list[str]:
        """For each, "FILE line N: the unknown field NAME"."""
        return _places(self.origin, self.unknown)

    def unknown_settings(self) -> Iterator[tuple[Message, str]]:
        """Each layer with an unknown field that may change what it computes, and that field."""
        for name, indices in self.unknown_in.items():
            if not _IDLE.search(name):
                yield from ((self.net.layer[index], name) for index in indices)


class SolverFile(ModelError):
    """The text is a solver's. `net` is the path of the network that it names, or empty."""

    def __init__(self, origin: str, net: str) -> None:
        missing = f"The network that it names, {net}, was not found. " if net else ""
        super().__init__(f"{origin} is a solver, not a network", f"{missing}Give the network's own prototxt.")
        self.net = net


def parse(text: str, origin: str) -> Prototxt:
    # Pages that a prototxt is copied from indent it with no-break spaces.
    text = text.replace("\u00a0", " ")
    if not text.isascii():
        for number, line in enumerate(text.split("\n"), 1):
            require_unicode(line.partition("#")[0], origin, ModelError, number)
    lines, unknown, unknown_in = _outline(text, origin)
    if _SOLVER_FIELDS & set(unknown):
        solver = _parse_as("Solver", text, origin)
        raise SolverFile(origin, solver.net or solver.train_net)
    net = _parse_as("Net", text, origin)
    if net.layer and net.layers:
        raise ModelError(f"{origin} mixes `layer` with the older `layers`", "Caffe takes one form or the other.")
    if net.layers and "layer" in unknown:
        raise UnsupportedError(
            f"{origin} line {unknown['layer'][0]}: the V0 form, with `layer` inside `layers`, is not supported",
            "Caffe's upgrade_net_proto_text converts it.",
        )
    net.layer.extend([_upgraded(layer) for layer in net.layers])
    net.ClearField("layers")
    if not net.layer:
        raise ModelError(f"{origin} has no layers", "A Caffe network is a list of `layer { ... }` blocks.")
    return Prototxt(origin, net, tuple(lines), unknown, unknown_in)


def parse_solver(text: str, origin: str) -> tuple[Message, list[str]] | None:
    """The solver and the places of its unknown fields, or None if the text is not a solver's."""
    text = text.replace("\u00a0", " ")
    if not _SOLVER_FIELDS & set(_outline(text, origin)[1]):
        return None
    return _parse_as("Solver", text, origin), _places(origin, _outline(text, origin, "Solver")[1])


def _places(origin: str, unknown: dict[str, list[int]]) -> list[str]:
    places = []
    for name, lines in unknown.items():
        places.append(f"{origin} line{'s' * (len(lines) > 1)} {some(list(map(str, lines)))}: the unknown field {name}")
    return places


def _parse_as(kind: str, text: str, origin: str) -> Message:
    try:
        return text_format.Parse(text, new(kind), allow_unknown_field=True)
    except text_format.ParseError as cause:
        # The message reads "line:column : 'the line': reason", and the line may be the whole file.
        reason = str(cause).partition(" : ")[2].rpartition("': ")[2] or str(cause)
        place = f"{origin} line {cause.GetLine()}" if cause.GetLine() else origin
        advice = ["A `{` is not closed: the file may be cut short."] if text.count("{") > text.count("}") else []
        raise ModelError(f"{place} is not valid prototxt: {reason[:200]}", *advice) from cause


def _outline(text: str, origin: str, kind: str = "Net") -> tuple[list[int], _Numbers, _Numbers]:
    """The lines of the layers, and the lines and layers of unknown fields. protobuf's parser reports none of it."""
    layers: list[int] = []
    unknown, unknown_in = defaultdict(list), defaultdict(list)
    # The name and descriptor of each open block; an unknown block has no descriptor.
    blocks = [("", new(kind).DESCRIPTOR)]
    reached = 0

    def counted_lines() -> Iterator[str]:
        nonlocal reached
        for content in text.split("\n"):
            reached += 1
            yield content

    # It takes a line only when it needs a token from it.
    tokens = text_format.Tokenizer(counted_lines())
    name, field = "", None
    while not tokens.AtEnd():
        token, line = tokens.token, reached
        tokens.NextToken()
        if token in _OPENERS:
            if len(blocks) == 1 and name in ("layer", "layers"):
                layers.append(line)
            limits.LAYERS.check(len(layers), f"{origin} line {line}")
            limits.NESTING.check(len(blocks), f"{origin} line {line}")
            blocks.append((name, field and field.message_type))
        elif token in _CLOSERS and len(blocks) > 1:
            name, field = blocks.pop()[0], None
            if parent := blocks[-1][1]:
                field = parent.fields_by_name.get(name)
        elif _NAME.match(token) and tokens.token in (":", *_OPENERS):
            known = blocks[-1][1]
            name, field = token, known and known.fields_by_name.get(token)
            if known and not field:
                path = ".".join([block for block, _ in blocks[2:]] + [name])
                unknown[path].append(line)
                if len(blocks) > 1 and blocks[1][0] in ("layer", "layers"):
                    unknown_in[path].append(len(layers) - 1)
    return layers, dict(unknown), dict(unknown_in)


def _upgraded(old: Message) -> Message:
    """A V1 layer in the current form."""
    renamed = ("type", "param", "blobs_lr", "weight_decay", "blob_share_mode")
    fields = {field.name: value for field, value in old.ListFields() if field.name not in renamed}
    layer = new("Layer", type=V1_TYPES.get(choice(old, "type"), ""), **fields)
    for name, rate, decay in itertools.zip_longest(old.param, old.blobs_lr, old.weight_decay):
        layer.param.add(name=name, lr_mult=rate, decay_mult=decay)
    return layer
