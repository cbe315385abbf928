"""The CPUs that netkiln compiles for."""

import ctypes
import platform
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from netkiln.compiler import cc
from netkiln.errors import ToolchainError, UsageError
from netkiln.keywords import Keyword


@dataclass(frozen=True)
class Dot:
    """One step of a product: c/isa/<name>.h for 8-bit weights, and for those of bfloat16."""

    name: str
    # Input channels per step. A vector's weights are ordered [depth / adjacent][lane][adjacent].
    depth: int
    adjacent: int
    # Kernel rows per step of a depthwise convolution.
    taps: int
    # The input is read in units of this size, each a value less `offset`.
    unit_bytes: int = 1
    offset: int = 0
    # The time of a step on one vector of sums, in float multiply-adds.
    cost: float = 1.0
    # Registers for one vector's weights, and for one pixel together with any product in passing.
    weight_registers: int = 1
    spare: int = 1
    # Pixels in one instruction, and vectors of channels in a step of a depthwise convolution.
    rows: int = 1
    tap_vectors: int = 1
    # Two products are added in 16 bits, which two weights of -128 can overflow.
    sums_in_shorts: bool = False
    # The depths of pixels that are staged from planes at the speed of vectors.
    interleaves: tuple[int, ...] = (4,)
    # Further cycles for each pixel and panel of a tile that crosses rows, where finding its pixels overlaps little.
    crossing: float = 0


_PORTABLE = Dot("portable/dot", depth=1, adjacent=1, taps=1)
_DSP = Dot("dsp/dot", depth=4, adjacent=4, taps=1, cost=2, weight_registers=2, spare=2)
_X86_PAIRS = Dot("pairs", depth=2, adjacent=2, taps=2, unit_bytes=2, cost=1.2, spare=2)
_VNNI = Dot("vnni/dot", depth=4, adjacent=4, taps=4)
_NEON_PAIRS = Dot("pairs", depth=2, adjacent=1, taps=2, unit_bytes=2, cost=2)
_SDOT = Dot("sdot/dot", depth=4, adjacent=4, taps=4, offset=128, tap_vectors=2, interleaves=(3, 4), crossing=4)
_SMULL = replace(_SDOT, name="smull/dot", adjacent=2, taps=2, cost=2, weight_registers=2, sums_in_shorts=True)
_I8MM = replace(_SDOT, name="i8mm/dot", depth=8, adjacent=8, offset=0, cost=1.1, weight_registers=2, rows=2)


@dataclass(frozen=True)
class Foreign:
    """How to build and run for a CPU on a machine of another kind."""

    # For the `[cc]` extra's compiler: -target and -mcpu.
    triple: str
    cpu: str
    # What the names of GNU's cross tools start with.
    gnu: str
    # QEMU's program and its arguments; none if it cannot run this code. A board's memory starts at `ram`.
    emulator: tuple[str, ...] = ()
    ram: int = 0

    @property
    def command(self) -> tuple[str, ...]:
        """Runs the program whose path follows. On a board, its files and console are the host's."""
        board = "-display none -monitor none -serial none -semihosting-config enable=on,target=native -kernel"
        return (*self.emulator, *(board.split() if self.ram else ()))


@dataclass(frozen=True)
class Target:
    name: str
    devices: str
    # The folder of c/isa/ with its vector.h and integer.h, and the floats in one of their vectors.
    vectors: str
    lanes: int
    # For a tile of floats, and for one of integers.
    registers: int
    integer_registers: int
    # The products of 8-bit weights, and of 16-bit ones.
    dot: Dot
    pairs: Dot
    flags: tuple[str, ...] = ()
    # What the CPU must have, in numpy's names.
    features: frozenset[str] = frozenset()
    # The products of bfloat16, where the CPU has them.
    bfloats: Dot | None = None
    # A target that has the same kernels for all that it has instructions for, so that its tuning files serve.
    extends: str = ""
    # Whether each row of a tile keeps its value in a register, for multiplication by a lane.
    holds_rows: bool = False
    # A typical core of the family: its second-level cache, and what it streams from memory while doing two
    # vector multiply-adds. These steer choices between kernels; no result depends on their being exact.
    cache_bytes: int = 512 * 1024
    memory_bytes_per_cycle: float = 6.0
    foreign: Foreign | None = None
    # The products of c/kernels/inner_products.h, where they pay.
    inner: Dot | None = None

    @property
    def weight_alignment(self) -> int:
        """In bytes: a vector, or the widest scalar."""
        return max(8, 4 * self.lanes)

    @property
    def rounds_shifts(self) -> bool:
        """As NK_ROUNDS_SHIFTS."""
        return self.vectors == "neon"

    @property
    def has_half_arithmetic(self) -> bool:
        """Whether c/isa/<vectors>/half.h runs on it."""
        return "ASIMDHP" in self.features

    @property
    def is_bare_metal(self) -> bool:
        return "M_PROFILE" in self.features

    @property
    def runs_here(self) -> bool:
        return self.features <= _host_features()


