"""`compile`: from a Model to an engine that runs it."""

from netkiln.api.load import require_weights
from netkiln.engines.base import Engine
from netkiln.errors import UsageError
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
    require_model(model, "compile")
    if engine != "native" and target != "host":
        raise UsageError(f"--target {target} is for the native engine, and the {engine} engine runs no compiled C")
    if engine != "cuda" and (cuda_graph is not None or gpu is not None):
        raise UsageError("--cuda-graph and the choice of a GPU are for --engine cuda")
    require_weights(model)
    if engine == "native":
        from netkiln.engines.native import NativeEngine

        return NativeEngine(model, threads, target=target, fuse=fuse)
    if engine == "reference":
        from netkiln.engines.integer import IntegerEngine
        from netkiln.engines.reference import ReferenceEngine
        from netkiln.passes.integer import is_quantized

        return IntegerEngine(model) if is_quantized(model) else ReferenceEngine(model, threads)
    if engine == "torch":
        from netkiln.engines.torch import TorchEngine

        return TorchEngine(model, threads)
    if engine == "cuda":
        from netkiln.engines.cuda import CudaEngine, Gpu

        return CudaEngine(model, Gpu(gpu), cuda_graph=cuda_graph)
    raise UsageError(f"{engine} is not an engine", "The engines are native, reference, torch and cuda.")


def require_compilable(model: Model) -> None:
    """Raises the compiler's own error, which names every layer that it cannot take. No C is made."""
    from netkiln.compiler import lower_model

    lower_model(model)


def require_model(model: object, function: str) -> None:
    if not isinstance(model, Model):
        raise UsageError(f"`{function}` takes a Model, not a {type(model).__name__}", "Call `netkiln.load` first.")
