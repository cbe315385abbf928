"""Finds a C compiler for a target, and builds an Artifact with it."""

import hashlib
import importlib.util
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from netkiln.cache import read_entry, write_entry
from netkiln.compiler import cc
from netkiln.compiler.emit import Artifact
from netkiln.compiler.targets import Target, find_target, host_machine
from netkiln.errors import OutputError, ToolchainError
from netkiln.files import Files, write_files

# Without the C library's debugging records, which are a megabyte, and with one size of stack whatever the linker.
WASM_LINKING = "-s", "-Wl,-z,stack-size=1048576"


def compiler_for(target: Target) -> tuple[str, ...]:
    compiler = _compiler_for(target)
    _require_flags(compiler, target)
    return compiler


def compiler_of(artifact: Artifact) -> tuple[str, ...]:
    """In a family, one compiler must know every variant."""
    compiler = compiler_for(artifact.target)
    for target in artifact.kernel_sources.values():
        _require_flags(compiler, target)
    return compiler


def _require_flags(compiler: tuple[str, ...], target: Target) -> None:
    if not cc.accepts(compiler, target.flags):
        raise ToolchainError(
            f"{compiler[0]} cannot build for {target.name}: it does not take {' '.join(target.flags)}",
            f"Choose another target, set CC to a newer compiler, or {cc.EXTRA}",
        )


def _compiler_for(target: Target) -> tuple[str, ...]:
    """For another kind of machine: $CC if it builds for that, else GNU's cross compiler, else the `[cc]` extra."""
    foreign = target.foreign
    if (
        foreign is None
        or target.runs_here
        or (foreign.triple.startswith(f"{host_machine()}-") and sys.platform == "linux")
    ):
        return cc.find_compiler()
    if (chosen := cc.chosen_compiler()) and _machine(chosen).startswith(foreign.gnu.split("-")[0]):
        return chosen
    if program := shutil.which(f"{foreign.gnu}-gcc"):
        # Debian's compiler for RISC-V has no C library unless it is told of one.
        libc = ("--specs=picolibc.specs",) if foreign.board and foreign.board.libc == "picolibc" else ()
        return (program, *libc) if cc.accepts((program,), libc) else (program,)
    if importlib.util.find_spec("ziglang"):
        return *cc.ZIG, "-target", foreign.triple
    other = f"Set CC to a clang for {foreign.triple}" if target.is_wasm else f"Install {foreign.gnu}-gcc, set CC"
    raise ToolchainError(f"no C compiler for {target.name} was found", f"{other}, or {cc.EXTRA}")


def compile_library(
    artifact: Artifact, folder: Path, more: Files | None = None, compiler: tuple[str, ...] = ()
) -> dict[str, Path]:
    """Writes the library and `more` files into an empty folder, and compiles each source there to an object."""
    compiler, files = compiler or compiler_of(artifact), artifact.files | (more or {})

    def compile_one(source: str) -> Path:
        command = (*compiler, *flags_for(compiler, artifact, source))
        output = folder / f"{Path(source).stem}.o"
        # A binary file of weights takes no compiling, and would only fill the cache.
        key = None if f"{Path(source).stem}.bin" in files else _key(compiler, command, files, source, artifact.name)
        if key and (code := read_entry("objects", key)):
            output.write_bytes(code)
        else:
            cc.run((*command, "-c", source, "-o", output.name), folder)
            if key:
                write_entry("objects", key, output.read_bytes())
        return output

    sources = [name for name in files if name.endswith(".c")]
    try:
        write_files(folder, files)
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(sources, pool.map(compile_one, sources), strict=True))
    except OSError as cause:
        raise OutputError(f"{folder} cannot be written: {cause.strerror}", cc.TMPDIR_ADVICE) from cause


def link(artifact: Artifact, objects: Sequence[Path], output: Path, *options: str) -> Path:
    compiler = compiler_of(artifact)
    names = (path.name for path in objects)
    cc.run((*compiler, *flags_for(compiler, artifact, ""), *names, *options, "-o", output.name), output.parent)
    return output


def measure_code(artifact: Artifact) -> int | None:
    """`code_bytes`, for a library that is not built otherwise. None where no compiler can."""
    without_weights = replace(
        artifact, files={k: v for k, v in artifact.files.items() if f"{artifact.name}_weights" not in k}
    )
    try:
        with cc.temporary_folder() as folder:
            return code_bytes(artifact, compile_library(without_weights, Path(folder)))
    except ToolchainError:
        return None


def code_bytes(artifact: Artifact, objects: dict[str, Path]) -> int | None:
    """The library's code and tables, without weights, class names and threads. None where objects are not ELF."""
    total = 0
    for source in (
        name for name in artifact.sources if name not in (f"{artifact.name}_weights.c", f"{artifact.name}_labels.c")
    ):
        with objects[source].open("rb") as file:
            try:
                sections = list(ELFFile(file).iter_sections())
            except ELFError:
                return None
            total += sum(section["sh_size"] for section in sections if section["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    return total


def flags_for(compiler: tuple[str, ...], artifact: Artifact, source: str) -> tuple[str, ...]:
    """All that this source is compiled with. For linking, `source` is empty."""
    # $CC may ask for link-time optimisation, whose objects hold neither the weights' symbol nor code to measure.
    flags = ("-O2", "-fno-lto", *artifact.flags)
    if artifact.target.is_bare_metal or artifact.target.is_wasm:
        return *flags, *_cpu_flags(compiler, artifact.target)
    # Only the kernels take the CPU's flags, as in the Makefile.
    own = artifact.kernel_sources.get(source)
    if artifact.variants and compiler[: len(cc.ZIG)] == cc.ZIG:
        return *flags, "-fPIC", *_no_more_than(own or artifact.target, artifact.target)
    return *flags, "-fPIC", *(_cpu_flags(compiler, own) if own else ())


def _cpu_flags(compiler: tuple[str, ...], target: Target) -> tuple[str, ...]:
    """Zig names CPUs in its own words, and without one builds for this machine's."""
    if "-target" in compiler and target.foreign:
        return (f"-mcpu={target.foreign.cpu}",)
    return () if compiler == cc.ZIG and target.vectors == "neon" else target.flags


def _no_more_than(variant: Target, family: Target) -> tuple[str, ...]:
    """For Zig. Its names of x86 CPUs bring instructions that the library does not ask about, such as BMI."""
    assert variant.foreign and family.foreign
    if variant.vectors == "neon":
        return (f"-mcpu={variant.foreign.cpu}",)
    return f"-mcpu={family.foreign.cpu}", *variant.flags


def _key(compiler: tuple[str, ...], command: tuple[str, ...], files: Files, source: str, prefix: str) -> str:
    # Machines of several kinds may share one home folder, and the same command builds for each its own code.
    machine = sys.platform, host_machine(), find_target("host").name
    digest = hashlib.sha256(repr((command, _version(compiler), machine)).encode())
    for name in (source, *sorted(name for name in files if name.endswith(".h"))):
        # These see nothing of the model's header that varies, so one object serves every model of that name.
        if source not in (f"{prefix}_pool.c", "nk_stopwatch.c") or Path(name).stem == Path(source).stem:
            digest.update(f"{name} {len(files[name])}".encode() + files[name])
    return digest.hexdigest()


@cache
def _version(compiler: tuple[str, ...]) -> str:
    return cc.run((*compiler, "--version"), None)


@cache
def _machine(compiler: tuple[str, ...]) -> str:
    return cc.run((*compiler, "-dumpmachine"), None).replace("thumb", "arm").replace("riscv32", "riscv64")
