"""Which of a graph's constants training changes, and in what role."""

import json
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.engines.torch.layer import Integers
from netkiln.engines.torch.movement import range_of
from netkiln.model import Model
from netkiln.model.graph import MISSING, MULTIPLIERS, Array, add_constant, constant_of, dtype_of, name_of, shape_of
from netkiln.ops import ARITHMETIC, CARRIERS, OPERATORS, PRODUCTS
from netkiln.ops.table import Role
from netkiln.passes.integer import is_quantized

_ROLES = {name: record.weights for name, record in OPERATORS.items() if record.weights}
# Folded and equalised layers have weights of any size, so quantized ones are learned in steps of their own grid.
# With this many to the unit, Adam's usual rates suit them.
_STEPS_PER_UNIT = 100
# A step of an int32 bias is a weight's step times an input's, and inputs are about this many steps from zero.
_USUAL_INPUT = 64


@dataclass(frozen=True)
class Weight:
    # The constant's.
    name: str
    # The first layer that uses it.
    node: ir.Node = field(repr=False)
    role: Role
    # Multipliers of the learning rate and the weight decay. None: the model's file says nothing of decay.
    rate: float = 1.0
    decay: float | None = None
    # How it is learned, if it is stored as integers.
    integers: Integers | None = None

    def learned(self, stored: Array) -> Array:
        """The parameter's values."""
        return stored if self.integers is None else stored.astype(np.float32) / np.float32(self.integers.per_unit)

    def stored(self, learned: Array) -> Array:
        """The constant's values, before they are cast to its type."""
        if (integers := self.integers) is None:
            return learned
        return np.asarray(
            np.rint(learned * np.float32(integers.per_unit)).astype(float).clip(integers.low, integers.high)
        )


def find_weights(model: Model) -> list[Weight]:
    found: dict[str, Weight] = {}
    quantized = is_quantized(model)
    places = [place for place, node in enumerate(model.graph) if node.op_type in PRODUCTS] or [0]
    for place, node in enumerate(model.graph):
        multipliers = json.loads(node.metadata_props.get(MULTIPLIERS, "{}"))
        for index, (value, role) in enumerate(zip(node.inputs, _ROLES.get(node.op_type, ()), strict=False)):
            source, dequantizer = _origin(value)
            if role is None or source is None or (dequantizer is None and dtype_of(source).kind != "f"):
                continue
            is_arithmetic = node.op_type in ARITHMETIC
            if is_arithmetic and (role == "statistic" or not (multipliers or _is_learned(node, index, place, places))):
                continue
            # Between quantized layers, a float factor only converts from one grid to another.
            if node.op_type == "Mul" and quantized and dequantizer is None:
                continue
            integers = _integers(model, source, role) if dequantizer else None
            rate, decay = multipliers.get(str(index), (1.0, None))
            found.setdefault(
                name_of(source), Weight(name_of(source), node, role, rate, 0.0 if integers else decay, integers)
            )
    return list(found.values())


def separate_constants(graph: ir.Graph) -> None:
    """Exporters merge equal constants, such as a fresh scale and a fresh variance. Training must tell them apart."""
    for node in graph:
        if node.op_type not in _ROLES or MISSING in node.metadata_props:
            continue
        for index, value in enumerate(node.inputs):
            array = constant_of(value)
            if value and array is not None and len(value.uses()) > 1 and array.size and (array == array.flat[0]).all():
                node.replace_input_with(index, add_constant(graph, f"{node.name}.input{index}", array))


def _origin(value: ir.Value | None) -> tuple[ir.Value | None, ir.Node | None]:
    """The constant that a value is a form of, and the DequantizeLinear that reads it, if one does."""
    reader = None
    while value is not None and value.const_value is None:
        reader = value.producer()
        value = reader.inputs[0] if reader and reader.op_type in CARRIERS else None
    return value, reader if reader and reader.op_type == "DequantizeLinear" else None


def _is_learned(node: ir.Node, index: int, place: int, linear_places: list[int]) -> bool:
    """Tells a bias or a scale per channel from the constants of preprocessing, formulas and box decoding."""
    other = node.inputs[1 - index]
    source = other.producer() if other else None
    is_inside = linear_places[0] < place < linear_places[-1] or (source is not None and source.op_type in PRODUCTS)
    return is_inside and sum(size > 1 for size in shape_of(node.inputs[index])) == 1


def _integers(model: Model, constant: ir.Value, role: Role) -> Integers:
    low, high = range_of(constant)
    if role == "kernel" and low < 0:
        bits = model.card.quantization.weight_bits if model.card.quantization else 32
        high, array = min(high, 2 ** (bits - 1) - 1), np.asarray(constant_of(constant))
        low, high = min(-high, int(array.min())), max(high, int(array.max()))
    return Integers(low, high, _STEPS_PER_UNIT * (_USUAL_INPUT if dtype_of(constant).itemsize == 4 else 1))
