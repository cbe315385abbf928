"""Decides which steps run as chains: for speed, where tensors would leave the cache; or to meet a budget of memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from netkiln.compiler.plan import Step
from netkiln.compiler.schedule.chains import MAX_LINKS, can_join, join
from netkiln.compiler.schedule.memory import buffers_of, lifetimes, overwritten, place_activations
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import Buffer, aligned

# What a link computes at a time, when speed is the aim: its input and output share the first-level cache.
_CHUNK_BYTES = 32 * 1024
# Tried first with AVX-512, where a single row often ends in a large tile that is mostly wasted.
_WIDE_CHUNK_BYTES = 64 * 1024
_MOST_LINKS_FOR_SPEED = 12
# What a byte costs that has to come from, or go to, a cache that other cores share.
_FAR_CYCLES_PER_BYTE = 1 / 24


@dataclass(frozen=True)
class _Option:
    """One way to run some steps."""

    span: range
    chunk_bytes: int
    cycles: float
    # The arena's bytes that are in use meanwhile, and the scratch.
    live: int
    scratch: int


def for_speed(steps: Sequence[Step], target: Target) -> list[Step]:
    lives = lifetimes(steps)
    chunks = (_WIDE_CHUNK_BYTES, _CHUNK_BYTES) if target.lanes == 16 else (_CHUNK_BYTES,)

    def is_large(buffer: Buffer) -> bool:
        return buffer.nbytes >= target.cache_bytes // 3

    def cost(step: Step) -> float:
        far = {b for space in ("arena", "input", "output") for b in buffers_of(step, space) if is_large(b)}
        return step.call.cycles + _FAR_CYCLES_PER_BYTE * sum(buffer.nbytes for buffer in far)

    options = [_Option(range(index, index + 1), 0, cost(step), 0, 0) for index, step in enumerate(steps)]
    for span in _spans(steps, _MOST_LINKS_FOR_SPEED):
        is_far = all(is_large(steps[index].call.out.buffer) for index in (span[0], span[-2]))
        weight_bytes = sum(buffer.nbytes for index in span for buffer in buffers_of(steps[index], "weights"))
        if is_far and weight_bytes <= target.cache_bytes // 4 and can_join(steps, span, lives):
            for chunk_bytes in chunks:
                step, again = join(steps[span.start : span.stop], chunk_bytes, exact=False)
                if step.call.scratch_bytes + weight_bytes <= target.cache_bytes * 2 // 3:
                    options.append(_Option(span, chunk_bytes, cost(step) + 2 * again, 0, 0))
                    break
    return _apply(steps, _cheapest(options, len(steps), lambda _: True) or [])


def by_memory(steps: Sequence[Step], threads: int) -> Iterator[list[Step]]:
    """Groupings from the fastest to the smallest, each needing less memory by estimate than the one before."""
    lives, options = lifetimes(steps), []
    live_bytes = _live_bytes(lives, len(steps))
    for index, step in enumerate(steps):
        span, dead = range(index, index + 1), overwritten(step, index, lives)
        live = live_bytes(span, {dead} if dead else set())
        options.append(_Option(span, 0, step.call.cycles, live, aligned(step.call.scratch_bytes)))
    yield list(steps)
    written = [step.call.out.buffer for step in steps]
    reached: dict[range, int] = {}
    for span in sorted(_spans(steps, MAX_LINKS), key=len):
        live = live_bytes(span, set(written[span.start : span.stop - 1]))
        # Two chains need less scratch than one of all their links, so that one must keep less alive than they do.
        halves = ((range(span.start, cut), range(cut, span.stop)) for cut in span[2:-1])
        if any(reached.get(head, math.inf) <= live >= reached.get(tail, math.inf) for head, tail in halves):
            reached[span] = live
        elif can_join(steps, span, lives):
            reached[span], call = live, join(steps[span.start : span.stop], 0, exact=False)[0].call
            options.append(_Option(span, 0, call.cycles, live, aligned(call.scratch_bytes)))

    def needs(chosen: Sequence[_Option]) -> int:
        return max(option.live for option in chosen) + threads * max(option.scratch for option in chosen)

    # Scratch lies beside the activations, so each limit on one leaves another to the other.
    limit = needs(options[: len(steps)]) if steps else 0
    while steps:
        sizes = sorted({option.scratch for option in options if threads * option.scratch < limit})
        tried = sizes[:: max(1, len(sizes) // 40)]
        found = [
            chosen
            for scratch in tried
            if (chosen := _cheapest(options, len(steps), _within(limit - 1 - threads * scratch, scratch)))
        ]
        if not found:
            return
        best = min(found, key=lambda chosen: sum(option.cycles for option in chosen))
        limit = needs(best)
        yield _apply(steps, best)


def peak_layers(steps: Sequence[Step]) -> list[str]:
    """The layers during which the most activations are alive."""
    offsets, total = place_activations(steps)
    lives = lifetimes(steps)
    live_bytes = _live_bytes(lives, len(steps))
    full = {index for b, life in lives.items() if offsets[b] + aligned(b.nbytes) == total for index in life}
    loads = [live_bytes(range(index, index + 1), set()) * (index in full) for index in range(len(steps))]
    return [layer for step, load in zip(steps, loads, strict=True) if load == max(loads) for layer in step.layers]


def _within(live: int, scratch: int) -> Callable[[_Option], bool]:
    return lambda option: option.live <= live and option.scratch <= scratch


def _spans(steps: Sequence[Step], longest: int) -> Iterator[range]:
    """Runs of two steps or more that each work in rows."""
    for start in range(len(steps)):
        for stop in range(start + 1, min(start + longest, len(steps)) + 1):
            if not steps[stop - 1].call.by_rows:
                break
            if stop > start + 1:
                yield range(start, stop)


def _live_bytes(lives: dict[Buffer, range], count: int) -> Callable[[range, set[Buffer]], int]:
    """Gives the bytes that are alive during a span of the `count` steps, less those of some buffers."""
    starts, stops = [0] * (count + 1), [0] * (count + 1)
    sizes = defaultdict(int, {buffer: aligned(buffer.nbytes) for buffer in lives})
    for buffer, life in lives.items():
        starts[life.start + 1] += sizes[buffer]
        stops[life.stop] += sizes[buffer]
    born, dead = list(accumulate(starts)), list(accumulate(stops))
    return lambda span, absent: born[span.stop] - dead[span.start] - sum(map(sizes.__getitem__, absent))


def _cheapest(options: Sequence[_Option], count: int, is_allowed: Callable[[_Option], bool]) -> list[_Option] | None:
    """The allowed options that cover all the steps in the fewest cycles."""
    best: list[tuple[float, _Option | None]] = [(0.0, None), *[(math.inf, None)] * count]
    for option in sorted(filter(is_allowed, options), key=lambda option: option.span.stop):
        if (cycles := best[option.span.start][0] + option.cycles) < best[option.span.stop][0]:
            best[option.span.stop] = cycles, option
    chosen = []
    while count and (last := best[count][1]):
        chosen.append(last)
        count = last.span.start
    return None if count else chosen[::-1]


def _apply(steps: Sequence[Step], chosen: Sequence[_Option]) -> list[Step]:
    parts = [(steps[option.span.start : option.span.stop], option.chunk_bytes) for option in chosen]
    return [join(part, chunk_bytes, exact=True)[0] if len(part) > 1 else part[0] for part, chunk_bytes in parts]
