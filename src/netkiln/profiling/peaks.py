"""Measures the most arithmetic and the most reading that this machine can do."""

import ctypes
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from netkiln import compiler
from netkiln.compiler.cc import find_compiler, temporary_folder
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import ALIGNMENT
from netkiln.errors import ToolchainError
from netkiln.model.graph import Array

# Several times the last-level cache that a core has to itself.
_MEMORY_BYTES = 256 << 20
# Each makes a burst of about half a millisecond, which is short enough to escape other programs.
_MULTIPLY_PASSES = 200_000
_CACHE_PASSES = 150
_BURSTS = 96
# With several threads a burst is this much longer, so that waking them does not count for much.
_THREADED = 8
_MEMORY_BURSTS = 4

_Loop = Callable[[int, int, int], int]


@dataclass(frozen=True)
class Peaks:
    """For all the threads together."""

    # FP32 multiply-adds, each counted as 2.
    gflops_per_second: float
    # Reading from the second-level cache, and from main memory.
    cache_gb_per_second: float
    memory_gb_per_second: float


def measure_peaks(target: Target, threads: int) -> Peaks:
    code = _load(target)
    small = [_ones(target.cache_bytes // 4) for _ in range(threads)]
    large = [_ones(_MEMORY_BYTES // threads) for _ in range(threads)]
    longer = _THREADED if threads > 1 else 1
    return Peaks(
        gflops_per_second=_best_rate(code.nk_multiply, small, _MULTIPLY_PASSES * longer, _BURSTS // longer),
        cache_gb_per_second=_best_rate(code.nk_stream, small, _CACHE_PASSES * longer, _BURSTS // longer),
        memory_gb_per_second=_best_rate(code.nk_stream, large, 1, _MEMORY_BURSTS),
    )


def _ones(count_bytes: int) -> Array:
    memory = np.ones((count_bytes + ALIGNMENT) // 4, np.float32)
    return memory[-memory.ctypes.data % ALIGNMENT // 4 :]


def _best_rate(loop: _Loop, arrays: Sequence[Array], passes: int, bursts: int) -> float:
    """Billions a second, in the fastest burst, with one thread on each array."""

    def burst(array: Array) -> tuple[float, int, float]:
        return time.perf_counter(), loop(array.ctypes.data, array.size, passes), time.perf_counter()

    rates = []
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(bursts):
            starts, done, ends = zip(*pool.map(burst, arrays), strict=True)
            rates.append(float(sum(done) / (max(ends) - min(starts))))
    return max(rates) / 1e9


@cache
def _load(target: Target) -> ctypes.CDLL:
    source, isa = Path(__file__).with_suffix(".c"), Path(compiler.__file__).with_name("c") / "isa"
    # The chains must fit the registers beside two operands, and NK_UNROLL stops at 16.
    defines = f'-DNK_VECTOR_HEADER="{target.vectors}/vector.h"', f"-DNK_CHAINS={12 if target.registers < 32 else 16}"
    with temporary_folder() as folder:
        shared = Path(folder, "peaks.so")
        flags = "-std=c11", "-O2", "-fPIC", "-shared", *target.flags, *defines, f"-I{isa}"
        command = *find_compiler(), *flags, str(source), "-o", str(shared)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise ToolchainError(f"the C compiler failed on {source}", *result.stderr.splitlines()[:12])
        code = ctypes.CDLL(str(shared))
    for loop in (code.nk_multiply, code.nk_stream):
        loop.argtypes, loop.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64], ctypes.c_int64
    return code
