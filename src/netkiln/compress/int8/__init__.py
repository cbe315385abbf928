"""INT8: from a float Model and calibration samples to a QDQ Model."""

from collections import Counter
from dataclasses import dataclass

from netkiln.compress.int8.quantizer import Quantizer, meet_score
from netkiln.model import Model
from netkiln.model.card import Rescale
from netkiln.model.graph import dtype_of, layer_names, name_of
from netkiln.ops import of_kind
from netkiln.passes.integer import to_integer
from netkiln.passes.integer.true_units import is_gain, meaning_of

__all__ = ["Quantizer", "Summary", "meet_score", "summarise"]

# These may give floats, but compute on integers, or not at all.
_UNLISTED = of_kind("integer", "reshape", "transpose") | {"DequantizeLinear"}


@dataclass(frozen=True)
class FloatLayer:
    name: str
    operator: str
    # Whether it was kept for accuracy's sake. Others have no integer form, or follow a layer without one.
    kept: bool


@dataclass(frozen=True)
class Summary:
    weight_bits: int
    rescale: Rescale
    # How many tensors each method of calibration clipped, and how many have a range for each channel.
    methods: dict[str, int]
    equalised: int
    float_layers: tuple[FloatLayer, ...]


def summarise(model: Model) -> Summary:
    settings = model.card.quantization
    assert settings is not None
    meanings = [meaning for meaning in map(meaning_of, model.graph) if meaning]
    floats = [
        FloatLayer(name_of(node), node.op_type, not set(settings.kept_float).isdisjoint(layer_names(node)))
        for node in to_integer(model).graph
        if node.op_type not in _UNLISTED and not is_gain(node) and dtype_of(node.outputs[0]).kind == "f"
    ]
    methods = dict(Counter(meaning.method for meaning in meanings).most_common())
    equalised = sum(len(meaning.steps) > 1 for meaning in meanings)
    return Summary(settings.weight_bits, settings.rescale, methods, equalised, tuple(floats))
