"""`profile`: time by layer and by stage."""

import math
from collections.abc import Sequence
from pathlib import Path

from netkiln.engines.choose import require_model
from netkiln.engines.native import NativeEngine
from netkiln.errors import UsageError
from netkiln.model import Model
from netkiln.passes.seed import SEEDED, seed_missing
from netkiln.profiling.arena import arena_use
from netkiln.profiling.layers import Profile, layer_profiles, time_network
from netkiln.profiling.peaks import measure_peaks
from netkiln.profiling.stages import time_stages
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample, SampleSource, open_samples, seeded_samples

_MOST_IMAGES = 16


def profile(
    model: Model,
    samples: SampleSource | None = None,
    *,
    target: str = "host",
    threads: int = 1,
    seconds: float = 1.0,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Profile:
    """Compiles the model, and times its layers for about `seconds` on the first sample, or on a seeded input.

    Where the samples are image files, up to 16 of them also time the stages around the network. Weights that are
    missing are seeded, because placeholders can drive values to subnormals, which some CPUs compute slowly.
    """
    inputs, paths = profiled_inputs(model, samples, seconds, seed)
    progress("compiling", 0, None)
    subject = seed_missing(model, seed) if model.missing else model
    engine = NativeEngine(subject, threads, target=target)
    plan, arena = engine.plan, arena_use(engine.plan, threads)
    progress("measuring the machine", 0, None)
    peaks = measure_peaks(plan.target, threads)
    progress("timing layers", 0, None)
    times = time_network(engine, inputs[0].inputs, seconds)
    layers = layer_profiles(subject, plan, times.step_ms, arena)
    return Profile(
        model=model.name,
        target=plan.target.name,
        threads=threads,
        seeded_weights=SEEDED in subject.graph.metadata_props,
        total_ms=times.total_ms,
        layers_ms=sum(times.step_ms),
        runs=times.runs,
        disturbed=times.disturbed,
        mflops=sum(layer.mflops for layer in layers),
        arena_bytes=arena.bytes,
        weight_bytes=plan.weight_bytes,
        peaks=peaks,
        stages=time_stages(engine, paths, progress) if paths else {},
        images=len(paths),
        layers=layers,
        arena=arena,
    )


def profiled_inputs(
    model: Model, samples: SampleSource | None, seconds: float, seed: int
) -> tuple[Sequence[Sample], list[Path]]:
    """Checks a profile's arguments. Gives the samples, and the image files that time the stages."""
    require_model(model, "profile")
    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds {seconds:g} is not a length of time")
    inputs = seeded_samples(model, 1, seed) if samples is None else open_samples(samples, model)
    return inputs, [sample.path for sample in inputs[:: math.ceil(len(inputs) / _MOST_IMAGES)] if sample.path]
