"""The device, arithmetic and processes of a run, through Accelerate."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import cv2
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import shape_of
from netkiln.ops import CONVOLUTIONS, flops
from netkiln.passes.integer import is_quantized

# While the first process scores the Model, the others wait.
_LONGEST_WAIT = timedelta(hours=2)
# With fewer operations than this for each value that convolutions give, a CPU loses more to converting than it gains.
_FEWEST_FLOPS_FOR_BF16 = 300
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def on_gpu() -> bool:
    return bool(torch.cuda.is_available())


def choose_precision(asked: str, model: Model) -> str:
    """`auto` is bf16 only where the hardware computes in it. Elsewhere torch emulates it, slowly."""
    if asked == "fp16" and not on_gpu():
        raise UsageError("training in fp16 needs a GPU", f"Use {Keyword('precision', 'bf16')} or fp32.")
    if asked != "auto":
        return asked
    # Eight bits of mantissa cannot tell an INT8 Model's steps apart.
    if is_quantized(model):
        return "fp32"
    if on_gpu():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    convolutions = [node for node in model.graph if node.op_type in CONVOLUTIONS]
    values = sum(math.prod(shape_of(node.outputs[0])) for node in convolutions)
    pays = values and sum(map(flops, convolutions)) >= _FEWEST_FLOPS_FOR_BF16 * values
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bf16" if pays and native else "fp32"


@contextmanager
def accelerator_for(precision: str, threads: int | None) -> Iterator[Accelerator]:
    """Afterwards, the process's threads and random numbers are as they were, and another run may start."""
    handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        handlers.append(InitProcessGroupKwargs(backend="nccl" if on_gpu() else "gloo", timeout=_LONGEST_WAIT))
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    try:
        accelerator = Accelerator(
            mixed_precision="no" if precision == "fp32" else precision, cpu=not on_gpu(), kwargs_handlers=handlers
        )
        torch.set_num_threads(threads or torch_threads)
        # The loader has threads of its own.
        cv2.setNumThreads(0)
        with torch.random.fork_rng([accelerator.device] if on_gpu() else []), _memory_kept():
            yield accelerator
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)
        # Accelerate keeps its first precision for the whole process, and has no public way to forget it.
        AcceleratorState._reset_state()


@contextmanager
def _memory_kept() -> Iterator[None]:
    """glibc hands each large block back to the kernel when it is freed, so every step would fault its pages in anew."""
    if on_gpu() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The values that glibc's own tuning ends at, which any call of mallopt turns off.
        for setting, value in ((_M_MMAP_MAX, 65536), (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def leave_process_group() -> None:
    """For the end of a program that `torchrun` started."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        PartialState().destroy_process_group()
