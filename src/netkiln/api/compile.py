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
    """`native` is the generated C for `target`; `reference` defines what is right; `torch` is what trains.

    Without `fuse`, the native engine leaves every layer as it is, so that `trace` sees each one.

    `cuda` runs on GPU number `gpu`, by default torch's current one. It replays CUDA graphs unless `cuda_graph` is
    False, or is not given and the Model's cfg has `use_cuda_graph=0`.
    """
    model = checked_model(model, "compile")
    return create_engine(model, engine, threads=threads, target=target, fuse=fuse, cuda_graph=cuda_graph, gpu=gpu)
