"""The device, arithmetic and processes of a run, through Accelerate."""

import ctypes
import math
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import cv2
import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState

from netkiln.engines.cuda.gpu import require_gpu
from netkiln.errors import UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, shape_of
from netkiln.model.recipe import Recipe
from netkiln.ops import CONVOLUTIONS, flops
from netkiln.passes.integer import is_quantized
from netkiln.training.processes import process_count

# While the first process scores the Model, the others wait.
_LONGEST_WAIT = timedelta(hours=2)
# With fewer operations than this for each value that convolutions give, a CPU loses more to converting than it gains.
_FEWEST_FLOPS_FOR_BF16 = 300
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def choose_device(asked: str) -> torch.device:
    """`auto` is an NVIDIA GPU if there is one, else the CPU. A bare number is that NVIDIA GPU."""
    named, is_shared = Keyword("device", asked), process_count() > 1
    if re.fullmatch(r"(cuda:)?\d+(,(cuda:)?\d+)+", asked):
        numbers = asked.replace("cuda:", "")
        raise UsageError(
            f"{named} names several GPUs, and each needs a process of its own",
            f"Leave it out, and start netkiln with: CUDA_VISIBLE_DEVICES={numbers} "
            f"torchrun --nproc-per-node {numbers.count(',') + 1} -m netkiln",
        )
    if not (match := re.fullmatch(r"auto|cpu|mps|cuda|(?:cuda:)?(\d{1,2})", asked)):
        raise UsageError(
            f"{named} is not a device", "The devices are auto, cpu, cuda, cuda:N, and mps for Apple's GPU."
        )
    if is_shared and (match[1] or asked == "mps"):
        raise UsageError(f"{named} is one GPU, and torchrun's processes each take their own", "Leave it out.")
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    refusal, advice = f"{named} cannot be used", "Leave it out to train on the CPU."
    if asked == "mps":
        if not torch.backends.mps.is_available():
            raise UnsupportedError(f"{refusal}: PyTorch {torch.__version__} finds no Apple GPU", advice)
        return torch.device("mps")
    index = int(match[1]) if match[1] else None
    require_gpu(index, refusal, advice)
    return torch.device("cuda", index)


def choose_precision(asked: str, model: Model, device: torch.device) -> str:
    """`auto` is bf16 only where the hardware computes in it. Elsewhere torch emulates it, slowly."""
    if asked == "fp16" and device.type != "cuda":
        raise UsageError("training in fp16 needs a GPU from NVIDIA", f"Use {Keyword('precision', 'bf16')} or fp32.")
    if asked != "auto":
        return asked
    # Eight bits of mantissa cannot tell an INT8 Model's steps apart.
    if is_quantized(model) or device.type == "mps":
        return "fp32"
    if device.type == "cuda":
        # From Ampere on. AMD's GPUs, which torch also calls cuda, all count from 9.
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    convolutions = [node for node in model.graph if node.op_type in CONVOLUTIONS]
    values = sum(math.prod(shape_of(node.outputs[0])) for node in convolutions)
    pays = values and sum(map(flops, convolutions)) >= _FEWEST_FLOPS_FOR_BF16 * values
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bf16" if pays and native else "fp32"


@contextmanager
def accelerator_for(device: torch.device, recipe: Recipe, threads: int | None) -> Iterator[Accelerator]:
    """Afterwards, the process's threads, random numbers and settings are as they were, and another run may start."""
    handlers, on_cpu = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)], device.type == "cpu"
    if process_count() > 1:
        handlers.append(InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=_LONGEST_WAIT))
    torch_threads, opencv_threads, tuning = torch.get_num_threads(), cv2.getNumThreads(), torch.backends.cudnn.benchmark
    try:
        # With one process, Accelerate takes whichever GPU is the current one.
        with nullcontext() if device.index is None else torch.cuda.device(device):
            mixed = "no" if recipe.precision == "fp32" else recipe.precision
            accelerator = Accelerator(mixed_precision=mixed, cpu=on_cpu, kwargs_handlers=handlers)
            torch.set_num_threads(threads or torch_threads)
            # The loader has threads of its own.
            cv2.setNumThreads(0)
            # cuDNN then times its kernels for each new shape, which pays only where shapes come again.
            torch.backends.cudnn.benchmark = recipe.augment.size_range == 1
            generators = torch.random.fork_rng(
                [] if on_cpu else [accelerator.device], device_type="cuda" if on_cpu else device.type
            )
            with generators, _memory_kept() if on_cpu else nullcontext():
                yield accelerator
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)
        torch.backends.cudnn.benchmark = tuning
        # Accelerate keeps its first precision and device for the whole process, and has no public way to forget them.
        AcceleratorState._reset_state(reset_partial_state=process_count() == 1)


def batch_memory(device: torch.device, shape: tuple[int, ...]) -> Array:
    """Floats for a batch. For an NVIDIA GPU they are pinned, so that it fetches them while work is being queued."""
    if device.type != "cuda":
        return np.empty(shape, np.float32)
    pinned: Array = torch.empty(shape, dtype=torch.float32, pin_memory=True).numpy()
    return pinned


@contextmanager
def _memory_kept() -> Iterator[None]:
    """glibc hands each large block back to the kernel when it is freed, so every step would fault its pages in anew."""
    if platform.libc_ver()[0] != "glibc":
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
