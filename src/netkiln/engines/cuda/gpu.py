"""Every call into torch.cuda: streams, pinned copies and capture."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from netkiln.engines.torch.engine import full_float32
from netkiln.errors import UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array

# From tensors on the device to tensors on the device.
Function = Callable[..., Sequence[Tensor]]

# A process may have one capture under way at a time, and torch hands the same stream to several owners once it has
# given out 32. So engines take turns to queue work. They wait for it without this lock.
_QUEUEING = threading.RLock()


def require_gpu(index: int | None, refusal: str, advice: str) -> None:
    """Raises unless there is an NVIDIA GPU, and one of this number if it is given."""
    if not torch.cuda.is_available():
        reason = "finds no NVIDIA GPU with a working driver" if torch.version.cuda else "is built without CUDA"
        raise UnsupportedError(f"{refusal}: PyTorch {torch.__version__} {reason}", advice)
    if index is not None and not 0 <= index < (count := torch.cuda.device_count()):
        raise UsageError(f"there is no GPU {index}", f"This machine has {count}, numbered from 0.")


class Gpu:
    """One engine's use of one GPU. Its streams are its own, so it neither waits for other work nor holds it up."""

    def __init__(self, index: int | None = None) -> None:
        advice = f"It needs an NVIDIA GPU and a CUDA build of PyTorch. On a CPU, use {Keyword('engine', 'native')}."
        require_gpu(index, "the cuda engine cannot run", advice)
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        self.name: str = torch.cuda.get_device_name(self.device)
        self._compute, self._upload = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """The block for all work on the device. The caller's stream, autocast and cuDNN settings come back after it."""
        with (
            _QUEUEING,
            torch.cuda.device(self.device),
            torch.cuda.stream(self._compute),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            full_float32((torch.backends.cudnn, "enabled", True), (torch.backends.cudnn, "benchmark", True)),
        ):
            yield

    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Copies through pinned memory on a second stream, while the work queued before is still computed.

        torch keeps pinned blocks for reuse, and gives none out again before its copy has ended.
        """
        tensors = []
        with torch.cuda.stream(self._upload):
            for array in arrays:
                pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
                np.copyto(pinned.numpy(), array)
                tensors.append(pinned.to(self.device, non_blocking=True))
        self._compute.wait_stream(self._upload)
        for tensor in tensors:
            tensor.record_stream(self._compute)
        return tensors

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        """Queues copies to the host, ahead of any replay that overwrites the tensors. The result waits for them."""
        pinned = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        for target, tensor in zip(pinned, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        done = self._compute.record_event()

        def wait() -> list[Array]:
            done.synchronize()
            # Copies, so that a caller who keeps results does not keep memory pinned.
            return [tensor.numpy().copy() for tensor in pinned]

        return wait

    def capture(
        self, function: Function, inputs: Sequence[Tensor], sibling: torch.cuda.CUDAGraph | None
    ) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        """Records a call in the memory pool of `sibling`. The outputs hold nothing until a replay fills them."""
        # cuDNN's choices and cuBLAS's workspace are kept by thread, and the warm-up may have been on another.
        function(*inputs)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Freeing a dead graph in the middle of a capture would spoil it.
        gc.disable()
        try:
            # thread_local: what other threads do with CUDA meanwhile, such as a loader's pinning, is no fault.
            with torch.cuda.graph(graph, sibling and sibling.pool(), self._compute, capture_error_mode="thread_local"):
                outputs = function(*inputs)
        finally:
            # When a capture fails to end, torch leaves its stream context open; `queueing` restores the caller's.
            if collecting:
                gc.enable()
        return graph, outputs

    def forget_peak(self) -> None:
        """For the whole process, so only a profile does it."""
        with self.queueing():
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        """The most memory that torch has held on the device since `forget_peak`."""
        return int(torch.cuda.max_memory_reserved(self.device))
