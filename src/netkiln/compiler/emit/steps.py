"""A Plan's steps as what model.c.jinja lists: kernel functions, chains, and a table of steps for each entry."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from netkiln.compiler import structs
from netkiln.compiler.c import c_float
from netkiln.compiler.calls import around, merged_loops
from netkiln.compiler.plan import Call, Chain, EntryName, Plan
from netkiln.compiler.tensor import TYPES, Buffer, Tensor

# Handing a step to other threads and waiting for them costs about a fifth of this.
_PARALLEL_CYCLES = 10_000
_LINE_WIDTH = 112


class StepTables:
    """Calls with the same kernel and constants share a function."""

    def __init__(self, plan: Plan, entries: Sequence[EntryName] = ()) -> None:
        self._plan = plan
        # By the other arguments of NK_KERNEL: each function's name, and the first layers that use it.
        self.functions: dict[str, tuple[str, str]] = {}
        self.chains: dict[str, dict[str, Any]] = {}
        self._names: set[tuple[type, str]] = set()
        # Each entry's steps. None is that of floats.
        self.steps = {entry: [self._step(i, entry) for i in range(len(plan.steps))] for entry in (None, *entries)}
        # All that the model uses, so that nothing else is compiled.
        self.types, self.function_kinds = (
            sorted(name for kind, name in self._names if kind is wanted) for wanted in (np.dtype, structs.Function)
        )
        calls = [call for step in plan.steps for call in step.call.unchained()]
        calls = [call.in_entry(entry) for call in calls for entry in self.steps]
        drivers = sorted({(c.arithmetic, c.layer.name) for c in calls if isinstance(c.layer, structs.Driver)})
        self.drivers = {used: [name for other, name in drivers if other == used] for used, _ in drivers}
        kernels = {call.layer.name for call in calls if not isinstance(call.layer, structs.Driver)}
        self.kernels = sorted({*kernels, *["chain"] * bool(self.chains), *("batch" for c in calls if c.batch > 1)})
        self.has_integers = any(call.arithmetic == "integer" for call in calls)

    def _step(self, index: int, entry: EntryName | None) -> dict[str, Any]:
        step = self._plan.steps[index]
        call, parallel = step.call, int(step.call.cycles * step.call.batch >= _PARALLEL_CYCLES)
        if call.chain:
            differs = entry and any(link.call.stand_ins for link in call.chain.links)
            name = f"nk_chain_{index}_{entry}" if differs else f"nk_chain_{index}"
            self.chains[name] = self._chain(call.chain, entry)
            fields = f".run_chain = nk_run_chain, .chain = &{name}"
        else:
            call = call.in_entry(entry)
            fields = f".kernel = {self._function(call, step.layers)},\n     .operand = {self._places(call, {})}"
        return {"title": _title(step.layers), "fields": f".parallel = {parallel}, {fields}"}

    def _function(self, call: Call, layers: tuple[str, ...]) -> str:
        def define(kernel: str, layer: structs.Layer) -> str:
            if isinstance(layer, structs.Dense) and isinstance(layer.tiles, structs.Layer):
                layer = replace(layer, tiles=define(layer.tiles.name, layer.tiles))
            lines = ["   "]
            for item in self._fields(layer):
                lines += ["   "] * (len(lines[-1]) + len(item) > _LINE_WIDTH and lines[-1] != "   ")
                lines[-1] += f" {item},"
            arguments = "\n".join([f"nk_{kernel}, nk_{layer.name}_layer,", *lines]).rstrip(",")
            return self.functions.setdefault(arguments, (f"nk_kernel_{len(self.functions)}", _title(layers)))[0]

        name = define(f"{call.arithmetic}_" * isinstance(call.layer, structs.Driver) + call.layer.name, call.layer)
        if call.batch == 1:
            return name
        shape = max(([axis.size for axis in tensor.batch] for tensor in call.operands if tensor), key=len)
        strides = [[axis.stride * t.dtype.itemsize for axis in t.batch] if t else [] for t in call.operands]
        loops = merged_loops(shape, [walker or [0] * len(shape) for walker in strides])
        return define("batch", structs.Batch(name, around(structs.Loop(1, (0,)), loops)))

    def _fields(self, struct: Any) -> list[str]:
        """C fills in zeros, so they are left out."""
        values = ((field.name, getattr(struct, field.name)) for field in fields(struct) if field.compare)
        given = ((name, value) for name, value in values if value is not None and value != structs.IDENTITY)
        literals = ((name.rstrip("_"), self._literal(value)) for name, value in given)
        return [f".{name} = {text}" for name, text in literals if text not in ("0", "0.0f", "{}")]

    def _literal(self, value: Any) -> str:
        if isinstance(value, structs.Function):
            self._names.add((structs.Function, self._literal(value.kind)))
        if isinstance(value, structs.Rescaling) and value.product == "float_product":
            # Its epilogue is in floats, even in a model that has no such tensor.
            self._names.add((np.dtype, TYPES[np.dtype(np.float32)]))
        if isinstance(value, np.dtype):
            self._names.add((np.dtype, TYPES[value]))
            return TYPES[value]
        if is_dataclass(value) or isinstance(value, tuple):
            return f"{{{', '.join(map(self._literal, value) if isinstance(value, tuple) else self._fields(value))}}}"
        if isinstance(value, str):
            return value if value.startswith("nk_") else f"NK_{value.upper()}"
        return c_float(float(value)) if isinstance(value, float | np.floating) else str(int(value))

    def _chain(self, chain: Chain, entry: EntryName | None) -> dict[str, Any]:
        numbers = {buffer: number for number, buffer in enumerate(chain.lines, 1)}
        links, writers, readers = [], dict.fromkeys(numbers, 0), dict.fromkeys(numbers, 0)
        for index, link in enumerate(chain.links):
            call, uses = link.call.in_entry(entry), []
            for position, (tensor, rows) in enumerate(zip(call.operands, link.rows, strict=False)):
                if tensor and rows and tensor.buffer in numbers:
                    (readers if position else writers)[tensor.buffer] |= 1 << index
                    uses.append(f"[{position}] = {{{numbers[tensor.buffer]}, {rows.stride}, {rows.pad}, {rows.reach}}}")
            assert link.rows[0] is not None
            head = f"{self._function(call, link.layers)}, {link.rows[0].height}, {link.chunk}, {link.unit}"
            links.append(f"{head}, {self._places(call, numbers)},\n     {{{', '.join(uses)}}}")
        lines = [
            f"{line.offset}, {line.row_bytes}, {line.capacity}, {writers[buffer]:#x}u, {readers[buffer]:#x}u"
            for buffer, line in chain.lines.items()
        ]
        return {"links": links, "lines": lines, "line_bytes": chain.line_bytes}

    def _places(self, call: Call, lines: dict[Buffer, int]) -> str:
        def place(tensor: Tensor | None) -> str:
            if tensor is None:
                return "{NK_NOWHERE, 0, 0}"
            space = "LINE" if tensor.buffer in lines else tensor.buffer.space.upper()
            return f"{{NK_{space}, {tensor.buffer.port}, {self._plan.offset_of(tensor)}}}"

        count = max(position for position, tensor in enumerate(call.operands) if tensor) + 1
        return "{" + ", ".join(map(place, call.operands[:count])) + "}"


def _title(layers: tuple[str, ...]) -> str:
    # C promises string literals of only 4,095 characters.
    return " + ".join(layers)[:500]
