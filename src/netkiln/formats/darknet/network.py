"""From a cfg's sections to a graph whose parameters are still zeros."""

import difflib
from dataclasses import dataclass

import onnx_ir as ir

from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.keys import refuse_unsupported
from netkiln.formats.darknet.layer import HEADS, Layer
from netkiln.formats.darknet.sections import SECTIONS
from netkiln.keywords import Keyword
from netkiln.ops.builder import GraphBuilder
from netkiln.ops.shapes import ShapeError


@dataclass(frozen=True)
class DarknetNetwork:
    net: Section
    builder: GraphBuilder
    layers: tuple[Layer, ...]

    @property
    def heads(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.section.kind in HEADS]

    @property
    def outputs(self) -> list[ir.Value]:
        return [layer.output for layer in self.heads or self.layers[-1:]]


def build_network(sections: list[Section], name: str, size: tuple[int, int] | None, epsilon: float) -> DarknetNetwork:
    net, *layer_sections = sections
    for section in layer_sections:
        refuse_unsupported(section)
        if section.kind not in SECTIONS:
            near = difflib.get_close_matches(section.kind.lower(), SECTIONS, n=1, cutoff=0.8)
            advice = f"Is it [{near[0]}]?" if near else f"netkiln reads {', '.join(sorted(SECTIONS))}."
            raise UnsupportedError(f"{section}: [{section.kind}] is not a layer that netkiln knows", advice)

    builder = GraphBuilder(name)
    network_input = builder.input("input", _input_shape(net, size))
    layers: list[Layer] = []
    for section in layer_sections:
        layer = Layer(section, builder, epsilon, network_input, layers)
        try:
            layer.output = SECTIONS[section.kind](layer)
        except ShapeError as cause:
            raise ModelError(
                f"{section} does not fit its input", str(cause), f"Try a larger {Keyword('size')}."
            ) from cause
        layers.append(layer)
    return DarknetNetwork(net, builder, tuple(layers))


def _input_shape(net: Section, size: tuple[int, int] | None) -> tuple[int, ...]:
    if "inputs" in net and "channels" not in net:
        if size:
            raise UsageError(f"{net.origin} takes a vector, so it has no width and height to set")
        return (1, net.integer("inputs", least=1))
    net.integer("inputs", 0)
    width, height = (net.integer(key, 1 if size else None, least=1) for key in ("width", "height"))
    width, height = size or (width, height)
    return (1, net.integer("channels", least=1), height, width)
