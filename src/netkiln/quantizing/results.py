"""What `quantize` made, and whether its answers hold."""

from dataclasses import dataclass, field

from netkiln.checking.agreement import Agreement
from netkiln.checking.sides import precision_of
from netkiln.compress.fp16 import Repair
from netkiln.compress.int8 import Summary
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.text import counted

# Scores are ratios of counts, so a drop of exactly the limit may come out a rounding error over it.
SLACK = 1e-9


@dataclass(frozen=True)
class Accuracy:
    # The scorer's `headline`, such as top1.
    metric: str
    fp32: float
    quantized: float
    max_drop: float | None
    samples: int
    # -1 where the metric is an error, so that `max_drop` limits its rise.
    direction: int = field(default=1, metadata={"json": False})


@dataclass(frozen=True)
class QuantizeReport:
    model: Model = field(repr=False, metadata={"json": False})
    precision: str
    calibration_samples: int
    # None where the images are too few to tell. About `images_needed` would, those for calibration included.
    passed: bool | None = None
    images_needed: int | None = None
    # On images kept out of calibration. With too few for that it is on those of calibration, and can only fail.
    held_out: bool = False
    agreement: Agreement | None = None
    accuracy: Accuracy | None = None
    int8: Summary | None = None
    fp16: Repair | None = None
    # For a build of several sizes: the same calibration at each of the others.
    at_other_sizes: tuple["QuantizeReport", ...] = field(default=(), repr=False, metadata={"json": False})

    @property
    def misses_max_drop(self) -> bool:
        """It may also meet it only with every layer in float."""
        accuracy = self.accuracy
        if accuracy is None or accuracy.max_drop is None:
            return False
        is_within = accuracy.direction * (accuracy.fp32 - accuracy.quantized) <= accuracy.max_drop + SLACK
        return not is_within or precision_of(self.model) != self.precision

    @property
    def finding(self) -> str:
        """What `passed` rests on, in words."""
        agreement = self.agreement
        if self.misses_max_drop:
            return f"no {self.precision.upper()} model is within {Keyword('max_drop')}"
        if agreement is None:
            return f"its answers were not compared with FP32's, which takes real images: give {Keyword('samples')}"
        where = " kept out of calibration" if self.held_out else " that it was calibrated on"
        found = f"{agreement}, on {counted(agreement.samples, 'image')}{where * bool(self.calibration_samples)}"
        return f"it takes about {self.images_needed} different images to tell; {found}" if self.images_needed else found
