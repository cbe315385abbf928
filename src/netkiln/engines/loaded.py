"""The generated C as a shared library in this process."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from netkiln.compiler.cc import IS_WINDOWS, temporary_folder
from netkiln.compiler.emit import POOL_WORDS, Artifact, variant_prefix
from netkiln.compiler.toolchain import code_bytes, compile_library, link
from netkiln.errors import NetkilnError, ToolchainError
from netkiln.files import Files
from netkiln.model.graph import Array


class _Pool(ctypes.Structure):
    """`<name>_pool`, which starts with its `<name>_threads`."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("state", ctypes.c_void_p),
        ("count", ctypes.c_int),
        ("private_state", ctypes.c_uint64 * POOL_WORDS),
    )


def stopwatch_files() -> Files:
    return {"nk_stopwatch.c": files("netkiln.engines").joinpath("stopwatch.c").read_bytes()}


class LoadedCode:
    """Calls release the GIL."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        suffix, libraries = (".dll", ()) if IS_WINDOWS else (".so", ("-lm", "-pthread"))
        with temporary_folder() as folder:
            objects = compile_library(artifact, Path(folder), stopwatch_files())
            self.code_bytes = code_bytes(artifact, objects)
            shared = Path(folder, artifact.name + suffix)
            code = _load(link(artifact, list(objects.values()), shared, "-shared", *libraries))
        prefix = _entry_prefix(code, artifact)
        self._run_steps = code[f"{prefix}_run_steps"]
        self._run_steps.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int] * 2
        self._run = code[f"{prefix}_run"]
        self._see = getattr(code, f"{artifact.prefix}_see", None)
        self._time_steps = code.nk_time_steps
        self._time_steps.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
        self._pool, self._process = _Pool(), os.getpid()
        if code[f"{artifact.name}_pool_start"](ctypes.byref(self._pool), threads):
            raise NetkilnError(f"the system refused to start {threads} threads")
        # At exit another thread may still be inside the library, and the system frees everything anyway.
        weakref.finalize(self, _unload, code, artifact.name, self._pool, self._process).atexit = False

    def run(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> int:
        return int(self._run_steps(*self._arguments(arena, inputs, outputs), steps.start, steps.stop))

    def run_batch(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        addresses = arena.ctypes.data, self._threads, *(array.ctypes.data for array in (*inputs, *outputs))
        return int(self._run(*map(ctypes.c_void_p, addresses)))

    def see(self, arena: Array, rgb: Array, decoded: int) -> int:
        """Runs a pixel entry that resizes by rows, as far as the `decoded` bytes of floats at the arena's start."""
        assert self._see is not None
        return int(self._see(arena.ctypes, rgb.ctypes, rgb.shape[1], rgb.shape[0]))

    def time(
        self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array], parts: int, length: int
    ) -> list[float]:
        """The seconds that each of `parts` parts of `length` steps takes."""
        seconds = (ctypes.c_double * parts)()
        self._time_steps(self._run_steps, *self._arguments(arena, inputs, outputs), parts, length, seconds)
        return list(seconds)

    def _arguments(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[object, ...]:
        return arena.ctypes.data, self._threads, _pointers(inputs), _pointers(outputs)

    @property
    def _threads(self) -> int | None:
        """A forked process has the pool's memory, but not its threads."""
        return ctypes.addressof(self._pool) if os.getpid() == self._process else None


def _entry_prefix(code: ctypes.CDLL, artifact: Artifact) -> str:
    """The public functions, unless a family's would choose another variant here than the one to run."""
    if not artifact.variants:
        return artifact.prefix
    chosen, wanted = code[f"{artifact.name}_variant"], artifact.plan.target
    chosen.restype = ctypes.c_char_p
    return artifact.prefix if chosen().decode() == wanted.name else variant_prefix(artifact.prefix, wanted)


def _load(shared: Path) -> ctypes.CDLL:
    try:
        code = ctypes.CDLL(str(shared))
    except OSError as cause:
        raise ToolchainError(
            f"the compiled network cannot be loaded: {cause}",
            "CC must build for this machine, and TMPDIR must be a folder where programs may run.",
        ) from cause
    if IS_WINDOWS:
        _set_aside(shared)
    return code


def _set_aside(shared: Path) -> None:
    """Windows can move a loaded library, but not delete it. So they gather in one folder, and go once unloaded."""
    aside = shared.parent.with_name("netkiln-loaded")
    with suppress(OSError):
        aside.mkdir(exist_ok=True)
        for earlier in aside.glob("netkiln-*.dll"):
            with suppress(OSError):
                earlier.unlink()
        shared.rename(aside / f"{shared.parent.name}.dll")


def _pointers(arrays: Sequence[Array]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * max(len(arrays), 1))(*(array.ctypes.data for array in arrays))


def _unload(code: ctypes.CDLL, name: str, pool: _Pool, process: int) -> None:
    if os.getpid() != process:
        return
    code[f"{name}_pool_stop"](ctypes.byref(pool))
    # ctypes never unloads a library, and this one holds all the weights.
    close = ctypes.CDLL(None).dlclose if os.name == "posix" else ctypes.CDLL("kernel32").FreeLibrary
    close(ctypes.c_void_p(code._handle))