_PLAIN = Target(
    "portable",
    "any CPU, in plain C11",
    "portable",
    lanes=1,
    registers=21,
    integer_registers=13,
    dot=_PORTABLE,
    pairs=replace(_X86_PAIRS, cost=2, weight_registers=2),
    cache_bytes=256 * 1024,
    memory_bytes_per_cycle=8,
)
_AVX2 = Target(
    "avx2",
    "Intel from Haswell, AMD Zen",
    "avx2",
    lanes=8,
    registers=16,
    integer_registers=16,
    dot=_X86_PAIRS,
    pairs=_X86_PAIRS,
    flags=("-mavx2", "-mfma", "-mf16c"),
    features=frozenset({"AVX2", "FMA3", "F16C"}),
    foreign=Foreign("x86_64-linux-musl", "haswell", "x86_64-linux-gnu", ("qemu-x86_64", "-cpu", "max")),
)
_AVX512 = replace(
    _AVX2,
    name="avx512",
    devices="Intel Skylake servers",
    vectors="avx512",
    lanes=16,
    registers=32,
    integer_registers=32,
    flags=(*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512vl"),
    features=_AVX2.features | {"AVX512F", "AVX512BW", "AVX512VL"},
    cache_bytes=1024 * 1024,
    foreign=Foreign("x86_64-linux-musl", "skylake_avx512", "x86_64-linux-gnu"),
)
_NEON = Target(
    "neon",
    "64-bit Cortex-A53, A57, A72: Raspberry Pi 3 and 4, Jetson Nano",
    "neon",
    lanes=4,
    registers=32,
    # Products wait in the others until they are widened.
    integer_registers=29,
    dot=_SMULL,
    pairs=_NEON_PAIRS,
    inner=replace(_NEON_PAIRS, name="inner", cost=1.1, weight_registers=2),
    features=frozenset({"ASIMD"}),
    holds_rows=True,
    memory_bytes_per_cycle=4,
    foreign=Foreign("aarch64-linux-musl", "cortex_a53", "aarch64-linux-gnu", ("qemu-aarch64", "-cpu", "cortex-a53")),
)
_NEON_DOT = replace(
    _NEON,
    name="neon-dot",
    devices="Cortex-A55, A76 and later: Raspberry Pi 5, Jetson Orin, Apple",
    integer_registers=32,
    dot=_SDOT,
    # These cores multiply floats twice as fast, and shorts no faster.
    pairs=replace(_NEON_PAIRS, cost=4),
    inner=None,
    flags=("-march=armv8.2-a+fp16+dotprod",),
    features=_NEON.features | {"ASIMDHP", "ASIMDDP"},
    foreign=Foreign("aarch64-linux-musl", "cortex_a76", "aarch64-linux-gnu", ("qemu-aarch64", "-cpu", "cortex-a76")),
)


def _with_vnni(base: Target, devices: str, flag: str, feature: str, cpu: str) -> Target:
    return replace(
        base,
        name=f"{base.name}-vnni",
        devices=devices,
        dot=_VNNI,
        pairs=replace(_X86_PAIRS, cost=1, spare=1),
        flags=(*base.flags, flag),
        features=base.features | {feature},
        cache_bytes=1024 * 1024,
        foreign=Foreign("x86_64-linux-musl", cpu, "x86_64-linux-gnu"),
    )


_AVX512_VNNI = _with_vnni(_AVX512, "Intel Cascade Lake to Ice Lake", "-mavx512vnni", "AVX512VNNI", "cascadelake")


def _cortex_m(number: int, unit: str, cpu: str, board: str, ram: int) -> Target:
    return replace(
        _PLAIN,
        name=f"cortex-m{number}",
        devices=f"Cortex-M{number} microcontrollers with a floating-point unit",
        integer_registers=10,
        dot=_DSP,
        flags=(f"-mcpu=cortex-m{number}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={unit}"),
        features=frozenset({"M_PROFILE"}),
        cache_bytes=16 * 1024,
        foreign=Foreign("thumb-freestanding-eabihf", cpu, "arm-none-eabi", ("qemu-system-arm", "-machine", board), ram),
    )


# From the slowest to the fastest within a family: `host` takes the last that runs and that the compiler knows.
TARGETS = {
    target.name: target
    for target in (
        _PLAIN,
        _AVX2,
        _with_vnni(_AVX2, "Intel from Alder Lake", "-mavxvnni", "AVXVNNI", "alderlake"),
        _AVX512,
        _AVX512_VNNI,
        replace(
            _AVX512_VNNI,
            name="avx512-bf16",
            devices="AMD from Zen 4, Intel from Sapphire Rapids",
            extends=_AVX512_VNNI.name,
            bfloats=Dot("avx512/bfloat16", depth=2, adjacent=2, taps=1, unit_bytes=2),
            flags=(*_AVX512_VNNI.flags, "-mavx512bf16"),
            features=_AVX512_VNNI.features | {"AVX512BF16"},
            foreign=Foreign("x86_64-linux-musl", "cooperlake", "x86_64-linux-gnu"),
        ),
        replace(
            _NEON,
            name="armv7-neon",
            devices="32-bit Linux on Cortex-A7 and later: Raspberry Pi 2 to 4",
            registers=16,
            integer_registers=16,
            # Its registers have halves that instructions can name.
            dot=replace(_SMULL, weight_registers=1),
            inner=None,
            flags=("-mfpu=neon-vfpv4",),
            features=frozenset({"ARMV7", "NEON_VFPV4"}),
            cache_bytes=256 * 1024,
            foreign=Foreign(
                "arm-linux-musleabihf", "cortex_a7", "arm-linux-gnueabihf", ("qemu-arm", "-cpu", "cortex-a7")
            ),
        ),
        _NEON,
        _NEON_DOT,
        replace(
            _NEON_DOT,
            name="neon-i8mm",
            extends="neon-dot",
            devices="Cortex-A510, A710 and later; Graviton 3; Apple from M2",
            dot=_I8MM,
            flags=(f"{_NEON_DOT.flags[0]}+i8mm",),
            features=_NEON_DOT.features | {"I8MM"},
            foreign=Foreign(
                "aarch64-linux-musl", "cortex_a76+i8mm", "aarch64-linux-gnu", ("qemu-aarch64", "-cpu", "max,sve=off")
            ),
        ),
        _cortex_m(4, "fpv4-sp-d16", "cortex_m4+vfp4d16sp", "mps2-an386", 0x21000000),
        _cortex_m(7, "fpv5-sp-d16", "cortex_m7+fp_armv8d16sp", "mps2-an500", 0x60000000),
    )
}


def find_target(name: str) -> Target:
    if name == "host":
        best_first = [target for target in reversed(TARGETS.values()) if target.runs_here]
        try:
            return next(target for target in best_first if cc.accepts(cc.find_compiler(), target.flags))
        except ToolchainError:
            # With no working compiler, the CPU alone decides. Compiling then says what is wrong.
            return best_first[0]
    if name not in TARGETS:
        raise UsageError(f"{Keyword('target', name)} is not a target", f"The targets are host, {', '.join(TARGETS)}.")
    return TARGETS[name]


def host_machine() -> str:
    """As a compiler's triple starts. A 32-bit Raspberry Pi OS has a 64-bit kernel, which gives its own name."""
    machine = platform.machine().lower()
    if machine.startswith(("arm", "aarch")):
        return "aarch64" if sys.maxsize > 2**32 else "arm"
    return machine


def _has_i8mm() -> bool:
    """numpy does not know it."""
    if sys.platform == "darwin":
        asked = subprocess.run(
            ["/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_I8MM"], capture_output=True, check=False
        )
        return asked.stdout.strip() == b"1"
    # Bit 13 of AT_HWCAP2.
    return sys.platform in ("linux", "android") and bool(ctypes.CDLL(None).getauxval(26) >> 13 & 1)


@cache
def _host_features() -> frozenset[str]:
    # numpy asks the CPU and the operating system on every platform that it supports.
    from numpy._core._multiarray_umath import __cpu_features__

    features = {name for name, present in __cpu_features__.items() if present}
    if host_machine() == "arm":
        features = {name for name in features if not name.startswith("ASIMD")} | {"ARMV7"}
    elif host_machine() == "aarch64" and _has_i8mm():
        features.add("I8MM")
    # numpy does not know the first, and only its later releases know the second.
    listed = info.read_text(errors="replace").split() if (info := Path("/proc/cpuinfo")).exists() else []
    features |= {name.replace("_", "").upper() for name in ("avx_vnni", "avx512_bf16") if name in listed}
    return frozenset(features)
