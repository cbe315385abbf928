"""Lets a public function take either a Model or an Engine."""

from netkiln.api.compile import compile, require_model
from netkiln.engines.base import Engine
from netkiln.errors import warn
from netkiln.model import Model


def model_of(model: Model | Engine, function: str) -> Model:
    if isinstance(model, Engine):
        return model.model
    require_model(model, function)
    return model


def engine_for(model: Model | Engine, engine: str, threads: int, cuda_graph: bool | None = None) -> Engine:
    if isinstance(model, Engine):
        return model
    if engine == "native" and model.card.decoding and model.card.decoding.layout == "decoded":
        warn(f"{model.name} has NMS inside its graph, which is not compiled to C; running it with ONNX Runtime")
        engine = "reference"
    return compile(model, engine, threads=threads, cuda_graph=cuda_graph)
