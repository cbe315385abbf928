"""What `check` finds. Every value is in its true scale, whatever the subject stores."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from netkiln.checking.agreement import Agreement, Precision

Cause = Literal["overflow", "underflow", "saturation", "non-finite weights", "mismatch"]
# failed: the layer is at fault. inherited: it is off only because its input is.
# harmless: it loses values that the outputs do not depend on.
Status = Literal["passed", "failed", "inherited", "harmless"]

# The most that Movidius NCSDK's mvNCCheck allows for its four figures, in percent.
NCSDK_LIMITS = {"max_error": 2.0, "mean_error": 1.0, "wrong_values": 0.0, "l2_error": 1.0}


@dataclass(frozen=True)
class Errors:
    """How far a tensor is from the reference's. A figure that NaN or infinity spoils is NaN."""

    # NCSDK's five figures, each from the sample where it is worst. The first four are percentages: of that sample's
    # largest reference value, but `wrong_values` of the number of values.
    max_error: float
    mean_error: float
    wrong_values: float
    l2_error: float
    sum_difference: float
    ncsdk_passed: bool
    # Over all samples. For a tensor of indices, `relative_error` is the share that differ by more than a near-tie;
    # for any other it is the largest error as a fraction of the largest reference value.
    relative_error: float
    snr_db: float
    cosine: float


@dataclass(frozen=True)
class Histogram:
    """The reference's values in equal bins from `low` to `high`. The end bins also hold all that lies beyond."""

    low: float
    high: float
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Clipping:
    """The range that an INT8 tensor can hold, and the share of the reference's values that it cuts off.

    Where each channel has a range of its own, `low` and `high` are those of the widest.
    """

    low: float
    high: float
    clipped: float
    histogram: Histogram


@dataclass(frozen=True)
class LayerCheck:
    # The author's name for the layer, and that of the tensor which it gives.
    name: str
    tensor: str
    op: str
    shape: tuple[int, ...]
    status: Status
    cause: Cause | None
    # The lowest and highest finite value over all samples.
    range: tuple[float, float]
    reference_range: tuple[float, float]
    non_finite: int
    # An FP16 tensor is stored as its true value times this; 1 for any other.
    scale: float
    # With the subject running on its own results, and with the layer fed the reference's input.
    accumulated: Errors
    own: Errors
    worst_image: str
    worst_path: Path | None
    # Inside a fused step of the compiled code, and so read from the unfused build.
    fused: bool = False
    # Pooling or class indices that differ only because two values are all but equal.
    near_ties: int = 0
    clipping: Clipping | None = None


@dataclass(frozen=True)
class Cure:
    """What to run next on the FP32 model: `quantize` on real photos, or with no precision, `inspect`."""

    precision: Precision | None = None
    # With labelled data.
    max_drop: float | None = None

    def __str__(self) -> str:
        limit = f", data=labelled, max_drop={self.max_drop}" * bool(self.max_drop)
        return (
            f'netkiln.quantize(model, "{self.precision}", photos{limit})'
            if self.precision
            else "netkiln.inspect(model)"
        )


@dataclass(frozen=True)
class Failure:
    name: str
    cause: Cause
    detail: str
    worst_image: str
    worst_path: Path | None
    # What to do, and where there is a cure, that as a Python call or a command line.
    advice: str = ""
    command: str | None = None
    cure: Cure | None = field(default=None, metadata={"json": False})


@dataclass(frozen=True)
class Repeatability:
    runs: int
    identical: bool
    largest_difference: float
    # Where the runs first part, if that was seen.
    first_layer: str | None = None
    image: str | None = None


@dataclass(frozen=True)
class CheckReport:
    # None where this machine cannot run the target's code. The first note then says why, and there are no layers.
    # Also None where no layer is at fault, but it takes `images_needed` real images to tell whether the answers hold.
    passed: bool | None
    first_failure: Failure | None
    # What was checked, and against what, in words.
    subject: str
    reference: str
    engine: str
    precision: Precision
    samples: int
    real_images: bool
    images_needed: int | None = None
    # The most `relative_error` that a layer may have. None for INT8, which is judged by its bits and its answers.
    tolerance: float | None = None
    # None for a dump that lacks the outputs. Its `worst` samples hold both sides' answers, to be drawn.
    agreement: Agreement | None = None
    # Between the outputs of the shipped and the unfused build, as a fraction of the largest.
    unfused_difference: float | None = None
    # INT8: whether every tensor equals the integer reference's. None where that reference is itself the subject.
    bit_exact: bool | None = None
    repeatability: Repeatability | None = None
    # What the verdict does not cover.
    notes: tuple[str, ...] = ()
    layers: tuple[LayerCheck, ...] = ()
