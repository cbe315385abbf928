"""What the FP16 repair did."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from netkiln.compress.fp16.ranges import Range
from netkiln.compress.fp16.record import kept_in_fp32, read_record
from netkiln.inspection.health import FP16_LARGEST
from netkiln.model import Model
from netkiln.model.graph import name_of


@dataclass(frozen=True)
class ScaledLayer:
    name: str
    tensor: str
    # The largest true magnitude on the samples, and the power of two that the tensor is stored times.
    peak: float
    scale: float


@dataclass(frozen=True)
class KeptLayer:
    name: str
    reason: str


@dataclass(frozen=True)
class Repair:
    model: Model = field(repr=False, metadata={"json": False})
    samples: int
    # The layers whose true values pass 65,504 on the samples, in the order of computing.
    overflowing: tuple[str, ...]
    scaled: tuple[ScaledLayer, ...]
    kept_in_fp32: tuple[KeptLayer, ...]
    # How many times larger than on the samples the fullest FP16 tensor may grow. None if there is none but zeros.
    headroom: float | None


def describe_repair(repaired: Model, original: Model, ranges: Mapping[str, Range], samples: int) -> Repair:
    """`ranges` are those of the `original`."""
    exponents, kept = read_record(repaired.graph).exponents, kept_in_fp32(repaired)
    earlier = read_record(original.graph).exponents
    # A layer keeps its name, though a conversion behind it may have taken that of its tensor.
    stored = {node.name: node.outputs for node in repaired.graph}
    layers = []
    for node in original.graph:
        for value, now in zip(node.outputs, stored.get(node.name, ()), strict=False):
            if value.name and now.name:
                peak = ranges[value.name].peak / 2.0 ** earlier.get(value.name, 0)
                layers.append(ScaledLayer(name_of(node), value.name, peak, 2.0 ** exponents.get(now.name, 0)))
    fullest = max((layer.peak * layer.scale for layer in layers if layer.name not in kept), default=0)
    return Repair(
        model=repaired,
        samples=samples,
        overflowing=tuple(dict.fromkeys(layer.name for layer in layers if layer.peak > FP16_LARGEST)),
        scaled=tuple(layer for layer in layers if layer.scale != 1),
        kept_in_fp32=tuple(KeptLayer(*item) for item in kept.items()),
        headroom=FP16_LARGEST / fullest if fullest else None,
    )
