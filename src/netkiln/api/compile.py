"""`compile`: from a Model to an engine that runs it."""

from netkiln.engines.base import Engine
from netkiln.engines.choose import checked_model, create_engine
from netkiln.model import Model


def compile(
    model: Model,
    engine: str = "native",
    *,
    threads: int = 1,
    target: str = "host",
    fuse: bool = True,
    cuda_graph: bool | None = None,
    gpu: int | None = None,
) -> Engine:
    """Makes an engine that runs a Model from Python.

    Args:
        model: The Model to run. It must have all its weights.
        engine: "native" is the generated C. "reference" defines the right answers: it is ONNX Runtime, or numpy for
            INT8. "torch" is PyTorch on the CPU, as training runs it, and "cuda" is PyTorch on a GPU.
        threads: The CPU threads that the network runs on.
        target: For "native", the CPU to compile for, as `netkiln targets` lists them. "host" is this machine's.
        fuse: For "native", whether layers are fused. False leaves each layer as it is, so that `trace` sees them all.
        cuda_graph: For "cuda", whether to replay CUDA graphs. None replays them, unless the model's Darknet cfg has
            `use_cuda_graph=0`.
        gpu: For "cuda", the GPU's number. None takes torch's current one.

    Returns:
        An Engine. Call it on preprocessed arrays, or give its `predict` a photo.

    Raises:
        UnsupportedError: The engine cannot run one of the model's layers.
        ToolchainError: The C compiler is missing, or failed.
        NotRunError: The target's code cannot run on this machine.

    Example:
        ```python
        engine = netkiln.compile(model, threads=2)
        print(engine.predict("dog.jpg").classes[0].label)
        ```
    """
    model = checked_model(model, "compile")
    return create_engine(model, engine, threads=threads, target=target, fuse=fuse, cuda_graph=cuda_graph, gpu=gpu)
