"""FP16: the plain conversion that a device makes, and the repair that keeps every tensor within range."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from netkiln.compress.fp16.convert import apply_scaling, is_fp16, scaled_ports, to_half, unscale_ports, widen
from netkiln.compress.fp16.exponents import choose_exponents
from netkiln.compress.fp16.groups import Range, loosen_joins, measure_ranges
from netkiln.compress.fp16.record import CONVERSION, KEPT, kept_in_fp32, read_record, scales_of
from netkiln.compress.fp16.rounding import with_balanced_weights
from netkiln.inspection.health import FP16_LARGEST
from netkiln.model import Model
from netkiln.model.graph import name_of, set_attributes
from netkiln.model.half_sums import HALF_SUMS
from netkiln.passes import simplify
from netkiln.passes.editor import Editor, remove_dead
from netkiln.passes.identities import remove_identities
from netkiln.passes.scales import affine_of
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample, at_size_of

__all__ = [
    "Repair",
    "is_fp16",
    "kept_in_fp32",
    "plain_fp16",
    "repair_fp16",
    "repair_sizes",
    "rescale",
    "scales_of",
    "widen",
    "with_true_ports",
]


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
    # The largest magnitude of each input and each layer's tensors on the samples, as they are stored.
    peaks: Mapping[str, float] = field(repr=False, metadata={"json": False})


def _describe_repair(repaired: Model, original: Model, ranges: Mapping[str, Range], samples: int) -> Repair:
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
        peaks={name: ranges[name].peak for name in original.input_shapes}
        | {layer.tensor: layer.peak * layer.scale for layer in layers},
    )


def repair_fp16(model: Model, samples: Sequence[Sample], *, progress: Progress = no_progress) -> Repair:
    """An FP16 Model whose tensors fit on these samples, with room to spare. Inputs and outputs stay float32."""
    return repair_sizes([model], samples, progress)[0]


def repair_sizes(models: Sequence[Model], samples: Sequence[Sample], progress: Progress) -> list[Repair]:
    """`repair_fp16` for one network at several sizes, on one set of ranges. `samples` are for the first."""
    folded = [_folded(model) for model in models]
    ranges = measure_ranges(folded[0], samples, progress)
    for other in folded[1:]:
        for name, found in measure_ranges(other, at_size_of(other, samples), progress).items():
            ranges[name] = max(ranges[name], found, key=lambda one: one.peak)
    halves = (to_half(_rescaled(with_balanced_weights(one, ranges), ranges)) for one in folded)
    return [_describe_repair(half, one, ranges, len(samples)) for half, one in zip(halves, folded, strict=True)]


def plain_fp16(model: Model) -> Model:
    """What a device's own converter makes: batch norm folded, everything rounded, and nothing repaired."""
    return to_half(_folded(model))


def rescale(model: Model, samples: Sequence[Sample], *, progress: Progress = no_progress) -> Model:
    """The repair without the rounding: an FP32 Model that gives the very bits that the folded network gives."""
    folded = _folded(model)
    return _rescaled(folded, measure_ranges(folded, samples, progress))


def with_true_ports(model: Model) -> Model:
    """A repaired Model that was cut at scaled tensors takes and gives their true values, as float32."""
    if not scaled_ports(model.graph):
        return model
    model = widen(model)
    remove_identities(model.graph)
    unscale_ports(model.graph)
    return to_half(model)


def _rescaled(folded: Model, ranges: dict[str, Range]) -> Model:
    model, ranges = folded.copy(), copy.copy(ranges)
    loosen_joins(model.graph, ranges)
    apply_scaling(model.graph, choose_exponents(model.graph, ranges))
    return model


def _folded(model: Model) -> Model:
    """A simplified FP32 copy. A batch norm that stays becomes a scale and a shift: variances outgrow FP16 first."""
    folded = simplify(widen(model))
    editor = Editor(folded.graph)
    for node in folded.graph:
        for key in (KEPT, CONVERSION, HALF_SUMS):
            node.metadata_props.pop(key, None)
        if node.op_type == "BatchNormalization" and (affine := affine_of(node, 1)):
            ones = np.ones_like(affine.scale)
            parts = {"scale": affine.scale, "shift": affine.shift, "mean": 0 * ones, "variance": ones}
            for index, (role, array) in enumerate(parts.items(), start=1):
                editor.set_input(node, index, role, array.astype(np.float32))
            set_attributes(node, epsilon=0.0)
    remove_dead(folded.graph)
    return folded
