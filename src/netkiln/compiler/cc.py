"""This machine's C compiler: finding it, asking what it can build, and running it."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from netkiln.errors import OutputError, ToolchainError

EXTRA = 'install the [cc] extra: pip install ".[cc]" in netkiln\'s folder.'
TMPDIR_ADVICE = "Set TMPDIR to a disk with room."
ZIG = (sys.executable, "-m", "ziglang", "cc")
IS_WINDOWS = os.name == "nt"


def find_compiler() -> tuple[str, ...]:
    """For this machine: $CC, else the system's compiler, else that of the `[cc]` extra."""
    if chosen := chosen_compiler():
        return chosen
    program = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    # On Windows, gcc does not align the stack for AVX, and the usual clang links as Microsoft's compiler does.
    if importlib.util.find_spec("ziglang") and (program is None or IS_WINDOWS):
        return ZIG
    if program:
        return (program,)
    raise ToolchainError("no C compiler was found", f"Install gcc or clang, set CC, or {EXTRA}")


def chosen_compiler() -> tuple[str, ...]:
    """$CC is a program's path, which may hold spaces, or a command line."""
    text = os.environ.get("CC", "")
    try:
        words = [text] if shutil.which(text) else shlex.split(text.replace("\\", "\\\\") if IS_WINDOWS else text)
    except ValueError as cause:
        raise ToolchainError(f"CC is {text}, which is not a command line: {cause}") from cause
    if words and not shutil.which(words[0]):
        raise ToolchainError(f"CC is {words[0]}, and there is no such program", f"Set CC to a C compiler, or {EXTRA}")
    return (str(Path(shutil.which(words[0]) or "").absolute()), *words[1:]) if words else ()


@cache
def accepts(compiler: tuple[str, ...], flags: tuple[str, ...]) -> bool:
    """A compiler that fails without the flags too is an error. The `[cc]` extra knows every CPU."""
    if not flags or compiler[: len(ZIG)] == ZIG:
        return True
    try:
        run((*compiler, *flags, "-E", "-x", "c", os.devnull), None)
    except ToolchainError:
        run((*compiler, "-E", "-x", "c", os.devnull), None)
        return False
    return True


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory(prefix="netkiln-", ignore_cleanup_errors=True)
    except OSError as cause:
        raise OutputError(f"no folder to compile in can be made: {cause.strerror}", TMPDIR_ADVICE) from cause


def run(command: tuple[str, ...], folder: Path | None) -> str:
    """With no folder, it runs in a temporary one: for macOS, even `zig cc --version` writes an a.o."""
    if folder is None:
        with temporary_folder() as name:
            return run(command, Path(name))
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as cause:
        raise ToolchainError(f"{command[0]} cannot be started: {cause.strerror}", f"Set CC, or {EXTRA}") from cause
    if result.returncode:
        lines = result.stderr.splitlines()
        reasons = [line for line in lines if any(word in line for word in ("error:", "overflowed", "undefined"))]
        raise ToolchainError(f"the C compiler failed: {shlex.join(command)}", *(reasons or lines)[:12])
    return result.stdout
