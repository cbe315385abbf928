"""Compile vision networks to fast, verified, dependency-free C."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from netkiln.api.audit import audit as audit
    from netkiln.api.build import build as build
    from netkiln.api.check import check as check
    from netkiln.api.compile import compile as compile
    from netkiln.api.evaluate import evaluate as evaluate
    from netkiln.api.inspect import inspect as inspect
    from netkiln.api.load import load as load
    from netkiln.api.profile import profile as profile
    from netkiln.api.profile_cuda import profile_cuda as profile_cuda
    from netkiln.api.prune import prune as prune
    from netkiln.api.quantize import quantize as quantize
    from netkiln.api.run import run as run
    from netkiln.api.train import train as train
    from netkiln.errors import NetkilnError as NetkilnError
    from netkiln.errors import NetkilnWarning as NetkilnWarning
    from netkiln.model import Card as Card
    from netkiln.model import Decoding as Decoding
    from netkiln.model import Model as Model
    from netkiln.model import Preprocessing as Preprocessing
    from netkiln.model.recipe import Recipe as Recipe
    from netkiln.tasks.results import Box as Box
    from netkiln.tasks.results import ClassScore as ClassScore
    from netkiln.tasks.results import Prediction as Prediction

# Resolved on first use: importing ONNX takes a second, which `netkiln --help` must not pay.
_HOMES = {
    "audit": "api.audit",
    "build": "api.build",
    "check": "api.check",
    "compile": "api.compile",
    "evaluate": "api.evaluate",
    "inspect": "api.inspect",
    "load": "api.load",
    "profile": "api.profile",
    "prune": "api.prune",
    "quantize": "api.quantize",
    "profile_cuda": "api.profile_cuda",
    "run": "api.run",
    "Box": "tasks.results",
    "train": "api.train",
    "Recipe": "model.recipe",
    "Card": "model",
    "ClassScore": "tasks.results",
    "Decoding": "model",
    "Model": "model",
    "NetkilnError": "errors",
    "NetkilnWarning": "errors",
    "Prediction": "tasks.results",
    "Preprocessing": "model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'netkiln' has no attribute {name!r}")
    return getattr(import_module(f"netkiln.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
