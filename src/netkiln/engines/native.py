"""The `native` engine: the generated C, loaded into this process, or for another CPU run under an emulator."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from netkiln.compiler import Goal, make_plan
from netkiln.compiler.emit import MAX_THREADS, Artifact, emit_artifact
from netkiln.compiler.targets import find_target
from netkiln.compiler.tensor import ALIGNMENT, Tensor
from netkiln.compiler.workspace import Workspace
from netkiln.engines.base import Engine
from netkiln.engines.emulated import EmulatedCode
from netkiln.engines.loaded import LoadedCode
from netkiln.errors import NetkilnError, UsageError
from netkiln.model import Model
from netkiln.model.bfloat16 import BFLOAT16
from netkiln.model.graph import Array


class NativeEngine(Engine):
    """Calls release the GIL. Calls from several threads take turns; use one engine each to run them together."""

    def __init__(
        self,
        model: Model,
        threads: int = 1,
        *,
        target: str = "host",
        fuse: bool = True,
        goal: Goal | None = None,
        artifact: Artifact | None = None,
    ) -> None:
        """`artifact` is the model's C, for a caller who has already emitted it."""
        super().__init__(model)
        if not 1 <= threads <= MAX_THREADS:
            raise UsageError(f"{threads} threads cannot be used", f"Give a count from 1 to {MAX_THREADS}.")
        artifact = artifact or emit_artifact(
            make_plan(model, find_target(target), goal or Goal(), fuse=fuse), "network"
        )
        self.plan, self.threads, self.batch = artifact.plan, threads, artifact.batch
        self._arena = self._new_arena()
        self._locks: dict[int, threading.Lock] = {}
        self.code = LoadedCode(artifact, threads) if self.plan.target.runs_here else EmulatedCode(artifact)

    def run_batch(self, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """Each sample's outputs, from one call of the tensor entry of code that was emitted for this many."""
        if len(samples) != self.batch:
            raise UsageError(f"{self.model.name} was compiled for batches of {self.batch}, and got {len(samples)}")
        inputs = [np.stack(arrays) for arrays in zip(*map(self._checked, samples), strict=True)]
        outputs = [np.zeros((self.batch, *port.tensor.shape), port.tensor.dtype) for port in self.plan.outputs]
        with self._lock:
            self._require_ok(self.code.run_batch(self._arena, inputs, outputs))
        return [[output[place, ...] for output in outputs] for place in range(self.batch)]

    def run_frame(self, rgb: Array, workspace: Workspace) -> list[Array]:
        """The flat outputs that a pixel entry which resizes by rows would decode, for a frame of its trial size."""
        arena = _aligned(workspace.network_at + self.plan.arena_bytes())
        with self._lock:
            self._require_ok(self.code.see(arena, rgb, workspace.scratch.start))
        return [arena.view(np.float32)[output.start :][: output.count] for output in workspace.outputs]

    def time_run(self, *inputs: Array) -> float:
        """Runs the network once, and returns the seconds spent in the C."""
        return self._time(inputs, 1, len(self.plan.steps))[0]

    def time_steps(self, *inputs: Array) -> list[float]:
        """Runs the network once, and returns the seconds that each step of `plan` took."""
        return self._time(inputs, len(self.plan.steps), 1)

    @property
    def _lock(self) -> threading.Lock:
        """Each process has its own: a forked one copies its parent's, but not the thread that would release it."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _time(self, inputs: Sequence[Array], parts: int, length: int) -> list[float]:
        if not self.plan.target.runs_at_full_speed:
            raise UsageError(
                f"{self.plan.target.name} code runs here only under an emulator, whose times are not a device's",
                "Build the folder, and run its program `layers` on the device.",
            )
        if self.threads > 1 and not self.plan.target.has_threads:
            raise UsageError(f"{self.plan.target.name} code has one thread, and cannot be timed on {self.threads}")
        arrays, outputs = self._checked(inputs), self._new_outputs()
        with self._lock:
            return self.code.time(self._arena, arrays, outputs, parts, length)

    def _run(self, inputs: list[Array]) -> list[Array]:
        outputs = self._new_outputs()
        self._call(self._arena, inputs, outputs, 0, len(self.plan.steps))
        return outputs

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        # An arena of its own lets the caller use the engine between two tensors.
        arena, outputs = self._new_arena(), self._new_outputs()
        for index, step in enumerate(self.plan.steps):
            self._call(arena, inputs, outputs, index, index + 1)
            for name, tensor in step.taps.items():
                view = self._view(tensor, arena if tensor.buffer.space == "arena" else outputs[tensor.buffer.port])
                yield name, view.astype(np.float32) if tensor.dtype == BFLOAT16 else view.copy()
                if name in replace:
                    with np.errstate(over="ignore"):
                        view[...] = replace[name]

    def _view(self, tensor: Tensor, memory: Array) -> Array:
        if not tensor.size:
            return np.empty(tensor.shape, tensor.dtype)
        strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, memory, self.plan.offset_of(tensor), strides)

    def _call(self, arena: Array, inputs: Sequence[Array], outputs: Sequence[Array], first: int, last: int) -> None:
        with self._lock:
            self._require_ok(self.code.run(arena, inputs, outputs, range(first, last)))

    def _require_ok(self, status: int) -> None:
        if status:
            raise NetkilnError(f"the compiled {self.model.name} returned error {status}")

    def _new_arena(self) -> Array:
        return _aligned(self.plan.arena_bytes(self.threads))

    def _new_outputs(self) -> list[Array]:
        tensors = (port.tensor for port in self.plan.outputs)
        return [_aligned(tensor.buffer.nbytes).view(tensor.dtype).reshape(tensor.shape) for tensor in tensors]


def _aligned(count: int) -> Array:
    """Bytes that start on a cache line, so that no vector straddles two."""
    memory = np.empty(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count]
