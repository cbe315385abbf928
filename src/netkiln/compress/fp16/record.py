"""What an FP16 Model records about its repair."""

from typing import Annotated, Literal

import onnx_ir as ir
from pydantic import BaseModel, Field, ValidationError

from netkiln.errors import ModelError
from netkiln.model import Model
from netkiln.model.card import validation_problems
from netkiln.model.graph import name_of
from netkiln.model.model import FP16_KEY

KEPT = "netkiln.fp32"  # node metadata: why this layer stays FP32
CONVERSION = "netkiln.conversion"  # node metadata: this Cast or Mul is no layer of the author's

# A scale and its inverse must both be float32 values.
LARGEST_EXPONENT = 120


class ScaleRecord(BaseModel):
    version: Literal[1] = 1
    # The tensor of this name holds its true value times 2 ** exponent.
    exponents: dict[str, Annotated[int, Field(ge=-2 * LARGEST_EXPONENT, le=2 * LARGEST_EXPONENT)]] = {}
    # Tensors that are another's value in a different type or scale.
    copies: list[str] = []


def read_record(graph: ir.Graph) -> ScaleRecord:
    try:
        return ScaleRecord.model_validate_json(graph.metadata_props.get(FP16_KEY, "{}"))
    except ValidationError as cause:
        raise ModelError(
            f"{graph.name}: its record of FP16 scales is damaged, or from a newer netkiln", *validation_problems(cause)
        ) from cause


def extend_record(graph: ir.Graph, exponents: dict[str, int], copies: list[str]) -> None:
    record = read_record(graph)
    for name, exponent in exponents.items():
        record.exponents[name] = record.exponents.get(name, 0) + exponent
    record.copies += copies
    graph.metadata_props[FP16_KEY] = record.model_dump_json()


def scales_of(model: Model) -> dict[str, float]:
    """Each tensor that is stored as its true value times a power of two, with that power."""
    record = read_record(model.graph)
    return {name: 2.0**exponent for name, exponent in record.exponents.items() if name not in record.copies}


def kept_in_fp32(model: Model) -> dict[str, str]:
    """The layers of an FP16 Model that compute in FP32, each with the reason."""
    return {name_of(node): node.metadata_props[KEPT] for node in model.graph if KEPT in node.metadata_props}
