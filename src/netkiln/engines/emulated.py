"""The generated C for another CPU, as a program under QEMU or Node. templates/remote.c.jinja is its other half."""

import math
import os
import shutil
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from netkiln.compiler.cc import temporary_folder
from netkiln.compiler.emit import Artifact, remote_files
from netkiln.compiler.plan import EntryName
from netkiln.compiler.targets import Target
from netkiln.compiler.toolchain import WASM_LINKING, code_bytes, compile_library, compiler_for, link
from netkiln.engines.loaded import stopwatch_files
from netkiln.errors import NetkilnError, NotRunError, ToolchainError
from netkiln.model.graph import Array

# The boards' memory, less room for the code and the stack.
_BOARD_WEIGHTS, _BOARD_RAM = 3.5 * 2**20, 15.9 * 2**20


def why_not_run(target: Target) -> str | None:
    """What keeps this machine from running the target's code, if anything does."""
    if target.runs_here:
        return None
    if not target.foreign or not target.foreign.emulator:
        return f"this CPU lacks the instructions of {target.name}, and QEMU does not emulate them"
    if not shutil.which(target.foreign.emulator[0]):
        return f"{target.name} code needs {target.foreign.emulator[0]}, which is not installed"
    try:
        compiler_for(target)
    except ToolchainError as error:
        return f"{error.message} ({error.details[0].rstrip('.')})"
    return None


def build_remote(artifact: Artifact, folder: Path) -> tuple[Path, int | None]:
    """The program, and the bytes of the library's code in it."""
    plan = artifact.plan
    tensors = artifact.batch * sum(port.tensor.buffer.nbytes for port in (*plan.inputs, *plan.outputs))
    if (pixels := artifact.fields["pixels"]) and pixels.workspace.by_rows:
        tensors += pixels.workspace_bytes + 3 * math.prod(pixels.trial_size)
    if plan.target.is_bare_metal and (plan.weight_bytes > _BOARD_WEIGHTS or plan.arena_bytes() + tensors > _BOARD_RAM):
        raise NotRunError(f"the network does not fit the emulated {plan.target.name} board: 4 MiB of flash, 16 of RAM")
    timing = stopwatch_files() if plan.target.is_wasm else {}
    objects = compile_library(artifact, folder, remote_files(artifact) | timing)
    size, options = code_bytes(artifact, objects), ["-static", "-lm", "-pthread"]
    if plan.target.is_wasm:
        options = [*WASM_LINKING]
    if plan.target.is_bare_metal:
        has_libc = "-target" not in compiler_for(plan.target)
        options = ["-T", "board.ld", "-Wl,--gc-sections", *(["-nostartfiles", "-lm"] if has_libc else [])]
    return link(artifact, list(objects.values()), folder / "remote", *options), size


class EmulatedCode:
    """One thread runs everything. `stack_bytes` is the most that any call has used."""

    def __init__(self, artifact: Artifact, *emulator_options: str) -> None:
        target = artifact.plan.target
        if reason := why_not_run(target):
            raise NotRunError(reason, "Build the folder and run `make test` there, on the device.")
        self._plan, self.stack_bytes, self._awaits_reply = artifact.plan, 0, False
        folder = temporary_folder()
        program, self.code_bytes = build_remote(artifact, Path(folder.name))
        command = () if target.runs_here or not target.foreign else target.foreign.command
        self._errors = Path(folder.name, "errors")
        with self._errors.open("wb") as errors:
            arguments = [*command[:1], *emulator_options, *command[1:], str(program)]
            # Node finds its script in the folder.
            self._process = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, cwd=folder.name
            )
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _stop, self._process, folder, self._owner)

    def run(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> int:
        # A whole run starts from nothing and leaves nothing, so only a part of one carries the arena along.
        carried = arena[: 0 if len(steps) == len(self._plan.steps) > 0 else self._plan.activation_bytes]
        return self._exchange((steps.start, steps.stop, len(carried), 0), carried, inputs, outputs)

    def run_batch(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        return self._exchange((0, 0, 0, 1), arena[:0], inputs, outputs)

    def time(
        self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array], parts: int, length: int
    ) -> list[float]:
        """The seconds that each of `parts` parts of `length` steps takes, under Node."""
        seconds = np.empty(parts, "<f8")
        self._exchange((parts, length, 0, -1), arena[:0], inputs, [seconds])
        return list(map(float, seconds))

    def see(self, arena: Array, rgb: Array, decoded: int) -> int:
        return self._exchange((rgb.shape[1], rgb.shape[0], 0, -2), arena[:0], [rgb], [arena[:decoded]])

    def run_integer(self, *inputs: Array, entry: EntryName = "integer") -> list[Array]:
        """An integer entry, of code without a batch."""
        outputs = [np.empty(port.tensor.shape, port.tensor.dtype) for port in self._plan.entries[entry].outputs]
        if status := self._exchange(
            (0, 0, 0, 2 + list(self._plan.entries).index(entry)), np.empty(0, np.uint8), inputs, outputs
        ):
            raise NetkilnError(f"the integer entry returned error {status}")
        return outputs

    def _exchange(
        self, request: tuple[int, ...], arena: Array, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> int:
        process, reply = self._process, np.empty(2, "<i4")
        assert process.stdin is not None and process.stdout is not None
        # In either case, what is read next could be the answer to another call.
        if self._owner != os.getpid():
            raise NetkilnError("emulated code serves only the process that compiled it", "Compile it after the fork.")
        if self._awaits_reply:
            raise NetkilnError(f"an earlier call of the {self._plan.target.name} code did not end", "Compile it again.")
        self._awaits_reply = True
        # A closed pipe is BrokenPipeError, or on Windows EINVAL. Reading then tells why.
        with suppress(OSError):
            sent = (array.tobytes() for array in (arena, *inputs, *(outputs if len(arena) else ())))
            process.stdin.write(b"".join((struct.pack("<4i", *request), *sent)))
            process.stdin.flush()
        for array in (reply, arena, *outputs):
            self._read(process.stdout, array)
        self.stack_bytes, self._awaits_reply = max(self.stack_bytes, int(reply[1])), False
        return int(reply[0])

    def _read(self, stream: IO[bytes], array: Array) -> None:
        if len(data := stream.read(array.nbytes)) < array.nbytes:
            said = self._errors.read_text(errors="replace").splitlines()[-5:]
            raise NetkilnError(f"the {self._plan.target.name} code stopped under emulation", *said)
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def _stop(process: "subprocess.Popen[bytes]", folder: "tempfile.TemporaryDirectory[str]", owner: int) -> None:
    if os.getpid() != owner:
        return
    # The program ends with its input.
    try:
        process.communicate(timeout=5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
    folder.cleanup()
