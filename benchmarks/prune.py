"""Prunes a trained model two ways, and compares both with it: `python -m benchmarks.prune MODEL DATA SPEEDUP`.

One is `netkiln prune`. The other thins every group of channels by the same share, to the same measured time, and has
the same ranking within a group and the same fine-tuning. A run that is in the folder already is resumed.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import netkiln
from netkiln.compiler.targets import find_target
from netkiln.compress.prune.choice import Aims, excess
from netkiln.compress.prune.costs import Widths
from netkiln.model import Model
from netkiln.model.graph import Array, shape_of
from netkiln.progress import no_progress
from netkiln.pruning.results import Budget
from netkiln.pruning.run import thinned_run
from netkiln.tasks.samples import seeded_samples

TURNS = 200


def same_share(original: Model, widths: Widths, effects: Array, aims: Aims) -> Array:
    """Takes a tile at a time from the group that then still has the largest share of its first width."""
    sizes = {value.name: np.prod(shape_of(value)) for node in original.graph for value in node.outputs if value.name}
    kept = np.array([np.prod(shape_of(value)) / sizes[value.name] for value in widths.groups.lines])
    # Each group's share so far is that of the tensor which it fills most.
    fills = widths.positions[:, :-1] / [len(line) for line in widths.groups.lines.values()]
    counts, first = widths.sizes.copy(), widths.sizes / kept[fills.argmax(axis=1)]
    while excess(aims, counts) and ((fewer := widths.narrower(counts)) < counts).any():
        group = np.argmax(np.where(fewer < counts, (fewer + counts) / first, 0))
        counts[group] = fewer[group]
    return counts


def uniformly(model: Model, data: Path, out: Path, *, speedup: float, **training: Any) -> Any:
    budget = Budget(speedup, None, None, find_target("host").name, "fp32")

    def revise(request: Any) -> Any:
        return thinned_run(request, budget, no_progress, partial(same_share, model))[0]

    return netkiln.train(model, data, out, teacher=model, revise=revise, **training)


def milliseconds(models: dict[str, Model]) -> dict[str, float]:
    """Medians on one thread, in turns."""
    engines: dict[str, Any] = {name: netkiln.compile(model) for name, model in models.items()}
    inputs = seeded_samples(models["original"], 1)[0].inputs
    turns = [[engine.time_run(*inputs) for engine in engines.values()] for _ in range(TURNS)]
    return {name: 1e3 * statistics.median(times) for name, *times in zip(engines, *turns, strict=True)}


def main() -> None:
    ways: dict[str, Callable[..., Any]] = {"pruned": netkiln.prune, "uniform": uniformly}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A model that was trained on DATA, such as a run's best.onnx.")
    parser.add_argument("data", type=Path)
    parser.add_argument("speedup", type=float)
    parser.add_argument("--minutes", type=float, default=15, help="For each way.")
    parser.add_argument("--ways", nargs="+", choices=list(ways), default=list(ways))
    parser.add_argument("--metric", help="Default: the task's headline.")
    parser.add_argument("--split", default="val")
    parser.add_argument("--out", type=Path, default=Path("build/prune"), help="Delete it to start afresh.")
    arguments = parser.parse_args()
    models = {"original": netkiln.load(arguments.model)}
    for way in arguments.ways:
        folder = arguments.out / f"{models['original'].name}-{arguments.speedup:g}x-{way}"
        options = {"speedup": arguments.speedup, "minutes": arguments.minutes, "resume": True}
        models[way] = netkiln.load(ways[way](models["original"], arguments.data, folder, **options).best)

    times = milliseconds(models)
    results = {name: netkiln.evaluate(model, arguments.data, split=arguments.split) for name, model in models.items()}
    metric = arguments.metric or results["original"].headline
    print(f"| Model | ms | Speed | {metric} | Change |\n|---|---|---|---|---|")
    for name, result in results.items():
        score, speed = result.metrics[metric], times["original"] / times[name]
        change = score - results["original"].metrics[metric]
        print(f"| {name} | {times[name]:.2f} | {speed:.2f}x | {score:.4f} | {change:+.4f} |")


if __name__ == "__main__":
    main()
