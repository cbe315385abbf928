"""FP16: the plain conversion that a device makes, and the repair that keeps every tensor within range."""

import copy
from collections.abc import Sequence

import numpy as np

from netkiln.compress.fp16.convert import is_fp16, to_half, widen
from netkiln.compress.fp16.exponents import choose_exponents
from netkiln.compress.fp16.joins import loosen_joins
from netkiln.compress.fp16.ranges import Range, measure_ranges
from netkiln.compress.fp16.record import CONVERSION, KEPT, kept_in_fp32, scales_of
from netkiln.compress.fp16.rescale import apply_scaling, scaled_ports, unscale_ports
from netkiln.compress.fp16.results import Repair, describe_repair
from netkiln.model import Model
from netkiln.model.graph import set_attributes
from netkiln.passes import simplify
from netkiln.passes.dead import remove_dead
from netkiln.passes.editor import Editor
from netkiln.passes.identities import remove_identities
from netkiln.passes.scales import affine_of
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample

__all__ = [
    "Repair",
    "is_fp16",
    "kept_in_fp32",
    "plain_fp16",
    "repair_fp16",
    "rescale",
    "scales_of",
    "widen",
    "with_true_ports",
]


def repair_fp16(model: Model, samples: Sequence[Sample], *, progress: Progress = no_progress) -> Repair:
    """An FP16 Model whose tensors fit on these samples, with room to spare. Inputs and outputs stay float32."""
    folded = _folded(model)
    ranges = measure_ranges(folded, samples, progress)
    return describe_repair(to_half(_rescaled(folded, ranges)), folded, ranges, len(samples))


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
        for key in (KEPT, CONVERSION):
            node.metadata_props.pop(key, None)
        if node.op_type == "BatchNormalization" and (affine := affine_of(node, 1)):
            ones = np.ones_like(affine.scale)
            parts = {"scale": affine.scale, "shift": affine.shift, "mean": 0 * ones, "variance": ones}
            for index, (role, array) in enumerate(parts.items(), start=1):
                editor.set_input(node, index, role, array.astype(np.float32))
            set_attributes(node, epsilon=0.0)
    remove_dead(folded.graph)
    return folded
