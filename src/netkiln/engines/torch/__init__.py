"""The `torch` engine: any Model as a `torch.nn.Module`."""

from netkiln.errors import UnsupportedError, install_hint

try:
    import torch  # noqa: F401
except ModuleNotFoundError as cause:
    raise UnsupportedError(
        "training and the torch engine need PyTorch, which is not installed",
        install_hint("train"),
    ) from cause

from netkiln.engines.torch.engine import TorchEngine
from netkiln.engines.torch.network import TorchNetwork
from netkiln.engines.torch.weights import Weight

__all__ = ["TorchEngine", "TorchNetwork", "Weight"]
