"""Why a layer is at fault, and what to do about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.checking.results import Cause, Cure
from netkiln.checking.sides import Side
from netkiln.checking.tally import LayerTally
from netkiln.inspection.health import FP16_LARGEST, FP16_SMALLEST_NORMAL, findings
from netkiln.keywords import Keyword
from netkiln.model.graph import layer_names, name_of
from netkiln.ops.weights import filters_of

_REPAIR = "Fold powers of two into the weights, which needs no retraining:", Cure("fp16")
# A device that flushes subnormal values to zero loses 1% of a tensor whose typical value is this small.
_FAINT = 16 * FP16_SMALLEST_NORMAL


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    detail: str
    # Empty where that depends on what is being compared.
    advice: str = ""
    cure: Cure | None = None


def diagnose(
    tally: LayerTally, sources: Sequence[LayerTally], subject: Side, precision: str, tolerance: float | None
) -> Diagnosis:
    """For a layer whose own result is not finite, or beyond the tolerance."""
    own, stored = tally.own, tally.tap.stored
    if own.actual.non_finite:
        return _broken_weights(tally, subject) or _not_finite(tally, precision)
    if tally.tap.chooser:
        return Diagnosis("mismatch", f"{own.noise:,.0f} of its indices differ by more than a near-tie")
    if own.expected.non_finite:
        return Diagnosis("mismatch", "it is finite, and the reference gives NaN or infinity", "Check the reference.")
    if own.saturated >= own.noise / 2:
        limit, wanted = own.actual.peak, own.expected.peak
        detail = f"its values stop at {limit:,.6g}, and should reach {wanted:,.6g}"
        is_half = math.isclose(limit * stored.scale, FP16_LARGEST, rel_tol=1e-3)
        return Diagnosis("saturation", detail, *(_REPAIR if is_half else ()))
    if precision == "fp16" and (faint := _faint_part(tally, sources)):
        return Diagnosis("underflow", f"{faint}, and FP16 loses digits below 6.1e-05", *_REPAIR)
    error = own.relative_to(own.expected.peak)
    return Diagnosis("mismatch", f"its own error is {error:.2g} of its largest value, and the limit is {tolerance:g}")


def diagnose_inexact(count: int) -> Diagnosis:
    return Diagnosis("mismatch", f"it differs from the integer reference in {count:,} of its values")


def diagnose_weights(tally: LayerTally, other: ir.Node | None, tolerance: float) -> Diagnosis | None:
    """For a layer whose results are right. Its weights may still differ from the `other`'s where no image reaches."""
    layer = tally.tap.stored.layer
    if layer is None or other is None or (ours := filters_of(layer)) is None or (theirs := filters_of(other)) is None:
        return None
    if ours.shape != theirs.shape or name_of(layer.inputs[0]) != name_of(other.inputs[0]):
        return None
    # Weights that meet only zeros may have been pruned.
    count = np.count_nonzero((np.abs(ours - theirs) > tolerance * np.abs(theirs).max()) & (ours != 0))
    # Where most differ and the results do not, they were scaled and something else makes up for it.
    if not 0 < count < ours.size / 2:
        return None
    return Diagnosis("mismatch", f"it differs from the reference in {count:,} of its weights; these images hide that")


def diagnose_loss(tally: LayerTally, precision: str) -> Diagnosis:
    """For the layer that does the most harm to a network whose answers are wrong."""
    own, clipping = tally.own, tally.clipping
    noise = f"its own noise ({own.snr_db:.1f} dB) does the most harm"
    if clipping and clipping.cut_off >= own.noise / 2:
        grid = clipping.result()
        ends = f"{grid.low:.4g} to {grid.high:.4g}"
        where = f"their channel's range (the widest is {ends})" if clipping.per_channel else f"its range of {ends}"
        detail = f"{noise}: {grid.clipped:.2%} of its values lie outside {where}"
        return Diagnosis("saturation", detail, "Calibrate on images like these:", Cure("int8"))
    keep_float = "Keep the most sensitive layers in float:", Cure("int8", max_drop=0.01)
    if clipping and clipping.rounded >= own.noise / 2:
        grid = clipping.result()
        detail = f"{noise}: values of about {own.rms:.2g} are rounded to steps that span {grid.high - grid.low:.4g}"
        return Diagnosis("underflow", detail, *keep_float)
    return Diagnosis(
        "mismatch", f"no layer is wrong by itself, but {noise}", *(keep_float if precision == "int8" else ())
    )


def _broken_weights(tally: LayerTally, subject: Side) -> Diagnosis | None:
    layer = tally.tap.stored.layer
    names = layer_names(layer) if layer else []
    for finding in findings(subject.model):
        if finding.layer in names and finding.kind in ("non-finite", "negative-variance"):
            if subject.precision == "fp16" and not tally.own.expected.non_finite:
                return Diagnosis("non-finite weights", f"{finding.message} as FP16", *_REPAIR)
            advice = (
                "The file is damaged, or training diverged. Use an earlier checkpoint. This lists every such layer:"
            )
            return Diagnosis("non-finite weights", finding.message, advice, Cure())
    return None


def _not_finite(tally: LayerTally, precision: str) -> Diagnosis:
    own, scale = tally.own, tally.tap.stored.scale
    count = f"{own.actual.non_finite:,} of its values are NaN or infinite"
    if own.expected.non_finite:
        advice = f"Check the preprocessing ({Keyword('mean')}, {Keyword('std')}), and what this layer is given."
        return Diagnosis("overflow", f"{count}, in the FP32 reference too", advice)
    peak = own.expected.peak
    if peak * scale > FP16_LARGEST and precision not in ("fp32", "bf16"):
        limit = "FP16 holds at most 65,504" if scale == 1 else f"its scale allows for {FP16_LARGEST / scale:,.6g}"
        return Diagnosis("overflow", f"its values reach {peak:,.6g}, and {limit}", *_REPAIR)
    if precision == "fp16":
        detail = f"{count}: its results fit FP16, at up to {peak:,.6g}, but the values on the way to them do not"
        return Diagnosis("overflow", detail, *_REPAIR)
    if peak > FP16_LARGEST:
        detail = f"{count} where they should reach {peak:,.6g}, as if they were stored in FP16"
        return Diagnosis("overflow", detail, *_REPAIR)
    return Diagnosis("mismatch", f"{count}, and the reference's are not")


def _faint_part(tally: LayerTally, sources: Sequence[LayerTally]) -> str | None:
    for part, owner in [("values", tally), *(("inputs", source) for source in sources)]:
        if 0 < (size := owner.own.rms * owner.tap.stored.scale) < _FAINT:
            return f"its {part} are about {size:.2g}"
    layer = tally.tap.stored.layer
    if layer and (filters := filters_of(layer)) is not None and (largest := float(np.abs(filters).max())) < _FAINT:
        return f"its weights are at most {largest:.2g}"
    return None
