"""How much one layer's own error moves the answers, with every other layer left exact.

Noise alone misleads: a detector's head may clip scores far below any threshold, and lose nothing by it.
"""

import math
from collections.abc import Sequence

from netkiln.checking.agreement import AgreementTally
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.samples import Sample


def harm_to_answers(
    models: tuple[Model, Model], sample: Sample, actual: Sequence[Array], expected: Sequence[Array]
) -> float:
    """Zero for the same answers. Unlike the task's agreement, it grows before any answer has changed."""
    tally = AgreementTally(*models, "int8")
    tally.add(sample, actual, expected)
    agreement = tally.result()
    harm = agreement.worst[0].harm
    return math.pow(10, -agreement.value / 20) if harm is None else harm
