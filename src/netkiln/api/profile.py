"""`profile`: time by layer and by stage."""

from netkiln.compiler.targets import find_target
from netkiln.engines.choose import checked_model
from netkiln.engines.native import NativeEngine
from netkiln.formats.onnx.nms import without_nms
from netkiln.model import Model
from netkiln.passes.seed import SEEDED
from netkiln.profiling.arena import arena_use
from netkiln.profiling.layers import Profile, layer_profiles, time_network
from netkiln.profiling.peaks import measure_peaks
from netkiln.profiling.timing import time_stages, what_to_time
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import SampleSource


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
    """Compiles a Model to C, and times each of its layers and the stages around it.

    Args:
        model: The Model to time. Weights that it lacks are seeded, because placeholders can drive values to
            subnormals, which some CPUs compute slowly.
        samples: A folder or a list file of photos, their paths, or preprocessed arrays. The layers are timed on the
            first sample, and the stages on up to 16 image files. None takes a seeded input.
        target: The CPU to compile for, as `netkiln targets` lists them. "host" is this machine's.
        threads: The CPU threads that the network runs on.
        seconds: About how long to spend timing the layers.
        seed: The seed of missing weights, and of the input where there are no samples.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with the network's `total_ms` and each layer's time in `layers`. `stages` has the milliseconds to
            read, preprocess, run, decode and draw a photo, and is empty without image files. `disturbed` is True if
            other programs held up the timing.

    Example:
        ```python
        report = netkiln.profile(model, "photos/", threads=2)
        print(report.total_ms, report.stages)
        ```
    """
    model = without_nms(checked_model(model, "profile"))
    subject, inputs, paths = what_to_time(model, samples, seconds, seed)
    progress("compiling", 0, None)
    engine = NativeEngine(subject, threads, target=target)
    plan, arena = engine.plan, arena_use(engine.plan, threads)
    progress("measuring the machine", 0, None)
    peaks = measure_peaks(plan.target if plan.target.runs_here else find_target("host"), threads)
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
