"""`profile_cuda`: the cuda engine's time, eager beside replayed."""

from netkiln.compress.fp16 import is_fp16, repair_fp16
from netkiln.engines.choose import checked_model
from netkiln.model import Model
from netkiln.passes.seed import SEEDED
from netkiln.profiling.cuda import CudaProfile, time_engine, time_layers
from netkiln.profiling.timing import what_to_time
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import SampleSource


def profile_cuda(
    model: Model,
    samples: SampleSource | None = None,
    *,
    fp16: bool = False,
    cuda_graph: bool | None = None,
    gpu: int | None = None,
    seconds: float = 1.0,
    seed: int = 0,
    progress: Progress = no_progress,
) -> CudaProfile:
    """Times a Model on an NVIDIA GPU, both run eagerly and replayed as a CUDA graph.

    Args:
        model: The Model to time. Weights that it lacks are seeded.
        samples: A folder or a list file of photos, their paths, or preprocessed arrays. The network is timed on the
            first sample, and the stages around it on up to 16 image files. None takes a seeded input.
        fp16: Runs the model in FP16, after repairing any overflow that the samples show.
        cuda_graph: Whether to time the replay too. None does, unless the model's Darknet cfg has `use_cuda_graph=0`.
        gpu: The GPU's number. None takes torch's current one.
        seconds: About how long to spend timing each of the two ways.
        seed: The seed of missing weights, and of the input where there are no samples.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with the `eager` and `replay` times, and each layer's time in `layers`. `replay` is None where CUDA
            graphs are off or could not be captured. `total_ms` is the network's time, by replay where there is one.

    Raises:
        UnsupportedError: PyTorch is not installed, or finds no NVIDIA GPU.

    Example:
        ```python
        report = netkiln.profile_cuda(model, "photos/", fp16=True)
        print(report.device, report.total_ms)
        ```
    """
    from netkiln.engines.cuda import CudaEngine, Gpu

    device = Gpu(gpu)
    subject, inputs, paths = what_to_time(checked_model(model, "profile"), samples, seconds, seed)
    seeded = SEEDED in subject.graph.metadata_props
    if fp16 and not is_fp16(subject):
        subject = repair_fp16(subject, inputs, progress=progress).model
    arrays = inputs[0].inputs

    progress("timing eager runs", 0, None)
    engine = CudaEngine(subject, device, cuda_graph=False)
    eager, layers = time_engine(engine, arrays, paths, seconds, progress), time_layers(engine, arrays)
    progress("timing replays", 0, None)
    engine = CudaEngine(subject, device, cuda_graph=cuda_graph)
    replay = time_engine(engine, arrays, paths, seconds, progress) if engine.graphs.enabled else None
    no_replay = None if engine.graphs.enabled else engine.graphs.failure or "CUDA graphs are turned off"
    replay = None if no_replay else replay
    return CudaProfile(
        model=model.name,
        device=device.name,
        precision="fp16" if is_fp16(subject) else "fp32",
        seeded_weights=seeded,
        total_ms=(replay or eager).network_ms,
        eager=eager,
        replay=replay,
        no_replay=no_replay,
        images=len(paths),
        layers=layers,
    )
