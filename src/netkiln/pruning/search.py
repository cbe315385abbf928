"""Thins a Model in rounds until it meets a Budget. Each round ranks the channels that are left, and plans again."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from netkiln.compress.prune.choice import Choose, weakest
from netkiln.compress.prune.costs import Widths, tile_of
from netkiln.compress.prune.groups import Groups, find_groups
from netkiln.compress.prune.thinning import thin
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import name_of, shape_of
from netkiln.ops import PRODUCTS
from netkiln.ops.weights import channel_axis
from netkiln.progress import Progress
from netkiln.pruning.meter import FLASH_MARGIN, Meter, Reading
from netkiln.pruning.results import Figures, Width
from netkiln.text import some
from netkiln.training.ranking import Ranking

# Each goes an equal part of the way. The last starts from the built C's own figures, and more follow if it falls short.
_ROUNDS = 4
# A speed that is offered must be met again in another measurement.
_OFFERED_SHARE = 0.9


def search(
    groups: Groups, meter: Meter, rank: Callable[[Groups], Ranking], choose: Choose, progress: Progress
) -> tuple[Model, Figures]:
    """Raises before any ranking if the Budget is met already, or if the thinnest Model would not meet it."""
    model, reading, tile = groups.model, meter.start, tile_of(meter.target, meter.budget.precision)
    widths = Widths(groups, tile)
    if meter.excess(reading) <= 1 and meter.excess(confirmed := meter.confirm(reading)) <= 1:
        raise UsageError(f"{model.name} meets this budget as it is", f"It needs {_needs(confirmed.figures)}.")
    thinnest = model
    if (least := np.minimum(widths.sizes, widths.steps)).sum() < widths.sizes.sum():
        thinnest = thin(groups, weakest(widths, np.zeros(groups.count), least))
    # The estimate is trusted only where it leaves much room, and it does not know the size of the code.
    is_close = meter.excess(best := meter.estimate(thinnest)) > 0.5 or meter.budget.flash
    if is_close and meter.excess(best := meter.confirm(best)) > 1:
        raise _out_of_reach(groups, meter, best, tile)

    for turn in itertools.count():
        is_thinnest = np.array_equal(widths.narrower(widths.sizes), widths.sizes)
        if turn >= _ROUNDS - 1 or is_thinnest or meter.excess(reading) <= 1:
            progress("Measuring the C", turn, None)
            if meter.excess(reading := meter.confirm(reading)) <= 1:
                break
            if is_thinnest:
                raise _out_of_reach(groups, meter, reading, tile)
        progress("Ranking channels, round", turn + 1, max(_ROUNDS, turn + 1))
        ranking = rank(widths.groups)
        # What falls short has costs that do not shrink, so the next round aims further.
        part = 1 / (_ROUNDS - turn) if turn < _ROUNDS else 1.25 ** (turn + 1 - _ROUNDS)
        aims = [(cost(widths, plan), times**-part) for cost, plan, times in meter.excesses(reading) if times > 1]
        gone = weakest(widths, ranking.effects, choose(widths, ranking.effects, aims))
        model = thin(widths.groups, gone, ranking.moments)
        reading, widths = meter.estimate(model), Widths(find_groups(model), tile)
    return model, reading.figures


def widths_of(groups: Groups, thinned: Model, tile: int) -> Iterator[Width]:
    """Of each layer that has weights to make channels with."""
    widths, after = Widths(groups, tile), {node.name: node.outputs[0] for node in thinned.graph}
    can_narrow = (widths.sizes > widths.steps) @ widths.positions
    for node in groups.model.graph:
        name, place = name_of(node), widths.place(node.outputs[0])
        if node.op_type in PRODUCTS and (place >= 0 or name in groups.left_alone):
            reason = None if can_narrow[place] else f"too few can go together to free a tile of {tile}"
            before, now = (shape_of(value)[channel_axis(node)] for value in (node.outputs[0], after[name]))
            yield Width(name, before, now, groups.left_alone.get(name, reason) if before == now else None)


def _needs(figures: Figures) -> str:
    sizes = {"flash": figures.flash, "RAM": figures.ram}
    return " and ".join(f"{count:,} bytes of {name}" for name, count in sizes.items() if count)


def _out_of_reach(groups: Groups, meter: Meter, best: Reading, tile: int) -> UsageError:
    budget, figures = meter.budget, best.figures
    slow, large, full = (times > 1 for _, _, times in meter.excesses(best))
    offered = math.floor(_OFFERED_SHARE * figures.speedup * 10) / 10
    offers = [
        *[Keyword("speedup", offered)] * (slow and offered > 1),
        *[Keyword("flash", math.ceil((figures.flash or 0) * FLASH_MARGIN**2))] * large,
        *[Keyword("ram", figures.ram)] * full,
    ]
    facts = [f"is {'about ' * (not figures.milliseconds)}{figures.speedup:.2f} times as fast"] * bool(budget.speedup)
    facts += [f"needs {needs}"] if (needs := _needs(figures)) else []
    held = [width.layer for width in widths_of(groups, groups.model, tile) if width.left_alone]
    return UsageError(
        f"{groups.model.name} cannot be pruned to {budget}, so nothing was trained",
        f"With every layer as thin as it can be, it {' and '.join(facts)}.",
        *[f"These layers keep all their channels: {some(held)}."] * bool(held),
        *[f"The best budget that works is {' '.join(map(str, offers))}, which leaves little to learn with."]
        * bool(offers),
        f"A smaller {Keyword('size')} also saves time and RAM.",
    )
