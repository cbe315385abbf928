"""Chooses a kernel for each convolution, and packs its weights. No choice depends on the thread count."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from netkiln.compiler.convolution import Convolution
from netkiln.compiler.plan import Call
from netkiln.compiler.select import dense, depthwise, direct, folding, phases, winograd
from netkiln.compiler.select.arithmetic import arithmetic_of
from netkiln.compiler.select.tiles import Candidate
from netkiln.compiler.targets import Target
from netkiln.model.bfloat16 import BFLOAT16

# In bytes, and the pixels that must share them. Such layers hold few of a network's weights.
_MOST_WIDENED, _BUSY_PIXELS = 640 * 1024, 400
# What is left of an Arm product's time when its loop widens no weights.
_WITHOUT_WIDENING = 0.75


def select_kernels(
    convolutions: Sequence[Convolution], target: Target, choices: Mapping[str, str], growth: float, *, lean: bool
) -> dict[Convolution, list[Call]]:
    """The cheapest kernels by estimate, made leaner where that costs least until the weights fit `growth`.

    With `lean`, no weights are transformed and scratch is kept small. `choices` names a candidate by a convolution's
    signature, in place of the estimate.
    """
    offered = [every_candidate(convolution, target, lean=lean) for convolution in convolutions]
    named = [choices.get(convolution.signature) for convolution in convolutions]
    best = [
        next((option for option in found if option.name == name), found[0])
        for found, name in zip(offered, named, strict=True)
    ]
    chosen = within_budget(convolutions, [_shortlist(found) for found in offered], best, growth)
    return {convolution: candidate.build() for convolution, candidate in zip(convolutions, chosen, strict=True)}


def within_budget(
    convolutions: Sequence[Convolution],
    options: Sequence[Sequence[Candidate]],
    best: Sequence[Candidate],
    growth: float,
) -> list[Candidate]:
    """Takes leaner candidates, where that costs least, until the weights are `growth` times their own bytes."""
    chosen = list(best)
    original = sum(convolution.weights.size * convolution.weights.dtype.itemsize for convolution in convolutions)
    excess = sum(candidate.weight_bytes for candidate in chosen) - growth * original
    while excess > 0:
        trades = [
            ((leaner.cycles - now.cycles) / min(excess, now.weight_bytes - leaner.weight_bytes), index, position)
            for index, now in enumerate(chosen)
            for position, leaner in enumerate(options[index])
            if leaner.weight_bytes < now.weight_bytes
        ]
        if not trades:
            break
        _, index, position = min(trades)
        excess -= chosen[index].weight_bytes - options[index][position].weight_bytes
        chosen[index] = options[index][position]
    return chosen


def candidates(convolution: Convolution, target: Target, *, lean: bool = False) -> list[Candidate]:
    """The best two by estimate for each size of packed weights, best first."""
    return _shortlist(every_candidate(convolution, target, lean=lean))


def every_candidate(convolution: Convolution, target: Target, *, lean: bool) -> list[Candidate]:
    """Best first, by estimate."""
    if target.dot.sums_in_shorts and _may_overflow_shorts(convolution):
        convolution = replace(convolution, weights=np.asarray(convolution.weights, np.int16))
    if convolution.is_depthwise:
        return [depthwise.candidate(convolution, target, lean=lean)]
    if convolution.weights.dtype == BFLOAT16 and not target.bfloats:
        convolution = _widened(convolution)
    if not lean and dense.fits(convolution, target):
        found = list(dense.candidates(convolution, target))
    else:
        found = list(direct.candidates(convolution, target, lean=lean))
    if not lean:
        found += [*_transformed(convolution, target), *_folded(convolution, target)]
        found += [*phases.candidates(convolution, target), *_stored_wide(convolution, target)]
    return sorted(found, key=lambda candidate: candidate.cycles)


def _may_overflow_shorts(convolution: Convolution) -> bool:
    """Whether two weights of -128 could meet in c/isa/smull/dot.h, which pairs rows, or channels up to two apart."""
    weights = convolution.weights
    if not isinstance(weights, np.ndarray) or weights.dtype != np.int8 or weights.min() > -128:
        return False
    least = (weights == -128).transpose((0, 1, 3, 2) if convolution.is_depthwise else (0, 2, 3, 1))
    least = least.reshape(len(weights), -1)
    return any((least[:, apart:] & least[:, :-apart]).any() for apart in (1, 2))


def _stored_wide(convolution: Convolution, target: Target) -> Iterator[Candidate]:
    """For a small and busy layer that must sum in FP32 beside others that sum in FP16. No bit of its result changes."""
    weights = convolution.weights
    if not (target.has_half_arithmetic and isinstance(weights, np.ndarray) and weights.dtype == np.float16):
        return
    is_worth_it = 4 * weights.size <= _MOST_WIDENED and convolution.pixels >= _BUSY_PIXELS
    if is_worth_it and arithmetic_of(convolution, target).name == "float":
        for plain in direct.candidates(replace(convolution, weights=weights.astype(np.float32)), target, lean=False):
            name, packing = f"{plain.name}, widened", (plain.packing, "widened")
            yield replace(plain, name=name, cycles=plain.cycles * _WITHOUT_WIDENING, packing=packing)


def _widened(convolution: Convolution) -> Convolution:
    """The same products of BF16 values, in the arithmetic of floats."""
    assert isinstance(convolution.weights, np.ndarray)
    epilogue = replace(convolution.epilogue, rounds=convolution.source.dtype != BFLOAT16)
    return replace(convolution, weights=convolution.weights.astype(np.float32), epilogue=epilogue)


def _transformed(convolution: Convolution, target: Target) -> Iterator[Candidate]:
    """Winograd's. In BF16 they would round the transformed values again, which the Model does not state."""
    if convolution.taps > 1:
        wide = _widened(convolution) if convolution.weights.dtype == BFLOAT16 else convolution
        yield from winograd.candidates(wide, target)


def _shortlist(found: Sequence[Candidate]) -> list[Candidate]:
    by_size: dict[int, list[Candidate]] = {}
    for candidate in found:
        by_size.setdefault(candidate.weight_bytes, []).append(candidate)
    return sorted((best for alike in by_size.values() for best in alike[:2]), key=lambda candidate: candidate.cycles)


def _folded(convolution: Convolution, target: Target) -> Iterator[Candidate]:
    count = folding.pixels_to_fold(convolution, target.lanes)
    if count == 1:
        return
    for with_input in (True, False) if folding.can_fold_input(convolution, count) else (False,):
        folded = folding.fold(convolution, count, with_input)
        for plain in (*direct.candidates(folded, target, lean=False), *_transformed(folded, target)):
            name = f"{plain.name}, {count} pixels as one{' in and out' * with_input}"
            yield replace(
                plain, name=name, build=partial(_named, plain, name), packing=(plain.packing, count, with_input)
            )


def _named(plain: Candidate, name: str) -> list[Call]:
    return [replace(call, variant=name) for call in plain.build()]
