"""What `check` compares: a Model at the precision asked for, and its reference."""

from collections.abc import Sequence

from netkiln.api.quantize import precision_of, quantize
from netkiln.checking.agreement import TOLERANCES, Precision
from netkiln.checking.bits import BitTally
from netkiln.checking.observers import Comparison
from netkiln.checking.pairing import find_taps
from netkiln.checking.sides import Side, float_side, integer_side
from netkiln.checking.tally import LayerTally
from netkiln.compress.fp16 import is_fp16, plain_fp16, scales_of, widen
from netkiln.compress.fp16.record import read_record
from netkiln.engines.base import Engine
from netkiln.engines.integer import IntegerEngine
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model import Model
from netkiln.passes.integer import is_quantized, to_integer
from netkiln.passes.integer.true_units import true_grids
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")
# NCSDK's limit for its FP16 device. Trained layers reach 0.007 with FP16 sums, and 0.003 with FP32 sums.
_WITH_HALF_SUMS = 2e-2


def at_precision(model: Model, precision: Precision, calibration: Sequence[Sample], progress: Progress) -> Model:
    """FP16 is what a plain device makes of the model: `check` never repairs its subject."""
    own = precision_of(model)
    if own == precision:
        return model
    if own == "int8":
        raise UsageError(f"{model.name} is INT8, and cannot become {precision.upper()}", "Give its FP32 original.")
    if precision == "int8":
        return quantize(model, "int8", calibration, verify=False, progress=progress)
    return plain_fp16(model) if precision == "fp16" else widen(model)


def side_of(model: Model) -> Side:
    if is_quantized(model):
        return integer_side(model, to_integer(model), true_grids(model))
    return float_side(model, precision_of(model), scales_of(model), read_record(model.graph).copies)


def comparison_of(
    subject: Side, reference: Model, precision: Precision, threads: int, *, exact: bool, half_sums: bool
) -> Comparison:
    """`precision` is what the subject runs in, and `half_sums` says that it may keep FP16 sums in FP16.

    With `exact`, an INT8 subject must equal the integer reference.
    """
    lowest = max(precision, precision_of(reference), key=PRECISIONS.index)
    tolerance = _WITH_HALF_SUMS if half_sums and lowest == "fp16" else TOLERANCES.get(lowest)
    engine: Engine
    if is_quantized(reference):
        engine = IntegerEngine(reference)
    else:
        engine = ReferenceEngine(widen(reference) if is_fp16(reference) else reference, threads)
    theirs = side_of(engine.model)
    tallies = {name: LayerTally(tap, tolerance) for name, tap in find_taps(subject, theirs).items()}
    bits = BitTally(IntegerEngine(subject.model)) if exact and subject.precision == "int8" else None
    return Comparison(subject, theirs, engine, tallies, lowest, tolerance, bits)
