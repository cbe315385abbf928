"""Which engine runs a Model, and what a Model needs before one can."""

import ctypes
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from netkiln.engines.base import Engine
from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.formats.evidence import settle
from netkiln.formats.onnx.nms import without_nms
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.text import counted, some


def create_engine(
    model: Model,
    engine: str,
    *,
    threads: int = 1,
    target: str = "host",
    fuse: bool = True,
    cuda_graph: bool | None = None,
    gpu: int | None = None,
) -> Engine:
    if engine != "native" and target != "host":
        raise UsageError(
            f"{Keyword('target', target)} is for the native engine, and the {engine} engine runs no compiled C"
        )
    if engine != "cuda" and (cuda_graph is not None or gpu is not None):
        raise UsageError(f"{Keyword('cuda_graph')} and the choice of a GPU are for {Keyword('engine', 'cuda')}")
    require_weights(model)
    options: dict[str, Any] = {"threads": threads, "target": target, "fuse": fuse, "cuda_graph": cuda_graph, "gpu": gpu}
    made = _created(model, engine, **options)
    made.remake = partial(create_engine, engine=engine, **options)
    return made


def _created(
    model: Model, engine: str, threads: int, target: str, fuse: bool, cuda_graph: bool | None, gpu: int | None
) -> Engine:
    if engine == "native":
        from netkiln.engines.native import NativeEngine

        return NativeEngine(without_nms(model), threads, target=target, fuse=fuse)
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


def why_no_gpu() -> str | None:
    """What keeps the cuda engine from running here. None: nothing does."""
    try:
        # Importing torch takes seconds, which a machine without the driver need not spend.
        if "torch" not in sys.modules:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    try:
        from netkiln.engines.cuda import Gpu

        Gpu()
    except UnsupportedError as cause:
        return cause.message
    return None


def model_of(model: Model | Engine, function: str) -> Model:
    if isinstance(model, Engine):
        return model.model
    return checked_model(model, function)


def as_run_by(model: Model | Engine, engine: str) -> Model | Engine:
    """What to give `engine_for`, whose native engine takes no NMS inside a graph."""
    if isinstance(model, Model) and engine == "native":
        with suppress(UnsupportedError):
            if (lifted := without_nms(model)) is not model:
                require_compilable(lifted)
            return lifted
    return model


def engine_for(model: Model | Engine, engine: str, threads: int, cuda_graph: bool | None = None) -> Engine:
    if isinstance(model, Engine):
        return model
    model = checked_model(model, "compile")
    if engine == "native" and model.card.decoding and model.card.decoding.layout == "decoded":
        warn(f"{model.name} has NMS inside its graph, which is not compiled to C; running it with ONNX Runtime")
        engine = "reference"
    return create_engine(model, engine, threads=threads, cuda_graph=cuda_graph)


def require_compilable(model: Model) -> None:
    """Raises the compiler's own error, which names every layer that it cannot take. No C is made."""
    from netkiln.compiler import lower_model

    lower_model(without_nms(model))


def checked_model(model: object, function: str) -> Model:
    """What a public function was given. A Card from `with_card` that has no task is settled as `load` would."""
    if not isinstance(model, Model):
        raise UsageError(f"`{function}` takes a Model, not a {type(model).__name__}", "Call `netkiln.load` first.")
    return model if model.card.task else settle(model)


def require_weights(model: Model) -> None:
    """Raises, naming the layers, if any holds placeholders."""
    if not (missing := model.missing):
        return
    layers = f"{counted(len(missing), 'layer')}: {some(list(missing), 8)}"
    if set(missing.values()) == {"statistics"}:
        raise ModelError(
            f"{model.name} has no batch-norm statistics for {layers}",
            f"Add {Keyword('images')} with photos like those it was trained on, and they will be measured.",
        )
    seeded = f"add {Keyword('random_weights', True)} to try the network with seeded ones"
    raise ModelError(
        f"{model.name} has no weights for {layers}", f"Give trained weights with {Keyword('weights')}, or {seeded}."
    )
