"""How much one layer's own error moves the answers, with every other layer left exact.

Noise alone misleads: a detector's head may clip scores far below any threshold, and lose nothing by it.
"""

import math
from collections.abc import Sequence

import numpy as np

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
    answers = agreement.worst[0].answers
    if answers is None:
        return math.pow(10, -agreement.value / 20)
    answer, wanted = answers
    if answer is None or wanted is None:
        return math.inf
    if answer.probabilities is not None and wanted.probabilities is not None:
        return float(np.abs(answer.probabilities - wanted.probabilities).sum()) / 2
    scores = zip(answer.boxes, wanted.boxes, strict=False)
    lost = 0 if agreement.measure == "snr_db" else 1 - agreement.value
    return lost + sum(abs(ours.score - theirs.score) for ours, theirs in scores) / max(len(wanted.boxes), 1)
