"""Finds few layers to keep in float, so that accuracy falls by no more than is allowed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from netkiln.compress.int8.quantizer import Harm, Quantizer
from netkiln.model import Model

# Each try quantizes and scores the whole network again.
_MOST_PRUNED = 4


@dataclass(frozen=True)
class Attempt:
    model: Model
    score: float


def meet_score(quantizer: Quantizer, score: Callable[[Model], float], least: float) -> Attempt:
    """The Model with the fewest float layers found that scores at least `least`, else the one with all in float."""
    first = quantizer.quantize()
    best = Attempt(first.model, score(first.model))
    if best.score >= least:
        return best
    steps = rank(first.harms)

    @cache
    def suffices(chosen: tuple[tuple[str, ...], ...]) -> bool:
        """Each set that is tried after a success is smaller, so the last success is the best."""
        nonlocal best
        model = quantizer.quantize(list(dict.fromkeys(name for step in chosen for name in step))).model
        attempt = Attempt(model, score(model))
        if attempt.score >= least or chosen == steps:
            best = attempt
        return attempt.score >= least

    too_few, enough = 0, 1
    while not suffices(steps[:enough]):
        if enough >= len(steps):
            return best
        too_few, enough = enough, min(2 * enough, len(steps))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(steps[:middle]) else (middle, enough)
    kept = steps[:enough]
    for step in kept[-2::-1][:_MOST_PRUNED]:
        fewer = tuple(other for other in kept if other is not step)
        kept = fewer if suffices(fewer) else kept
    return best


def rank(harms: Sequence[Harm]) -> tuple[tuple[str, ...], ...]:
    """Groups of layers. Each removes the most error, for each layer that it adds to the float ones before it."""
    steps: list[tuple[str, ...]] = []
    kept: set[str] = set()
    while left := [harm for harm in harms if not kept.issuperset(harm.layers)]:
        wanted = [(set(harm.layers) - kept, harm.error) for harm in left]
        worths = [sum(error for needs, error in wanted if needs <= added) / len(added) for added, _ in wanted]
        steps.append(left[worths.index(max(worths))].layers)
        kept.update(steps[-1])
    return tuple(steps)
